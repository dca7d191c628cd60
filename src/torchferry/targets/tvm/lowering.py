"""Expand a graph into the few primitives that the emitter has, mostly by the expansions for old opsets."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torchferry.errors import Blocker, ExportError, Unsupported
from torchferry.graph import DType, Graph, Node, Shape, Value, dims
from torchferry.graph.builder import LEAVES
from torchferry.graph.indices import merged
from torchferry.graph.ir import Type
from torchferry.graph.scans import positions
from torchferry.graph.shapes import RANDOM, RULES
from torchferry.graph.shapes.registry import shape_rule
from torchferry.graph.windows import Window, on_axis
from torchferry.optimize import Rewriter, folded_nodes
from torchferry.targets.onnx import expansions  # noqa: F401  (fills the table)
from torchferry.targets.onnx.lowerer import Lowerer
from torchferry.targets.onnx.schemas import OPSETS
from torchferry.targets.tvm.emitter import PRIMITIVES

# These compute nothing, so they take 16-bit floats as they are. Other operators run between casts to float32.
_MOVING = ("Reshape", "Transpose", "Expand", "Slice", "Concat", "Pad", "Gather", "GatherElements", "Where")
_ANY_DTYPE = (*_MOVING, "Squeeze", "Unsqueeze", "Flatten", "Identity", "Split", "Cast", "BitCast", "If", "Loop")
_MOST_PARTS = 16
_FEW_ROWS = 8  # Up to this many, as in a step of decoding, packing the other operand takes longer than the product.


@shape_rule("Convolve")
def convolve(x: Value, matrix: Value, *, kernel_shape: Shape, strides: Shape, dilations: Shape) -> Type:
    """Ours: Conv without padding or bias, whose weights are [group, tap and input channel, output channel]."""
    window = Window(kernel_shape, strides, [0] * 2 * len(strides), dilations)
    return Type(x.dtype, (x.shape[0], matrix.shape[0] * matrix.shape[2], *window.counts(x.shape[2:])))


@shape_rule("PackedMatMul")
def packed(a: Value, b: Value) -> Type:
    """Ours: MatMul that packs `b`, however few rows `a` has. Both have the same batch axes."""
    return Type(a.dtype, (*a.shape[:-1], b.shape[-1]))


@shape_rule("Depthwise")
def depthwise(x: Value, w: Value, **attrs: Any) -> Type:
    """Ours: Conv of each channel by itself, without bias, whose weights are [*taps, channel]."""
    return Type(x.dtype, (*x.shape[:2], *Window(w.shape[:-1], **attrs).counts(x.shape[2:])))


class _Lowerer(Lowerer):
    """It stands for the oldest opset, and a runtime that has no kernels."""

    def __init__(self) -> None:
        super().__init__(OPSETS[0], {}, fold_weights=True)
        self.loops_need_state = False

    def runs(self, op: str, dtype: DType) -> bool:
        return False

    def keep(self, node: Node) -> tuple[Value, ...]:
        outer, self.node = self.__dict__.get("node", node), node
        try:
            if (replacement := self._lowered(node)) is not None:
                return self.replace(node, replacement)
        except Unsupported as problem:  # No error yet: the node may turn out to be unused.
            node.spelling = problem
        finally:
            self.node = outer
        return Rewriter.keep(self, node)

    def _lowered(self, node: Node) -> Value | Sequence[Value] | None:
        op, inputs = node.op, node.inputs
        if op == "Missing":
            raise node.attrs["problem"]
        if op == "SplitToSequence":
            raise Unsupported("A compiled program cannot return a list of dynamic length.", "Return torch.cat of it.")
        if op in RANDOM:
            raise Unsupported("TVM's runtime has no random numbers.", "Draw them outside, and pass them as an input.")
        if op not in _ANY_DTYPE and any(x and x.dtype.wide is not x.dtype for x in inputs):
            wide = self.emit(op, *(x and x.to(x.dtype.wide) for x in inputs), **node.attrs, outputs=len(node.outputs))
            return [y.to(old.dtype) for y, old in zip(wide, node.outputs, strict=True)]
        if op in _FORMS and (found := _FORMS[op](self, *inputs, **node.attrs)) is not None:
            return found
        if op in PRIMITIVES and not (op == "Pad" and _needs_gathers(**node.attrs)):
            return None
        if (found := self._expanded(node)) is None:
            name = node.attrs["call"] if op == "Foreign" else op
            raise Unsupported(f"{name} has no form for TVM.", "Write this line with other operators.")
        return found


def lower(graph: Graph) -> tuple[Graph, set[Node]]:
    """Return the lowered graph and those of its nodes that are folded, or raise ExportError."""
    lowered = Rewriter.rebuild(_Lowerer(), graph)
    folded = folded_nodes(lowered)
    if stuck := [n for n in lowered.walk() if n.spelling and n not in folded and n.op not in LEAVES]:
        raise ExportError(Blocker(node.spelling.cause, node.spelling.remedy, node.origin) for node in stuck)
    return lowered, folded


def _needs_gathers(*, pads: Shape, mode: str = "constant", **_: Any) -> bool:
    return mode != "constant" or not all(map(dims.nonnegative, pads))


def _conv(g: Lowerer, x: Value, w: Value, b: Value | None = None, *, group: int, pads: Shape, **attrs: Any) -> Value:
    count, attrs["kernel_shape"] = x.rank - 2, w.shape[2:]
    if group > 1 and w.shape[:2] == (group, 1):
        y = g.Depthwise(x, w.squeeze(1).move(0, -1), pads=pads, strides=attrs["strides"], dilations=attrs["dilations"])
    else:
        matrix = w.move(1, -1).reshape(group, w.shape[0] // group, dims.prod(w.shape[1:])).swap()
        y = g.Convolve(g.Pad(x, pads=[0, 0, *pads[:count], 0, 0, *pads[count:]]), matrix, **attrs)
    return y + on_axis(b, y, 1) if b else y


def _matmul(g: Lowerer, a: Value, b: Value) -> Value | None:
    if a.rank == 1:
        return (a.unsqueeze(0) @ b).squeeze(-1 if b.rank == 1 else -2)
    if b.rank == 1:
        return (a @ b.unsqueeze(1)).squeeze(-1)
    if b.static or a.shape[:-2] != b.shape[:-2]:
        return None
    few, transposed = (
        dims.le(a.shape[-2], _FEW_ROWS),
        b.node.op == "Transpose" and b.node.attrs["perm"][-1] != b.rank - 1,
    )

    def unpacked() -> Value:
        if transposed:
            return g.ReduceSum(a.unsqueeze(-2) * b.swap().unsqueeze(-3), axes=[a.rank], keepdims=0)
        return g.ReduceSum(a.unsqueeze(-1) * b.unsqueeze(-3), axes=[a.rank - 1], keepdims=0)

    if few == 1:
        return unpacked()
    # Few rows matter only if the columns can then be many, as with a cache of keys.
    if few == 0 or not transposed or dims.symbols_of(b.shape[-1]) <= dims.symbols_of(a.shape[-2]):
        return None
    return g.branch(
        g.tensor(few, DType.bool), g.subgraph(lambda: [unpacked()]), g.subgraph(lambda: [g.PackedMatMul(a, b)])
    )[0]


def _gemm(
    g: Lowerer, a: Value, b: Value, c: Value | None = None, *, transA: int = 0, transB: int = 0, **factors: float
) -> Value:
    def scaled(x: Value, name: str) -> Value:
        return x if factors.get(name, 1) == 1 else x * factors[name]

    y = scaled((a.swap() if transA else a) @ (b.swap() if transB else b), "alpha")
    return y + scaled(c, "beta") if c else y


def _batch_norm(g: Lowerer, x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    factor = scale / g.Sqrt(variance + epsilon)
    return (x - on_axis(mean, x, 1)) * on_axis(factor, x, 1) + on_axis(bias, x, 1)


def _softmax(g: Lowerer, x: Value, *, axis: int) -> Value:
    shifted = x - g.ReduceMax(x, axes=[axis], keepdims=1)
    total = g.ReduceSum(g.Exp(shifted), axes=[axis], keepdims=1)
    return g.Exp(shifted) * (1 / total) if g.node.op == "Softmax" else shifted - g.Log(total)


def _arg_extreme(g: Lowerer, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    best = g.emit(f"Reduce{g.node.op[3:]}", x, axes=[axis], keepdims=1)
    places = g.Where(g.Equal(x, best) | g.IsNaN(x), positions(x, axis), -1 if select_last_index else x.shape[axis])
    return g.emit("ReduceMax" if select_last_index else "ReduceMin", places, axes=[axis], keepdims=keepdims)


def _places(mask: Value) -> Value:
    """Where a vector of bools is true. The other places are written to a spare slot."""
    g, ones = mask.g, mask.to(DType.int64)
    count = g.as_size(g.ReduceSum(ones, axes=[0], keepdims=0), 0)
    targets = g.Where(mask, g.CumSum(ones, axis=0) - 1, count)
    return g.ScatterElements(g.full([count + 1], 0, DType.int64), targets, g.arange(mask.numel), axis=0).slice(
        0, 0, count
    )


def _nonzero(g: Lowerer, x: Value) -> Value:
    flat = _places(merged(x).to(DType.bool)).unsqueeze(0)
    rows = [flat / dims.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)]
    return g.Concat(*rows, axis=0) if rows else flat.slice(0, 0, 0)


def _tile(g: Lowerer, x: Value, *, repeats: Shape) -> Value:
    pairs = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    return x.unsqueeze(*range(0, 2 * x.rank, 2)).expand(*pairs).reshape(*map(operator.mul, repeats, x.shape))


def _split(g: Lowerer, x: Value, *, axis: int, split: Shape) -> list[Value]:
    return [x.slice(axis, sum(split[:i]), sum(split[: i + 1])) for i in range(len(split))]


def _concat(g: Lowerer, *parts: Value, axis: int) -> Value | None:
    """The time that LLVM takes grows faster than a kernel's length, and equal groups share a kernel."""
    if len(parts) <= _MOST_PARTS:
        return None
    return g.Concat(
        *(g.Concat(*parts[i : i + _MOST_PARTS], axis=axis) for i in range(0, len(parts), _MOST_PARTS)), axis=axis
    )


