"""Reductions: sums, extremes, moments and norms."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.ops.registry import Axes, Axis, Fixed, Promoted, translates


def reduce(op: str, x: Value, axes: Axes | None, keepdim: bool = False) -> Value:
    axes = tuple(range(x.rank)) if axes is None else axes
    return x.g.emit(op, x, axes=axes, keepdims=int(keepdim)) if axes else x


def count_of(x: Value, axes: Axes | None) -> Dim:
    """How many elements go into each result."""
    return x.numel if axes is None else dims.prod(x.shape[axis] for axis in axes)


def count_true(mask: Value, axes: Axes | None, keepdim: bool = False) -> Value:
    return reduce("ReduceSum", mask.to(DType.int64), axes, keepdim)


@translates("sum")
def sum_(g: Builder, x: Promoted, axes: Axes | None = None, keepdim: bool = False) -> Value:
    return reduce("ReduceMax" if x.dtype is DType.bool else "ReduceSum", x, axes, keepdim)


@translates("prod")
def prod(g: Builder, x: Promoted, axes: Axes | None = None, keepdim: bool = False) -> Value:
    return reduce("ReduceMin" if x.dtype is DType.bool else "ReduceProd", x, axes, keepdim)


@translates("mean")
def mean(g: Builder, x: Promoted, axes: Axes | None = None, keepdim: bool = False) -> Value:
    count = count_of(x, axes)
    if dims.nonnegative(count - 1):
        return reduce("ReduceMean", x, axes, keepdim)
    # The mean of nothing is NaN, which ReduceMean does not promise.
    return (reduce("ReduceSum", wide(x), axes, keepdim) / count).to(x.dtype)


@translates("any", "all")
def any_or_all(g: Builder, x: Value, axes: Fixed = None, keepdim: bool = False, *, op: str) -> Value:
    if axes is not None:  # Unlike other reductions, these take an empty list to mean no axis.
        axes = tuple(sorted(axis % x.rank for axis in ([axes] if isinstance(axes, int) else axes) if x.rank))
    return reduce("ReduceMax" if op == "any" else "ReduceMin", x.to(DType.bool), axes, keepdim)


def _magnitude(x: Value, axes: Axes | None, keepdim: bool) -> Value:
    """A bound on the elements that is NaN just when one of them is, which ReduceMax and ReduceMin may pass over.

    ONNX Runtime runs these two nodes faster than ReduceL1.
    """
    return reduce("ReduceSum", x.g.Abs(x), axes, keepdim)


@translates("amax", "max.default")
def amax(g: Builder, x: Value, axes: Axes | None = None, keepdim: bool = False) -> Value:
    top = reduce("ReduceMax", x, axes, keepdim)
    return g.Max(top, -1 - _magnitude(x, axes, keepdim)) if x.dtype.is_float and x.rank else top


@translates("amin", "min.default")
def amin(g: Builder, x: Value, axes: Axes | None = None, keepdim: bool = False) -> Value:
    bottom = reduce("ReduceMin", x, axes, keepdim)
    return g.Min(bottom, _magnitude(x, axes, keepdim)) if x.dtype.is_float and x.rank else bottom


@translates("argmax", "argmin")
def arg_extreme(g: Builder, x: Value, axis: Axis | None, keepdim: bool = False, *, op: str) -> Value:
    if axis is None or not x.rank:
        return arg_extreme(g, x.reshape(x.numel), 0, op=op).reshape(*[1] * (x.rank * keepdim))
    if not x.dtype.is_float:
        return g.emit("ArgMax" if "max" in op else "ArgMin", x, axis=axis, keepdims=int(keepdim))
    # PyTorch finds the first NaN. So does TopK, where ArgMax passes over it.
    _, index = g.TopK(x if "max" in op else -x, K=1, axis=axis, outputs=2)
    return index if keepdim else index.squeeze(axis)


@translates("max.dim", "min.dim")
def extreme_with_index(g: Builder, x: Value, axis: Axis, keepdim: bool, *, op: str) -> tuple[Value, Value]:
    values = (amax if op == "max" else amin)(g, x, (axis,)[: x.rank], keepdim)
    return values, arg_extreme(g, x, axis, keepdim, op=op)


def moments(x: Value, axes: Axes | None, keepdim: bool = False, correction: Any = 0) -> tuple[Value, Value]:
    """The variance and the mean, in the wide dtype. Centring first keeps a large mean from cancelling the variance."""
    g, x, count = x.g, wide(x), count_of(x, axes)
    centre = mean(g, x, axes, keepdim=True)
    centred = x - centre
    if correction == 0:
        variance = mean(g, centred * centred, axes, keepdim)
    else:
        freedom = g.Max(g.tensor(count, x.dtype) - g.tensor(correction, x.dtype), 0)
        variance = reduce("ReduceSum", centred * centred, axes, keepdim) / freedom
    return variance, centre.reshape(*variance.shape)


@translates("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def variance(
    g: Builder, x: Value, axes: Axes, *, correction: Any = 1, keepdim: bool = False, op: str
) -> Value | tuple[Value, Value]:
    spread, centre = moments(x, axes, keepdim, correction)
    spread = g.Sqrt(spread) if op.startswith("std") else spread
    return (spread, centre) if op.endswith("mean") else spread


@translates("logsumexp")
def logsumexp(g: Builder, x: Promoted, axes: Axes, keepdim: bool = False) -> Value:
    return reduce("ReduceLogSumExp", x, axes, keepdim)


@translates("linalg_vector_norm", "norm")
def vector_norm(g: Builder, x: Promoted, p: float | None, axes: Axes | None = None, keepdim: bool = False) -> Value:
    p = 2 if p is None else p
    if p == 0:
        return count_true(x.to(DType.bool), axes, keepdim).to(x.dtype)
    if count_of(x, axes) == 1:  # PyTorch takes no powers here, which could overflow.
        return reduce("ReduceSum", g.Abs(x), axes, keepdim)
    if p in (1, 2):
        return reduce(f"ReduceL{p:.0f}", x, axes, keepdim)
    if math.isinf(p):
        return (amax if p > 0 else amin)(g, g.Abs(x), axes, keepdim)
    return g.Pow(reduce("ReduceSum", g.Pow(g.Abs(wide(x)), p), axes, keepdim), 1 / p).to(x.dtype)


def axes_except(x: Value, axis: int) -> Axes:
    return tuple(other for other in range(x.rank) if other != axis)


@translates("renorm")
def renorm(g: Builder, x: Value, p: float, axis: Axis, limit: float) -> Value:
    norm = vector_norm(g, wide(x), p, axes_except(x, axis), keepdim=True)
    return x * g.Where(norm > limit, limit / (norm + 1e-7), 1).to(x.dtype)
