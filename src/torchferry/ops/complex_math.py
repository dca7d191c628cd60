"""Complex tensors: making them, taking them apart, and their elementary functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from torchferry.graph import Builder, DType, Value, dims
from torchferry.ops.registry import translated, translates_complex
from torchferry.ops.values import Complex, Held


@translates_complex("complex")
def from_real_and_imag(g: Builder, real: Value, imag: Value) -> Complex:
    shape = dims.broadcast_shapes(real.shape, imag.shape)
    return Complex(real.expand(*shape), imag.expand(*shape))


@translates_complex("polar")
def polar(g: Builder, radius: Value, angle: Value) -> Complex:
    return Complex(radius * g.Cos(angle), radius * g.Sin(angle))


@translates_complex("real", "imag")
def part(g: Builder, z: Complex, *, op: str) -> Value:
    return z.real if op == "real" else z.imag


@translates_complex("view_as_complex")
def view_as_complex(g: Builder, x: Value) -> Complex:
    return Complex(x.select(-1, 0), x.select(-1, 1))


@translates_complex("view_as_real")
def view_as_real(g: Builder, z: Complex) -> Value:
    return g.Concat(z.real.unsqueeze(-1), z.imag.unsqueeze(-1), axis=z.rank)


@translates_complex("conj", "_conj", "conj_physical", "_conj_physical")
def conjugate(g: Builder, z: Complex) -> Complex:
    return z.conjugate()


@translates_complex("to", "_to_copy", "type_as")
def cast(g: Builder, z: Any, *_: Any, result: DType, complex_result: bool) -> Held:
    if complex_result:
        return Complex.of(g, z, result)
    return z.real.to(result) | z.imag.to(result) if result is DType.bool else z.real


@translates_complex("add", "sub", "subtract", "rsub")
def add(g: Builder, a: Complex, b: Complex, scale: Any = 1, *, alpha: Any = 1, op: str) -> Complex:
    a, b = (b, a) if op == "rsub" else (a, b)
    for factor in (scale, alpha):
        b = b if factor == 1 else b * Complex.of(g, factor, b.dtype)
    return a + b if op == "add" else a - b


@translates_complex("vdot")
def vdot(g: Builder, a: Complex, b: Complex) -> Complex:
    return (a.conjugate() * b).map(lambda x: g.ReduceSum(x, axes=[0], keepdims=0))


def magnitude(z: Complex) -> Value:
    return translated("hypot", z.real, z.imag)


def _angle(z: Complex) -> Value:
    return translated("atan2", z.imag, z.real)


def _shifted(z: Complex, amount: float) -> Complex:
    """Unlike adding a complex number, this keeps the sign of an imaginary zero."""
    return Complex(z.real + amount, z.imag)


def _zero_where(condition: Value, x: Value) -> Value:
    return x.g.Where(condition, 0, x)


def _is_zero(z: Complex) -> Value:
    g = z.real.g
    return g.Equal(z.real, 0) & g.Equal(z.imag, 0)


def _quotient(a: Complex, b: Complex) -> Complex:
    g = a.real.g
    # Scaling keeps the squares in range. Division by zero gives each part's own infinity, as in PyTorch.
    scale, zero = g.Max(g.Abs(b.real), g.Abs(b.imag)), _is_zero(b)
    unit = Complex(g.Where(zero, 1, b.real / scale), _zero_where(zero, b.imag / scale))
    square = unit.real * unit.real + unit.imag * unit.imag
    return (a * unit.conjugate()).map(lambda x: x / square / scale)


@translates_complex("div", "divide", "true_divide")
def divide(g: Builder, a: Complex, b: Any, *, rounding_mode: None = None) -> Complex:
    if isinstance(b, Complex | complex):
        return _quotient(a, Complex.of(g, b, a.dtype))
    return a.map(lambda x: x / g.tensor(b, a.dtype))


def _reciprocal(z: Complex) -> Complex:
    return _quotient(Complex.of(z.real.g, 1, z.dtype), z)


def _sign(z: Complex) -> Complex:
    size = magnitude(z)
    return z.map(lambda x: _zero_where(x.g.Equal(size, 0), x / size))


def _exp(z: Complex) -> Complex:
    g = z.real.g
    turned = polar(g, g.Exp(z.real), z.imag)
    return Complex(turned.real, g.Where(g.Equal(z.imag, 0), z.imag, turned.imag))  # Not infinity times zero.


def _expm1(z: Complex) -> Complex:
    g = z.real.g
    half = g.Sin(z.imag * 0.5)
    return Complex(translated("expm1", z.real) * g.Cos(z.imag) - half * half * 2, _exp(z).imag)


def _sigmoid(z: Complex) -> Complex:
    """e^z / (1 + e^z) on the left half and 1 / (1 + e^-z) on the right, so that neither overflows."""
    g, left = z.real.g, z.real < 0
    small = _exp(z.map(lambda x: g.Where(left, x, -x)))
    return _quotient(Complex(g.Where(left, small.real, 1), g.Where(left, small.imag, 0)), _shifted(small, 1))


def _log(z: Complex) -> Complex:
    return Complex(z.real.g.Log(magnitude(z)), _angle(z))


def _log1p(z: Complex) -> Complex:
    plain = _log(_shifted(z, 1))
    near = translated("log1p", z.real * (z.real + 2) + z.imag * z.imag) * 0.5
    return Complex(near.g.Where(magnitude(z) < 0.5, near, plain.real), plain.imag)


def _sqrt(z: Complex) -> Complex:
    g = z.real.g
    large = g.Sqrt(magnitude(z) * 0.5 + g.Abs(z.real) * 0.5)
    small = _zero_where(g.Equal(large, 0), g.Abs(z.imag) * 0.5 / large)
    left = z.real < 0
    return Complex(g.Where(left, small, large), translated("copysign", g.Where(left, large, small), z.imag))


def _sinh(z: Complex) -> Complex:
    g = z.real.g
    return Complex(translated("sinh", z.real) * g.Cos(z.imag), translated("cosh", z.real) * g.Sin(z.imag))


def _cosh(z: Complex) -> Complex:
    g = z.real.g
    return Complex(translated("cosh", z.real) * g.Cos(z.imag), translated("sinh", z.real) * g.Sin(z.imag))


def _tanh(z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), divided through by cosh^2 x against overflow."""
    g = z.real.g
    tanh, sech = g.Tanh(z.real), 1 / translated("cosh", z.real)
    cos, sin = g.Cos(z.imag) * sech, g.Sin(z.imag) * sech
    return Complex(tanh, sin * cos).map(lambda x: x / (tanh * tanh + cos * cos))


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
def _asin(z: Complex) -> Complex:
    a, b = _sqrt(_shifted(z * -1, 1)), _sqrt(_shifted(z, 1))
    return Complex(translated("atan2", z.real, (a * b).real), translated("asinh", (a.conjugate() * b).imag))