def _power(g: Lowerer, a: Value, b: Value) -> Value | None:
    small = {2: lambda: a * a, 3: lambda: a * a * a}
    return small[b.scalar]() if b.scalar in small and b.rank <= a.rank else None


def _quantize(g: Lowerer, x: Value, scale: Value, zero: Value, *, axis: int = 0) -> Value:
    steps = g.Round(x / _per_channel(scale, x, axis)) + _per_channel(zero, x, axis).to(x.dtype)
    return g.Clip(steps, min=zero.dtype.lowest, max=zero.dtype.highest).to(zero.dtype)


def _dequantize(g: Lowerer, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 0) -> Value:
    steps = x.to(DType.int32) - _per_channel(zero, x, axis).to(DType.int32) if zero else x
    return steps.to(scale.dtype) * _per_channel(scale, x, axis)


def _per_channel(parameter: Value, x: Value, axis: int) -> Value:
    return on_axis(parameter, x, axis) if parameter.rank else parameter


def _integer_product(g: Lowerer, *operands: Value) -> Value:
    a, b, a_zero, b_zero = (x.to(DType.int32) for x in operands)
    return (a - a_zero) @ (b - b_zero)


def _reshape(g: Lowerer, x: Value, **attrs: Any) -> Value:
    """The node's own sizes will not do: it may be the first to state one, which is then read from its result."""
    return x.reshape(*RULES[g.node.op](x, **attrs).shape)


