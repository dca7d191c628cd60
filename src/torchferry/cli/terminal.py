"""What the command prints, for a person or as JSON, and how it ends."""

from __future__ import annotations

import contextlib
import enum
import json
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from torchferry.errors import Blocker, ExportError, printable

# The library's remedies, in the command's words.
_OPTIONS = {
    "opset_version=": "--opset ",
    "verify_inputs[": "extra input [",
    "args and kwargs": "The inputs",
    "custom_translation_table=": "--translations",
    "custom_op_libraries=": "--custom-op-library",
    "external_data=False": "--no-external-data is given",
    "input_names and output_names": "--input and --output-name",
    "output_names has": "--output-name has",
    "Pass one of those dicts.": "Choose with --weights-key.",
    "Export that model itself.": "Give it as MODEL.",
}


class Exit(enum.IntEnum):
    """Each name is also the `status` of the JSON report."""

    ok = 0
    mismatch = 1
    error = 2  # The user's: the same code as for a wrong option.
    blocked = 3
    fault = 4  # Ours.
    unverified = 5  # `verify` found no difference, but would not have seen one.
    interrupted = 130  # By Ctrl-C, with the code that shells give it.


class Failure(Exception):
    def __init__(self, code: Exit, error: ExportError) -> None:
        self.code, self.error = code, error


class Terminal:
    """Results go to stdout. Progress, errors, and whatever the user's model prints go to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.report: dict[str, Any] = {}
        self._as_json = as_json
        self._code = Exit.ok
        self._results: list[Segment] = []  # These are never read as markup.
        self._err = Console(file=sys.stderr, soft_wrap=True)

    def line(self, text: object, style: str = "") -> None:
        self._results.extend([Segment(_one_line(text), Style.parse(style)), Segment.line()])

    def paragraph(self, message: object) -> None:
        self._results.append(Segment(f"{printable(in_our_words(message))}\n"))

    def table(self, title: str, rows: Iterable[tuple[str, object]]) -> None:
        cells = [(_one_line(name), value) for name, value in rows]
        width = max((cell_len(name) for name, _ in cells), default=0)
        self.line(title, "bold")
        for name, value in cells:  # Not a rich Table, which would wrap or cut a long shape.
            self.line(f"  {name}{' ' * (width - cell_len(name))}  {value}")

    @contextlib.contextmanager
    def working(self, what: str) -> Iterator[None]:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=self._err, transient=True, disable=not self._err.is_terminal) as progress:
            progress.add_task(_one_line(what))
            yield

    def fail(self, code: Exit, message: object, blockers: Sequence[Blocker] = ()) -> None:
        self._code = code
        self.report |= {"message": in_our_words(message), "blockers": described(blockers)}

    def finish(self) -> Exit:
        """Print the results, and then the error if there is one."""
        try:
            print(self._rendered(), end="", flush=True)
        except OSError as error:
            with contextlib.suppress(OSError):
                sys.stdout.close()  # Or Python would try again as it ends.
            if not isinstance(error, BrokenPipeError):  # A reader such as `head` has seen enough.
                self._complain(Exit.error, f"Cannot write the report: {error.strerror}.")
                return self._code or Exit.error
        if self._code and not self._as_json:
            self._complain(self._code, self.report["message"])
        return self._code

    def _rendered(self) -> str:
        if self._as_json:
            return json.dumps({"status": self._code.name, **self.report}, indent=2, allow_nan=False) + "\n"
        out = Console(soft_wrap=True)
        with out.capture() as captured:
            out.print(Segments(self._results))
        return captured.get().encode(out.encoding, "backslashreplace").decode(out.encoding)

    def _complain(self, code: Exit, message: str) -> None:
        self._err.print(Text.assemble((f"{code.name.capitalize()}: ", "bold red"), printable(message)))


def _one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n")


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
        terminal.fail(failure.code, failure.error, failure.error.blockers)
    except (ExportError, OSError, MemoryError) as error:
        terminal.fail(Exit.error, str(error) or "There is not enough memory.")
    except SystemExit as error:
        terminal.fail(Exit.error, f"The model called sys.exit({error.code!r}).")
    except KeyboardInterrupt:
        terminal.fail(Exit.interrupted, "The command was stopped before it had finished.")
    except Exception as error:
        traceback.print_exc()
        terminal.fail(Exit.fault, f"{error!r}. This is a fault in torchferry: please report it.")
    sys.exit(terminal.finish())
