"""Layout operators at old opsets."""

from __future__ import annotations

import itertools

from torchferry.graph import Dim, DType, Shape, Value, dims
from torchferry.graph.indices import resized, without_edges
from torchferry.graph.shapes.layout import slice_bounds
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands


@expands("Slice", below=10)
def slice_by_gather(
    g: Lowerer, x: Value, *, axes: tuple[int, ...], starts: Shape, ends: Shape, steps: Shape
) -> Value | None:
    if set(steps) == {1} and dims.is_static(starts + ends):
        return None
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, count = slice_bounds(x.shape[axis], start, end, step)
        x = g.Gather(x, g.arange(count) * step + first, axis=axis)
    return x


@expands("Split", below=13)
def split_at_dynamic_sizes(g: Lowerer, x: Value, *, axis: int, split: Shape) -> list[Value] | None:
    if dims.is_static(split):
        return None
    return [x.slice(axis, *ends) for ends in itertools.pairwise(itertools.accumulate(split, initial=0))]


@expands("Pad")
def pad_by_concat(
    g: Lowerer, x: Value, *, pads: Shape, mode: str = "constant", constant_value: float = 0
) -> Value | None:
    # Before opset 11 the fill is a float32 attribute.
    as_attributes = dims.is_static(pads) and not (constant_value and x.dtype is DType.float64)
    if g.runs("Pad", x.dtype) and (g.opset >= 11 or as_attributes):
        return None
    x = without_edges(x, pads)
    for axis, size in enumerate(x.shape):
        before, after = (dims.maximum(amount, 0) for amount in (pads[axis], pads[axis + x.rank]))
        if mode == "constant":
            ends = [resized(x.shape, axis, amount) for amount in (before, after)]
            start, end = ([g.full(shape, constant_value, x.dtype)] if shape[axis] != 0 else [] for shape in ends)
            x = g.Concat(*start, x, *end, axis=axis)
        elif (before, after) != (0, 0):
            places, last = g.arange(before + size + after) - before, size - 1
            inside = g.Min(g.Max(places, 0), last) if mode == "edge" else last - g.Abs(last - g.Abs(places))
            x = g.Gather(x, inside, axis=axis)
    return x


@emulates("Range")
def range_by_counting(g: Lowerer, start: Value, limit: Value, delta: Value) -> Value:
    steps = g.Ceil((limit - start).to(DType.float64) / delta.to(DType.float64)).to(DType.int64)
    return g.arange(dims.maximum(g.as_size(steps), 0)).to(start.dtype) * delta + start


@emulates("Trilu")
def trilu(g: Lowerer, x: Value, *, upper: int, k: Dim = 0) -> Value:
    diagonal, columns = g.arange(x.shape[-2]).unsqueeze(1) + k, g.arange(x.shape[-1])
    kept = columns >= diagonal if upper else columns <= diagonal
    return kept & x if x.dtype is DType.bool else g.Where(kept, x, 0)
