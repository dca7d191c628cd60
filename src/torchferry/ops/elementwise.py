"""Arithmetic, rounding and elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchferry.graph import Builder, DType, Value, elementary
from torchferry.graph.elementary import FORMATS, any_true, cases, wide
from torchferry.ops.registry import Promoted, translates

_UNARY = {
    name.lower(): name
    for name in (
        *("Abs", "Neg", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Relu"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round"}


def _logarithm(x: Value, base: int) -> Value:
    """Exact at powers of the base, where a result one rounding short would change a later floor."""
    g, scale = x.g, 1 / math.log(base)
    limit = int(-FORMATS[x.dtype][1] / math.log2(base))
    whole = g.Clip(g.Floor(g.Log(x) * scale + 0.5), min=-limit, max=limit)
    return whole + g.Log(x / g.Pow(base, whole)) * scale


def _times_log(x: Value, y: Value, log: Value) -> Value:
    return x.g.Where(x.g.Equal(x, 0) & ~x.g.IsNaN(y), 0, x * log)


def _logaddexp2(a: Value, b: Value) -> Value:
    top = a.g.Max(a, b)
    a, b = (a.g.Where(a.g.Equal(x, top), 0, x - top) * math.log(2) for x in (a, b))
    return top + elementary.logaddexp(a, b) / math.log(2)


# Functions of one or two floats. The 16-bit types are computed in float32.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "angle": lambda x: x.g.Where(x < 0, math.pi, x.g.Where(x.g.IsNaN(x), x, 0)),
    "atan2": elementary.atan2,
    "copysign": elementary.copysign,
    "deg2rad": lambda x: x * (math.pi / 180),
    "exp2": lambda x: x.g.Pow(2, x),
    "expm1": elementary.expm1,
    "frac": lambda x: x - elementary.trunc(x),
    "hypot": elementary.hypot,
    "log10": lambda x: _logarithm(x, 10),
    "log1p": elementary.log1p,
    "log2": lambda x: _logarithm(x, 2),
    "logaddexp": elementary.logaddexp,
    "logaddexp2": _logaddexp2,
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": lambda x: x.g.Where(x.g.Equal(x, 0), 1, x.g.Sin(x * math.pi) / (x * math.pi)),
    "special_entr": lambda x: x.g.Where(x < 0, -math.inf, -_times_log(x, x, x.g.Log(x))),
    "special_spherical_bessel_j0": lambda x: cases((x.g.Equal(x, 0), 1), (x.g.IsInf(x), 0), otherwise=x.g.Sin(x) / x),
    "special_xlog1py": lambda x, y: _times_log(x, y, elementary.log1p(y)),
    "xlogy": lambda x, y: _times_log(x, y, x.g.Log(y)),
}


@translates(*_UNARY)
def unary(g: Builder, x: Promoted, *, op: str) -> Value:
    return g.emit(_UNARY[op], x)


@translates(*_FORMULAS)
def formula(g: Builder, a: Promoted, b: Promoted | None = None, *, op: str) -> Value:
    return _FORMULAS[op](*(wide(x) for x in (a, b) if x))


@translates("sign", "sgn")
def sign(g: Builder, x: Value) -> Value:
    return g.Where(g.IsNaN(x), 0, g.Sign(x)) if x.dtype.is_float else g.Sign(x)


@translates(*_ROUNDING, "trunc")
def rounding(g: Builder, x: Value, *, op: str, decimals: int = 0) -> Value:
    if not x.dtype.is_float:
        return x
    if decimals:
        scale = 10.0 ** abs(decimals)
        return g.Round(wide(x) * scale) / scale if decimals > 0 else g.Round(wide(x) / scale) * scale
    return elementary.trunc(x) if op == "trunc" else g.emit(_ROUNDING[op], x)


@translates("rsqrt")
def rsqrt(g: Builder, x: Promoted) -> Value:
    return g.Reciprocal(g.Sqrt(x))


@translates("logit")
def logit(g: Builder, x: Promoted, eps: float | None) -> Value:
    x = wide(x)
    if eps is not None and eps >= 0:
        low = g.tensor(eps, x.dtype)
        x = g.Where(x < low, low, g.Min(x, 1 - low))
    return g.Log(x / (1 - x))


def _product(a: Value, b: Value) -> Value:
    return a & b if a.dtype is DType.bool else a * b


def scaled(x: Value, factor: Any) -> Value:
    return x if factor == 1 else _product(x, x.g.tensor(factor, x.dtype))


@translates("add")
def add(g: Builder, a: Promoted, b: Promoted, scale: Any = 1, *, alpha: Any = 1) -> Value:
    b = scaled(scaled(b, scale), alpha)
    return a | b if a.dtype is DType.bool else a + b


@translates("sub")
def sub(g: Builder, a: Promoted, b: Promoted, scale: Any = 1, *, alpha: Any = 1) -> Value:
    return a - scaled(scaled(b, scale), alpha)


@translates("rsub")
def rsub(g: Builder, a: Promoted, b: Promoted, scale: Any = 1, *, alpha: Any = 1) -> Value:
    return sub(g, b, a, scale, alpha=alpha)


def _with_factor(a: Value, b: Any, exact: bool = False) -> tuple[Value, Value]:
    """PyTorch multiplies and divides a 16-bit float by a number without first rounding the number.

    Unless `exact`, a constant in float16's normal range is rounded, which keeps the graph in float16.
    """
    g = a.g
    if a.dtype is not a.dtype.wide and (factor := g.tensor(b)).dtype is not a.dtype and not factor.rank:
        number = factor.scalar
        held = number is not None and float(factor.to(a.dtype).scalar) == number
        near = number is not None and a.dtype is DType.float16 and 2**-14 < abs(number) < 65504
        if not held and (exact or not near):
            a = wide(a)
    return a, g.tensor(b, a.dtype)


@translates("mul")
def mul(g: Builder, a: Promoted, b: Any) -> Value:
    return _product(*_with_factor(a, b))


def _floor_quotient(a: Value, b: Value) -> Value:
    g, quotient = a.g, a / b
    if not a.dtype.is_float:
        if b.scalar is not None and b.scalar > 0:
            return quotient - (quotient * b > a).to(a.dtype)
        return quotient - (~g.Equal(quotient * b, a) & ((a < 0) ^ (b < 0))).to(a.dtype)
    # The floor of the rounded quotient would make 1 // 0.1 ten.
    rest = g.Mod(a, b, fmod=1)
    nearly = (a - rest) / b - (rest * g.Sign(b) < 0).to(a.dtype)
    whole = g.Floor(nearly)
    whole = g.Where(g.Abs(nearly) > 0, whole + (nearly - whole > 0.5).to(a.dtype), quotient * 0)
    return whole if b.scalar else g.Where(g.Equal(b, 0), quotient, whole)


@translates("div", "true_divide")
def div(g: Builder, a: Promoted, b: Any, *, rounding_mode: str | None = None) -> Value:
    a, b = _with_factor(a, b, exact=bool(rounding_mode))
    if rounding_mode == "floor":
        return _floor_quotient(wide(a), wide(b))
    return elementary.trunc(a / b) if rounding_mode and a.dtype.is_float else a / b


@translates("floor_divide")
def floor_divide(g: Builder, a: Promoted, b: Any) -> Value:
    return div(g, a, b, rounding_mode="floor")


@translates("fmod")
def fmod(g: Builder, a: Promoted, b: Promoted) -> Value:
    return g.Mod(a, b, fmod=1)


@translates("remainder")
def remainder(g: Builder, a: Promoted, b: Promoted) -> Value:
    if not a.dtype.is_float:
        return a % b
    rest = fmod(g, a, b)
    return g.Where(scaled(rest, 1 if (b.scalar or 0) > 0 else g.Sign(b)) < 0, rest + b, rest)


def _integer_power(a: Value, b: Value) -> Value:
    """By squaring: ONNX Runtime's Pow goes through float64, which drops digits and does not wrap around."""
    g = a.g
    if b.scalar is not None and b.scalar > 0 and b.rank <= a.rank:
        result = a
        for bit in f"{b.scalar:b}"[1:]:
            result = result * result * a if bit == "1" else result * result
        return result

    def step(_: Value, result: Value, square: Value, rest: Value) -> list[Value]:
        return [any_true(rest > 1), g.Where(rest % 2 > 0, result * square, result), square * square, rest / 2]

    rest = g.Where(b < 0, b % 2, b)
    result = g.loop(None, [g.full((a * b).shape, 1, a.dtype), a, rest], step, proceed=any_true(rest > 0))[0]
    return g.Where((b < 0) & ~g.Equal(g.Abs(a), 1), 0, result)


