"""Powers, exponentials, norms and condition numbers of matrices."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import total, wide
from torchferry.ops import matrices as m
from torchferry.ops.linalg_elimination import inverse
from torchferry.ops.linalg_jacobi import singular_values
from torchferry.ops.registry import Fixed, Ints, Promoted, translates

_TAYLOR_TERMS = 18  # At a norm of one, the next term is 1 / 19!, which float64 cannot see.


@translates("linalg_matrix_power", "matrix_power")
def matrix_power(g: Builder, a: Value, n: int) -> Value:
    if n < 0:
        return matrix_power(g, inverse(g, a)[0], -n)
    if n < 2:
        return a if n else m.eye(a, *a.shape[-2:])
    half = matrix_power(g, a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def _frobenius(a: Value) -> Value:
    return a.g.Sqrt(m.along("ReduceSum", a * a, -2, -1))


@translates("linalg_matrix_exp", "matrix_exp")
def matrix_exp(g: Builder, a: Value) -> Value:
    """Halve each matrix until its norm is at most one, sum Taylor's series, and square as often."""
    a = m.precise(a)
    norm, one = _frobenius(a), m.eye(a, *a.shape[-2:])
    halvings = m.only((norm > 1) & (norm < math.inf), g.Ceil(g.Log(norm) / math.log(2)))
    small = a / g.Pow(2, halvings) + (norm - norm)  # All NaN if an entry is not finite.

    def add_term(k: Value, series: Value) -> list[Value]:
        return [one + small @ series / m.precise(k + 1)]

    def square(k: Value, power: Value) -> list[Value]:
        return [g.Where(m.precise(k) < halvings, power @ power, power)]

    (series,) = m.repeat(_TAYLOR_TERMS, add_term, one, backward=True)
    most = g.Max(m.along("ReduceMax", halvings, *range(a.rank), keep=False), 0)
    return m.repeat(g.as_size(most.to(DType.int64), 0), square, series)[0]


@translates("vander")
def vander(g: Builder, x: Promoted, count: Dim | None, increasing: bool) -> Value:
    count, base = x.shape[-1] if count is None else count, x.unsqueeze(-1)
    exponents = g.arange(count) if increasing else g.Sub(count - 1, g.arange(count))
    if x.dtype.is_float:
        return g.Pow(m.precise(base), m.precise(exponents))
    ones = g.full((*x.shape, count), 1, x.dtype)
    return m.repeat(count, lambda k, powers: [g.Where(exponents > k, powers * base, powers)], ones)[0]


@translates("linalg_vander")
def linalg_vander(g: Builder, x: Promoted, *, N: Dim | None = None) -> Value:
    return vander(g, x if x.rank else x.unsqueeze(0), N, increasing=True)


def _norm(a: Value, order: Any) -> Value:
    g = a.g
    if order == "fro":
        return _frobenius(wide(a)).squeeze(-2, -1)
    sizes = singular_values(a) if order in ("nuc", 2, -2) else total(g.Abs(a), -2 if abs(order) == 1 else -1)
    summed = total(sizes, -1)
    if order == "nuc":
        return summed
    # The sum is NaN if a size is, and zero if there are none.
    return g.Where(summed > 0, m.along("ReduceMax" if order > 0 else "ReduceMin", sizes, -1, keep=False), summed)


@translates("linalg_matrix_norm")
def matrix_norm(g: Builder, a: Promoted, order: Fixed, axes: Ints, keepdim: bool) -> Value:
    axes = [axis % a.rank for axis in axes]
    norm = _norm(a.permute(*(axis for axis in range(a.rank) if axis not in axes), *axes), order)
    return norm.unsqueeze(*axes) if keepdim else norm


@translates("nuclear_norm")
def nuclear_norm(g: Builder, a: Value, *arguments: Fixed) -> Value:
    *axes, keepdim = arguments
    return matrix_norm(g, a, "nuc", axes[0] if axes else (0, 1), keepdim)


@translates("linalg_cond")
def cond(g: Builder, a: Value, order: float | None) -> Value:
    a = m.precise(a)
    if order in (None, 2, -2):
        ratio = _norm(a, order or 2) / _norm(a, -(order or 2))
        return ratio if dims.nonnegative(m.steps(a) - 1) else m.only(g.tensor(m.steps(a)) > 0, ratio)
    undone, singular = inverse(g, a)
    product = _norm(a, order) * _norm(undone, order)
    return g.Where((singular > 0) | g.IsNaN(product), math.inf, product)
