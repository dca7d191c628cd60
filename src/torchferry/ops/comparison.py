"""Comparisons, tests of single elements, and choices between elements."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, DType, Value, dims, elementary
from torchferry.graph.elementary import any_true, cases
from torchferry.ops.registry import Compared, Promoted, translates

_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_TESTS: dict[str, tuple[str, dict[str, int]]] = {
    "isnan": ("IsNaN", {}),
    "isinf": ("IsInf", {}),
    "isposinf": ("IsInf", {"detect_negative": 0}),
    "isneginf": ("IsInf", {"detect_positive": 0}),
}


@translates(*_COMPARISONS)
def compare(g: Builder, a: Compared, b: Compared, *, op: str) -> Value:
    return g.emit(_COMPARISONS[op], a, b)


@translates("ne")
def not_equal(g: Builder, a: Compared, b: Compared) -> Value:
    return ~g.Equal(a, b)


@translates(*_TESTS)
def is_special(g: Builder, x: Value, *, op: str) -> Value:
    test, attributes = _TESTS[op]
    return g.emit(test, x, **attributes) if x.dtype.is_float else g.full(x.shape, False, DType.bool)


@translates("isfinite")
def isfinite(g: Builder, x: Value) -> Value:
    return g.Abs(x) < math.inf if x.dtype.is_float else g.full(x.shape, True, DType.bool)


@translates("signbit")
def signbit(g: Builder, x: Value) -> Value:
    return elementary.signbit(x) if x.dtype.is_float else x < 0


@translates("isclose")
def isclose(g: Builder, a: Value, b: Value, rtol: float, atol: float, equal_nan: bool) -> Value:
    same = g.Equal(a, b)
    if equal_nan and a.dtype.is_float:
        same |= g.IsNaN(a) & g.IsNaN(b)
    if not (rtol or atol):
        return same
    a, b = (x if x.dtype.is_float else x.to(DType.float32) for x in (a, b))
    gap = g.Abs(a - b)
    return same | ((gap < math.inf) & (gap <= g.Abs(elementary.wide(b) * rtol).to(b.dtype) + atol))


@translates("allclose")
def allclose(g: Builder, a: Value, b: Value, rtol: float, atol: float, equal_nan: bool) -> Value:
    return ~any_true(~isclose(g, a, b, rtol, atol, equal_nan))


@translates("equal")
def equal(g: Builder, a: Compared, b: Compared) -> Value:
    alike = dims.prod(map(dims.eq, a.shape, b.shape)) if a.rank == b.rank else 0
    if alike == 0:
        return g.tensor(False)
    for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
        a, b = (x if m == n else x.slice(axis, 0, dims.minimum(m, n)) for x in (a, b))
    same = ~any_true(~g.Equal(a, b))
    return same if alike == 1 else same & g.tensor(alike, DType.bool)


@translates("maximum", "max.other")
def maximum(g: Builder, a: Promoted, b: Promoted) -> Value:
    return g.Max(a, b)


@translates("minimum", "min.other", "clamp_max")
def minimum(g: Builder, a: Promoted, b: Promoted) -> Value:
    return g.Min(a, b)


@translates("fmax", "fmin")
def extreme_number(g: Builder, a: Promoted, b: Promoted, *, op: str) -> Value:
    wins = a > b if op == "fmax" else a < b
    return g.Where(wins | g.IsNaN(b) if a.dtype.is_float else wins, a, b)


@translates("clamp", "clip", "hardtanh", "clamp_min")
def clamp(g: Builder, x: Promoted, low: Promoted | None, high: Promoted | None = None) -> Value:
    bounds = [bound.scalar for bound in (low, high) if bound and not bound.rank and bound.scalar is not None]
    if len(bounds) == 2 and bounds[0] <= bounds[1]:
        return g.Clip(x, min=bounds[0], max=bounds[1])
    x = g.Max(x, low) if low else x
    return g.Min(x, high) if high else x


@translates("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(g: Builder, condition: Value, a: Promoted, b: Promoted) -> Value:
    return g.Where(condition.to(DType.bool), a, b)


@translates("masked_fill")
def masked_fill(g: Builder, x: Value, mask: Value, fill: Promoted) -> Value:
    return g.Where(mask, fill, x)


@translates("heaviside")
def heaviside(g: Builder, x: Value, at_zero: Promoted) -> Value:
    return g.Where(g.Equal(x, 0), at_zero, (x > 0).to(x.dtype))


@translates("nan_to_num")
def nan_to_num(g: Builder, x: Value, nan: Any, high: Any, low: Any) -> Value:
    if not x.dtype.is_float:
        return x
    top = elementary.largest(x.dtype)
    nan, high, low = (g.tensor(d if v is None else v, x.dtype) for v, d in ((nan, 0), (high, top), (low, -top)))
    return cases((g.IsNaN(x), nan), (x > top, high), (x < -top, low), otherwise=x)
