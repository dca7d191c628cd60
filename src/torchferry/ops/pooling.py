"""Pooling and unpooling."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Dim, Shape, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.windows import Window, maxima, on_axis, sum_taps, window_sums
from torchferry.ops.registry import Ints, translates
from torchferry.ops.windows import Sizes, batched, per_axis, window_of


def _spatial_rank(op: str) -> int:
    return int(op[op.index("pool") + 4])


def _is_whole(x: Value, window: Window) -> bool:
    """Whether the kernel has the input's own dynamic size, which no attribute can say."""
    sizes = x.shape[-len(window.strides) :]
    return (
        tuple(window.reaches) == sizes
        and set(window.dilations) == {1}
        and not dims.is_static(sizes)
        and not any(window.pads)
    )


def _placed(x: Value, window: Window, ceil_mode: bool) -> Window:
    """Set `ceil_mode` only where it matters, since not every toolchain has it."""
    if _is_whole(x, window):
        return window
    window = window._replace(
        kernel_shape=[*map(x.g.fixed, window.kernel_shape)], strides=[*map(x.g.fixed, window.strides)]
    )
    sizes, rounded_up = x.shape[-len(window.strides) :], window._replace(ceil_mode=1)
    if ceil_mode and rounded_up.counts(sizes) != window.counts(sizes):
        window = rounded_up
    for count in window.counts(sizes):
        x.g.require(dims.ge(count, 1))
    return window


def _max_pool(x: Value, window: Window) -> tuple[Value, Value]:
    g, sizes = x.g, x.shape[2:]
    values, flat = g.MaxPool(x, **window._asdict(), outputs=2)
    # ONNX counts indices over the whole tensor, PyTorch within each channel.
    indices = flat % dims.prod(sizes)
    axes = zip(sizes, window.pads, window.dilations, strict=False)
    if all(not pad or dims.ge(size, dilation) == 1 for size, pad, dilation in axes):
        return values, indices
    # A dilated window may step right over a short axis. PyTorch then names the place where it landed.
    filled, landing = g.tensor(True), g.tensor(0)
    for axis, first in enumerate(window.first_taps(x), 2):
        filled = filled & on_axis(first < x.shape[axis], x, axis)
        landing = landing * x.shape[axis] + on_axis(first, x, axis)
    return g.Where(filled, values, x.dtype.lowest), g.Where(filled, indices, landing)


@translates(*(f"max_pool{n}d{suffix}" for n in "123" for suffix in ("", "_with_indices")))
def max_pool(
    g: Builder, x: Value, kernel: Sizes, stride: Sizes, padding: Ints, dilation: Ints, ceil_mode: bool, *, op: str
) -> Any:
    count = _spatial_rank(op)
    window = _placed(x, window_of(count, kernel, stride, padding, dilation), ceil_mode)
    if _is_whole(x, window):
        values, indices = batched(x, count, lambda x: maxima(x, [None] * count))
    else:
        values, indices = batched(x, count, lambda x: _max_pool(x, window))
    return (values, indices) if op.endswith("indices") else values


@translates("avg_pool1d", "avg_pool2d", "avg_pool3d")
def avg_pool(
    g: Builder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
    *,
    op: str,
) -> Value:
    count = _spatial_rank(op)
    window = _placed(x, window_of(count, kernel, stride, padding), ceil_mode)

    def average(x: Value) -> Value:
        if _is_whole(x, window):
            return g.ReduceSum(x, axes=range(2, x.rank), keepdims=1) / divisor if divisor else g.GlobalAveragePool(x)
        if not divisor:
            return g.AveragePool(x, **window._asdict(), count_include_pad=int(count_include_pad))
        if x.dtype.is_integer:
            return window_sums(x, window) / divisor
        means = g.AveragePool(x, **window.floored(x.shape[2:])._asdict(), count_include_pad=1)
        return means * (g.fixed(dims.prod(window.kernel_shape)) / divisor)

    return batched(x, count, average)


