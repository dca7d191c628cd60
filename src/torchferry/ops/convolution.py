"""Convolution and transposed convolution."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Value, dims
from torchferry.ops.registry import Ints, translates
from torchferry.ops.windows import batched, per_axis


@translates("conv1d", "conv2d", "conv3d")
def conv(
    g: Builder, x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Value:
    count = weight.rank - 2
    dilations = per_axis(dilation, count)
    if isinstance(padding, str) and padding == "same":
        totals = [d * (g.fixed(k) - 1) for d, k in zip(dilations, weight.shape[2:], strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(0 if isinstance(padding, str) else padding, count) * 2
    window = {"strides": per_axis(stride, count), "pads": pads, "dilations": dilations, "kernel_shape": _kernel(weight)}
    y: Value = batched(x, count, lambda x: g.Conv(x, weight, bias, group=groups, **window))
    for size in y.shape[-count:]:
        g.require(dims.ge(size, 1))
    return y


@translates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    count = weight.rank - 2
    window = {"strides": stride, "dilations": dilation, "output_padding": output_padding}
    window = {name: per_axis(values, count) for name, values in window.items()}
    pads = per_axis(padding, count) * 2
    return batched(
        x,
        count,
        lambda x: g.ConvTranspose(x, weight, bias, group=groups, pads=pads, kernel_shape=_kernel(weight), **window),
    )


@translates("convolution", "_convolution")
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: Any,
) -> Value:
    if transposed:
        return conv_transpose(g, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(g, x, weight, bias, stride, padding, dilation, groups)


def _kernel(weight: Value) -> dims.Shape | None:
    """ONNX can do without it, but some NPU toolchains cannot."""
    return weight.shape[2:] if dims.is_static(weight.shape[2:]) else None