_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Squeeze", "Unsqueeze", "Flatten", "Identity"], _reshape),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["ArgMax", "ArgMin"], _arg_extreme),
    "BatchNormalization": _batch_norm,
    "Compress": lambda g, x, mask, axis: g.Gather(x, _places(mask), axis=axis),
    "Concat": _concat,
    "Conv": _conv,
    "DequantizeLinear": _dequantize,
    "Gemm": _gemm,
    "Holds": lambda g, value: g.tensor(value, DType.int64).to(DType.bool),
    "MatMul": _matmul,
    "MatMulInteger": _integer_product,
    "NonZero": _nonzero,
    "Pow": _power,
    "QuantizeLinear": _quantize,
    "Reciprocal": lambda g, x: 1 / x,
    "ReduceL1": lambda g, x, **how: g.ReduceSum(g.Abs(x), **how),
    "ReduceL2": lambda g, x, **how: g.Sqrt(g.ReduceSum(x * x, **how)),
    "ReduceMean": lambda g, x, **how: g.ReduceSum(x, **how) / dims.prod(x.shape[axis] for axis in how["axes"]),
    "ReduceSumSquare": lambda g, x, **how: g.ReduceSum(x * x, **how),
    "Relu": lambda g, x: g.Max(x, 0),
    "Shape": lambda g, x, start=0, end=None: g.tensor(list(x.shape[start:end]), DType.int64),
    "Sigmoid": lambda g, x: 1 / (g.Exp(-x) + 1),
    "Sign": lambda g, x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "Split": _split,
    "Tile": _tile,
}
