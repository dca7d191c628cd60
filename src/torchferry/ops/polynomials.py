"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchferry.graph import Builder, DType, Value
from torchferry.graph.elementary import any_true
from torchferry.ops.registry import Promoted, translates

_MOST_UNROLLED = 32


def _fused(a: Value, b: Value, c: Value) -> Value:
    """a * b - c, rounded once as in PyTorch's kernels. Near a root, the recurrence magnifies the difference."""
    return (a.to(DType.float64) * b.to(DType.float64) - c.to(DType.float64)).to(a.dtype)


def _chebyshev(x: Value, k: Any, current: Value, previous: Value) -> Value:
    return _fused(x + x, current, previous)


# The polynomial of degree 1, and that of degree k + 1 from those of degrees k and k - 1.
_FAMILIES: dict[str, tuple[Callable[[Value], Value], Callable[[Value, Any, Value, Value], Value]]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: x + x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: x + x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: x + x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: x + x, lambda x, k, q, p: _fused(x + x, q, p * (2 * k))),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, q, p: _fused(x, q, p * k)),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, q, p: _fused(1 - x + 2 * k, q, p * k) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, q, p: _fused(x * (2 * k + 1), q, p * k) / (k + 1)),
}


@translates(*(f"special_{name}" for name in _FAMILIES), *(f"special_shifted_chebyshev_polynomial_{k}" for k in "tuvw"))
def orthogonal_polynomial(g: Builder, x: Promoted, degree: Promoted, *, op: str) -> Value:
    first, advance = _FAMILIES[op.removeprefix("special_").removeprefix("shifted_")]
    x = x + x - 1 if "shifted" in op else x
    shape = (x * degree).shape
    current, previous = first(x).expand(*shape), g.full(shape, 1, x.dtype)
    if degree.scalar is not None and 1 <= degree.scalar <= _MOST_UNROLLED:
        for k in range(1, int(degree.scalar)):
            current, previous = advance(x, k, current, previous), current
        return current
    defined = (degree > -1) & (degree < 2.0**63)
    # PyTorch gives up on Hermite polynomials that would overflow.
    refused = degree >= ((513 if x.dtype is DType.float64 else 129) if "hermite" in op else math.inf)
    rounds = g.Where(defined & ~refused, degree, 0)

    def step(index: Value, current: Value, previous: Value) -> list[Value]:
        k = index.to(x.dtype) + 1
        following = g.Where(rounds < k + 1, current, advance(x, k, current, previous))
        return [any_true((rounds >= k + 2) & ~g.IsNaN(following)), following, current]

    result = g.loop(None, [current, previous], step, proceed=any_true(rounds >= 2))[0]
    return g.Where(defined, g.Where(refused, math.nan, g.Where(degree < 1, 1, result)), 0)
