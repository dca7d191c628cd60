"""Reductions, scans and sorting at old opsets, and in dtypes that ONNX Runtime lacks or rounds."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Dim, DType, Value, dims
from torchferry.graph.ranges import value_range
from torchferry.graph.scans import Values, merge_last, positions, prepend, scan
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands


@expands("Softmax", "LogSoftmax", below=13)
def softmax_on_last_axis(g: Lowerer, x: Value, *, axis: int) -> Value | None:
    """Before opset 13 these work on all axes from `axis` on."""
    last = x.rank - 1
    return None if axis == last else g.emit(g.node.op, x.swap(axis, last), axis=last).swap(axis, last)


@expands("ReduceMax", "ReduceMin")
def any_or_all(g: Lowerer, x: Value, **attrs: Any) -> Value | None:
    """Where ONNX Runtime takes bools at all, it fails on an empty axis."""
    return g.emit(g.node.op, x.to(DType.int32), **attrs) > 0 if x.dtype is DType.bool else None


def _is_narrow(x: Value) -> bool:
    """Whether an integer tensor's elements fit 32 bits, whatever its dtype."""
    return max(map(abs, value_range(x))) <= 2**32


@expands("ReduceSum", "ReduceProd")
def exact_integers(g: Lowerer, x: Value, *, axes: tuple[int, ...], keepdims: int) -> Value | None:
    """ONNX Runtime reduces integers in float64, which rounds, and saturates where PyTorch wraps around."""
    adding, shape = g.node.op == "ReduceSum", g.node.outputs[0].shape
    if not x.dtype.is_integer or (
        adding and (x.dtype.numpy.itemsize < 4 or (x.dtype is DType.int64 and _is_narrow(x)))
    ):
        return None
    x = merge_last(x, axes)
    last = x.rank - 1
    if adding and g.opset < 11:
        return (x @ g.full((x.shape[-1], 1), 1, x.dtype)).reshape(*shape)
    if not dims.nonnegative(x.shape[-1] - 1):
        x = prepend(x, 0 if adding else 1, last)
    return g.emit("CumSum" if adding else "CumProd", x, axis=last).slice(last, -1).reshape(*shape)


@emulates("ReduceLogSumExp")
def log_sum_exp(g: Lowerer, x: Value, *, axes: tuple[int, ...], keepdims: int) -> Value:
    top = g.ReduceMax(x, axes=axes, keepdims=1)
    top = g.Where(g.IsInf(top), 0, top)
    y = g.Log(g.ReduceSum(g.Exp(x - top), axes=axes, keepdims=1)) + top
    return y if keepdims else y.squeeze(*axes)


@emulates("CumSum")
def running_sum(g: Lowerer, x: Value, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Value:
    if reverse:
        backwards = g.CumSum(x.slice(axis, -1, -dims.END, -1), axis=axis, exclusive=exclusive)
        return backwards.slice(axis, -1, -dims.END, -1)
    if exclusive:
        x = prepend(x, 0, axis).slice(axis, 0, x.shape[axis])
    return scan(lambda a, b: [a + b], x.to(x.dtype.wide), axis=axis)[0].to(x.dtype)


@emulates("CumProd")
def running_product(g: Lowerer, x: Value, *, axis: int) -> Value:
    """A product of later elements may overflow though no running product does, so floats work in float64."""
    wide = DType.float64 if x.dtype.is_float else DType.int64
    return scan(lambda a, b: [a * b], x.to(wide), axis=axis)[0].to(x.dtype)


@expands("TopK", below=11)
def old_top_k(g: Lowerer, x: Value, *, K: Dim, axis: int, largest: int = 1, **_: Any) -> Values | None:
    """These opsets find only the largest, of floats. Opset 9 also needs a fixed K."""
    if x.dtype.is_float and largest and (g.opset == 10 or isinstance(K, int)):
        return None
    first, *others = _keys(g, x, largest)
    order = _descending(g, first, axis, x.shape[axis] if others else K)
    for key in others:
        order = g.GatherElements(order, _descending(g, g.GatherElements(key, order, axis=axis), axis, K), axis=axis)
    return g.GatherElements(x, order, axis=axis), order


def _keys(g: Lowerer, x: Value, largest: int) -> list[Value]:
    """Floats whose descending order is the wanted one. Of two keys, the second counts first."""
    if x.dtype.is_float:
        return [x] if largest else [-x, (~g.IsNaN(x)).to(DType.float32)]
    keys = [x.to(DType.float32 if x.dtype.numpy.itemsize < 4 else DType.float64)]
    if x.dtype is DType.int64 and not _is_narrow(x):
        high = x / 2**32
        keys = [(x - high * 2**32).to(DType.float64), high.to(DType.float64)]
    return keys if largest else [-key for key in keys]


def _descending(g: Lowerer, key: Value, axis: int, count: Dim) -> Value:
    """The indices of the `count` largest."""
    size = key.shape[axis]
    if g.opset >= 10 or isinstance(count, int):
        return g.TopK(key, K=count, axis=axis, outputs=2)[1]
    if isinstance(size, int):
        return _descending(g, key, axis, size).slice(axis, 0, count)
    # With no fixed number to give TopK, count the elements that precede each. That takes quadratic memory.
    own, other = key.unsqueeze(axis), key.unsqueeze(axis + 1)
    above = (other > own) | (g.IsNaN(other) & ~g.IsNaN(own))
    before = above | (~above.swap(axis, axis + 1) & (positions(other, axis) < positions(own, axis + 1)))
    ranks = g.ReduceSum(before.to(DType.int64), axes=[axis], keepdims=0)
    return g.ScatterElements(ranks, ranks, positions(key, axis).expand(*key.shape), axis=axis).slice(axis, 0, count)
