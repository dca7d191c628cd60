"""Bunch and Kaufman's factorisation of symmetric matrices, in the layout of LAPACK's sytrf.

D has blocks of size one and two. Both pivots of a block of two are negative. A step's swap is not
applied to the columns of L before it.
"""

from __future__ import annotations

import math

from torchferry.graph import Builder, DType, Value
from torchferry.ops import matrices as m
from torchferry.ops.linalg_elimination import factor, solve_factored
from torchferry.ops.registry import translates

_GROWTH = (1 + math.sqrt(17)) / 8  # The threshold that least lets the entries grow.


def _pivot(a: Value, k: Value) -> tuple[Value, Value]:
    """The row to swap in, and whether the block has size two."""
    g, sizes = a.g, a.g.Abs(m.column(a, k))
    below = m.only(m.rows(a) > k, sizes)
    own, largest = m.row(sizes, k), m.along("ReduceMax", below, -2)
    best = g.ArgMax(below, axis=a.rank - 2, keepdims=1)
    other = g.Abs(m.pick_row(a, best)).swap()
    rival = m.along("ReduceMax", m.only((m.rows(a) >= k) & ~g.Equal(m.rows(a), best), other), -2)
    weak = (own < largest * _GROWTH) & (own < largest / rival * largest * _GROWTH)
    return g.Where(weak, best, k), weak & (m.pick_row(other, best) < rival * _GROWTH)


@translates("linalg_ldl_factor_ex")
def ldl_factor(g: Builder, a: Value, *, hermitian: bool = False, check_errors: bool = False) -> tuple[Value, ...]:
    rows, columns, size = m.rows(a), m.columns(a), a.shape[-1]

    def step(k: Value, rest: Value, ld: Value, pivots: Value, done: Value) -> list[Value]:
        """`rest` is what is left to factor. `done` marks the second column of a block."""
        best, wide = _pivot(rest, k)
        last = k + wide.to(DType.int64)
        a = m.swap_rows(m.swap_rows(rest, last, best).swap(), last, best)
        first, second = m.column(a, k), m.only(wide, m.pick_row(a, last).swap())
        # A block of one is inverted as if it were diag(p, 1).
        p, q, r = m.row(first, k), m.row(second, k), g.Where(wide, m.pick_row(second, last), 1)
        determinant = m.divisor(p * r - q * q)
        left, right = (first * r - second * q) / determinant, (second * p - first * q) / determinant
        written = m.put(ld, columns, last, g.Where(rows > last, right, second))
        new = [
            a - left * first.swap() - right * second.swap(),
            m.put(written, columns, k, g.Where(rows > last, left, first)),
            g.Where((columns >= k) & (columns <= last), g.Where(wide, -1 - best, best + 1), pivots),
        ]
        return [*(g.Where(done, *pair) for pair in zip((rest, ld, pivots), new, strict=True)), wide & ~done]

    a, batch = m.symmetric(m.precise(a)), a.shape[:-2]
    start = g.full((*batch, 1, size), 0, DType.int64), g.full((*batch, 1, 1), False, DType.bool)
    _, ld, pivots, _ = m.repeat(size, step, a, a, *start)
    pivots = pivots.squeeze(-2)
    return m.triangle(ld), pivots, m.first_true((pivots > 0) & ~(g.Abs(m.diagonal(ld)) > 0))


@translates("linalg_ldl_solve")
def ldl_solve(g: Builder, ld: Value, pivots: Value, b: Value, *, hermitian: bool = False) -> Value:
    ld, pivots = m.precise(ld), pivots.to(DType.int64).unsqueeze(-2)
    rows, columns, paired = m.rows(ld), m.columns(ld), pivots < 0
    seen = paired.to(DType.int64) @ (rows <= columns).to(DType.int64)
    opens = paired & g.Equal(seen % 2, 1)
    # At each step, this row is swapped with that one. A block's second step swaps nothing.
    this = columns + opens.to(DType.int64)
    that = g.Where(paired & ~opens, columns, g.Abs(pivots) - 1)
    in_block = rows <= this
    lower, blocks = m.only(~in_block, ld), m.symmetric(m.only(in_block, ld))

    def forward(k: Value, x: Value) -> list[Value]:
        x = m.swap_rows(x, m.column(this, k), m.column(that, k))
        return [x - m.column(lower, k) * m.row(x, k)]

    def backward(k: Value, x: Value) -> list[Value]:
        x = m.put(x, rows, k, m.row(x, k) - m.column(lower, k).swap() @ x)
        return [m.swap_rows(x, m.column(this, k), m.column(that, k))]

    (y,) = m.repeat(ld.shape[-1], forward, m.batched(m.precise(b), ld.shape[:-2]))
    return m.repeat(ld.shape[-1], backward, solve_factored(*factor(blocks), y), backward=True)[0]