def _regular_window(olds: Shape, news: Sizes) -> Window | None:
    """The plain window that an adaptive pooling amounts to, if its bins are alike and evenly spaced."""
    kernels, strides = [], []
    for old, new in zip(olds, news, strict=True):
        stride = old // new
        kernel = old - (new - 1) * stride
        if not (isinstance(stride, int) and isinstance(kernel, int) and stride and kernel - stride <= 1):
            return None
        kernels.append(kernel)
        strides.append(stride)
    return window_of(len(olds), kernels, strides, 0)


def _bins(g: Builder, old: Dim, new: Dim) -> tuple[Value, Value, Value]:
    """The indices [tap, bin] from each adaptive bin's start on, then the starts and the ends."""
    scaled, new = g.arange(new) * old, dims.maximum(new, 1)
    starts, ends = scaled / new, (scaled + (old + new - 1)) / new
    return starts + g.arange(dims.ceildiv(old - 1, new) + 1).unsqueeze(1), starts, ends


@translates(*(f"adaptive_avg_pool{n}d" for n in "123"), "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(g: Builder, x: Value, sizes: Sizes, *, op: str) -> Value:
    count = _spatial_rank(op)
    sizes = per_axis(sizes, count)
    if x.rank - count not in (1, 2):  # PyTorch takes any rank if it is only a mean.
        return NotImplemented

    def average(x: Value) -> Value:
        if 0 in sizes:
            return g.full((*x.shape[:2], *sizes), 0, x.dtype)
        if set(sizes) == {1}:
            return g.GlobalAveragePool(x)
        if tuple(sizes) != x.shape[2:] and (window := _regular_window(x.shape[2:], sizes)):
            return g.AveragePool(x, **window._asdict(), count_include_pad=0)
        x = wide(x)
        for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
            if new == 1:
                x = g.ReduceMean(x, axes=[axis], keepdims=1)
            elif new != old:
                index, starts, ends = _bins(g, old, new)
                x = sum_taps(x, axis, index, index < ends) / on_axis((ends - starts).to(x.dtype), x, axis)
        return x

    return batched(x, count, average)


@translates("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(g: Builder, x: Value, sizes: Sizes, *, op: str) -> Any:
    count = _spatial_rank(op)
    sizes = per_axis(sizes, count)

    def taps(old: Dim, new: Dim) -> Value | None:
        index, _, ends = _bins(g, old, new)
        return None if new == 1 else g.Min(index, ends - 1)

    def largest(x: Value) -> tuple[Value, Value]:
        if 0 in sizes:
            return (g.full((*x.shape[:2], *sizes), 0, x.dtype),) * 2
        window = _regular_window(x.shape[2:], sizes)
        return _max_pool(x, window) if window else maxima(x, list(map(taps, x.shape[2:], sizes)))

    return batched(x, count, largest)


def _scattered(x: Value, indices: Value, sizes: Sizes, reduction: str | None = None) -> Value:
    """Put each channel's values at their indices, in a channel of these sizes that is zero elsewhere."""
    planes, area = x.shape[: -len(sizes)], dims.prod(x.shape[-len(sizes) :])
    zeros = x.g.full((*planes, dims.prod(sizes)), 0, x.dtype)
    indices, x = indices.reshape(*planes, area), x.reshape(*planes, area)
    return x.g.ScatterElements(zeros, indices, x, axis=len(planes), reduction=reduction).reshape(*planes, *sizes)


@translates("max_unpool2d", "max_unpool3d")
def max_unpool(g: Builder, x: Value, indices: Value, sizes: Sizes, *_: Any) -> Value:
    return _scattered(x, indices, sizes)


@translates(*(f"{name}_backward" for n in "23" for name in (f"max_pool{n}d_with_indices", f"adaptive_max_pool{n}d")))
def max_pool_backward(g: Builder, grad: Value, x: Value, *rest: Any, op: str) -> Value:
    return _scattered(grad, rest[-1], x.shape[-_spatial_rank(op) :], "add")
