"""Python objects as state: which of them a variable leads to, what they hold, and whether they have changed."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry.capture.control.lists import DynamicList
from torchferry.capture.numbers import SYMBOLIC
from torchferry.model import refill, same_items

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "nothing"})()
_INERT = (torch.Tensor, type, types.ModuleType, types.CodeType, str, bytes, int, float, type(None), *SYMBOLIC)
_FOREIGN = re.compile(r"(logging|threading|queue|torchferry|_pytest|typing|torch\._ops)(\.|$)")


class Lasting:
    """A part of the model that is no nn.Module."""

    __slots__ = ()


# A whole model is too much to copy for each block, so these are looked into only as the block touches them.
LASTING = (torch.nn.Module, Lasting)


def references(roots: Iterable[Any], seen: dict[int, Any], *, into_modules: bool) -> Iterator[Any]:
    """Each object that could change, once for each reference that leads to it. What is in `seen` leads no further."""
    pending = deque(roots)
    while pending:
        if not is_inert(node := pending.popleft()):
            yield node
            if id(node) not in seen and (into_modules or not isinstance(node, LASTING)):
                seen[id(node)] = node
                pending += _children(node)


def _children(node: Any) -> Iterable[Any]:
    if isinstance(node, types.CellType):
        return [cell_value(node)]
    if isinstance(node, types.FunctionType):
        return node.__closure__, node.__defaults__, node.__kwdefaults__
    if isinstance(node, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return [node.__self__]
    if isinstance(node, functools.partial):
        return node.func, node.args, node.keywords
    if (holder := contents_holder(node)) is None and is_opaque(node):
        return gc.get_referents(node)
    return node if isinstance(node, tuple) else items_of(holder)


def contents_holder(node: Any) -> Any:
    if isinstance(node, LASTING):
        return object.__getattribute__(node, "__dict__")  # Our own look is no touch.
    plain = isinstance(node, dict | list | set | deque) and not isinstance(node, DynamicList)
    found = node if plain else getattr(node, "__dict__", None)
    return found if plain or isinstance(found, dict) else None


def items_of(holder: Any) -> Any:
    return holder.values() if isinstance(holder, dict) else holder or ()


def copied(holder: Any) -> Any:
    return dict(holder.items()) if isinstance(holder, dict) else list(holder)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def is_inert(node: Any) -> bool:
    kind = type(node)
    return issubclass(kind, _INERT) or (
        bool(_FOREIGN.match(str(kind.__module__))) and not issubclass(kind, DynamicList)
    )


def is_opaque(node: Any) -> bool:
    """Whether it has state that can be seen to change, but not be set."""
    kind = type(node)
    return hasattr(kind, "__next__") or kind is np.ndarray or bool(getattr(kind, "__slots__", ()))


def mark_of(node: Any, names: list[str]) -> list[Any]:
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


def same_marks(a: list[Any], b: list[Any]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(x is y or (type(x) is type(y) in (int, str) and x == y) for x, y in pairs)


def swapped(value: Any, old: Any, new: Any, passed: set[int]) -> Any:
    """`value`, with `new` wherever it holds `old`. Containers are changed in place, except those `passed`."""
    if value is old or is_inert(value) or isinstance(value, LASTING):
        return new if value is old else value
    if isinstance(value, tuple):
        items = [swapped(item, old, new, passed) for item in value]
        return value if same_items(value, items) else getattr(value, "_make", type(value))(items)
    if (holder := contents_holder(value)) is not None and id(holder) not in passed:
        passed.add(id(holder))
        items = [swapped(item, old, new, passed) for item in items_of(holder)]
        if not same_items(items_of(holder), items):
            refill(holder, dict(zip(holder, items, strict=True)) if isinstance(holder, dict) else items)
    return value
