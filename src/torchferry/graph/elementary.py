"""Elementary functions that ONNX lacks, on float Values. Each is accurate to a few roundings of its dtype.

ONNX Runtime's Where turns -0 into 0 in its first branch, so what may be -0 goes in the second.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Array, Value

# For each float type: the bits of its significand, and the exponent of its smallest normal number.
FORMATS = {DType.float16: (11, -14), DType.bfloat16: (8, -126), DType.float32: (24, -126), DType.float64: (53, -1022)}


def epsilon(dtype: DType) -> float:
    return 2.0 ** (1 - FORMATS[dtype][0])


def largest(dtype: DType) -> float:
    return (2 - epsilon(dtype)) * 2.0 ** (1 - FORMATS[dtype][1])


def wide(x: Value) -> Value:
    return x.to(x.dtype.wide)


def cases(*branches: tuple[Value, Any], otherwise: Value) -> Value:
    """At each element, the value of the first (condition, value) whose condition holds."""
    for condition, value in reversed(branches):
        otherwise = otherwise.g.Where(condition, value, otherwise)
    return otherwise


def total(x: Value, *axes: int) -> Value:
    """The sum over some axes, or over all."""
    listed = sorted(axis % x.rank for axis in axes or range(x.rank))
    return x.g.ReduceSum(x, axes=listed, keepdims=0) if listed else x


def any_true(mask: Value) -> Value:
    return total(mask.to(DType.int64)) > 0


def signbit(x: Value) -> Value:
    """True for -0 too. ONNX cannot read the sign of a NaN, which counts as positive."""
    return x + x.g.Reciprocal(x) < 0


def unit_sign(x: Value) -> Value:
    return x.g.Where(signbit(x), -1, x.g.tensor(1, x.dtype))


def copysign(magnitude: Value, sign: Value) -> Value:
    return sign.g.Abs(magnitude) * unit_sign(sign)


def trunc(x: Value) -> Value:
    return x.g.Where(x > 0, x.g.Floor(x), x.g.Ceil(x))


def log1p(x: Value) -> Value:
    g = x.g
    near = g.Clip(x, min=-0.5, max=0.5)
    # The quotient undoes the rounding of 1 + x.
    return g.Where(g.Abs(x) > epsilon(x.dtype), g.Log(x + 1) * (near / (near + 1 - 1)), x)


def expm1(x: Value) -> Value:
    return x.g.Tanh(x * 0.5) * (x.g.Exp(x) + 1)


def logaddexp(a: Value, b: Value) -> Value:
    g = a.g
    gap = g.Where(g.Equal(a, b), 0, g.Min(a, b) - g.Max(a, b))  # Two equal infinities have no difference.
    return g.Max(a, b) + g.Softplus(gap)


def atan2(y: Value, x: Value) -> Value:
    g = y.g
    rise, run = g.Abs(y), g.Abs(x)
    angle = g.Atan(g.Where(g.Equal(rise, run), g.Sign(rise), rise / run))
    return g.Where(signbit(x), math.pi - angle, angle) * unit_sign(y)


def hypot(a: Value, b: Value) -> Value:
    g = a.g
    small, big = g.Min(g.Abs(a), g.Abs(b)), g.Max(g.Abs(a), g.Abs(b))
    ratio = g.Where(small < big, small / big, 1)
    return g.Where(g.IsInf(a) | g.IsInf(b), math.inf, big * g.Sqrt(ratio * ratio + 1))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def fitted(t: Value, function: Callable[[Array], Any], degree: int) -> Value:
    """A smooth numpy function on [-1, 1], as its Chebyshev series."""
    first, *rest = np.polynomial.chebyshev.chebinterpolate(function, degree)
    current: Any = rest.pop()
    previous: Any = 0.0
    for coefficient in reversed(rest):
        current, previous = (t + t) * current + (coefficient - previous), current
    return t * current + (first - previous)


def _scaled_erfc(x: float) -> float:
    if x < 2:
        return math.erfc(x) * math.exp(x * x)
    fraction = x
    for k in range(120, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / math.sqrt(math.pi) / fraction


def erfcx_of_magnitude(x: Value) -> Value:
    """exp(x * x) * erfc(abs(x)), in float64."""
    shifted = x.g.Abs(x) + 4
    sample = np.vectorize(lambda t: _scaled_erfc(8 / (1 - t) - 4) * 8 / (1 - t))
    return fitted(1 - 8 / shifted, sample, 24) / shifted


def erfc(x: Value) -> Value:
    """In float64."""
    tail = erfcx_of_magnitude(x) * x.g.Exp(-(x * x))
    return x.g.Where(x < 0, 2 - tail, tail)
