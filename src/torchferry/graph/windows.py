"""Sliding windows as gathers, for the sizes and dtypes at which ONNX's own operators will not do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchferry.graph import dims
from torchferry.graph.dims import Dim, Shape
from torchferry.graph.ir import Value


class Window(NamedTuple):
    """The fields are ONNX's attributes: `pads` holds every axis's start, then every axis's end."""

    kernel_shape: Sequence[Dim]
    strides: Sequence[Dim]
    pads: Sequence[Dim]
    dilations: Sequence[Dim]
    ceil_mode: int = 0

    @property
    def reaches(self) -> list[Dim]:
        return [(kernel - 1) * dilation + 1 for kernel, dilation in zip(self.kernel_shape, self.dilations, strict=True)]

    @property
    def is_static(self) -> bool:
        return dims.is_static([*self.strides, *self.pads, *self.dilations])

    def counts(self, sizes: Shape) -> list[Dim]:
        """How many places the window takes along each axis."""
        counts = []
        for i, (size, reach, stride) in enumerate(zip(sizes, self.reaches, self.strides, strict=True)):
            room = size + self.pads[i] + self.pads[i + len(sizes)] - reach
            if self.ceil_mode:  # The last window may overhang, but must start before the end padding.
                room = dims.minimum(room + stride - 1, size + self.pads[i] - 1)
            counts.append(room // stride + 1)
        return counts

    def floored(self, sizes: Shape) -> Window:
        """The same places without `ceil_mode`: the overhang becomes padding."""
        if not self.ceil_mode:
            return self
        pads = list(self.pads)
        for i, (size, count, reach) in enumerate(zip(sizes, self.counts(sizes), self.reaches, strict=True)):
            end, stride = len(sizes) + i, self.strides[i]
            if isinstance(size, int):
                pads[end] = dims.maximum(pads[end], (count - 1) * stride + reach - size - pads[i])
            else:
                pads[end] = dims.minimum(pads[end] + stride - 1, reach - 1)
        return self._replace(pads=pads, ceil_mode=0)

    def taps(self, x: Value) -> list[Value]:
        """For each axis after x's channels, the indices [tap, place]. Those in the padding are out of range."""
        arange = x.g.arange
        return [
            arange(count) * self.strides[i] + (arange(kernel) * self.dilations[i] - self.pads[i]).unsqueeze(1)
            for i, (kernel, count) in enumerate(zip(self.kernel_shape, self.counts(x.shape[2:]), strict=True))
        ]

    def first_taps(self, x: Value) -> list[Value]:
        """For each axis, every place's first index that is not negative."""
        starts = (index.select(0, 0) for index in self.taps(x))
        pairs = zip(starts, self.dilations, strict=True)
        return [start + (x.g.Max(-start, 0) + (dilation - 1)) / dilation * dilation for start, dilation in pairs]


def on_axis(value: Value, x: Value, axis: int) -> Value:
    """Make the last axis of a value broadcast against that axis of x."""
    return value.unsqueeze(*range(value.rank, value.rank + x.rank - axis - 1))


def within(index: Value, size: Dim) -> Value:
    return (index > -1) & (index < size)


def sum_taps(x: Value, axis: int, index: Value, kept: Value) -> Value:
    """Along one axis, add up the kept elements at the indices [tap, place]."""
    g = x.g
    taps = g.Gather(x, g.Where(kept, index, 0), axis=axis)
    return g.ReduceSum(g.Where(on_axis(kept, x, axis), taps, 0), axes=[axis], keepdims=0)


def window_sums(x: Value, window: Window) -> Value:
    for axis, index in enumerate(window.taps(x), 2):
        x = sum_taps(x, axis, index, within(index, x.shape[axis]))
    return x


def maxima(x: Value, indices: Sequence[Value | None]) -> tuple[Value, Value]:
    """The largest of each window, and the first place in its channel that holds it.

    `indices` has [tap, place] for each axis after the channels, or None to take that axis whole.
    """
    g, area = x.g, dims.prod(x.shape[2:])
    places = g.arange(area).reshape(1, 1, *x.shape[2:])
    for axis, index in reversed(list(enumerate(indices, 2))):
        x, places = (g.Gather(y, index, axis=axis) if index else y.unsqueeze(axis + 1) for y in (x, places))
    axes = range(2, x.rank, 2)
    largest = g.ReduceMax(x, axes=axes, keepdims=1)
    return largest.squeeze(*axes), g.ReduceMin(g.Where(x < largest, area, places), axes=axes, keepdims=0)


def patches(x: Value, window: Window) -> Value:
    """Every window's elements, as [batch, channel, *taps, *places]."""
    count = x.rank - 2
    x = x.g.Pad(x, pads=[0, 0, *window.pads[:count], 0, 0, *window.pads[count:]])
    for i, index in enumerate(window._replace(pads=[0] * 2 * count).taps(x)):
        x = x.g.Gather(x, index, axis=2 + 2 * i)
    return x.permute(0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2))


def overlap_add(x: Value, window: Window, sizes: Sequence[Dim]) -> Value:
    """The transpose of `patches`: add each window's elements into an image of these sizes."""
    g, count = x.g, len(sizes)
    kernels, places = x.shape[2:-count], x.shape[-count:]
    x = x.permute(0, 1, *(2 + i + half for i in range(count) for half in (0, count)))
    x = x.reshape(*x.shape[:2], *(kernel * n for kernel, n in zip(kernels, places, strict=True)))
    for i, size in enumerate(sizes):
        tap, stride = g.arange(kernels[i]).unsqueeze(1), window.strides[i]
        start = g.arange(size) + window.pads[i] - tap * window.dilations[i]
        place = start / stride
        x = sum_taps(x, 2 + i, tap * places[i] + place, g.Equal(place * stride, start) & within(place, places[i]))
    return x


def transposed_sizes(sizes: Shape, window: Window, output_padding: Sequence[Dim]) -> list[Dim]:
    return [
        (size - 1) * window.strides[i] + reach + output_padding[i] - sum(window.pads[i :: len(sizes)])
        for i, (size, reach) in enumerate(zip(sizes, window.reaches, strict=True))
    ]


def weigh_patches(x: Value, weight: Value, bias: Value | None, groups: Dim) -> Value:
    """Finish a convolution, given what `patches` returns."""
    batch, places, depth = x.shape[0], x.shape[weight.rank :], dims.prod(weight.shape[1:])
    y = weight.reshape(groups, weight.shape[0] // groups, depth) @ x.reshape(batch, groups, depth, dims.prod(places))
    return _biased(y.reshape(batch, weight.shape[0], *places), bias)


def spread_patches(
    x: Value, weight: Value, bias: Value | None, groups: Dim, window: Window, output_padding: Sequence[Dim]
) -> Value:
    """A transposed convolution."""
    batch, places, depth = x.shape[0], x.shape[2:], weight.shape[0] // groups
    matrix = weight.reshape(groups, depth, dims.prod(weight.shape[1:])).swap()
    y = matrix @ x.reshape(batch, groups, depth, dims.prod(places))
    y = y.reshape(batch, groups * weight.shape[1], *weight.shape[2:], *places)
    return _biased(overlap_add(y, window, transposed_sizes(places, window, output_padding)), bias)


def _biased(x: Value, bias: Value | None) -> Value:
    return x + on_axis(bias, x, 1) if bias else x
