"""Bessel and Airy functions, computed in float64: power series near zero, and Hankel's form beyond."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from torchferry.graph import Builder, DType, Value
from torchferry.graph.elementary import cases, fitted, polynomial
from torchferry.graph.ir import Array
from torchferry.ops.registry import Promoted, translates

_FAR = 3  # Where Hankel's form takes over.


def _coefficients(order: float, count: int = 16) -> list[float]:
    return [1 / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(count)]


def _regular(x: Value, order: int, sign: int, count: int = 16) -> Value:
    """The series of I (sign 1) or J (sign -1)."""
    series = polynomial(x * x * (sign / 4), _coefficients(order, count))
    return series * x * 0.5 if order else series


def _singular(x: Value, order: int, sign: int) -> Value:
    """The series that K (sign 1) and Y (sign -1) are multiples of."""
    digammas = np.cumsum([-np.euler_gamma, *(1 / np.arange(1, 17))])
    weights = [c * (digammas[k] + digammas[k + order]) / 2 for k, c in enumerate(_coefficients(order))]
    log, series = x.g.Log(x) - math.log(2), polynomial(x * x * (sign / 4), weights)
    value = log * _regular(x, order, sign)
    if not order:
        return value - series
    return x.g.Where(x.g.Equal(x, 0), sign * math.inf, value - series * x * 0.5 + sign / x)


def _hankel(x: Value, order: float, turn: complex = 1, part: Callable[[Array], Array] = np.real) -> Value:
    """A part of K(z) * exp(z) * sqrt(2 * z / pi) at z = x / turn, fitted to its integral."""

    def sample(t: Array) -> Array:
        u = np.exp(np.arange(-640, 40) / 8)
        weights = np.exp(-u) * u ** (order + 0.5) / (8 * math.gamma(order + 0.5))
        return part((1 + np.outer((t + 1) * turn / (4 * _FAR), u)) ** (order - 0.5) @ weights)

    return fitted(2 * _FAR / x - 1, sample, 24)


def _wave(x: Value, order: float, phase: float) -> Value:
    """The real part of Hankel's factor times exp(i * (x - phase)). A large x would absorb the phase."""
    p, q = (_hankel(x, order, 1j, part) for part in (np.real, np.imag))
    cos, sin = math.cos(phase), math.sin(phase)
    return (p * cos + q * sin) * x.g.Cos(x) + (p * sin - q * cos) * x.g.Sin(x)


def _j(x: Value, order: int) -> Value:
    g, size = x.g, x.g.Abs(x)
    far = _wave(size, order, (order + 0.5) * math.pi / 2) * g.Sqrt(2 / math.pi / size)
    return g.Where(size > _FAR, far * g.Sign(x) if order else far, _regular(x, order, -1))


def _y(x: Value, order: int) -> Value:
    far = _wave(x, order, (order + 1.5) * math.pi / 2) * x.g.Sqrt(2 / math.pi / x)
    return x.g.Where(x > _FAR, far, _singular(x, order, -1) * (2 / math.pi))


def _k(x: Value, order: int, scaled: bool = False) -> Value:
    g = x.g
    far, near = _hankel(x, order) * g.Sqrt(math.pi / 2 / x), _singular(x, order, 1) * (2 * order - 1)
    return g.Where(x > _FAR, far, near * g.Exp(x)) if scaled else g.Where(x > _FAR, far * g.Exp(-x), near)


def _i(x: Value, order: int, scaled: bool = False) -> Value:
    """The series has no cancellation, so it serves until the asymptotic one is accurate."""
    g, size = x.g, x.g.Abs(x)
    terms = np.cumprod([1, *(((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 15))])
    far = polynomial(g.Reciprocal(size), list(terms)) / g.Sqrt(size) / math.sqrt(2 * math.pi)
    far, near = far * g.Sign(x) if order else far, _regular(x, order, 1, 42)
    return g.Where(size > 25, far, near * g.Exp(-size)) if scaled else g.Where(size > 25, far * g.Exp(size), near)


def _airy(x: Value) -> Value:
    g, root = x.g, x.g.Sqrt(x.g.Abs(x))
    z, scale = g.Abs(x) * root * (2 / 3), g.Sqrt(root * math.pi)
    even, odd = (polynomial(x * x * x / 9, _coefficients(order)) for order in (-1 / 3, 1 / 3))
    return cases(
        (g.IsInf(x), math.nan),
        (z < _FAR, even / 3 ** (2 / 3) - odd * x / 3 ** (4 / 3)),
        (x > 0, _hankel(z, 1 / 3) * g.Exp(-z) * 0.5 / scale),
        otherwise=_wave(z, 1 / 3, math.pi / 4) / scale,
    )


_KINDS: dict[str, Callable[..., Value]] = {
    "special_bessel_j{}": _j,
    "special_bessel_y{}": _y,
    "special_modified_bessel_i{}": _i,
    "special_modified_bessel_k{}": _k,
    "special_i{}e": functools.partial(_i, scaled=True),
    "special_scaled_modified_bessel_k{}": functools.partial(_k, scaled=True),
}
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    **{name.format(n): functools.partial(kind, order=n) for name, kind in _KINDS.items() for n in (0, 1)},
    "i0": lambda x: _i(x, 0),
    "special_i1": lambda x: _i(x, 1),
    "special_airy_ai": _airy,
}


@translates(*_FUNCTIONS)
def bessel(g: Builder, x: Promoted, *, op: str) -> Value:
    return _FUNCTIONS[op](x.to(DType.float64))
