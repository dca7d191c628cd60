"""Python source that is written for a graph, and the way back from its lines to the user's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import math
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchferry.errors import Origin, Unsupported

Place = Callable[[], Origin]  # Asked only for lines that run, since most of a scripted library does not.

_DEEPEST = 90  # Python reads 100 levels of indentation.
_PLACES: dict[str, list[Place]] = {}
_serials = itertools.count(1)
# A frame as Python's tracebacks and TorchScript's compiler print it, or as its tracer does.
_FRAME = re.compile(r'^ *File "(.+)", line (\d+)(?:, in (.*))?$|^(\S.*)\((\d+)\): (\S+)$', re.MULTILINE)
_IN_TORCH = re.compile(r"(^|[\\/])torch[\\/](nn|jit|fx|export|autograd|backends|utils|functional|_)")


def original(origin: Origin) -> Origin:
    """For a line of generated source, the line that its graph recorded. Any other origin stays as it is."""
    places = _PLACES.get(origin.file)
    if places is None or not 0 < origin.line <= len(places):
        return origin
    found = places[origin.line - 1]()
    module = ".".join(filter(None, (origin.module, found.module)))
    return (found if found.file else origin)._replace(module=module)


def frames_in(text: str) -> list[Origin]:
    matches = (groups[:3] if groups[0] else groups[3:] for groups in _FRAME.findall(text))
    return [Origin(file, int(line), function) for file, line, function in matches]


def users_frame(innermost_first: list[Origin]) -> Origin:
    """By the look of its path, since the graph may come from another machine."""
    users = (frame for frame in innermost_first if not _IN_TORCH.search(frame.file))
    return next(itertools.chain(users, innermost_first), Origin())


class Source:
    """One function. What the model holds gets in only through `literal`, so none of it can become code."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self.names = dict(names)
        self.place: Place = Origin
        self._lines: list[str] = []
        self._places: list[Place] = []
        self._literals: dict[int, str] = {}
        self._depth = 0

    def literal(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            text = ascii(value)
            return f"({text})" if text.startswith("-") else text
        name = self._literals.setdefault(id(value), f"k{len(self._literals)}")
        self.names[name] = value
        return name

    def at(self, place: Place) -> None:
        """Say where the next lines come from."""
        self.place = functools.cache(place)

    def write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line + "\n")
        self._places.append(self.place)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        if self._depth == _DEEPEST:
            raise Unsupported(
                f"This graph's branches and loops nest more than {_DEEPEST} deep.", "Export the Python model."
            )
        place = self.place
        self.write(f"{head}:")
        self._depth += 1
        start = len(self._lines)
        yield
        if len(self._lines) == start:
            self.write("pass")
        self._depth -= 1
        self.place = place

    def function(self, *, library: bool = False) -> Callable[..., Any]:
        """Compile the `forward` that was written. Errors skip a `library` function, like PyTorch's own."""
        file = f"<graph {next(_serials)}>"
        file = os.path.join(os.path.dirname(torch.nn.__file__), file) if library else file
        text = "".join(self._lines)
        exec(compile(text, file, "exec"), self.names)
        linecache.cache[file] = (len(text), None, self._lines, file)
        _PLACES[file] = self._places
        weakref.finalize(function := self.names["forward"], _forget, file)
        return function


def _forget(file: str) -> None:
    linecache.cache.pop(file, None)
    del _PLACES[file]
