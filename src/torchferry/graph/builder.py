"""The builder: the only way that nodes are made.

It infers types, folds small constants and shares equal nodes as it emits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.errors import Origin, Unsupported
from torchferry.graph import dims
from torchferry.graph.dims import Dim, Expr, Symbol
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Array, Graph, Node, Scope, Type, Value, Weight, serials
from torchferry.graph.kernels import KERNELS, evaluate, run_kernel
from torchferry.graph.shapes import RANDOM, RULES

SMALL = 4096  # Constants up to this many elements are held by value, and folded at once.
LEAVES = ("Constant", "Weight")


class Source(NamedTuple):
    """Where a symbol is read at run time: `size` is an axis of `value`, or the value itself."""

    value: Value
    axis: int | None
    size: Dim


class Builder:
    """`g.Relu(x)` emits the operator of that name; `graph.shapes` defines each one.

    A number or Dim among the inputs takes the dtype of the other operands. A builder returns
    one Value, or a tuple when it is given `outputs=`.
    """

    def __init__(self) -> None:
        self.root = self.scope = Scope()
        self.origin = Origin()
        self.sources: dict[Symbol, Source] = {}
        self.ranges: dict[Value, tuple[float, float]] = {}  # Kept by `ranges.value_range`.
        self.fold_weights = True
        self._shared: dict[Any, Any] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in RULES:
            raise AttributeError(f"{op} has no shape rule")
        return functools.partial(self.emit, op)

    def emit(self, op: str, *operands: Any, outputs: int | None = None, **attributes: Any) -> Any:
        inputs = self._operands(op, operands)
        attrs = {
            name: tuple(attr) if isinstance(attr, list | range) else attr
            for name, attr in sorted(attributes.items())
            if attr is not None
        }
        inferred = RULES[op](*inputs, **attrs)
        if isinstance(inferred, Value):
            results: tuple[Value, ...] = (inferred,)
        else:
            types = [inferred] if isinstance(inferred, Type) else inferred
            results = self.add(op, inputs, attrs, types[: outputs or 1])
        return results if outputs else results[0]

    def _operands(self, op: str, operands: tuple[Any, ...]) -> tuple[Value | None, ...]:
        while operands and operands[-1] is None:
            operands = operands[:-1]
        if all(x is None or isinstance(x, Value) for x in operands):
            return operands
        peers = [x for x in operands[op == "Where" :] if isinstance(x, Value)]
        dtype = peers[0].dtype if peers else None
        return tuple(x if x is None or isinstance(x, Value) else self.tensor(x, dtype) for x in operands)

    def add(
        self, op: str, inputs: tuple[Value | None, ...], attrs: dict[str, Any], types: Sequence[Any]
    ) -> tuple[Value, ...]:
        """Add a node whose result types are known, or return what stands for it."""
        key = (op, inputs, tuple(attrs.items()), len(types))
        if shared := self._shared.get(key):
            return shared
        node = self._node(op, inputs, attrs, types, self.scope)
        results = self._folded(node) or self.finish(node)
        for result, stated in zip(results, node.outputs, strict=True):
            self._learn_sizes(result, stated.shape)
        if op not in RANDOM and not node.subgraphs():
            self.learn(self._shared, key, results)
        return results

    def finish(self, node: Node) -> tuple[Value, ...]:
        """What a new node's users get. A rewriting builder may put other values in its place."""
        if node.op == "AsSize":
            size = node.attrs["symbol"].expr
            self.learn(self.sources, node.attrs["symbol"], Source(node.outputs[0], None, size))
        return node.outputs

    def _node(
        self, op: str, inputs: tuple[Value | None, ...], attrs: dict[str, Any], types: Sequence[Any], scope: Scope
    ) -> Node:
        node = Node(op, inputs, attrs, self.origin, scope)
        if scope.depth:
            scope.nodes.append(node)
        implicit: list[Value] = []
        for attr in attrs.values():
            if isinstance(attr, Graph):
                implicit += attr.captured
            elif isinstance(attr, Expr | tuple):
                symbols = attr.symbols if isinstance(attr, Expr) else dims.symbols_of(*attr)
                implicit += (self.source(s).value for s in sorted(symbols, key=lambda s: s.serial))
        node.implicit = tuple(implicit)
        needs = node.needs()
        if not all(value.node.scope.open for value in needs):
            raise _escaped()
        static = op in KERNELS and not implicit and all(value.static for value in needs)
        node.outputs = tuple(
            Value(self, node, t.dtype, tuple(Symbol().expr if s is None else s for s in t.shape)) for t in types
        )
        for value in node.outputs:
            value.static = static and dims.is_static(value.shape)
        return node

    def _folded(self, node: Node) -> tuple[Value, ...] | None:
        if not node.outputs[0].static or any(x.known is None for x in node.needs()):
            return None
        if any(self.fixed(value.numel) > SMALL for value in node.outputs):
            return None
        try:
            arrays = run_kernel(node, [x.known for x in node.inputs if x])
        except IndexError:  # Only an error if the branch that holds it is taken.
            return None
        return tuple(map(self.constant, arrays))

    def learn(self, table: dict[Any, Any], key: Any, entry: Any) -> None:
        """Set an entry that lasts as long as the current scope."""
        table[key] = entry
        if self.scope.depth:
            self.scope.learnt.append((table, key, entry))

    def _learn_sizes(self, value: Value, shape: Sequence[Dim]) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, Expr) and not size.symbols <= self.sources.keys() and (form := dims.linear(size)):
                self.learn(self.sources, form[0], Source(value, axis, size))

    def source(self, symbol: Symbol) -> Source:
        if symbol not in self.sources:
            raise _escaped()
        return self.sources[symbol]

    def input(self, dtype: DType, shape: Sequence[Dim | None], name: str = "") -> Value:
        (value,) = self._node("Input", (), {"name": name}, [Type(dtype, shape)], self.scope).outputs
        self._learn_sizes(value, value.shape)
        return value

    def constant(self, array: Array) -> Value:
        dtype = DType.of(array.dtype)
        if array.size > SMALL:
            return self.weight(Weight("", lambda: array), dtype, array.shape)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self._node("Constant", (), {}, [Type(dtype, array.shape)], self.root).outputs
            (value,) = self._shared[key]
            value.known, value.static = array.copy(), True
        return self._shared[key][0]

    def weight(self, weight: Weight, dtype: DType, shape: Sequence[Dim]) -> Value:
        (value,) = self._node("Weight", (), {"weight": weight}, [Type(dtype, shape)], self.root).outputs
        value.static = not weight.overridable
        return value

    def tensor(self, data: Any, dtype: DType | None = None) -> Value:
        """A Value for a number, a Dim, a list of them, an array or a Value, cast to `dtype`."""
        if isinstance(data, Value):
            value = data
        elif isinstance(data, Expr):
            is_condition = dtype is DType.bool and dims.interval(data) == (0, 1)
            value = self.emit("Holds" if is_condition else "Sizes", value=data)
        elif isinstance(data, list | tuple) and dims.symbols_of(*data):
            value = self.emit("Sizes", value=tuple(data))
        else:
            with np.errstate(all="ignore"):
                array = np.asarray(data)
                return self.constant(array if dtype is None else array.astype(dtype.numpy))
        return value if dtype is None else value.to(dtype)

    def full(self, shape: Sequence[Dim], fill: Any, dtype: DType) -> Value:
        return self.tensor(fill, dtype).expand(*shape)

    def arange(self, count: Dim) -> Value:
        """The int64 values 0 to count - 1."""
        return self.emit("Iota", count=count)

    def as_size(self, value: Value, low: float = -math.inf, high: float = math.inf) -> Dim:
        """The Dim that an integer or bool tensor of one element holds at run time."""
        value = value.reshape()
        if value.scalar is not None:
            return int(value.scalar)
        if (
            value.node.op == "Cast"
            and value.dtype is not DType.bool
            and (source := value.node.needs()[0]).dtype is DType.bool
        ):
            value = source
        if value.node.op in ("Sizes", "Holds"):
            return value.node.attrs["value"]
        if value.dtype is DType.bool:
            low, high = 0, 1
        key = ("AsSize", value)
        if key not in self._shared:
            symbol = Symbol("", low, high)
            self.emit("AsSize", value.to(DType.int64), symbol=symbol)
            self.learn(self._shared, key, symbol.expr)
        return self._shared[key]

    def shaped(self, value: Value, shape: Sequence[Dim]) -> Value:
        """State sizes that the shape rule could not know. They must hold for every input."""
        if value.node.scope is self.scope and value.node.op != "Input" and not value.static:
            value.shape = tuple(shape)
            self._learn_sizes(value, shape)
        return value

    def foldable(self, *values: Value | None) -> bool:
        """Whether arithmetic on these values will be done when the file is written."""
        return all(x is None or x.known is not None or (x.static and self.fold_weights) for x in values)

    def contents(self, value: Value, most: int = 2**16) -> Array | None:
        """What a constant or a weight of up to `most` elements holds."""
        if value.known is not None or not self.foldable(value) or self.fixed(value.numel) > most:
            return value.known
        try:
            return evaluate(value)
        except IndexError:  # Only an error if the branch that holds it is taken.
            return None

    def missing(self, problem: Unsupported, inputs: Sequence[Value], types: Sequence[Any]) -> tuple[Value, ...]:
        """Stand-ins for results that have no translation. They block the export only if used."""
        attrs = {"problem": problem, "serial": next(serials)}  # Results of other types must not share a node.
        return self.add("Missing", tuple(inputs), attrs, types)

    def require(self, condition: Dim) -> None:
        """Note a condition without which PyTorch raises an error, so that proofs can use it."""
        if not self.scope.depth:
            dims.narrow(condition)

    def decide(self, condition: Dim) -> bool:
        """Branch on a condition. Capture follows the example, and answers for the other side."""
        if isinstance(condition, Expr):
            raise Unsupported(f"This needs {condition} to be fixed.", "Make that axis static.")
        return bool(condition)

    def fixed(self, size: Dim) -> int:
        """A size as an int, for what cannot be built otherwise. Refuses a dynamic size."""
        if isinstance(size, Expr):
            raise Unsupported(f"This needs the size {size} to be fixed.", "Make that axis static.")
        return size

    def enter(self, scope: Scope | None = None) -> Scope:
        """Start a subgraph, or go back into one. Returns the outer scope, to hand to `leave`."""
        outer, self.scope = self.scope, scope or Scope(self.scope.depth + 1)
        self.scope.open = True
        self.scope.learnt = [item for item in self.scope.learnt if item[1] not in item[0]]
        for table, key, entry in self.scope.learnt:
            table[key] = entry
        return outer

    def leave(self, outer: Scope) -> None:
        for table, key, _ in self.scope.learnt:
            table.pop(key, None)
        self.scope.open, self.scope = False, outer

    def absorb(self, inner: Scope) -> None:
        """Make a finished subgraph's nodes part of the current graph."""
        for node in inner.nodes:
            node.scope = self.scope
        if self.scope.depth:
            self.scope.nodes += inner.nodes
        for table, key, entry in inner.learnt:
            if key not in table:
                self.learn(table, key, entry)

    def subgraph(self, body: Callable[..., Sequence[Value]], *types: Any) -> Graph:
        """Build a graph from a function of its inputs. It may use the values around it."""
        outer = self.enter()
        try:
            inputs = [self.input(t.dtype, t.shape) for t in types]
            return Graph(inputs, body(*inputs), self.scope)
        finally:
            self.leave(outer)

    def visible(self, size: Dim) -> Dim | None:
        """The size itself, or None if it can be read only inside a subgraph that has ended."""
        return size if dims.symbols_of(size) <= self.sources.keys() else None

    def branch(self, condition: Value, if_true: Graph, if_false: Graph) -> tuple[Value, ...]:
        """An If over two subgraphs whose outputs agree in dtype and rank."""
        types = [
            Type(a.dtype, [self.visible(m) if m == n else None for m, n in zip(a.shape, b.shape, strict=True)])
            for a, b in zip(if_true.outputs, if_false.outputs, strict=True)
        ]
        return self.add("If", (condition,), {"else_branch": if_false, "then_branch": if_true}, types)

    def loop(
        self,
        count: Dim | None,
        state: Sequence[Value],
        step: Callable[..., Sequence[Value]],
        *,
        proceed: Value | None = None,
    ) -> tuple[Value, ...]:
        """Run `step(index, *state)` up to `count` times; `index` is an int64 scalar Value.

        `step` returns the next state, in the same shapes, and then any values to stack along a
        new first axis. With `proceed`, the condition for the first round, it returns the condition
        for the next round before those. The results are the last state and the stacks.
        """

        def body(index: Value, go: Value, *carried: Value) -> Sequence[Value]:
            results = step(index, *carried)
            return results if proceed else [go, *results]

        graph = self.subgraph(body, Type(DType.int64, ()), Type(DType.bool, ()), *state)
        rounds = None if proceed or count is None else dims.maximum(count, 0)
        stacks = [Type(x.dtype, [rounds, *map(self.visible, x.shape)]) for x in graph.outputs[1 + len(state) :]]
        limit = None if count is None else self.tensor(count, DType.int64)
        inputs = (limit, proceed or self.tensor(True), *state)
        return self.add("Loop", inputs, {"body": graph}, [*state, *stacks])


def _escaped() -> Unsupported:
    return Unsupported(
        "A value made inside a dynamic branch or loop is used outside it.",
        "Hand it on through a local variable or a return value.",
    )
