"""Backward operators that `torch.autograd.grad` calls, where PyTorch has no decomposition that serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchferry.graph import Builder, Dim, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.indices import cropped
from torchferry.ops.convolution import convolution
from torchferry.ops.creation import eye
from torchferry.ops.joining import padded
from torchferry.ops.registry import Fixed, translated, translates
from torchferry.ops.windows import per_axis


@translates("hardshrink_backward", "softshrink_backward")
def shrink_backward(g: Builder, grad: Value, x: Value, limit: float) -> Value:
    return g.Where(g.Abs(x) <= limit, 0, grad)


@translates("native_layer_norm_backward")
def layer_norm_backward(
    g: Builder,
    grad: Value,
    x: Value,
    shape: Sequence[Dim],
    mean: Value,
    rstd: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value | None]:
    grad, x, mean, rstd = (y.to(x.dtype.wide) for y in (grad, x, mean, rstd))
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    normal, slope = (x - mean) * rstd, grad * weight.to(x.dtype) if weight else grad
    shift, stretch = (g.ReduceMean(y, axes=inner, keepdims=1) for y in (slope, slope * normal))
    totals = (g.ReduceSum(y, axes=outer, keepdims=0) if outer else y for y in (grad * normal, grad))
    return _only([(slope - shift - normal * stretch) * rstd, *totals], wanted)


def _only(results: Sequence[Value], wanted: Sequence[bool]) -> list[Value | None]:
    return [result if want else None for result, want in zip(results, wanted, strict=True)]


def _transposed(grad: Value, sizes: Sequence[Dim], forward: Callable[[Value, int], Value]) -> Value:
    """The gradient of a linear map that treats each of the last axes, of `sizes`, by itself.

    `forward(x, place)` applies one axis's map to (1, rows, size). On the identity it gives that map's matrix.
    """
    g, grad = grad.g, wide(grad)
    for place, size in enumerate(sizes):
        identity = eye(g, size).unsqueeze(0).to(grad.dtype)
        axis = place - len(sizes)
        grad = (grad.move(axis, -1) @ forward(identity, place).squeeze(0).swap()).move(-1, axis)
    return grad


@translates("avg_pool2d_backward", "avg_pool3d_backward")
def avg_pool_backward(g: Builder, grad: Value, x: Value, *options: Fixed, op: str) -> Value:
    kernel, stride, padding, ceil_mode, count_padding, divisor = options
    count = 2 if "2d" in op else 3
    window = [per_axis(values, count) for values in (kernel, stride or kernel, padding)]

    def forward(rows: Value, place: int) -> Value:
        own = ([values[place]] for values in window)
        return translated("avg_pool1d", rows, *own, ceil_mode, count_padding, 1 if divisor else None)

    spread = _transposed(grad, x.shape[-count:], forward)
    return spread / divisor if divisor else spread


@translates("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_avg_pool_backward(g: Builder, grad: Value, x: Value, *, op: str) -> Value:
    count = 2 if "2d" in op else 3
    sizes = grad.shape[-count:]
    return _transposed(grad, x.shape[-count:], lambda rows, i: translated("adaptive_avg_pool1d", rows, [sizes[i]]))


# Each kind of upsampling, and its kin for one axis.
_UPSAMPLING = {
    **{f"upsample_nearest{n}d_backward": "upsample_nearest1d" for n in "123"},
    **{f"_upsample_nearest_exact{n}d_backward": "_upsample_nearest_exact1d" for n in "123"},
    **{f"upsample_{kind}_backward": "upsample_linear1d" for kind in ("linear1d", "bilinear2d", "trilinear3d")},
}


@translates(*_UPSAMPLING)
def upsample_backward(
    g: Builder, grad: Value, sizes: Sequence[Dim], shape: Sequence[Dim], *rest: Any, op: str
) -> Value:
    corners, scales = rest[: -len(sizes)], rest[-len(sizes) :]
    return _transposed(grad, shape[2:], lambda x, i: translated(_UPSAMPLING[op], x, [sizes[i]], *corners, scales[i]))


def _framed(x: Value, starts: Sequence[Dim], sizes: Sequence[Dim]) -> Value:
    """Cut the last axes to `sizes` from `starts`, with zeros where they are too short."""
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), x.rank - len(sizes)):
        x = cropped(padded(x, axis, 0, dims.maximum(start + size - x.shape[axis], 0)), axis, size, start)
    return x


@translates("convolution_backward")
def convolution_backward(
    g: Builder, grad: Value, x: Value, weight: Value, _bias_sizes: Any, *options: Fixed
) -> list[Value | None]:
    stride, padding, dilation, transposed, _output_padding, groups, wanted = options
    count = weight.rank - 2
    steps, edges, gaps = (per_axis(values, count) for values in (stride, padding, dilation))
    zeros = [0] * count
    pads, starts = (edges, zeros) if transposed else (zeros, edges)
    spread = convolution(g, grad, weight, None, steps, pads, gaps, not transposed, zeros, groups)

    # The weight's gradient is a convolution that sums over the batch, with strides and dilations exchanged.
    image, kernel = (grad, x) if transposed else (x, grad)
    batch, channels, *sizes = image.shape
    image = image.reshape(batch, groups, channels // groups, *sizes).swap(0, 2)
    image = image.reshape(channels // groups, groups * batch, *sizes)
    taps = convolution(g, image, kernel.swap(0, 1), None, gaps, edges, steps, False, zeros, groups)
    results = [
        _framed(spread, starts, x.shape[2:]),
        _framed(taps.swap(0, 1), zeros, weight.shape[2:]),
        g.ReduceSum(grad, axes=[0, *range(2, grad.rank)], keepdims=0),
    ]
    return _only(results, wanted)
