"""Searches, distinct values and histograms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.indices import merged
from torchferry.graph.scans import Values, bisect, merge_last, prepend
from torchferry.ops.creation import linspace
from torchferry.ops.reductions import amax, amin, count_true, reduce
from torchferry.ops.registry import Axis, Compared, Fixed, translates
from torchferry.ops.sorting import run_starts, sort

_FEW = 64  # Up to this many, comparing with each is cheaper than searching.


def search(row: Value, queries: Value, right: bool) -> Value:
    """Where each query goes in a sorted row. A NaN goes last."""

    def goes_right(element: Value, query: Value) -> Value:
        return ~(element > query) if right else ~(element >= query)

    known = row.known
    if row.rank == 1 and known is not None and known.size <= _FEW and np.all(known[1:] >= known[:-1]):
        return count_true(goes_right(row, queries.unsqueeze(-1)), (queries.rank,))
    return bisect(row, queries, goes_right)


@translates("searchsorted")
def searchsorted(
    g: Builder,
    row: Compared,
    queries: Compared,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    row = g.GatherElements(row, sorter, axis=row.rank - 1) if sorter else row
    return search(row, queries, right or side == "right")


@translates("bucketize")
def bucketize(g: Builder, x: Compared, boundaries: Compared, *, out_int32: bool = False, right: bool = False) -> Value:
    return search(boundaries, x, right)


@translates("isin")
def isin(g: Builder, x: Compared, among: Compared, *, assume_unique: bool = False, invert: bool = False) -> Value:
    among = merged(among)
    if dims.nonnegative(_FEW - among.numel):
        found = reduce("ReduceMax", g.Equal(x.unsqueeze(-1), among), (x.rank,))
    else:
        among, _ = sort(g, among, 0)
        place = bisect(among, x, lambda element, query: element < query)
        # Past the end there is a filler, which must not count.
        found = g.Equal(g.Gather(g.Concat(among, g.full([1], 0, x.dtype), axis=0), place, axis=0), x)
        found &= place < among.numel
    return ~found if invert else found


def _runs(x: Value, axis: int, starts: Value, order: Value | None) -> Values:
    """Each run's first slice, each slice's run, and each run's length. `order` is the sort that `x` went through."""
    g, size = x.g, x.shape[axis]
    firsts = g.Compress(g.arange(size), starts, axis=0)
    ends = g.Concat(firsts, g.tensor([size]), axis=0).slice(0, 1)
    runs = g.CumSum(starts.to(DType.int64), axis=0) - 1
    inverse = g.ScatterElements(runs, order, runs, axis=0) if order else runs
    return g.Gather(x, firsts, axis=axis), inverse, ends - firsts


def _unique_elements(x: Value, with_inverse: bool, with_counts: bool, *, consecutive: bool) -> Values:
    g, flat = x.g, merged(x)
    flat, order = (flat, None) if consecutive else sort(g, flat, 0)
    values, inverse, counts = _runs(flat, 0, run_starts(flat, 0), order)
    nothing = g.full([0], 0, DType.int64)
    return values, inverse.reshape(*x.shape) if with_inverse else nothing, counts if with_counts else nothing


@translates("_unique", "_unique2")
def unique(g: Builder, x: Value, ordered: bool, with_inverse: bool, with_counts: bool = False, *, op: str) -> Values:
    return _unique_elements(x, with_inverse, with_counts, consecutive=False)[: 2 if op == "_unique" else 3]


@translates("unique_consecutive")
def unique_consecutive(g: Builder, x: Value, with_inverse: bool, with_counts: bool, axis: Axis | None) -> Values:
    if axis is None or not x.rank:
        return _unique_elements(x, with_inverse, with_counts, consecutive=True)
    return unique_slices(g, x, axis, op="unique_dim_consecutive")


