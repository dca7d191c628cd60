"""Convolution and pooling at old opsets, and in dtypes that ONNX Runtime lacks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torchferry.graph import DType, Shape, Value, dims
from torchferry.graph.shapes.spatial import filter_window
from torchferry.graph.windows import (
    Window,
    maxima,
    on_axis,
    overlap_add,
    patches,
    spread_patches,
    weigh_patches,
    window_sums,
    within,
)
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands


@emulates("Conv")
def conv(g: Lowerer, x: Value, w: Value, b: Value | None = None, *, group: int, **attrs: Any) -> Value:
    return weigh_patches(patches(x, filter_window(w, **attrs)), w, b, group)


@expands("ConvTranspose")
def conv_transpose(
    g: Lowerer, x: Value, w: Value, b: Value | None = None, *, group: int, output_padding: Shape, **attrs: Any
) -> Value | None:
    """With dilation, PyTorch allows more output padding than the stride. ONNX Runtime does not."""
    if g.has_kernel and all(map(dims.lt, output_padding, attrs["strides"])):
        return None
    wide = x.dtype.wide
    y = spread_patches(x.to(wide), w.to(wide), b and b.to(wide), group, filter_window(w, **attrs), output_padding)
    return y.to(x.dtype)


@emulates("Col2Im")
def col2im(g: Lowerer, x: Value, *, image_shape: Shape, block_shape: Shape, **attrs: Any) -> Value:
    window = Window(block_shape, **attrs)
    blocks = x.to(x.dtype.wide).reshape(*g.node.outputs[0].shape[:2], *block_shape, *window.counts(image_shape))
    return overlap_add(blocks, window, image_shape).to(x.dtype)


@expands("DepthToSpace")
def depth_to_space(g: Lowerer, x: Value, *, blocksize: int, mode: str) -> Value | None:
    if g.opset >= 11 and g.has_kernel:
        return None
    shape = g.node.outputs[0].shape
    blocks = x.reshape(shape[0] * shape[1], blocksize, blocksize, *x.shape[2:])
    return blocks.permute(0, 3, 1, 4, 2).reshape(*shape)


def _takes_ceil_mode(g: Lowerer, x: Value, window: Window) -> bool:
    """Opset 9 lacks it, and until 22 shape inference counts a last window that starts in the padding."""
    if not window.ceil_mode or g.opset >= 22:
        return True
    count = x.rank - 2
    ends = [pad + stride - 1 for pad, stride in zip(window.pads[count:], window.strides, strict=True)]
    naive = window._replace(pads=[*window.pads[:count], *ends], ceil_mode=0)
    return g.opset >= 10 and naive.counts(x.shape[2:]) == window.counts(x.shape[2:])


@expands("MaxPool")
def max_pool(g: Lowerer, x: Value, **attrs: Any) -> Sequence[Value] | None:
    window, sizes = Window(**attrs), x.shape[2:]
    dilates = g.opset >= 10 or set(window.dilations) == {1}
    if x.dtype is not DType.int64 and dilates:
        if _takes_ceil_mode(g, x, window):
            return None
        # A maximum never picks padding, but ONNX Runtime wants less of it than the kernel's size.
        floored = window.floored(sizes)
        if all(map(dims.lt, floored.pads[len(sizes) :], window.kernel_shape)):
            return g.MaxPool(x, **floored._asdict(), outputs=2)
    # A tap in the padding repeats the window's first real one, which changes no maximum.
    indices = [
        g.Where(within(index, size), index, g.Min(first, size - 1))
        for index, first, size in zip(window.taps(x), window.first_taps(x), sizes, strict=True)
    ]
    planes = g.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(sizes))
    if x.dtype is DType.int64:
        values, places = maxima(x, indices)
        return values, places + planes * dims.prod(sizes)
    # Lay each window's elements side by side, and pool those.
    places = g.arange(dims.prod(sizes)).reshape(1, 1, *sizes)
    for axis, index in enumerate(indices, 2):
        x, places = (g.Gather(y, index.swap().reshape(index.numel), axis=axis) for y in (x, places))
    plain = Window(window.kernel_shape, window.kernel_shape, [0] * len(window.pads), [1] * len(sizes))
    values, chosen = g.MaxPool(x, **plain._asdict(), outputs=2)
    found = g.Gather(places.reshape(places.numel), chosen - planes * places.numel, axis=0)
    return values, found + planes * dims.prod(sizes)


@expands("AveragePool")
def average_pool(g: Lowerer, x: Value, *, count_include_pad: int, **attrs: Any) -> Value | None:
    window, sizes = Window(**attrs), x.shape[2:]
    if g.has_kernel and _takes_ceil_mode(g, x, window):
        return None
    floored = window.floored(sizes)
    if g.has_kernel and not (count_include_pad and any(window.pads)):
        return g.AveragePool(x, **floored._asdict(), count_include_pad=0)
    # What overhangs the padding never counts.
    counts = []
    for i, (index, size) in enumerate(zip(window.taps(x), sizes, strict=True)):
        before, after = window.pads[i :: len(sizes)] if count_include_pad else (0, 0)
        counted = ((index > -before - 1) & (index < size + after)).to(DType.int64)
        counts.append(on_axis(g.ReduceSum(counted, axes=[0], keepdims=0), x, 2 + i))
    divisors = functools.reduce(operator.mul, counts).to(x.dtype)
    if not g.has_kernel:
        return window_sums(x, window) / divisors
    return g.AveragePool(x, **floored._asdict(), count_include_pad=1) * (dims.prod(window.kernel_shape) / divisors)


@emulates("GlobalAveragePool")
def global_average_pool(g: Lowerer, x: Value) -> Value:
    return g.ReduceSum(x, axes=range(2, x.rank), keepdims=1) / dims.prod(x.shape[2:])
