"""Resizing, warping and the operators of detection models, as gathers and loops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from torchferry.graph import Dim, DType, Shape, Value, dims
from torchferry.graph.filters import Stretch, blend, clamped, neighbours
from torchferry.graph.regions import for_each, pool_regions
from torchferry.graph.shapes.spatial import filter_window
from torchferry.graph.windows import weigh_patches, within
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands


@expands("Resize")
def resize(
    g: Lowerer, x: Value, *, mode: str, scales: Sequence[float] = (), antialias: int = 0, **attrs: Any
) -> Value | None:
    """Until opset 11 there are only scales, and one way to place the samples."""
    placing, shape, dtype = attrs.get("coordinate_transformation_mode"), g.node.outputs[0].shape, x.dtype
    if not placing or (g.opset >= (18 if antialias else 11) and g.has_kernel):
        return None
    old_op = "Upsample" if g.opset == 9 else "Resize"
    if g.opset < 11 and placing == "asymmetric" and min(scales, default=0) >= 1 and g.runs(old_op, dtype.wide):
        return g.emit(old_op, x, mode=mode, scales=scales)
    for axis in reversed(range(2, x.rank)):
        old, new, scale = x.shape[axis], shape[axis], scales[axis] if scales else None
        if old == new:
            continue
        if mode == "nearest":
            divisor = scale or g.tensor(new, DType.float32) / old
            position = (g.arange(new).to(DType.float32) + (0.5 if placing == "half_pixel" else 0)) / divisor
            x = g.Gather(x, g.Min(position, old - 1).to(DType.int64), axis=axis)
        else:
            corners = placing == "align_corners"
            stretch = Stretch(old, new, None if corners else scale, corners)
            x = blend(x.to(dtype.wide), axis, *stretch.taps(stretch.step(g, dtype.wide), mode, bool(antialias)))
    return x.to(dtype)


def _pixels(x: Value) -> Value:
    """A row of channels for each pixel of each image, and last a row of zeros."""
    rows = x.to(x.dtype.wide).move(1, -1).reshape(x.shape[0] * dims.prod(x.shape[2:]), x.shape[1])
    return x.g.Pad(rows, pads=(0, 0, 1, 0))


def _sample(pixels: Value, image: Value, sizes: Shape, taps: Sequence[tuple[Value, Value]]) -> Value:
    """Blend the pixels that each axis's indices and weights name, into [*places, channel]. Outside is zero."""
    g, count = pixels.g, len(sizes)
    row, inside, weights = image, [], []
    for i, (size, (index, weight)) in enumerate(zip(sizes, taps, strict=True)):
        others = [axis for axis in range(count) if axis != i]
        row = row * size + clamped(index, size).to(DType.int64).unsqueeze(*others)
        inside.append(within(index, size).unsqueeze(*others))
        weights.append(weight.unsqueeze(*others))
    rows = g.Gather(pixels, g.Where(functools.reduce(operator.and_, inside), row, pixels.shape[0] - 1), axis=0)
    return g.ReduceSum(rows * functools.reduce(operator.mul, weights).unsqueeze(-1), axes=range(count), keepdims=0)


