"""Reading at indices and masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchferry.graph import Builder, Dim, DType, Shape, Value, dims
from torchferry.graph.indices import (
    at_least_1d,
    cropped,
    flat_index,
    merged,
    progression,
    resized,
    signed,
)
from torchferry.graph.kernels import evaluate
from torchferry.graph.ranges import is_nonnegative
from torchferry.ops.registry import Axis, translates
from torchferry.ops.views import is_wild

Indices = Sequence[Value | None]


def is_mask(index: Value) -> bool:
    return index.dtype in (DType.bool, DType.uint8)


def coordinates(x: Value) -> Value:
    """Where a tensor is not zero, one row for each axis. For a stored tensor their number is fixed."""
    x = at_least_1d(x)
    return x.g.constant(np.stack(np.nonzero(evaluate(x)))) if x.static else x.g.NonZero(x)


def true_places(mask: Value) -> Value:
    """The same, as indices into the flattened tensor."""
    return coordinates(merged(mask)).squeeze(0)


class Selection(NamedTuple):
    """Advanced indexing, brought to one form: integer indices for neighbouring axes of `x`, from `axis` on."""

    x: Value
    axis: int
    indices: list[Value]
    perm: list[int]  # How the axes were moved, after those under each mask were merged.

    @staticmethod
    def of(x: Value, indices: Indices) -> Selection:
        given = {}
        for axis, index in enumerate(indices):
            if index and is_mask(index):
                x, index = merged(x, axis, axis + index.rank), true_places(index)
            if index:
                given[axis] = index.to(DType.int64)
        axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
        place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        perm = [*others[:place], *axes, *others[place:]]
        return Selection(x.permute(*perm), place, list(given.values()), perm)

    @property
    def end(self) -> int:
        return self.axis + len(self.indices)

    @property
    def index_shape(self) -> Shape:
        return dims.broadcast_shapes(*(index.shape for index in self.indices))

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[: self.axis], *self.index_shape, *self.x.shape[self.end :])

    def signed(self) -> list[Value]:
        return list(map(signed, self.indices, self.x.shape[self.axis :]))

    def flat(self) -> tuple[Value, Value]:
        """`x` with the indexed axes merged, and the index into that axis."""
        indices = self.signed()
        index = flat_index(indices, self.x.shape[self.axis : self.end]) if len(indices) > 1 else indices[0]
        return merged(self.x, self.axis, self.end), index

    def as_slices(self) -> Value | None:
        """The result without a gather, if each index counts up along an axis of its own."""
        x, cuts = self.x, []
        for axis, index in enumerate(self.indices, self.axis):
            varying = [place - index.rank for place, size in enumerate(index.shape) if size != 1]
            first, step = progression(index) or (-1, 0)
            if len(varying) > 1 or not (dims.nonnegative(first) and dims.nonnegative(step - 1)):
                return None
            # A slice does not fail past the end. One index is one Gather anyway, which does.
            if len(self.indices) == 1 and not dims.nonnegative(x.shape[axis] - 1 - first - (index.numel - 1) * step):
                return None
            cuts.append((varying[0] if varying else axis, axis, first, index.numel, step))
        if len({cut[0] for cut in cuts}) < len(cuts):
            return None
        for _, axis, first, count, step in cuts:
            x = x if (first, count, step) == (0, x.shape[axis], 1) else x.slice(axis, first, first + count * step, step)
        long = iter(cut[1] for cut in sorted(cuts) if cut[0] < 0)
        order = [next(long) if place < 0 else axis for place, axis, *_ in cuts]
        return x.permute(*range(self.axis), *order, *range(self.end, x.rank)).reshape(*self.shape)


@translates("index.Tensor", "_unsafe_index")
def index(g: Builder, x: Value, indices: Indices) -> Value:
    if not any(indices):
        return x
    chosen = Selection.of(x, indices)
    if sliced := chosen.as_slices():
        return sliced
    if chosen.axis == 0 and len(chosen.indices) > 1 and not all(index.static for index in chosen.indices):
        columns = [index.expand(*chosen.index_shape).unsqueeze(-1) for index in chosen.signed()]
        return g.GatherND(chosen.x, g.Concat(*columns, axis=len(chosen.index_shape)))
    return g.Gather(*chosen.flat(), axis=chosen.axis)


@translates("index_select")
def index_select(g: Builder, x: Value, axis: Axis, index: Value) -> Value:
    return g.Gather(x, merged(index), axis=axis) if x.rank else x


@translates("gather")
def gather(g: Builder, x: Value, axis: Axis, index: Value, *, sparse_grad: bool = False) -> Value:
    if index.numel == 0:  # Its rank may be any.
        return g.full(index.shape, 0, x.dtype)
    return g.GatherElements(at_least_1d(x), at_least_1d(index), axis=axis).reshape(*index.shape)


@translates("take")
def take(g: Builder, x: Value, index: Value) -> Value:
    return g.Gather(merged(x), signed(index, x.numel), axis=0)


@translates("take_along_dim")
def take_along_dim(g: Builder, x: Value, index: Value, axis: Axis | None) -> Value:
    if axis is None:
        return take(g, x, merged(index))
    if not x.rank:
        return x
    shape = dims.broadcast_shapes(resized(x.shape, axis, 1), index.shape)
    index = index if is_nonnegative(index) else index % dims.maximum(x.shape[axis], 1)
    return gather(g, x.expand(*resized(shape, axis, x.shape[axis])), axis, index.expand(*shape))


@translates("masked_select")
def masked_select(g: Builder, x: Value, mask: Value) -> Value:
    shape = dims.broadcast_shapes(x.shape, mask.shape)
    return g.Gather(merged(x.expand(*shape)), true_places(mask.expand(*shape)), axis=0)


@translates("nonzero", "argwhere")
def nonzero(g: Builder, x: Value) -> Value:
    return coordinates(x).swap().slice(1, 0, x.rank)


@translates("nonzero_numpy", "where.default")
def nonzero_per_axis(g: Builder, x: Value) -> list[Value]:
    rows = coordinates(x)
    return [rows.select(0, axis) for axis in range(x.rank)] if x.rank > 1 else [rows.squeeze(0)]


@translates("nonzero_static")
def nonzero_static(g: Builder, x: Value, *, size: Dim, fill_value: int = -1) -> Value:
    return cropped(g.Concat(nonzero(g, x), g.full([size, x.rank], fill_value, DType.int64), axis=0), 0, size)


@translates("one_hot")
def one_hot(g: Builder, x: Value, classes: Dim) -> Value:
    if g.decide(is_wild(classes)):
        classes = g.as_size(g.ReduceMax(merged(x), axes=[0], keepdims=0), 0, math.inf) + 1
    return g.Equal(x.unsqueeze(-1), g.arange(classes))


@translates("repeat_interleave.Tensor")
def repeated_places(g: Builder, counts: Value, *, output_size: Dim | None = None) -> Value:
    """Each index of `counts`, as often as it says there."""
    if counts.static:
        return g.constant(np.repeat(np.arange(g.fixed(counts.numel)), evaluate(counts)))
    counts = counts.to(DType.int64)
    total = g.as_size(g.ReduceSum(counts, axes=[0], keepdims=0), 0, math.inf) if output_size is None else output_size
    # Mark where each run starts; the number of marks so far then says which run a place is in.
    runs = true_places(counts)
    starts = g.Gather(g.CumSum(counts, axis=0) - counts, runs, axis=0)
    marks = g.ScatterElements(g.full([total], 0, DType.int64), starts, g.full(runs.shape, 1, DType.int64), axis=0)
    return g.Gather(runs, g.CumSum(marks, axis=0) - 1, axis=0)


@translates("repeat_interleave.self_int", "repeat_interleave.self_Tensor")
def repeat_interleave(g: Builder, x: Value, counts: Any, axis: Axis | None, *, output_size: Dim | None = None) -> Value:
    x, axis = (merged(x), 0) if axis is None else (at_least_1d(x), axis)
    if isinstance(counts, Value) and counts.numel != 1:
        return g.Gather(x, repeated_places(g, counts.expand(x.shape[axis]), output_size=output_size), axis=axis)
    count = g.as_size(counts, 0, math.inf) if isinstance(counts, Value) else counts
    copies = x.unsqueeze(axis + 1)
    return merged(copies.expand(*resized(copies.shape, axis + 1, count)), axis, axis + 2)
