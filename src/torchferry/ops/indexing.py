"""Reading and writing at indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, DType, Value, dims
from torchferry.ops.registry import Axis, Promoted, translates


@translates("embedding")
def embedding(g: Builder, table: Value, index: Value, *_: Any) -> Value:
    return g.Gather(table, index, axis=0)


@translates("index_select")
def index_select(g: Builder, x: Value, axis: Axis, index: Value) -> Value:
    return g.Gather(x, index.reshape(index.numel), axis=axis) if x.rank else x


@translates("gather")
def gather(g: Builder, x: Value, axis: Axis, index: Value) -> Value:
    return g.GatherElements(x, index, axis=axis)


@translates("index.Tensor")
def index(g: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {axis: i.to(DType.int64) for axis, i in enumerate(indices) if i}
    if any(i and i.dtype in (DType.bool, DType.uint8) for i in indices):
        return NotImplemented
    axes = list(given)
    if len(axes) == 1:
        return g.Gather(x, given[axes[0]], axis=axes[0])
    flat: Any = 0
    for axis, i in given.items():
        flat = flat * x.shape[axis] + g.Where(i < 0, i + x.shape[axis], i)
    others = [axis for axis in range(x.rank) if axis not in given]
    place = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    x = x.permute(*others[:place], *axes, *others[place:])
    merged = dims.prod(x.shape[place : place + len(axes)])
    return g.Gather(x.reshape(*x.shape[:place], merged, *x.shape[place + len(axes) :]), flat, axis=place)


@translates("index_fill")
def index_fill(g: Builder, x: Value, axis: Axis, index: Value, fill: Promoted) -> Value:
    size = x.shape[axis] if x.rank else 1
    index = index.reshape(index.numel)
    index = g.Where(index < 0, index + size, index)
    hits = g.ReduceSum(g.Equal(index.unsqueeze(1), g.arange(size)).to(DType.int64), axes=[0], keepdims=0)
    return g.Where((hits > 0).reshape(*[size, *[1] * x.rank][: x.rank - axis]), fill, x)
