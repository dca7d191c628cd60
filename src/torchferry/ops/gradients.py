"""Backward operators that `torch.autograd.grad` calls, where PyTorch has no decomposition that serves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, Value, dims
from torchferry.graph.indices import cropped
from torchferry.ops.registry import Ints, translated, translates
from torchferry.ops.windows import per_axis


@translates("hardshrink_backward", "softshrink_backward")
def shrink_backward(g: Builder, grad: Value, x: Value, limit: float) -> Value:
    return g.Where(g.Abs(x) <= limit, 0, grad)


def _framed(x: Value, starts: Ints, sizes: Sequence[Dim]) -> Value:
    """Cut the last axes to `sizes` from `starts`, with zeros where they are too short."""
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), x.rank - len(sizes)):
        missing = dims.maximum(start + size - x.shape[axis], 0)
        x = translated("constant_pad_nd", x, [*[0, 0] * (x.rank - 1 - axis), 0, missing], 0.0)
        x = cropped(x, axis, size, start)
    return x


@translates("convolution_backward")
def convolution_backward(
    g: Builder,
    grad: Value,
    x: Value,
    weight: Value,
    bias_sizes: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    count = weight.rank - 2
    stride, padding, dilation = (per_axis(values, count) for values in (stride, padding, dilation))
    zeros = [0] * count
    pads, starts = (padding, zeros) if transposed else (zeros, padding)
    spread = translated("convolution", grad, weight, None, stride, pads, dilation, not transposed, zeros, groups)

    # The weight's gradient is a convolution that sums over the batch, with strides and dilations exchanged.
    image, kernel = (grad, x) if transposed else (x, grad)
    batch, channels, *sizes = image.shape
    image = image.reshape(batch, groups, channels // groups, *sizes).swap(0, 2)
    image = image.reshape(channels // groups, groups * batch, *sizes)
    taps = translated("convolution", image, kernel.swap(0, 1), None, dilation, padding, stride, False, zeros, groups)
    results = [
        _framed(spread, starts, x.shape[2:]),
        _framed(taps.swap(0, 1), zeros, weight.shape[2:]),
        g.ReduceSum(grad, axes=[0, *range(2, grad.rank)], keepdims=0),
    ]
    return [result if want else None for result, want in zip(results, wanted, strict=True)]
