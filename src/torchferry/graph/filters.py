"""Interpolation filters as indices and weights, both of shape [tap, *places]."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torchferry.graph import dims
from torchferry.graph.builder import Builder
from torchferry.graph.dims import Dim
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Value
from torchferry.graph.windows import on_axis

_RADII = {"linear": 1, "cubic": 2, "lanczos": 3}


def _weights(mode: str, distance: Value, slope: float) -> Value:
    """A filter within its radius. `slope` is the cubic's at distance 1."""
    g = distance.g
    if mode == "linear":
        return 1 - distance
    if mode == "cubic":
        near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
        return g.Where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * slope)
    angle = distance * math.pi
    return g.Where(distance > 1e-8, g.Sin(angle) * g.Sin(angle / 3) * 3 / (angle * angle), 1)


def neighbours(position: Value, mode: str) -> tuple[Value, Value]:
    """The pixels around each position, still as floats and maybe out of range, and their weights."""
    g, radius = position.g, _RADII[mode]
    offsets = g.tensor(range(1 - radius, radius + 1), position.dtype).reshape(2 * radius, *[1] * position.rank)
    index = g.Floor(position) + offsets
    return index, _weights(mode, g.Abs(index - position), -0.75)


def clamped(position: Value, size: Dim) -> Value:
    """Move positions into an axis. NaN becomes 0, so that no index is made of it."""
    return position.g.Min(position.g.Where(position > 0, position, 0), size - 1)


class Stretch(NamedTuple):
    """How one axis is resized. A `factor` places the samples instead of the ratio of the sizes."""

    old: Dim
    new: Dim
    factor: Any = None  # A float, or a float64 Value if it is known only at run time.
    corners: bool = False

    def step(self, g: Builder, dtype: DType, *, by_sizes: Dim = 0) -> Value:
        """The distance between samples. Under the condition `by_sizes`, the factor is ignored."""
        old, new = self.old, self.new
        if self.corners:
            old, new = (old - 1) * dims.ge(new, 2), dims.maximum(new - 1, 1)
        ratio = g.tensor(old, dtype) / g.tensor(new, dtype)
        return ratio if self.factor is None else either(by_sizes, ratio, g.tensor(1 / self.factor, dtype))

    def taps(self, step: Value, mode: str, antialias: bool) -> tuple[Value, Value]:
        g, dtype, radius = step.g, step.dtype, _RADII[mode]
        place = g.arange(self.new).to(dtype)
        position = place * step if self.corners and not antialias else (place + 0.5) * step - 0.5
        if not antialias:
            index, weights = neighbours(position, mode)
            return clamped(index, self.old).to(DType.int64), weights
        # The filter widens with the step, and loses the taps that fall outside.
        width, margin = g.Max(step, 1), int(self.corners)
        by_sizes = self.old // dims.maximum(self.new - margin, 1) + 1
        widest = math.ceil(1 / self.factor) if isinstance(self.factor, float) else by_sizes
        index = g.Max(g.Ceil(position - width * radius), 0) + g.arange(2 * radius * widest + 1).to(dtype).unsqueeze(1)
        distance = g.Abs(index - position) / width
        weights = g.Where((distance < radius) & (index < self.old), _weights(mode, distance, -0.5), 0)
        total = g.ReduceSum(weights, axes=[0], keepdims=0)
        index = g.Min(index, g.Floor(position + width * radius))
        return clamped(index, self.old).to(DType.int64), g.Where(g.Abs(total) > 0, weights / total, 0)


def either(condition: Dim, if_true: Value, if_false: Value) -> Value:
    if isinstance(condition, int):
        return if_true if condition else if_false
    return if_true.g.Where(if_true.g.tensor(condition, DType.bool), if_true, if_false)


def blend(x: Value, axis: int, index: Value, weights: Value) -> Value:
    return x.g.ReduceSum(x.g.Gather(x, index, axis=axis) * on_axis(weights, x, axis), axes=[axis], keepdims=0)
