"""Convolution, pooling and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import dims
from torchferry.graph.dims import Dim, Shape
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule

Ints = Sequence[int]


def window_counts(
    sizes: Shape, kernel_shape: Shape, strides: Ints, pads: Ints, dilations: Ints | None = None, ceil_mode: int = 0
) -> list[Dim]:
    """How many places a window takes along each axis."""
    counts = []
    for i, (size, kernel, stride) in enumerate(zip(sizes, kernel_shape, strides, strict=True)):
        reach = (kernel - 1) * (dilations[i] if dilations else 1) + 1
        room = size + pads[i] + pads[i + len(sizes)] - reach
        if ceil_mode:  # The last window may overhang, but must start before the end padding.
            room = dims.minimum(room + stride - 1, size + pads[i] - 1)
        counts.append(room // stride + 1)
    return counts


@shape_rule("Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, group: int, kernel_shape: Shape = (), **window: Any) -> Type:
    return Type(x.dtype, (x.shape[0], w.shape[0], *window_counts(x.shape[2:], w.shape[2:], **window)))


@shape_rule("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    **_: Any,
) -> Type:
    sizes = [
        (size - 1) * strides[i]
        + (w.shape[2 + i] - 1) * dilations[i]
        + 1
        + output_padding[i]
        - sum(pads[i :: x.rank - 2])
        for i, size in enumerate(x.shape[2:])
    ]
    return Type(x.dtype, (x.shape[0], w.shape[1] * group, *sizes))


@shape_rule("MaxPool", "AveragePool")
def pool(x: Value, *, count_include_pad: int = 0, **window: Any) -> list[Type]:
    shape = (*x.shape[:2], *window_counts(x.shape[2:], **window))
    return [Type(x.dtype, shape), Type(DType.int64, shape)]


@shape_rule("GlobalAveragePool")
def global_pool(x: Value) -> Type:
    return Type(x.dtype, (*x.shape[:2], *[1] * (x.rank - 2)))


@shape_rule("Resize", "Upsample")
def resize(x: Value, *, sizes: Shape = (), scales: Sequence[float] = (), **_: Any) -> Type:
    """Takes `sizes` or `scales`, for every axis."""
    whole = [size * int(s) if s == int(s) else None for size, s in zip(x.shape, scales, strict=False)]
    return Type(x.dtype, sizes or whole)
