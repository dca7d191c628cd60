"""Nested inputs and outputs: tuples, lists, dicts, dataclasses and plain objects that hold tensors."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Container, Iterable, Iterator, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry import torch_private
from torchferry.errors import ExportError
from torchferry.plugins import adapter_of

Path = tuple[Any, ...]
DEEPEST = 64
_OPAQUE = (
    str,
    types.NoneType,
    torch.Tensor,
    torch.nn.Module,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
)
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


class Branch(NamedTuple):
    keys: list[Any]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]


class Port(str):
    """The key of a tensor that has customary names. Its text is the name as an input."""

    as_output: str

    def __new__(cls, as_input: str, as_output: str = "") -> Port:
        port = super().__new__(cls, as_input)
        port.as_output = as_output or as_input
        return port


def name_of(path: Path, stem: str) -> str:
    """A name for a tensor from where it stands, such as `batch_mask`, `logits` or `output_1`. Outputs have a stem."""
    if path and isinstance(path[-1], Port):
        return path[-1].as_output if stem else str(path[-1])
    return "_".join(map(str, path if path and isinstance(path[0], str) else (stem, *path))) or stem


@functools.lru_cache(maxsize=256)
def _adapter_for(kind: type) -> Callable[[Any], Branch | None]:
    libraries = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    adapter = next(filter(None, map(adapter_of, libraries)), None)
    return adapter.branch_of if adapter else lambda node: None


def branch_of(node: Any) -> Branch | None:
    if isinstance(node, _OPAQUE + _NUMBERS):
        return None
    if adapted := _adapter_for(type(node))(node):  # type: ignore[arg-type]
        return adapted
    if known := torch_private.tree_children(node):
        return Branch(*known)
    if isinstance(node, tuple):
        return Branch(list(range(len(node))), list(node), type(node))
    if isinstance(node, list):
        return _copied(node, dict(enumerate(node)), list.__setitem__)
    if isinstance(node, dict):
        return _copied(node, node, type(node).__setitem__)
    if dataclasses.is_dataclass(node):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    else:
        fields = {name: x for name, x in _attributes(node).items() if _holds_tensor(x, {id(node)})}
    return _copied(node, fields, object.__setattr__) if fields else None


def _copied(node: Any, parts: dict[Any, Any], assign: Callable[[Any, Any, Any], None]) -> Branch:
    def rebuild(children: list[Any]) -> Any:
        twin = copy.copy(node)
        for key, child in zip(parts, children, strict=True):
            assign(twin, key, child)
        return twin

    return Branch(list(parts), list(parts.values()), rebuild)


def _attributes(node: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(node)  # The object's dict, or a pair of that and its slots.
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}


def _items(node: Any) -> Iterable[Any]:
    if isinstance(node, list | tuple | collections.deque | set | frozenset | ValuesView):
        return node
    return (node if isinstance(node, dict | types.MappingProxyType) else _attributes(node)).values()


def _holds_tensor(start: Any, seen: set[int]) -> bool:
    pending = [start]
    while pending:
        node = pending.pop()
        if isinstance(node, torch.Tensor):
            return True
        if id(node) not in seen and not isinstance(node, _OPAQUE + _NUMBERS):
            seen.add(id(node))
            pending += _items(node)
    return False


def _branch_at(path: Path, node: Any) -> Branch | None:
    if len(path) > DEEPEST:
        raise ExportError(f"Inputs and outputs may nest {DEEPEST} deep, and must not contain themselves.")
    return branch_of(node)


def map_leaves(change: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    if (branch := _branch_at(path, node)) is None:
        return change(path, node)
    pairs = zip(branch.keys, branch.children, strict=True)
    return branch.rebuild([map_leaves(change, child, (*path, key)) for key, child in pairs])


class WholeList(list[Any]):
    """A list whose length depends on the input. It is one output, a sequence, and not one for each item."""


def leaves(node: Any, path: Path = (), whole: Container[Path] = ()) -> list[tuple[Path, Any]]:
    """The lists at the paths in `whole` come as WholeLists."""
    node = WholeList(node) if path in whole else node
    if isinstance(node, WholeList) or (branch := _branch_at(path, node)) is None:
        if not isinstance(node, torch.Tensor | WholeList) and _holds_tensor(node, set()):
            raise ExportError(f"Tensors in a {type(node).__name__} cannot be inputs or outputs. Use a list or a dict.")
        return [(path, node)]
    pairs = zip(branch.keys, branch.children, strict=True)
    return [found for key, child in pairs for found in leaves(child, (*path, key), whole)]


def results(node: Any, whole: Container[Path] = ()) -> list[tuple[Path, Any]]:
    """The leaves that become a graph's outputs: tensors, numbers and lists of dynamic length."""
    kinds = (torch.Tensor, WholeList, *_NUMBERS)
    found = [(path, _as_result(leaf)) for path, leaf in leaves(node, (), whole)]
    return [(path, leaf) for path, leaf in found if isinstance(leaf, kinds)]


def _as_result(leaf: Any) -> Any:
    if isinstance(leaf, Iterator):
        raise ExportError(f"A {type(leaf).__name__} cannot be an output. Return a list of its items.")
    is_array = isinstance(leaf, complex | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind not in "SU"
    return torch.tensor(np.array(leaf, order="C")) if is_array and not isinstance(leaf, float) else leaf


def first_tensor(output: Any) -> torch.Tensor | None:
    """A module's main result: the tensor itself, or the first at the top of a tuple, list or dict."""
    items = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    return next((x for x in items if isinstance(x, torch.Tensor)), None)