@translates("unique_dim", "unique_dim_consecutive")
def unique_slices(g: Builder, x: Value, axis: Axis, *_: Any, op: str) -> Values:
    rows, order = merge_last(x, [other for other in range(x.rank) if other != axis]), None
    if op == "unique_dim":

        def by_column(step: Value, order: Value) -> Values:
            """Stable sorts from the last column to the first leave the rows in dictionary order."""
            column = g.Gather(rows, rows.shape[1] - 1 - step, axis=1)
            return [g.Gather(order, sort(g, g.Gather(column, order, axis=0), 0)[1], axis=0)]

        (order,) = g.loop(rows.shape[1], [g.arange(rows.shape[0])], by_column)
        x, rows = g.Gather(x, order, axis=axis), g.Gather(rows, order, axis=0)
    return _runs(x, axis, reduce("ReduceMax", run_starts(rows, 0), (1,)), order)


def _tally(bins: Value, weights: Value, count: Dim) -> Value:
    g = bins.g
    return g.ScatterElements(g.full([count], 0, weights.dtype), bins, weights, axis=0, reduction="add")


@translates("bincount")
def bincount(g: Builder, x: Value, weights: Value | None, least: Dim, *, result: DType) -> Value:
    x = x.to(DType.int64)
    needed = g.as_size(amax(g, prepend(x, -1, 0)) + 1, 0)
    weights = weights.to(result) if weights else g.full(x.shape, 1, result)
    return _tally(x, weights, dims.maximum(needed, least))


def _outer_edges(x: Value, limits: Sequence[float] | None, margin: float) -> Values:
    """The limits, or else the extremes. A range of no width gets the margin on both sides."""
    g = x.g
    if limits:
        low, high = (g.tensor(limit, x.dtype) for limit in limits)
    else:
        empty = g.tensor(dims.eq(x.numel, 0), DType.bool)
        low, high = g.Where(empty, 0, amin(g, x)), g.Where(empty, 1, amax(g, x))
    widening = g.Equal(low, high).to(x.dtype) * margin
    return low - widening, high + widening


@translates("histc")
def histc(g: Builder, x: Value, bins: int, low: float, high: float) -> Value:
    x, first, last = map(wide, (merged(x), *_outer_edges(x, None if low == high else (low, high), 1)))
    inside = (x >= first) & (x <= last)
    place = g.Where(inside, (x - first) * bins / (last - first), 0).to(DType.int64)
    return _tally(g.Min(place, bins - 1), inside.to(DType.int64), bins)


def _even_edges(x: Value, bins: int, limits: Sequence[float] | None) -> Value:
    low, high = _outer_edges(x, limits, 0.5)
    return linspace(x.g, low, high, bins + 1, result=x.dtype)


def _histogram(columns: Values, edges: Values, weight: Value | None, density: bool) -> Value:
    g, dtype = edges[0].g, edges[0].dtype
    shape = [row.shape[0] - 1 for row in edges]
    place, inside, volume = g.tensor(0), g.tensor(True), g.tensor(1, dtype)
    for x, row, bins in zip(columns, edges, shape, strict=True):
        inside &= (x >= row.select(0, 0)) & (x <= row.select(0, bins))
        place = place * bins + search(row.slice(0, 1, bins), x, right=True)
        volume = volume.unsqueeze(-1) * (row.slice(0, 1) - row.slice(0, 0, bins))
    weights = g.Where(inside, merged(weight), 0) if weight else inside.to(DType.int64)
    totals = _tally(place, weights, dims.prod(shape)).to(dtype).reshape(*shape)
    return totals / reduce("ReduceSum", totals, None) / volume if density else totals


@translates("histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors")
def histogram(
    g: Builder,
    x: Value,
    bins: Fixed,
    *,
    range: Sequence[float] | None = None,
    weight: Value | None = None,
    density: bool = False,
    op: str,
) -> Value | Values:
    """Each axis of the histogram has a number of bins, or their edges."""
    single = op == "histogram"
    axes = [(merged(x), bins)] if single else [(merged(x.select(-1, i)), spec) for i, spec in enumerate(bins)]
    edges = [
        spec if isinstance(spec, Value) else _even_edges(column, spec, range and range[2 * i : 2 * i + 2])
        for i, (column, spec) in enumerate(axes)
    ]
    if op.endswith("edges"):
        return edges
    counts = _histogram([column for column, _ in axes], edges, weight, density)
    return (counts, *edges) if single else counts
