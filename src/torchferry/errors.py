"""Errors that speak about the user's code."""

from __future__ import annotations

import contextlib
import difflib
import linecache
import os
import re
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Control characters could move a terminal's cursor, and those of text direction could disguise a name.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Where code is that is not the user's: Python's own, the installed packages', and ours.
_LIBRARIES = ("<", os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_INSTALLED = re.compile("|".join([*map(re.escape, _LIBRARIES), ".*(site|dist)-packages"]))


class Origin(NamedTuple):
    """The user's line that led to a node, and the path of the module that was running."""

    file: str = ""
    line: int = 0
    function: str = ""
    module: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line} in {self.function}"
        return f"{place} ({self.module})" if self.module else place


class Blocker(NamedTuple):
    """One reason why an export cannot be right, and what to do about it."""

    cause: str
    remedy: str = ""
    origin: Origin = Origin()
    opset: int = 0  # The lowest newer opset at which it is gone, if there is one.

    def __str__(self) -> str:
        advice = f"{self.cause} {self.remedy}".strip()
        if not self.origin.file:
            return advice
        source = linecache.getline(self.origin.file, self.origin.line).strip()
        lines = [str(self.origin), textwrap.indent(source, "    "), textwrap.indent(advice, "  ")]
        return "\n".join(filter(None, lines))


class ExportError(Exception):
    """The export was refused. `blockers` holds every reason, each line of user code once."""

    def __init__(self, blockers: str | Iterable[Blocker], opset: int | None = None) -> None:
        listed = [Blocker(blockers)] if isinstance(blockers, str) else blockers
        distinct: dict[tuple[object, ...], Blocker] = {}
        for blocker in listed:
            distinct.setdefault((blocker.cause, blocker.origin.file, blocker.origin.line), blocker)
        self.blockers = tuple(distinct.values())
        self.opset = opset
        super().__init__(self.blockers, opset)

    def __str__(self) -> str:
        count = len(self.blockers)
        if count == 1 and not self.blockers[0].origin.file:
            return printable(self.blockers[0])
        headline = "1 thing blocks" if count == 1 else f"{count} things block"
        where = f" at opset {self.opset}" if self.opset else ""
        return "\n\n".join([f"{headline} this export{where}", *map(printable, self.blockers)])


class WrongArgument(ExportError):
    """The fault is in the call of `export`, and not in the model."""


class Unsupported(Exception):
    """Raised by a translation or an expansion that has no exact form for its arguments."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Around code that is the user's or a library's, whose errors are no fault of ours."""
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        reason = textwrap.shorten(str(error).strip().partition("\n\n")[0][:2000], 600)
        steps = [step for step in traceback.extract_tb(error.__traceback__) if not _INSTALLED.match(step.filename)]
        place = f"\n{steps[-1].filename}:{steps[-1].lineno}\n    {steps[-1].line}" if steps else ""
        raise ExportError(f"{what}: {type(error).__name__}: {reason}".removesuffix(": ") + place) from error


def is_text(name: str) -> bool:
    """Whether it is valid as UTF-8, and as a C string."""
    return not re.search("[\0\ud800-\udfff]", name)


def printable(text: object) -> str:
    """With escapes for what a terminal would act on. Newlines stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1) or [name for name in known if name.startswith(word)]
    return f"Did you mean {close[0]!r}?" if close else ""


def repeated(names: Iterable[str]) -> str:
    """The first name that stands twice, or an empty one."""
    return next((name for name, count in Counter(names).items() if name and count > 1), "")
