"""Scans and searches that take a logarithmic number of steps, written with elementwise operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torchferry.graph import dims
from torchferry.graph.builder import Builder
from torchferry.graph.dims import Dim
from torchferry.graph.dtypes import DType
from torchferry.graph.indices import along, merged, resized
from torchferry.graph.ir import Value

Values: TypeAlias = Sequence[Value]


def positions(x: Value, axis: int) -> Value:
    """Each element's index along an axis, in a shape that broadcasts to `x`."""
    return along(x.g.arange(x.shape[axis]), axis, x.rank)


def doubling(g: Builder, limit: Dim, state: Values, step: Callable[..., Values]) -> Values:
    """Run `step(stride, *state)` for the strides 1, 2, 4, ... below `limit`.

    A fixed limit is unrolled, and the stride is an int. Otherwise this is a Loop, and the stride a Value.
    """
    if isinstance(limit, int):
        for power in range(max(limit - 1, 0).bit_length()):
            state = step(2**power, *state)
        return state
    end, first = g.tensor(limit), g.tensor(1, DType.int64)

    def body(_: Value, stride: Value, *carried: Value) -> Values:
        return [stride * 2 < end, stride * 2, *step(stride, *carried)]

    return g.loop(None, [first, *state], body, proceed=first < end)[1:]


def scan(combine: Callable[..., Values], *state: Value, axis: int) -> Values:
    """Running results of the associative `combine(*earlier, *later)`, over tensors of one shape."""
    first = state[0]
    g, size = first.g, first.shape[axis]

    def step(stride: int | Value, *xs: Value) -> Values:
        if isinstance(stride, int):
            joined = combine(*(x.slice(axis, 0, size - stride) for x in xs), *(x.slice(axis, stride) for x in xs))
            return [g.Concat(x.slice(axis, 0, stride), y, axis=axis) for x, y in zip(xs, joined, strict=True)]
        places = g.arange(size)
        back = g.Where(places < stride, places, places - stride)
        joined = combine(*(g.Gather(x, back, axis=axis) for x in xs), *xs)
        return [g.Where(positions(first, axis) < stride, x, y) for x, y in zip(xs, joined, strict=True)]

    return doubling(g, size, state, step)


def bisect(row: Value, queries: Value, goes_right: Callable[[Value, Value], Value]) -> Value:
    """Binary search along the last axis of `row`, which is a vector or has the other axes of `queries`.

    It reads the elements that PyTorch's search reads, so the two agree on unsorted rows too.
    """
    g, size = row.g, row.shape[-1]
    # A search that has ended may point just past the row. This gives it something to read.
    row = g.Concat(row, g.full((*row.shape[:-1], 1), 0, row.dtype), axis=row.rank - 1)

    def step(_: int | Value, low: Value, high: Value) -> Values:
        middle = (low + high) / 2
        probe = g.Gather(row, middle, axis=0) if row.rank == 1 else g.GatherElements(row, middle, axis=row.rank - 1)
        right = goes_right(probe, queries) & (low < high)
        return g.Where(right, middle + 1, low), g.Where(right, high, middle)

    ends = [g.full(queries.shape, end, DType.int64) for end in (0, size)]
    return doubling(g, size + 1, ends, step)[0]


def merge_last(x: Value, axes: Sequence[int]) -> Value:
    """Move these axes to the end, and make them one."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    return merged(x.permute(*others, *axes), len(others))


def neighbours(x: Value, axis: int, count: Dim | None = None) -> tuple[Value, Value]:
    """All elements but the last, and all but the first. `count` is their number, if there is a simpler form for it."""
    shape = resized(x.shape, axis, dims.maximum(x.shape[axis] - 1, 0) if count is None else count)
    return x.g.shaped(x.slice(axis, 0, -1), shape), x.g.shaped(x.slice(axis, 1), shape)


def prepend(x: Value, fill: float, axis: int) -> Value:
    """Put one more element at the start of an axis."""
    return x.g.Concat(x.g.full(resized(x.shape, axis, 1), fill, x.dtype), x, axis=axis)
