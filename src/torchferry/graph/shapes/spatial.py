"""Convolution, pooling, resampling and the operators of detection models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph.dims import Shape
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule
from torchferry.graph.windows import Window, transposed_sizes


def filter_window(w: Value, *, strides: Shape, pads: Shape, dilations: Shape, **_: Any) -> Window:
    """The window of a node that has weights, and so may lack `kernel_shape`."""
    return Window(w.shape[2:], strides, pads, dilations)


@shape_rule("Conv", "DeformConv")
def conv(x: Value, w: Value, *others: Value | None, **attrs: Any) -> Type:
    return Type(x.dtype, (x.shape[0], w.shape[0], *filter_window(w, **attrs).counts(x.shape[2:])))


@shape_rule("ConvTranspose")
def conv_transpose(x: Value, w: Value, b: Value | None = None, *, group: int, **attrs: Any) -> Type:
    sizes = transposed_sizes(x.shape[2:], filter_window(w, **attrs), attrs["output_padding"])
    return Type(x.dtype, (x.shape[0], w.shape[1] * group, *sizes))


@shape_rule("Col2Im")
def col2im(x: Value, *, image_shape: Shape, block_shape: tuple[int, int], **_: Any) -> Type:
    return Type(x.dtype, (x.shape[0], x.shape[1] // (block_shape[0] * block_shape[1]), *image_shape))


@shape_rule("MaxPool", "AveragePool")
def pool(x: Value, *, count_include_pad: int = 0, **window: Any) -> list[Type]:
    shape = (*x.shape[:2], *Window(**window).counts(x.shape[2:]))
    return [Type(x.dtype, shape), Type(DType.int64, shape)]


@shape_rule("GlobalAveragePool")
def global_pool(x: Value) -> Type:
    return Type(x.dtype, (*x.shape[:2], *[1] * (x.rank - 2)))


@shape_rule("Resize", "Upsample")
def resize(x: Value, *, sizes: Shape = (), scales: Sequence[float] = (), **_: Any) -> Type:
    """Takes `sizes` or `scales`, for every axis. A size times its scale must round down alike in any precision."""
    ratios = (scale.as_integer_ratio() for scale in scales)
    return Type(x.dtype, sizes or [size * top // bottom for size, (top, bottom) in zip(x.shape, ratios, strict=True)])


@shape_rule("GridSample")
def grid_sample(x: Value, grid: Value, **_: Any) -> Type:
    return Type(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))


@shape_rule("NonMaxSuppression")
def non_max_suppression(boxes: Value, scores: Value, **_: Any) -> Type:
    """Only for one image, one class, no limit on the count, and boxes whose corners are in order."""
    return Type(DType.int64, (None, 3))


@shape_rule("RoiAlign")
def roi_align(x: Value, rois: Value, images: Value, *, output_height: int, output_width: int, **_: Any) -> Type:
    return Type(x.dtype, (rois.shape[0], x.shape[1], output_height, output_width))


@shape_rule("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Shape, **_: Any) -> Type:
    return Type(x.dtype, (rois.shape[0], x.shape[1], *pooled_shape))
