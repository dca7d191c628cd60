"""Running sums, products and extremes, and reductions over segments."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, DType, Value
from torchferry.graph.elementary import logaddexp, wide
from torchferry.graph.scans import Values, bisect, neighbours, positions, prepend, scan
from torchferry.ops.registry import Axis, Promoted, translates


@translates("cumsum", "cumprod")
def accumulate(g: Builder, x: Promoted, axis: Axis, *_: Any, op: str) -> Value:
    return g.emit("CumSum" if op == "cumsum" else "CumProd", x, axis=axis) if x.rank else x


@translates("cummax", "cummin")
def running_extreme(g: Builder, x: Value, axis: Axis, *, op: str) -> Values:
    def combine(a: Value, i: Value, b: Value, j: Value) -> Values:
        later = b >= a if op == "cummax" else b <= a
        later = later | g.IsNaN(b) if x.dtype.is_float else later
        return g.Where(later, b, a), g.Where(later, j, i)

    if not x.rank:
        return x, g.tensor(0)
    return scan(combine, x, positions(x, axis).expand(*x.shape), axis=axis)


@translates("logcumsumexp", "_logcumsumexp")
def logcumsumexp(g: Builder, x: Value, axis: Axis) -> Value:
    return scan(lambda a, b: [logaddexp(a, b)], wide(x), axis=axis)[0] if x.rank else x


# The operator that joins two elements, and the result for an empty segment.
_SEGMENT_REDUCTIONS = {
    "sum": ("Add", 0),
    "mean": ("Add", 0),
    "prod": ("Mul", 1),
    "max": ("Max", -math.inf),
    "min": ("Min", math.inf),
}


@translates("segment_reduce")
def segment_reduce(
    g: Builder,
    x: Value,
    how: str,
    *,
    lengths: Value | None = None,
    offsets: Value | None = None,
    axis: Axis = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Value:
    """A scan that starts again with each segment, read at each segment's end."""
    op, neutral = _SEGMENT_REDUCTIONS[{"amax": "max", "amin": "min"}.get(how, how)]
    if offsets is None:
        assert lengths
        offsets = prepend(g.CumSum(lengths.to(DType.int64), axis=axis), 0, axis)
    offsets, x = offsets.to(DType.int64), wide(x)

    def spread(y: Value) -> Value:
        return y.unsqueeze(*range(y.rank, x.rank))

    def combine(a: Value, i: Value, b: Value, j: Value) -> Values:
        return g.Where(g.Equal(i, j), g.emit(op, a, b), b), j

    segments = bisect(offsets, g.arange(x.shape[axis]).expand(*x.shape[: axis + 1]), lambda start, at: start <= at)
    running, _ = scan(combine, x, spread(segments).expand(*x.shape), axis=axis)
    starts, ends = map(spread, neighbours(offsets, axis))
    counts = ends - starts
    ends = (ends * (counts > 0).to(DType.int64)).expand(*ends.shape[: axis + 1], *x.shape[axis + 1 :])
    totals = g.GatherElements(prepend(running, neutral, axis), ends, axis=axis)
    if initial is not None:
        totals, counts = g.emit(op, totals, initial), g.Max(counts, 1)
    return totals / counts.to(x.dtype) if how == "mean" else totals
