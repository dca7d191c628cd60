"""The state that a block of Python can change: variables, containers and objects, and tensors' contents."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import itertools
import linecache
import operator
import re
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchferry import torch_private
from torchferry.capture import sites
from torchferry.capture.aliasing import Journal, Slot
from torchferry.capture.control.lists import DynamicList
from torchferry.capture.control.rewriting import BLOCK
from torchferry.capture.numbers import SYMBOLIC
from torchferry.capture.tensor import Traced
from torchferry.model import refill, same_items

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "nothing"})()
_INERT = (torch.Tensor, type, types.ModuleType, types.CodeType, str, bytes, int, float, type(None), *SYMBOLIC)
_FOREIGN = re.compile(r"(logging|threading|queue|torchferry|_pytest|typing|torch\._ops)(\.|$)")


class Lasting:
    """A part of the model that is no nn.Module."""

    __slots__ = ()


# A whole model is too much to copy for each block, so these are looked into only as the block touches them.
LASTING = (torch.nn.Module, Lasting)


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
        self._seen: dict[int, Any] = {}
        self._held = {id(scope): Place(id(scope), True)}
        self._touched: dict[int, Any] = {}
        self._lists: dict[Place, list[Any]] = {}
        for value in (*self._globals, *self.start.values()):
            if isinstance(value, type | types.ModuleType):
                self._mark(value)
        self._survey(self._globals, lasting=True)
        self._survey(self.start.values(), lasting=False)

    def touch(self, module: Any) -> None:
        """Call before the block reads or writes any attribute of a module."""
        if id(module) not in self._touched:
            self._touched[id(module)] = module
            self._mark(type(module))
            if attributes := _contents_holder(module):  # Otherwise the block is just making it.
                self._survey([attributes], lasting=True)

    def has_touched(self, module: Any) -> bool:
        return id(module) in self._touched

    def _survey(self, roots: Iterable[Any], *, lasting: bool) -> None:
        for node in self._references(roots, self._seen, into_modules=False):
            if isinstance(node, LASTING):
                if type(node).__getattribute__ not in [kind.__getattribute__ for kind in LASTING]:
                    self.touch(node)  # Its class would not tell us.
            elif (holder := _contents_holder(node)) is not None and id(holder) not in self._held:
                place = self._held[id(holder)] = Place(id(holder), lasting)
                self.places[place] = (holder, _copied(holder))
                if isinstance(node, list) and not lasting:
                    self._lists[place] = node
            elif holder is None and _is_opaque(node):
                self._mark(node)

    def _mark(self, node: Any) -> None:
        if id(node) not in self._marks:
            self._marks[id(node)] = (node, _mark_of(node, self._names))

    def _references(self, roots: Iterable[Any], seen: dict[int, Any], *, into_modules: bool) -> Iterator[Any]:
        """Each object that could change, once for each reference that leads to it from the roots."""
        pending = deque(roots)
        while pending:
            node = pending.popleft()
            if _is_inert(node):
                continue
            yield node
            if id(node) in seen or (isinstance(node, LASTING) and not into_modules):
                continue
            seen[id(node)] = node
            if isinstance(node, types.FunctionType):
                own = self.cells.values()
                pending += (_cell_value(cell) for cell in node.__closure__ or () if not any(cell is c for c in own))
                pending += (node.__defaults__, node.__kwdefaults__)
            elif isinstance(node, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
                pending.append(node.__self__)
            elif isinstance(node, functools.partial):
                pending += (node.func, node.args, node.keywords)
            elif _contents_holder(node) is None and _is_opaque(node):
                pending += gc.get_referents(node)
            else:
                pending += node if isinstance(node, tuple) else _items(_contents_holder(node))

    def get(self, name: str) -> Any:
        return _cell_value(self.cells[name])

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
        return not _is_inert(value) and id(_contents_holder(value)) in self._held

    def as_left_by(self, changes: Changes, value: Any) -> Any:
        """A copy of a watched container with the contents that a run gave it, which `take` has undone."""
        if not self.watches(value) or isinstance(value, LASTING):
            return value
        if (place := self._held[id(_contents_holder(value))]) in changes:
            refill(_contents_holder(value := copy.copy(value)), changes[place])
        return value

    def take(self) -> Changes:
        changes: Changes = {}
        for name, before in self.start.items():
            if (now := self.get(name)) is not before:
                changes[name] = now
                self._set(name, before)
        for place, (holder, before) in self.places.items():
            if not same_items(holder, before):
                changes[place] = _copied(holder)
                refill(holder, before)
        for node, mark in self._marks.values():
            if not _same_marks(mark, _mark_of(node, self._names)):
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
            key for key, (_, before) in self.places.items() if not key.lasting for x in _items(before) if x is old
        ]
        if len(holders) != self._count_references(old):
            return
        new = copy.copy(old)
        refill(_contents_holder(new), changes.pop(place))
        for key in holders:
            changes.setdefault(key, _copied(self.at_start(key)) if isinstance(key, Place) else old)
        for key, value in changes.items():
            changes[key] = _swapped(value, old, new, set(self._held))

    def _count_references(self, target: list[Any]) -> int:
        roots = [*self.start.values(), *self._globals, *self.recorder.model.paths]
        frames = (frame for frame in sites.frames(self.recorder.g.top) if frame.f_code.co_name != BLOCK)
        for depth, frame in enumerate(frames):
            code, variables = frame.f_code, frame.f_locals
            roots += [value for name, value in variables.items() if depth or name not in self.start]
            # The caller may hold an argument in a way that cannot be seen.
            arguments = () if depth else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            roots += map(self.start.get, arguments)
        return sum(node is target for node in self._references(roots, {}, into_modules=True))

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


def _is_inert(node: Any) -> bool:
    kind = type(node)
    return issubclass(kind, _INERT) or (
        bool(_FOREIGN.match(str(kind.__module__))) and not issubclass(kind, DynamicList)
    )


def _is_opaque(node: Any) -> bool:
    """Whether it has state that can be seen to change, but not be set."""
    kind = type(node)
    return hasattr(kind, "__next__") or kind is np.ndarray or bool(getattr(kind, "__slots__", ()))


def _mark_of(node: Any, names: list[str]) -> list[Any]:
    if isinstance(node, type | types.ModuleType):  # Only data that the block names: imports may add the rest.
        values = map(vars(node).get, names)
        return [None if callable(x) or isinstance(x, types.ModuleType) else x for x in values]
    if isinstance(node, np.ndarray):
        return [hash(node.tobytes())]
    # The garbage collector does not see how far an iterator has got.
    if isinstance(node, itertools.count):
        return [repr(node)]
    if isinstance(node, types.GeneratorType):
        return [node.gi_frame and node.gi_frame.f_lasti, *gc.get_referents(node)]
    return [operator.length_hint(node) if hasattr(node, "__next__") else 0, *gc.get_referents(node)]


def _same_marks(a: list[Any], b: list[Any]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(x is y or (type(x) is type(y) in (int, str) and x == y) for x, y in pairs)


def _swapped(value: Any, old: Any, new: Any, passed: set[int]) -> Any:
    """`value`, with `new` wherever it holds `old`. Containers are changed in place, except those `passed`."""
    if value is old or _is_inert(value) or isinstance(value, LASTING):
        return new if value is old else value
    if isinstance(value, tuple):
        items = [_swapped(item, old, new, passed) for item in value]
        return value if same_items(value, items) else getattr(value, "_make", type(value))(items)
    if (holder := _contents_holder(value)) is not None and id(holder) not in passed:
        passed.add(id(holder))
        items = [_swapped(item, old, new, passed) for item in _items(holder)]
        if not same_items(_items(holder), items):
            refill(holder, dict(zip(holder, items, strict=True)) if isinstance(holder, dict) else items)
    return value


def _is_changed_elsewhere(block: Callable[..., Any]) -> bool:
    """Whether a script's top level runs beside the export, and nothing else can assign to its globals."""
    beside = block.__globals__.get("__name__") == "__main__" and threading.current_thread() != threading.main_thread()
    return beside and not any(
        line.lstrip().startswith("global ") for line in linecache.getlines(block.__code__.co_filename)
    )


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _contents_holder(node: Any) -> Any:
    if isinstance(node, LASTING):
        return object.__getattribute__(node, "__dict__")  # Our own look is no touch.
    plain = isinstance(node, dict | list | set | deque) and not isinstance(node, DynamicList)
    found = node if plain else getattr(node, "__dict__", None)
    return found if plain or isinstance(found, dict) else None


def _items(holder: Any) -> Any:
    return holder.values() if isinstance(holder, dict) else holder or ()


def _copied(holder: Any) -> Any:
    return dict(holder.items()) if isinstance(holder, dict) else list(holder)