@translates("pow", "float_power")
def pow_(g: Builder, a: Promoted, b: Promoted) -> Value:
    if not a.dtype.is_float:
        dtype = DType.int32 if a.dtype is DType.bool else a.dtype
        return _integer_power(a.to(dtype), b.to(dtype))
    # Unlike Pow, a root is NaN at minus infinity. PyTorch takes one in every dtype but float16.
    if not b.rank and b.scalar in (0.5, -0.5) and a.dtype is not DType.float16:
        return g.Sqrt(a) if b.scalar > 0 else rsqrt(g, a)
    return g.Pow(a, b)


@translates("addcmul", "addcdiv")
def add_product(g: Builder, x: Promoted, a: Promoted, b: Promoted, *, value: Any = 1, op: str) -> Value:
    x, a, b = (x, a, b) if value == 1 else map(wide, (x, a, b))
    return x + (scaled(a, value) * b if op == "addcmul" else scaled(a, value) / b)


@translates("lerp")
def lerp(g: Builder, start: Promoted, end: Promoted, weight: Any) -> Value:
    """From the nearer end, so that both ends are met exactly."""
    start, end, weight = wide(start), wide(end), g.tensor(weight, start.dtype.wide)
    near, forward, backward = g.Abs(weight) < 0.5, start + weight * (end - start), end + (weight - 1) * (end - start)
    return g.Where(near, forward, backward) if near.scalar is None else forward if near.scalar else backward
