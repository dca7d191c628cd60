"""What the command prints, for a person or as JSON, and how it ends."""

from __future__ import annotations

import contextlib
import enum
import json
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from torchferry.errors import Blocker, ExportError

# Control characters could move the cursor, and those of text direction could disguise a name.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The library's remedies, in the command's words.
_OPTIONS = {
    "Pass opset_version=": "Pass --opset ",
    "verify_inputs[": "extra input [",
    "args and kwargs": "The inputs",
    "custom_translation_table=": "--translations",
    "custom_op_libraries=": "--custom-op-library",
}


class Exit(enum.IntEnum):
    """Each name is also the `status` of the JSON report."""

    ok = 0
    mismatch = 1
    error = 2  # The user's: the same code as for a wrong option.
    blocked = 3
    fault = 4  # Ours.


class Failure(Exception):
    def __init__(self, code: Exit, error: ExportError) -> None:
        self.code, self.error = code, error


class Terminal:
    """Results go to stdout. Progress, errors, and whatever the user's model prints go to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.report: dict[str, Any] = {}
        self.code = Exit.ok
        self._as_json = as_json
        self._out, self._err = (Console(file=file, soft_wrap=True) for file in (sys.stdout, sys.stderr))

    def line(self, text: object = "", style: str = "") -> None:
        if not self._as_json:
            self._out.print(self._text(text, style))

    def table(self, title: str, rows: Iterable[Sequence[object]]) -> None:
        cells = [[self._text(str(cell).replace("\n", "\\n")) for cell in row] for row in rows]
        width = max((name.cell_len for name, _ in cells), default=0)
        self.line(title, "bold")
        for name, value in cells:  # Not a rich Table, which would wrap or cut a long shape.
            self.line(f"  {name}{' ' * (width - name.cell_len)}  {value}")

    def _text(self, text: object, style: str = "") -> Text:
        """A Text is never read as markup."""
        shown = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))
        encoding = self._out.encoding
        return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style)

    @contextlib.contextmanager
    def working(self, what: str) -> Iterator[None]:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=self._err, transient=True, disable=not self._err.is_terminal) as progress:
            progress.add_task(self._text(what).plain)
            yield

    def fail(self, code: Exit, message: str, blockers: Sequence[Blocker] = ()) -> None:
        self.code = code
        self.report |= {"message": in_our_words(message), "blockers": described(blockers)}
        if not self._as_json:
            self._err.print(self._text(f"{code.name.capitalize()}: ", "bold red") + self._text(in_our_words(message)))


def in_our_words(message: object) -> str:
    text = str(message)
    for theirs, ours in _OPTIONS.items():
        text = text.replace(theirs, ours)
    return text


def described(blockers: Sequence[Blocker]) -> list[dict[str, Any]]:
    return [{"cause": x.cause, "remedy": in_our_words(x.remedy), **x.origin._asdict()} for x in blockers]


@contextlib.contextmanager
def session(as_json: bool) -> Iterator[Terminal]:
    """Surround a subcommand: turn its errors into messages, print its report, and exit."""
    terminal = Terminal(as_json)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield terminal
    except Failure as failure:
        terminal.fail(failure.code, str(failure.error), failure.error.blockers)
    except (ExportError, OSError, MemoryError) as error:
        terminal.fail(Exit.error, str(error) or "There is not enough memory.")
    except Exception as error:
        traceback.print_exc()
        terminal.fail(Exit.fault, f"{error!r}. This is a fault in torchferry: please report it.")
    if as_json:
        print(json.dumps({"status": terminal.code.name, **terminal.report}, indent=2, allow_nan=False))
    sys.exit(terminal.code)
