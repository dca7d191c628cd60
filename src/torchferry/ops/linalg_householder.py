"""QR factorisation by Householder reflections, with LAPACK's signs."""

from __future__ import annotations

from torchferry.graph import Builder, Value
from torchferry.ops import matrices as m
from torchferry.ops.registry import translates


def _reflected(c: Value, a: Value, k: Value, tau: Value) -> Value:
    """`c` under the reflection whose vector is stored below the diagonal in column `k` of `a`."""
    v = m.put(m.only(m.rows(a) > k, m.column(a, k)), m.rows(a), k, a.g.tensor(1, a.dtype))
    return c - v * (tau * (v.swap() @ c))


@translates("geqrf")
def geqrf(g: Builder, a: Value) -> tuple[Value, Value]:
    """R, with the reflections' vectors below its diagonal, and their factors."""
    rows, columns = m.rows(a), m.columns(a)

    def step(k: Value, a: Value, taus: Value) -> list[Value]:
        old = m.column(a, k)
        head, tail = m.row(old, k), m.along("ReduceSum", m.only(rows > k, g.Abs(old)), -2)
        scale = m.divisor(g.Abs(head) + tail)  # Keeps the squares from overflowing.
        scaled = m.only(rows >= k, old) / scale
        length = g.Sqrt(scaled.swap() @ scaled) * scale
        beta = g.Where(g.Equal(tail, 0), head, g.Where(head < 0, length, -length))
        tau = (beta - head) / m.divisor(beta)
        a = m.put(a, columns, k, g.Where(rows > k, old / m.divisor(head - beta), m.put(old, rows, k, beta)))
        return [g.Where((rows >= k) & (columns > k), _reflected(a, a, k, tau), a), m.put(taus, m.columns(taus), k, tau)]

    a = m.precise(a)
    packed, taus = m.repeat(m.steps(a), step, a, g.full((*a.shape[:-2], 1, m.steps(a)), 0, a.dtype))
    return packed, taus.squeeze(-2)


@translates("ormqr")
def ormqr(g: Builder, a: Value, taus: Value, c: Value, left: bool = True, transpose: bool = False) -> Value:
    def step(k: Value, c: Value) -> list[Value]:
        return [_reflected(c, a, k, m.row(factors, k))]

    a, factors = m.precise(a), m.precise(taus).unsqueeze(-1)
    (product,) = m.repeat(taus.shape[-1], step, m.precise(c if left else c.swap()), backward=left != transpose)
    return product if left else product.swap()


@translates("linalg_householder_product")
def householder_product(g: Builder, a: Value, taus: Value) -> Value:
    return ormqr(g, a, taus, m.eye(a, *a.shape[-2:]))


@translates("linalg_qr")
def qr(g: Builder, a: Value, mode: str = "reduced") -> tuple[Value, Value]:
    packed, taus = geqrf(g, a)
    count = a.shape[-2] if mode == "complete" else m.steps(a)
    q = g.full([0], 0, a.dtype) if mode == "r" else ormqr(g, packed, taus, m.eye(packed, a.shape[-2], count))
    return q, m.triangle(packed.slice(-2, 0, count), upper=True)
