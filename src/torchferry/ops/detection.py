"""The operators of torchvision, known by name so that the package stays optional."""

from __future__ import annotations

import math

import numpy as np

from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Value
from torchferry.graph.ir import Type
from torchferry.graph.regions import pool_regions
from torchferry.ops.convolution import filter_attributes
from torchferry.ops.registry import Fixed, translates
from torchferry.ops.windows import window_of


@translates("torchvision::nms")
def nms(g: Builder, boxes: Value, scores: Value, threshold: float) -> Value:
    if boxes.shape[-1] != 4 or threshold < 0:
        raise Unsupported("Only upright boxes and a threshold of 0 or more can be exported.", "Filter these outside.")
    # The overlap is compared with a double: a float32 threshold must not be rounded up.
    if boxes.dtype is not DType.float64 and (threshold := _float32_below(threshold)) > 1:
        threshold = 1.0
    # ONNX would turn a reversed box around; in torchvision it overlaps nothing. NaN scores come first.
    low, high = g.Split(boxes, axis=1, split=(2, 2), outputs=2)
    boxes = g.Concat(low, g.Max(low, high), axis=1).unsqueeze(0)
    scores = g.Where(g.IsNaN(scores), math.inf, scores).unsqueeze(0, 1)
    kept = g.NonMaxSuppression(boxes, scores, max_output_boxes_per_class=(2**31 - 1,), iou_threshold=(threshold,))
    return kept.select(1, 2)


def _float32_below(number: float) -> float:
    nearest = np.float32(number)
    return float(nearest if float(nearest) <= number else np.nextafter(nearest, np.float32(0)))


@translates("torchvision::roi_align")
def roi_align(
    g: Builder, x: Value, rois: Value, scale: float | Value, height: int, width: int, samples: int, aligned: bool
) -> Value:
    boxes = rois.slice(1, 1)
    if isinstance(scale, Value):
        boxes, scale = boxes * scale.to(boxes.dtype), 1.0
    return g.RoiAlign(
        x,
        boxes,
        rois.select(1, 0).to(DType.int64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
    )


def _with_backward_indices(y: Value) -> tuple[Value, ...]:
    problem = Unsupported("This uses indices that torchvision keeps for the backward pass.", "Use the values only.")
    return y, *y.g.missing(problem, [y], [Type(DType.int32, y.shape)])


@translates("torchvision::roi_pool")
def roi_pool(g: Builder, x: Value, rois: Value, scale: float, height: int, width: int) -> tuple[Value, ...]:
    return _with_backward_indices(g.MaxRoiPool(x, rois, pooled_shape=(height, width), spatial_scale=float(scale)))


@translates("torchvision::ps_roi_align")
def ps_roi_align(
    g: Builder, x: Value, rois: Value, scale: float, height: int, width: int, samples: int
) -> tuple[Value, ...]:
    """Align every channel, and keep for each bin the channels that are its own."""
    bins, channels = height * width, x.shape[1] // (height * width)
    every = roi_align(g, x, rois, scale, height, width, samples, True)
    own = (g.arange(bins) * (bins + 1)).reshape(height, width)
    y = g.Gather(every.reshape(rois.shape[0], channels, bins * bins), own, axis=2)
    if samples <= 0:  # A bin gets as many samples as it is wide, and the mean of none is NaN.
        counts = g.Ceil((rois.slice(1, 3) - rois.slice(1, 1, 3)) * scale / [width, height])
        y = g.Where(g.ReduceMin(g.Abs(counts), axes=[1], keepdims=1).unsqueeze(2, 3) > 0, y, math.nan)
    return _with_backward_indices(y)


@translates("torchvision::ps_roi_pool")
def ps_roi_pool(g: Builder, x: Value, rois: Value, scale: float, height: int, width: int) -> tuple[Value, ...]:
    def average(image: Value, rows: Value, columns: Value) -> Value:
        # torchvision never reads the last row and column here.
        planes = image.reshape(x.shape[1] // (height * width), height, width, *x.shape[2:])
        inside = (rows.unsqueeze(1, 3) & columns.unsqueeze(1)).slice(2, 0, -1).slice(3, 0, -1)
        area = g.ReduceSum(inside.to(x.dtype), axes=[2, 3], keepdims=0)
        sums = g.ReduceSum(g.Where(inside, planes.slice(3, 0, -1).slice(4, 0, -1), 0), axes=[3, 4], keepdims=0)
        return sums / g.Max(area, 1)

    return _with_backward_indices(pool_regions(x, rois, scale, (height, width), 0, average))


@translates("torchvision::deform_conv2d")
def deform_conv(g: Builder, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *rest: Fixed) -> Value:
    *spacing, groups, offset_groups, use_mask = rest
    window = window_of(2, weight.shape[2:], spacing[:2], spacing[2:4], spacing[4:])
    inputs = (x, weight, offset, bias, mask if use_mask else None)
    return g.DeformConv(*inputs, group=groups, offset_group=offset_groups, **filter_attributes(window))