def _acos(z: Complex) -> Complex:
    a, b = _sqrt(_shifted(z * -1, 1)), _sqrt(_shifted(z, 1))
    return Complex(translated("atan2", a.real, b.real) * 2, translated("asinh", (b.conjugate() * a).imag))


def _acosh(z: Complex) -> Complex:
    a, b = _sqrt(_shifted(z, -1)), _sqrt(_shifted(z, 1))
    return Complex(translated("asinh", (a.conjugate() * b).real), translated("atan2", a.imag, b.real) * 2)


def _atanh(z: Complex) -> Complex:
    return (_log1p(z) - _log1p(z * -1)) * 0.5


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """-i f(iz), for an odd f with real coefficients, which takes sinh to sin."""

    def apply(z: Complex) -> Complex:
        w = function(Complex(z.imag, z.real))
        return Complex(w.imag, w.real)

    return apply


_FUNCTIONS: dict[str, Callable[[Complex], Held]] = {
    "abs": magnitude,
    "angle": _angle,
    "sgn": _sign,
    "reciprocal": _reciprocal,
    "square": lambda z: z * z,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "exp": _exp,
    "exp2": lambda z: _exp(z * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z) * (1 / math.log(2)),
    "log10": lambda z: _log(z) * (1 / math.log(10)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(Complex(-z.imag, z.real)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}


@translates_complex(*_FUNCTIONS)
def function(g: Builder, z: Complex, *, op: str) -> Held:
    return _FUNCTIONS[op](z.map(lambda x: x.to(x.dtype.wide)))


@translates_complex("pow")
def power(g: Builder, base: Complex, exponent: Any) -> Complex:
    if isinstance(exponent, int | float) and exponent in (-2, -1, 1, 2, 3):
        product = functools.reduce(operator.mul, [base] * int(abs(exponent)))
        return product if exponent > 0 else _reciprocal(product)
    exponent = Complex.of(g, exponent, base.dtype)
    general = _exp(_log(base) * exponent)
    # The logarithm of zero is infinite: 0 ** w is 0 for Re w > 0, and z ** 0 is 1.
    one = _is_zero(exponent)
    plain = one | (_is_zero(base) & (exponent.real > 0))
    return Complex(g.Where(plain, one.to(base.dtype), general.real), _zero_where(plain, general.imag))
