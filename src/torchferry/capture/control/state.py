"""The state that a block of Python can change: variables, containers and objects, and tensors' contents."""

from __future__ import annotations

import contextlib
import copy
import operator
import types
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torchferry import torch_private
from torchferry.capture.aliasing import Journal, Slot
from torchferry.capture.control.lists import DynamicList
from torchferry.capture.tensor import Traced

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "nothing"})()
_INERT = (
    torch.Tensor,
    type,
    types.ModuleType,
    types.CodeType,
    str,
    bytes,
    int,
    float,
    type(None),
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
)
_FOREIGN = ("logging", "threading", "torchferry", "_pytest", "typing")


class Place(NamedTuple):
    """A container, or an object's attributes. It lasts if a module or a global variable holds it."""

    identity: int
    lasting: bool


# What a run changed: a variable's name, a Place or a tensor's Slot, to its new value or contents.
Changes = dict[str | Place | Slot, Any]


class State:
    """The state at the start of a block. `take` returns what has changed since, and undoes it."""

    def __init__(self, recorder: Recorder, block: Callable[..., Any], arguments: tuple[str, ...]) -> None:
        self.recorder, self.journal = recorder, Journal()
        self.cells = dict(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True))
        self.start = {name: self.get(name) for name in self.cells}
        self.places: dict[Place, tuple[Any, Any]] = {}
        self._holders: Counter[int] = Counter()
        self._survey(block)
        # A list that only one local variable holds is taken by value, so that its length can become dynamic.
        self.owned = {
            name: copy.copy(value)
            for name, value in self.start.items()
            if isinstance(value, list) and self._holders[id(value)] == 1 and name not in arguments
        }
        for name in self.owned:
            self.places.pop(Place(id(_contents_holder(self.start[name])), False), None)

    def _survey(self, block: Callable[..., Any]) -> None:
        scope = block.__globals__
        self.places[Place(id(scope), True)] = (scope, scope.copy())
        pending = deque((scope[name], True) for name in _names(block.__code__) if name in scope)
        pending += ((value, True) for value in self.recorder.model.hidden_state())
        pending += ((value, False) for value in self.start.values())
        while pending:
            node, lasting = pending.popleft()
            if isinstance(node, _INERT) or (
                type(node).__module__.startswith(_FOREIGN) and not isinstance(node, DynamicList)
            ):
                continue
            self._holders[id(node)] += 1
            if self._holders[id(node)] > 1:
                continue
            if isinstance(node, torch.nn.Module):
                self.recorder.model.meet(node)
                lasting = True
            holder = _contents_holder(node)
            if isinstance(node, types.FunctionType):
                children: Any = [
                    _cell_value(cell)
                    for cell in node.__closure__ or ()
                    if not any(cell is c for c in self.cells.values())
                ]
            elif isinstance(node, types.MethodType):
                children = [node.__self__]
            elif holder is None:
                children = node if isinstance(node, tuple) else ()
            else:
                self.places[Place(id(holder), lasting)] = (holder, _copied(holder))
                children = holder.values() if isinstance(holder, dict) else holder
            pending += ((child, lasting) for child in children if not isinstance(child, _INERT))

    @contextlib.contextmanager
    def watching(self) -> Iterator[State]:
        self.recorder.writes.journals.append(self.journal)
        try:
            yield self
        finally:
            self.recorder.writes.journals.remove(self.journal)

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
        return self.owned.get(key, self.start[key]) if isinstance(key, str) else self.places[key][1]

    def take(self) -> Changes:
        changes: Changes = {}
        for name, before in self.start.items():
            now = self.get(name)
            if name in self.owned and not _same(_contents_holder(before), _contents_holder(self.owned[name])):
                now = copy.copy(now) if now is before else now
                _refill(_contents_holder(before), _contents_holder(self.owned[name]))
            if now is not before:
                changes[name] = now
                self._set(name, before)
        for place, (holder, before) in self.places.items():
            if not _same(holder, before):
                changes[place] = _copied(holder)
                _refill(holder, before)
        with torch_private.without_modes():
            for root, (held, real, contents) in self.journal.before.items():
                if root.held is not held:
                    changes[root] = Traced.of(self.recorder, Slot(root.held, self.recorder.real_of(root).clone()))
                    root.held = held
                    real.copy_(contents)
        return changes

    def apply(self, changes: Changes) -> None:
        for key, value in changes.items():
            if isinstance(key, str):
                self._set(key, copy.copy(value) if key in self.owned and isinstance(value, list) else value)
            elif isinstance(key, Place):
                _refill(self.places[key][0], value)
            else:
                self.recorder.writes.overwrite(key, value.slot)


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
    plain = isinstance(node, dict | list | set | deque) and not isinstance(node, DynamicList)
    found = node if plain else getattr(node, "__dict__", None)
    return found if plain or isinstance(found, dict) else None


def _copied(holder: Any) -> Any:
    return dict(holder.items()) if isinstance(holder, dict) else list(holder)


def _same(holder: Any, before: Any) -> bool:
    if len(holder) != len(before):
        return False
    same_values = not isinstance(holder, dict) or all(map(operator.is_, holder.values(), before.values()))
    return same_values and all(map(operator.is_, holder, before))


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(holder, dict):  # Never empty in between: it may be a module's globals.
        kept = set(map(id, contents))
        for key in [key for key in holder if id(key) not in kept]:
            del holder[key]
        for key, value in contents.items():
            if holder.get(key, UNSET) is not value:
                holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
