"""Operators that make tensors from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.ops.bessel import bessel
from torchferry.ops.registry import Promoted, translates


@translates("full")
def full(g: Builder, shape: Sequence[Dim], fill: Promoted) -> Value:
    return fill.expand(*shape)


@translates("new_full")
def new_full(g: Builder, x: Value, shape: Sequence[Dim], fill: Promoted) -> Value:
    return fill.expand(*shape)


@translates("full_like", "fill")
def full_like(g: Builder, x: Value, fill: Promoted) -> Value:
    return fill.expand(*x.shape)


@translates("zeros", "ones", "empty", "empty_strided", "empty_permuted")
def zeros(g: Builder, shape: Sequence[Dim], *_: Any, op: str, result: DType) -> Value:
    return g.full(shape, int("ones" in op), result)


@translates("new_zeros", "new_ones", "new_empty", "new_empty_strided")
def new_zeros(g: Builder, x: Value, shape: Sequence[Dim], *_: Any, op: str, result: DType) -> Value:
    return zeros(g, shape, op=op, result=result)


@translates("zeros_like", "ones_like", "empty_like", "zero")
def zeros_like(g: Builder, x: Value, *, op: str, result: DType) -> Value:
    return zeros(g, x.shape, op=op, result=result)


@translates("scalar_tensor")
def scalar_tensor(g: Builder, number: Promoted) -> Value:
    return number


@translates("arange")
def arange(g: Builder, *bounds: Any, result: DType) -> Value:
    bounds = tuple(int(b) if isinstance(b, float) and b.is_integer() and abs(b) < 2**53 else b for b in bounds)
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(bound, Dim) for bound in (start, end, step)):
        count = dims.ceildiv(end - start, step)
        g.require(dims.ge(count, 0))
        return g.arange(count) * step + start
    start, end, step = (g.tensor(bound, DType.float64) for bound in (start, end, step))
    count = g.as_size(g.Ceil((end - start) / step).to(DType.int64), 0, math.inf)
    dtype = DType.float64 if result.is_float else DType.int64
    return g.arange(count).to(dtype) * step.to(dtype) + start.to(dtype)


@translates("linspace")
def linspace(g: Builder, start: Any, end: Any, count: Dim, *, result: DType) -> Value:
    """Each half is measured from its own end, so that both ends are met exactly."""
    dtype = result.wide if result.is_float else DType.float64
    start, end = (g.tensor(bound, result).to(dtype) for bound in (start, end))
    places, step = g.arange(count).to(dtype), (end - start) / dims.maximum(count - 1, 1)
    return g.Where(places < dims.maximum(count // 2, 1), start + step * places, end - step * (count - 1 - places))


@translates("logspace")
def logspace(g: Builder, start: Any, end: Any, count: Dim, base: float, *, result: DType) -> Value:
    start, end = (g.tensor(bound, result) for bound in (start, end))
    return g.Pow(base, linspace(g, start, end, count, result=DType.float64))


@translates("eye")
def eye(g: Builder, rows: Dim, columns: Dim | None = None) -> Value:
    return g.Equal(g.arange(rows).unsqueeze(1), g.arange(rows if columns is None else columns))


def _cosines(t: Value, *weights: float) -> Value:
    return sum((t.g.Cos(t * (k * math.pi)) * w for k, w in enumerate(weights) if k), t.g.tensor(weights[0], t.dtype))


def _kaiser(t: Value, beta: float = 12) -> Value:
    g = t.g
    return (bessel(g, g.Sqrt(1 - t * t) * beta, op="i0") / bessel(g, g.tensor(beta), op="i0")).to(t.dtype)


# Functions of a place from -1 to 1.
_WINDOWS: dict[str, Callable[..., Value]] = {
    "bartlett_window": lambda t: 1 - t.g.Abs(t),
    "blackman_window": lambda t: _cosines(t, 0.42, 0.5, 0.08),
    "hamming_window": lambda t, *given: _cosines(t, *given, *(0.54, 0.46)[len(given) :]),
    "hann_window": lambda t: _cosines(t, 0.5, 0.5),
    "kaiser_window": _kaiser,
}


@translates(*_WINDOWS)
def window(g: Builder, length: Dim, periodic: bool = True, *parameters: Any, op: str, result: DType) -> Value:
    places = g.arange(length).to(result.wide) * 2 / dims.maximum(length - (not periodic), 1) - 1
    values = _WINDOWS[op](places, *parameters)
    return values if dims.gt(length, 1) == 1 else g.Where(g.tensor(length) > 1, values, 1)
