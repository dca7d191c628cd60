"""Values, nodes and graphs. They are never edited: a pass builds a new graph from the old."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from torchferry.errors import Origin
from torchferry.graph import dims
from torchferry.graph.dims import Dim, Shape
from torchferry.graph.dtypes import DType

if TYPE_CHECKING:
    from torchferry.graph.builder import Builder

Array: TypeAlias = np.ndarray[Any, Any]
serials = itertools.count()


class Type(NamedTuple):
    """What a shape rule returns. A size of None is one that only the run can tell."""

    dtype: DType
    shape: Sequence[Dim | None]


@dataclass(eq=False)
class Weight:
    """A stored tensor that stays where it is until it is written."""

    name: str
    read: Callable[[], Array]
    # An overridable weight is also an input of the file, so nothing may be folded into it.
    overridable: bool = False


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    if reflected:
        return lambda self, other: self.g.emit(op, other, self)
    return lambda self, other: self.g.emit(op, self, other)


class Value:
    """A tensor in the graph. Python's operators emit the ONNX operator of the same meaning.

    `==` and `!=` compare identity. `/` on integers truncates, as ONNX's Div does.
    """

    __slots__ = ("dtype", "g", "known", "node", "shape", "static")
    __array_ufunc__ = None  # Makes `array * value` use our reflected operator.

    def __init__(self, g: Builder, node: Node, dtype: DType, shape: Shape) -> None:
        self.g, self.node, self.dtype, self.shape = g, node, dtype, shape
        self.known: Array | None = None  # The contents of a small constant.
        self.static = False  # True when it depends on nothing but constants and weights.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return dims.prod(self.shape)

    @property
    def byte_size(self) -> int:
        """For a value of fixed shape."""
        return self.g.fixed(self.numel) * self.dtype.numpy.itemsize

    @property
    def scalar(self) -> Any:
        """The Python number that a constant of one element holds, or None."""
        return self.known.item() if self.known is not None and self.known.size == 1 else None

    def to(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.g.emit("Cast", self, to=dtype)

    def reshape(self, *shape: Dim) -> Value:
        """Every size is spelled out: there is no -1, and 0 means zero."""
        return self.g.emit("Reshape", self, shape=shape)

    def expand(self, *shape: Dim) -> Value:
        return self.g.emit("Expand", self, shape=shape)

    def permute(self, *perm: int) -> Value:
        return self.g.emit("Transpose", self, perm=[axis % self.rank for axis in perm])

    def swap(self, a: int = -2, b: int = -1) -> Value:
        perm = list(range(self.rank))
        perm[a], perm[b] = perm[b], perm[a]
        return self.permute(*perm)

    def move(self, source: int, destination: int) -> Value:
        perm = list(range(self.rank))
        perm.insert(destination % self.rank, perm.pop(source))
        return self.permute(*perm)

    def unsqueeze(self, *axes: int) -> Value:
        rank = self.rank + len(axes)
        return self.g.emit("Unsqueeze", self, axes=sorted(axis % rank for axis in axes))

    def squeeze(self, *axes: int) -> Value:
        return self.g.emit("Squeeze", self, axes=sorted(axis % self.rank for axis in axes))

    def slice(self, axis: int, start: Dim = 0, end: Dim = dims.END, step: Dim = 1) -> Value:
        return self.g.emit("Slice", self, axes=[axis % self.rank], starts=[start], ends=[end], steps=[step])

    def select(self, axis: int, index: Dim) -> Value:
        place = self.g.tensor(index, DType.int64)
        return self.g.emit("Gather", self, place, axis=axis % self.rank)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __mod__, __matmul__ = _operator("Mod"), _operator("MatMul")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __neg__(self) -> Value:
        return self.g.emit("Neg", self)

    def __invert__(self) -> Value:
        return self.g.emit("Not", self)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True)
class Scope:
    """The main graph or one subgraph, while it is being built."""

    depth: int = 0
    open: bool = True
    # What was learnt inside and must be forgotten on leaving: (table, key, entry).
    learnt: list[tuple[dict[Any, Any], Any, Any]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # Kept for subgraphs only.


@dataclass(eq=False, slots=True)
class Node:
    op: str
    inputs: tuple[Value | None, ...]
    attrs: dict[str, Any]
    origin: Origin
    scope: Scope
    outputs: tuple[Value, ...] = ()
    # Values needed besides the inputs: where symbolic attributes are read, and what subgraphs use.
    implicit: tuple[Value, ...] = ()
    spelling: Any = None  # Set by a target: how it writes this node.
    serial: int = field(default_factory=serials.__next__)

    def needs(self) -> list[Value]:
        return [*filter(None, self.inputs), *self.implicit]

    def subgraphs(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]


class Graph:
    """The nodes of one scope that `outputs` depend on, in the order they were made."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value], scope: Scope) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        captured: dict[Value, None] = {}
        found: set[Node] = set()
        pending = list(outputs)
        while pending:
            value = pending.pop()
            if value.node.scope.depth < scope.depth:
                captured[value] = None
            elif value.node not in found:
                found.add(value.node)
                pending += value.node.needs()
        self.captured = tuple(captured)
        self.nodes = sorted((n for n in found if n.op != "Input"), key=lambda n: n.serial)

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs before the node that holds them."""
        for node in self.nodes:
            for subgraph in node.subgraphs():
                yield from subgraph.walk()
            yield node
