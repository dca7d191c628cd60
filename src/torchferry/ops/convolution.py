"""Convolutions, and the operators that move patches between space and channels."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Dim, Value, dims
from torchferry.graph.windows import Window, patches, spread_patches, weigh_patches
from torchferry.ops.registry import Ints, translates
from torchferry.ops.windows import Sizes, batched, per_axis, require_filled, window_of


def filter_attributes(window: Window) -> dict[str, Any]:
    """ONNX can do without `kernel_shape`, but some NPU toolchains cannot."""
    kernel = window.kernel_shape if dims.is_static(window.kernel_shape) else None
    return {"kernel_shape": kernel, "strides": window.strides, "pads": window.pads, "dilations": window.dilations}


@translates("convolution", "_convolution")
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Dim,
    *_: Any,
) -> Value:
    count = weight.rank - 2
    window = window_of(count, weight.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        window = window._replace(pads=[(reach - 1 + end) // 2 for end in (0, 1) for reach in window.reaches])
    extra = per_axis(output_padding, count) if transposed else None

    def convolve(x: Value) -> Value:
        if window.is_static and dims.is_static([groups, *(extra or ())]):
            op = "ConvTranspose" if extra else "Conv"
            return g.emit(op, x, weight, bias, group=groups, output_padding=extra, **filter_attributes(window))
        if extra:
            return spread_patches(x, weight, bias, groups, window, extra)
        return weigh_patches(patches(x, window), weight, bias, groups)

    y = batched(x, count, convolve)
    return y if transposed else require_filled(y, count)


@translates("conv1d", "conv2d", "conv3d", "_convolution_mode")
def conv(g: Builder, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, groups = options
    return convolution(g, x, weight, bias, stride, padding, dilation, False, [], groups)


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(g: Builder, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, output_padding, groups, dilation = options
    return convolution(g, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@translates("conv_tbc")
def conv_time_first(g: Builder, x: Value, weight: Value, bias: Value, pad: int) -> Value:
    return conv(g, x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, [1], [pad], [1], 1).permute(2, 0, 1)


@translates("im2col")
def im2col(g: Builder, x: Value, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    y = require_filled(batched(x, 2, lambda x: patches(x, window_of(2, kernel, stride, padding, dilation))), 2)
    return y.reshape(*y.shape[:-5], dims.prod(y.shape[-5:-2]), dims.prod(y.shape[-2:]))


@translates("col2im")
def col2im(g: Builder, x: Value, sizes: Sizes, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    attributes = filter_attributes(window_of(2, kernel, stride, padding, dilation))
    block = attributes.pop("kernel_shape")
    return batched(x, 1, lambda x: g.Col2Im(x, image_shape=per_axis(sizes, 2), block_shape=block, **attributes))


@translates("pixel_shuffle")
def pixel_shuffle(g: Builder, x: Value, factor: int) -> Value:
    y = g.DepthToSpace(x.reshape(dims.prod(x.shape[:-3]), *x.shape[-3:]), blocksize=factor, mode="CRD")
    return y.reshape(*x.shape[:-3], *y.shape[1:])


@translates("pixel_unshuffle")
def pixel_unshuffle(g: Builder, x: Value, factor: int) -> Value:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = x.reshape(dims.prod(x.shape[:-2]), height, factor, width, factor)
    return blocks.permute(0, 2, 4, 1, 3).reshape(*batch, channels * factor**2, height, width)


@translates("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(g: Builder, x: Value, groups: Dim) -> Value:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]).swap(1, 2).reshape(*x.shape)
