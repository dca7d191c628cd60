"""Arithmetic, comparisons and logic."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, DType, Value
from torchferry.ops.registry import Compared, Promoted, translates

_UNARY = {
    name.lower(): name
    for name in (
        *("Abs", "Neg", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Relu"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
_BITWISE = {
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "bitwise_xor": "Xor",
    "__and__": "And",
    "__or__": "Or",
    "__xor__": "Xor",
}


@translates(*_UNARY)
def unary(g: Builder, x: Promoted, *, op: str) -> Value:
    return g.emit(_UNARY[op], x)


@translates("floor", "ceil", "round.default")
def rounding(g: Builder, x: Value, *, op: str) -> Value:
    return g.emit(_ROUNDING[op], x) if x.dtype.is_float else x


@translates("rsqrt")
def rsqrt(g: Builder, x: Promoted) -> Value:
    return g.Reciprocal(g.Sqrt(x))


def _scaled(x: Value, alpha: Any) -> Value:
    return x if alpha == 1 else x * x.g.tensor(alpha, x.dtype)


@translates("add")
def add(g: Builder, a: Promoted, b: Promoted, scale: Any = 1, *, alpha: Any = 1) -> Value:
    return a + _scaled(_scaled(b, scale), alpha)


@translates("sub")
def sub(g: Builder, a: Promoted, b: Promoted, scale: Any = 1, *, alpha: Any = 1) -> Value:
    return a - _scaled(_scaled(b, scale), alpha)


@translates("rsub")
def rsub(g: Builder, a: Promoted, b: Promoted, scale: Any = 1, *, alpha: Any = 1) -> Value:
    return sub(g, b, a, scale, alpha=alpha)


@translates("mul")
def mul(g: Builder, a: Promoted, b: Promoted) -> Value:
    return a & b if a.dtype is DType.bool else a * b


@translates("div", "true_divide")
def div(g: Builder, a: Promoted, b: Promoted, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode and a.dtype.is_float:
        return NotImplemented
    return (a - a % b) / b if rounding_mode == "floor" else a / b


@translates("floor_divide")
def floor_divide(g: Builder, a: Promoted, b: Promoted) -> Value:
    return div(g, a, b, rounding_mode="floor")


@translates("remainder")
def remainder(g: Builder, a: Promoted, b: Promoted) -> Value:
    return NotImplemented if a.dtype.is_float else a % b


@translates("pow")
def pow_(g: Builder, a: Promoted, b: Promoted) -> Value:
    return g.Pow(a, b)


@translates("maximum", "max.other")
def maximum(g: Builder, a: Promoted, b: Promoted) -> Value:
    return g.Max(a, b)


@translates("minimum", "min.other")
def minimum(g: Builder, a: Promoted, b: Promoted) -> Value:
    return g.Min(a, b)


@translates("clamp", "clip", "hardtanh")
def clamp(g: Builder, x: Promoted, low: Promoted | None, high: Promoted | None = None) -> Value:
    if (
        low
        and high
        and low.rank == high.rank == 0
        and None not in (low.scalar, high.scalar)
        and low.scalar <= high.scalar
    ):
        return g.Clip(x, min=low.scalar, max=high.scalar)
    x = g.Max(x, low) if low else x
    return g.Min(x, high) if high else x


@translates(*_COMPARISONS)
def compare(g: Builder, a: Compared, b: Compared, *, op: str) -> Value:
    return g.emit(_COMPARISONS[op], a, b)


@translates("ne")
def not_equal(g: Builder, a: Compared, b: Compared) -> Value:
    return ~g.Equal(a, b)


@translates(*_LOGIC)
def logic(g: Builder, a: Promoted, b: Promoted, *, op: str) -> Value:
    return g.emit(_LOGIC[op], a, b)


@translates(*_BITWISE)
def bitwise(g: Builder, a: Promoted, b: Promoted, *, op: str) -> Value:
    return g.emit(_BITWISE[op] if a.dtype is DType.bool else f"Bitwise{_BITWISE[op]}", a, b)


@translates("logical_not", "bitwise_not")
def invert(g: Builder, x: Promoted) -> Value:
    return ~x if x.dtype is DType.bool else -1 - x


@translates("isnan")
def isnan(g: Builder, x: Value) -> Value:
    return g.IsNaN(x) if x.dtype.is_float else g.full(x.shape, False, DType.bool)


@translates("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(g: Builder, condition: Value, a: Promoted, b: Promoted) -> Value:
    return g.Where(condition.to(DType.bool), a, b)


@translates("masked_fill")
def masked_fill(g: Builder, x: Value, mask: Value, fill: Promoted) -> Value:
    return g.Where(mask, fill, x)
