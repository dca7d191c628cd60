"""Errors that speak about the user's code."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Iterable
from typing import NamedTuple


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
            return str(self.blockers[0])
        headline = "1 thing blocks" if count == 1 else f"{count} things block"
        where = f" at opset {self.opset}" if self.opset else ""
        return "\n\n".join([f"{headline} this export{where}", *map(str, self.blockers)])


class Unsupported(Exception):
    """Raised by a translation or an expansion that has no exact form for its arguments."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy
