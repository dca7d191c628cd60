"""The state that a block of Python can change: variables, containers and objects, and tensors' contents."""

from __future__ import annotations

import contextlib
import copy
import linecache
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torchferry import torch_private
from torchferry.capture import sites
from torchferry.capture.aliasing import Journal, Slot
from torchferry.capture.control.objects import (
    LASTING,
    UNSET,
    cell_value,
    contents_holder,
    copied,
    is_inert,
    is_opaque,
    items_of,
    mark_of,
    references,
    same_marks,
    swapped,
)
from torchferry.capture.control.rewriting import BLOCK
from torchferry.capture.tensor import Traced
from torchferry.model import refill, same_items

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder


class Place(NamedTuple):
    """A container, or an object's attributes. It lasts if a module or a global variable holds it."""

    identity: int
    lasting: bool


# What a run changed: a variable's name, a Place or a tensor's Slot, to its new value or contents.
Changes = dict[str | Place | Slot, Any]


class State:
    """The state at the start of a block. `take` returns what has changed since, and undoes it."""

    def __init__(self, recorder: Recorder, block: Callable[..., Any]) -> None:
        self.recorder, self.journal = recorder, Journal()
        self.cells = dict(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True))
        self.start = {name: self.get(name) for name in self.cells}
        self.places: dict[Place, tuple[Any, Any]] = {}
        scope = block.__globals__
        if not _is_changed_elsewhere(block):
            scope.setdefault("__warningregistry__", {})  # Or else a first warning would count as a change.
            self.places[Place(id(scope), True)] = (scope, scope.copy())
        self._names = list(dict.fromkeys(_names(block.__code__)))
        self._globals = [scope[name] for name in self._names if name in scope]
        self.spoiled = ""  # How a run changed something that cannot be put back.
        self._marks: dict[int, tuple[Any, list[Any]]] = {}
        self._seen = self._own_cells()
        self._held = {id(scope): Place(id(scope), True)}
        self._touched: dict[int, Any] = {}
        self._lists: dict[Place, list[Any]] = {}
        for value in (*self._globals, *self.start.values()):
            if isinstance(value, type | types.ModuleType):
                self._mark(value)
        self._survey(self._globals, lasting=True)
        self._survey(self.start.values(), lasting=False)

    def _own_cells(self) -> dict[int, Any]:
        """A closure that shares one of the block's variables is no further holder of its value."""
        return {id(cell): cell for cell in self.cells.values()}

    def touch(self, module: Any) -> None:
        """Call before the block reads or writes any attribute of a module."""
        if id(module) not in self._touched:
            self._touched[id(module)] = module
            self._mark(type(module))
            if attributes := contents_holder(module):  # Otherwise the block is just making it.
                self._survey([attributes], lasting=True)

    def has_touched(self, module: Any) -> bool:
        return id(module) in self._touched

    def _survey(self, roots: Iterable[Any], *, lasting: bool) -> None:
        for node in references(roots, self._seen, into_modules=False):
            if isinstance(node, LASTING):
                if type(node).__getattribute__ not in [kind.__getattribute__ for kind in LASTING]:
                    self.touch(node)  # Its class would not tell us.
            elif (holder := contents_holder(node)) is not None and id(holder) not in self._held:
                place = self._held[id(holder)] = Place(id(holder), lasting)
                self.places[place] = (holder, copied(holder))
                if isinstance(node, list) and not lasting:
                    self._lists[place] = node
            elif holder is None and is_opaque(node):
                self._mark(node)

    def _mark(self, node: Any) -> None:
        if id(node) not in self._marks:
            self._marks[id(node)] = (node, mark_of(node, self._names))

    def get(self, name: str) -> Any:
        return cell_value(self.cells[name])

    def _set(self, name: str, value: Any) -> None:
        self.cells[name].cell_contents = value
        if value is UNSET:
            del self.cells[name].cell_contents

    def at_start(self, key: str | Place | Slot) -> Any:
        if isinstance(key, Slot):
            held, _, contents = self.journal.before[key]
            return Traced.of(self.recorder, Slot(held, contents))
        return self.start[key] if isinstance(key, str) else self.places[key][1]

    def watches(self, value: Any) -> bool:
        return not is_inert(value) and id(contents_holder(value)) in self._held

    def as_left_by(self, changes: Changes, value: Any) -> Any:
        """A copy of a watched container with the contents that a run gave it, which `take` has undone."""
        if not self.watches(value) or isinstance(value, LASTING):
            return value
        if (place := self._held[id(contents_holder(value))]) in changes:
            refill(contents_holder(value := copy.copy(value)), changes[place])
        return value

    def take(self) -> Changes:
        changes: Changes = {}
        for name, before in self.start.items():
            if (now := self.get(name)) is not before:
                changes[name] = now
                self._set(name, before)
        for place, (holder, before) in self.places.items():
            if not same_items(holder, before):
                changes[place] = copied(holder)
                refill(holder, before)
        for node, mark in self._marks.values():
            if not same_marks(mark, mark_of(node, self._names)):
                self.spoiled = f"it changes Python state that cannot be put back, in a {type(node).__name__}"
        if self.journal.reshaped:
            self.spoiled = "it changes a tensor's shape in place"
        for place in [key for key in changes if key in self._lists]:
            self._take_by_value(place, changes)
        with torch_private.without_modes():
            for root, (held, real, contents) in self.journal.before.items():
                if root.held is not held:
                    changes[root] = Traced.of(self.recorder, Slot(root.held, self.recorder.real_of(root).clone()))
                    root.held = held
                    real.copy_(contents)
        return changes

    def _take_by_value(self, place: Place, changes: Changes) -> None:
        """If all that hold a list are watched, say that they hold a new one. Then its length can become dynamic."""
        old = self._lists[place]
        holders: list[Any] = [name for name, value in self.start.items() if value is old]
        holders += [
            key for key, (_, before) in self.places.items() if not key.lasting for x in items_of(before) if x is old
        ]
        if len(holders) != self._count_references(old):
            return
        new = copy.copy(old)
        refill(contents_holder(new), changes.pop(place))
        for key in holders:
            changes.setdefault(key, copied(self.at_start(key)) if isinstance(key, Place) else old)
        for key, value in changes.items():
            changes[key] = swapped(value, old, new, set(self._held))

    def _count_references(self, target: list[Any]) -> int:
        roots = [*self.start.values(), *self._globals, *self.recorder.model.paths]
        frames = (frame for frame in sites.frames(self.recorder.g.top) if frame.f_code.co_name != BLOCK)
        for depth, frame in enumerate(frames):
            code, variables = frame.f_code, frame.f_locals
            roots += [value for name, value in variables.items() if depth or name not in self.start]
            # The caller may hold an argument in a way that cannot be seen.
            arguments = () if depth else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            roots += map(self.start.get, arguments)
        return sum(node is target for node in references(roots, self._own_cells(), into_modules=True))

    @contextlib.contextmanager
    def applied(self, changes: Changes) -> Iterator[None]:
        try:
            self.apply(changes)
            yield
        finally:
            self.take()

    def apply(self, changes: Changes) -> None:
        for key, value in changes.items():
            if isinstance(key, str):
                self._set(key, value)
            elif isinstance(key, Place):
                refill(self.places[key][0], value)
            else:
                self.recorder.writes.overwrite(key, value.slot)


def _is_changed_elsewhere(block: Callable[..., Any]) -> bool:
    """Whether a script's top level runs beside the export, and nothing else can assign to its globals."""
    beside = block.__globals__.get("__name__") == "__main__" and threading.current_thread() != threading.main_thread()
    return beside and not any(
        line.lstrip().startswith("global ") for line in linecache.getlines(block.__code__.co_filename)
    )


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
