"""Sorting, and the statistics that are read from sorted values. Every sort is stable and puts NaN highest."""

from __future__ import annotations

from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Dim, Value, dims
from torchferry.graph.scans import Values, neighbours, positions, prepend, scan
from torchferry.ops.reductions import count_true
from torchferry.ops.registry import Axis, translates


@translates("topk")
def topk(g: Builder, x: Value, k: Dim, axis: Axis, largest: bool = True, *_: Any) -> Values:
    if not x.rank:
        return x, g.tensor(0)
    return g.TopK(x, K=k, axis=axis, largest=None if largest else 0, outputs=2)


@translates("sort.default")
def sort(g: Builder, x: Value, axis: Axis, descending: bool = False) -> Values:
    return topk(g, x, x.shape[axis] if x.rank else 1, axis, descending)


@translates("sort.stable")
def stable_sort(g: Builder, x: Value, *, stable: bool = True, dim: int = -1, descending: bool = False) -> Values:
    return sort(g, x, dim % max(x.rank, 1), descending)


def _read(ordered: Values, place: Value, axis: int, keepdim: bool) -> Values:
    """`place` has size 1 along the axis."""
    found = [place.g.GatherElements(x, place, axis=axis) for x in ordered]
    return found if keepdim else [x.squeeze(axis) for x in found]


@translates("kthvalue")
def kthvalue(g: Builder, x: Value, k: Dim, axis: Axis, keepdim: bool) -> Values:
    least = topk(g, x, k, axis, largest=False)
    return [y.select(axis, k - 1).unsqueeze(*[axis] * keepdim) for y in least] if x.rank else least


@translates("median.dim", "nanmedian.dim")
def median(g: Builder, x: Value, axis: Axis, keepdim: bool, *, op: str) -> Values:
    size = x.shape[axis] if x.rank else 1
    middle = dims.maximum(size - 1, 0) // 2
    if not x.rank or not x.dtype.is_float:
        return kthvalue(g, x, middle + 1, axis, keepdim)
    numbers = count_true(~g.IsNaN(x), (axis,), keepdim=True)
    # The median is the first NaN if there is one, which follows the numbers. With no numbers, both places are 0.
    place = g.Where(numbers < size, numbers, middle) if op == "median" else (numbers - 1) / 2
    return _read(sort(g, x, axis), place, axis, keepdim)


@translates("median.default", "nanmedian.default")
def whole_median(g: Builder, x: Value, *, op: str) -> Value:
    x = x.reshape(x.numel)
    if not dims.nonnegative(x.numel - 1):
        nothing = g.full([dims.eq(x.numel, 0)], float("nan") if x.dtype.is_float else x.dtype.lowest, x.dtype)
        x = g.Concat(x, nothing, axis=0)
    return median(g, x, 0, False, op=op)[0]


def run_starts(x: Value, axis: int) -> Value:
    """Where an element differs from the one before it. Each NaN differs."""
    g, size = x.g, x.shape[axis]
    changes = ~g.Equal(*neighbours(x, axis))
    return g.shaped(prepend(changes, True, axis).slice(axis, 0, size), x.shape)


_STABLE_UP_TO = 16  # On this few elements, the sort inside PyTorch's mode keeps equal ones in order.


@translates("mode")
def mode(g: Builder, x: Value, axis: Axis, keepdim: bool) -> Values:
    """The least of the most frequent values, at its last index."""
    ordered = sort(g, x, axis)
    if not x.rank:
        return ordered
    places = positions(x, axis)
    (starts,) = scan(lambda a, b: [g.Max(a, b)], g.Where(run_starts(ordered[0], axis), places, 0), axis=axis)
    values, index = _read(ordered, g.ArgMax(places - starts, axis=axis, keepdims=1), axis, keepdim)
    if not dims.nonnegative(_STABLE_UP_TO - x.shape[axis]):
        cause = f"With over {_STABLE_UP_TO} elements, PyTorch gives the index of any one of the mode's copies."
        remedy = "Use only the values, and find an index with (x == values).int().argmax()."
        (index,) = g.missing(Unsupported(cause, remedy), [index], [index])
    return values, index