@expands("GridSample")
def grid_sample(g: Lowerer, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> Value | None:
    # ONNX Runtime rounds before it reflects, which breaks ties the other way.
    ties_differ = (mode, padding_mode, align_corners) == ("nearest", "reflection", 0)
    if g.has_kernel and (x.rank == 4 or g.opset >= 20) and not ties_differ:
        return None
    wide, margin, places = x.dtype.wide, 0 if align_corners else 0.5, grid.shape[1:-1]

    def padded(position: Value, size: Dim) -> Value:
        if padding_mode == "reflection":
            period, distance = g.tensor(2 * dims.maximum(size - align_corners, 1), wide), g.Abs(position + margin)
            rest = distance - g.Floor(distance / period) * period
            position = g.Min(rest, period - rest) - margin
        return position if padding_mode == "zeros" else clamped(position, size)

    def taps(size: Dim, coordinate: Value) -> tuple[Value, Value]:
        position = (coordinate + 1) * (g.tensor(size - align_corners, wide) / 2) - margin
        if mode == "nearest":
            return g.Round(padded(position, size)).unsqueeze(0), g.full((1, 1, 1), 1, wide)
        if mode == "linear":
            return neighbours(padded(position, size), mode)
        index, weights = neighbours(position, mode)
        return padded(index, size), weights

    points = grid.to(wide).reshape(grid.shape[0], dims.prod(places), len(places))
    axes = [taps(size, points.select(2, len(places) - 1 - i)) for i, size in enumerate(x.shape[2:])]
    y = _sample(_pixels(x), g.arange(x.shape[0]).unsqueeze(1), x.shape[2:], axes)
    return y.swap().reshape(*x.shape[:2], *places).to(x.dtype)


@emulates("DeformConv")
def deform_conv(
    g: Lowerer, x: Value, w: Value, offset: Value, b: Value, mask: Value | None = None, **attrs: Any
) -> Value:
    wide, kernel, places = x.dtype.wide, w.shape[2:], g.node.outputs[0].shape[2:]
    # Each group of channels that shares its offsets is sampled as an image of its own.
    count, depth = x.shape[0] * attrs["offset_group"], x.shape[1] // attrs["offset_group"]
    area, shape = dims.prod(kernel) * dims.prod(places), (count, *kernel, *places)
    offset, axes = offset.to(wide).reshape(count, *kernel, 2, *places), []
    for i, index in enumerate(filter_window(w, **attrs).taps(x)):
        position = offset.select(3, i) + index.to(wide).unsqueeze(1 - i, 3 - i)
        axes.append(neighbours(position.reshape(count, area), "linear"))
    y = _sample(_pixels(x.reshape(count, depth, *x.shape[2:])), g.arange(count).unsqueeze(1), x.shape[2:], axes)
    y = y * mask.to(wide).reshape(count, area, 1) if mask else y
    y = y.swap().reshape(*x.shape[:2], *shape[1:])
    return weigh_patches(y, w.to(wide), b.to(wide), attrs["group"]).to(x.dtype)


@expands("RoiAlign")
def roi_align(g: Lowerer, x: Value, rois: Value, images: Value, **attrs: Any) -> Value | None:
    """Opsets 10 to 15 widen small boxes, as only unaligned ones want."""
    aligned, samples = attrs["coordinate_transformation_mode"] == "half_pixel", attrs["sampling_ratio"]
    if g.has_kernel and (g.opset >= 16 or not aligned):
        return None
    wide, pixels, shape = x.dtype.wide, _pixels(x), g.node.outputs[0].shape
    low, high = g.Split(rois.to(wide) * attrs["spatial_scale"] - 0.5 * aligned, axis=1, split=(2, 2), outputs=2)
    steps = (high - low if aligned else g.Max(high - low, 1)) / [shape[3], shape[2]]

    def taps(k: Value, axis: int) -> tuple[Value, Value]:
        """Indices and weights [tap, bin, sample], along the height (1) or the width (0)."""
        start, step = (g.Gather(y.select(1, axis), k, axis=0) for y in (low, steps))
        size, bins = x.shape[3 - axis], g.arange(shape[3 - axis]).to(wide).unsqueeze(1)
        count = samples
        if not count:
            symbol = dims.Symbol(low=1)
            g.AsSize(g.Max(g.Ceil(step), 1).to(DType.int64), symbol=symbol)
            count = symbol.expr
        position = start + bins * step + (g.arange(count).to(wide) + 0.5) * step / count
        index, weights = neighbours(clamped(position, size), "linear")
        near = (position >= -1) & (position <= size)
        weights = g.Where(near if samples else near & (step > 0), weights / count, 0)
        beside = (3, 4) if axis else (1, 2)
        return index.unsqueeze(*beside), weights.unsqueeze(*beside)

    def align(k: Value) -> Value:
        y = _sample(pixels, g.Gather(images, k, axis=0), x.shape[2:], [taps(k, 1), taps(k, 0)])
        return g.ReduceSum(y, axes=[1, 3], keepdims=0).move(2, 0)

    return for_each(shape[0], x, align).to(x.dtype)


@emulates("MaxRoiPool")
def max_roi_pool(g: Lowerer, x: Value, rois: Value, *, pooled_shape: Shape, spatial_scale: float) -> Value:
    def largest(image: Value, rows: Value, columns: Value) -> Value:
        for mask in (rows.unsqueeze(2), columns.unsqueeze(2)):
            image = g.ReduceMax(g.Where(mask, image.unsqueeze(1), -math.inf), axes=[2], keepdims=0).swap()
        high, wide = (g.ReduceMax(mask.to(image.dtype), axes=[1], keepdims=0) > 0 for mask in (rows, columns))
        return g.Where(high.unsqueeze(1) & wide, image, 0)

    return pool_regions(x.to(x.dtype.wide), rois.to(x.dtype.wide), spatial_scale, pooled_shape, 1, largest).to(x.dtype)


@expands("NonMaxSuppression")
def suppress(g: Lowerer, boxes: Value, scores: Value, *, iou_threshold: tuple[float], **_: Any) -> Value | None:
    if g.opset >= 10 and boxes.dtype is not DType.float64:
        return None
    low, high = g.Split(boxes.squeeze(0), axis=1, split=(2, 2), outputs=2)
    scores, places = scores.squeeze(0, 1), g.arange(boxes.shape[1])
    areas = g.ReduceProd(high - low, axes=[1], keepdims=0)

    def keep_best(_: Value, left: Value) -> list[Value]:
        top = g.ReduceMax(g.Where(left, scores, -math.inf), axes=[0], keepdims=0)
        best = g.ArgMax((left & ~(scores < top)).to(DType.float32), axis=0, keepdims=0)
        own_low, own_high, own_area = (g.Gather(y, best, axis=0) for y in (low, high, areas))
        shared = g.ReduceProd(g.Max(g.Min(high, own_high) - g.Max(low, own_low), 0), axes=[1], keepdims=0)
        left = left & ~(g.Equal(places, best) | (shared / (own_area + areas - shared) > iou_threshold[0]))
        return [g.ReduceMax(left.to(DType.float32), axes=[0], keepdims=0) > 0, left, best]

    everything = g.full(places.shape, True, DType.bool)
    kept = g.loop(None, [everything], keep_best, proceed=g.tensor(boxes.shape[1], DType.int64) > 0)[1]
    return kept.unsqueeze(1) * [0, 0, 1]
