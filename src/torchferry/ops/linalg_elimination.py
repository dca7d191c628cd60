"""Gaussian elimination with partial pivoting, Cholesky's method, and the solvers that use them."""

from __future__ import annotations

import math

from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Value, dims
from torchferry.graph.elementary import total
from torchferry.graph.ir import Type
from torchferry.ops import matrices as m
from torchferry.ops.registry import Ints, translates


def factor(a: Value) -> tuple[Value, Value]:
    """LAPACK's getrf: L and U in one matrix, and the row that each step swapped in, counted from zero."""
    g, rows, columns = a.g, m.rows(a), m.columns(a)

    def step(k: Value, a: Value, pivots: Value) -> list[Value]:
        size = g.Abs(m.column(a, k))
        best = g.ArgMax(g.Where(rows < k, -1, g.Where(g.IsNaN(size), math.inf, size)), axis=a.rank - 2, keepdims=1)
        a = m.swap_rows(a, k, best)
        top = m.row(a, k)
        factors = m.column(a, k) / m.divisor(m.column(top, k))
        eliminated = m.put(a - factors * top, columns, k, factors)
        return [g.Where((rows > k) & (columns >= k), eliminated, a), m.put(pivots, m.columns(pivots), k, best)]

    lu, pivots = m.repeat(m.steps(a), step, m.precise(a), g.full((*a.shape[:-2], 1, m.steps(a)), 0, DType.int64))
    return lu, pivots.squeeze(-2)


def _permuted(b: Value, pivots: Value, *, backward: bool = False) -> Value:
    def step(k: Value, b: Value) -> list[Value]:
        return [m.swap_rows(b, k, m.row(pivots.unsqueeze(-1), k))]

    return m.repeat(pivots.shape[-1], step, m.batched(b, pivots.shape[:-1]), backward=backward)[0]


def solve_factored(lu: Value, pivots: Value, b: Value, *, transposed: bool = False) -> Value:
    if transposed:
        y = m.substitute(lu.swap(), m.precise(b), upper=False)
        return _permuted(m.substitute(lu.swap(), y, upper=True, unit=True), pivots, backward=True)
    return m.substitute(lu, m.substitute(lu, _permuted(m.precise(b), pivots), upper=False, unit=True), upper=True)


def _zero_pivot(lu: Value) -> Value:
    return m.first_true(lu.g.Equal(m.diagonal(lu), 0))


def _internal(a: Value) -> tuple[Value, ...]:
    """Stand-ins for the factors that PyTorch keeps for gradients. They depend on the input's strides."""
    problem = Unsupported("This uses the factors that a solver keeps for its gradient.", "Call torch.linalg.lu_factor.")
    return a.g.missing(problem, [a], [a, Type(DType.int32, a.shape[:-1])])


@translates("linalg_lu_factor_ex")
def lu_factor(g: Builder, a: Value, *, pivot: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    if not pivot:
        raise Unsupported("An LU factorisation without pivoting cannot be exported.", "Pass pivot=True.")
    lu, pivots = factor(a)
    return lu, pivots + 1, _zero_pivot(lu)


@translates("lu_unpack")
def lu_unpack(g: Builder, lu: Value, pivots: Value, data: bool = True, order: bool = True) -> tuple[Value, ...]:
    count, nothing = m.steps(lu), g.full([0], 0, lu.dtype)
    height = lu.shape[-2]
    p = _permuted(m.eye(lu, height, height), pivots.to(DType.int64) - 1, backward=True)
    lower = m.triangle(lu.slice(-1, 0, count), strict=True) + m.eye(lu, height, count)
    upper = m.triangle(lu.slice(-2, 0, count), upper=True)
    return p if order else nothing, *((lower, upper) if data else (nothing, nothing))


@translates("linalg_lu")
def lu(g: Builder, a: Value, *, pivot: bool = True) -> tuple[Value, ...]:
    packed, pivots, _ = lu_factor(g, a, pivot=pivot)
    return lu_unpack(g, packed, pivots)


@translates("linalg_lu_solve")
def lu_solve(g: Builder, lu: Value, pivots: Value, b: Value, *, left: bool = True, adjoint: bool = False) -> Value:
    x = solve_factored(m.precise(lu), pivots.to(DType.int64) - 1, b if left else b.swap(), transposed=adjoint == left)
    return x if left else x.swap()


def solve_matrices(a: Value, b: Value, *, left: bool) -> tuple[Value, Value]:
    """The solution, and LAPACK's `info`."""
    lu, pivots, info = lu_factor(a.g, a)
    return lu_solve(a.g, lu, pivots, b, left=left), info


@translates("_linalg_solve_ex")
def solve(g: Builder, a: Value, b: Value, *, left: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    vectors = m.holds_vectors(a, b)
    x, info = solve_matrices(a, b.unsqueeze(-1) if vectors else b, left=left)
    return x.squeeze(-1) if vectors else x, *_internal(a), info


@translates("linalg_inv_ex")
def inverse(g: Builder, a: Value, *, check_errors: bool = False) -> tuple[Value, Value]:
    lu, pivots = factor(a)
    return solve_factored(lu, pivots, m.eye(lu, *a.shape[-2:])), _zero_pivot(lu)


@translates("linalg_tensorinv")
def tensorinv(g: Builder, a: Value, cut: int) -> Value:
    size = dims.prod(a.shape[:cut])
    return inverse(g, a.reshape(size, size))[0].reshape(*a.shape[cut:], *a.shape[:cut])


@translates("linalg_tensorsolve")
def tensorsolve(g: Builder, a: Value, b: Value, last: Ints | None) -> Value:
    moved = [axis % a.rank for axis in last or ()]
    a = a.permute(*(axis for axis in range(a.rank) if axis not in moved), *moved)
    return solve_factored(*factor(a.reshape(b.numel, b.numel)), b.reshape(b.numel, 1)).reshape(*a.shape[b.rank :])


@translates("_linalg_det", "_linalg_slogdet")
def determinant(g: Builder, a: Value, *, op: str) -> tuple[Value, ...]:
    lu, pivots = factor(a)
    terms = m.diagonal(lu)
    terms = g.Where(g.Equal(pivots, m.columns(pivots)), terms, -terms)
    if op == "_linalg_det":
        return m.along("ReduceProd", terms, -1, keep=False), *_internal(a)
    sign = m.along("ReduceProd", m.precise(terms > 0) - m.precise(terms < 0), -1, keep=False)
    return sign, total(g.Log(g.Abs(terms)), -1), *_internal(a)


@translates("logdet")
def logdet(g: Builder, a: Value) -> Value:
    sign, magnitude, *_ = determinant(g, a, op="_linalg_slogdet")
    return g.Where(sign < 0, math.nan, magnitude)


@translates("linalg_solve_triangular")
def solve_triangular(
    g: Builder, a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    a, b = (m.precise(x if left else x.swap()) for x in (a, b))
    x = m.substitute(a, b, upper=upper == left, unit=unitriangular)
    return x if left else x.swap()


@translates("triangular_solve")
def triangular_solve(g: Builder, b: Value, a: Value, upper: bool, transpose: bool, unit: bool) -> tuple[Value, Value]:
    x = solve_triangular(g, a.swap() if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, m.batched(a, b.shape[:-2])


@translates("linalg_cholesky_ex")
def cholesky(g: Builder, a: Value, *, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    a = m.precise(a.swap() if upper else a)
    rows, columns = m.rows(a), m.columns(a)

    def step(k: Value, lower: Value, failed: Value) -> list[Value]:
        rest = m.column(a, k) - lower @ m.row(lower, k).swap()
        pivot = m.row(rest, k)
        # As in LAPACK, a pivot that is not positive stays on the diagonal, and ends the work.
        stopped = g.Where(failed, m.column(a, k), m.put(m.column(a, k), rows, k, pivot))
        failed = failed | ~(pivot > 0)
        new = g.Where(failed, stopped, rest / g.Sqrt(pivot))
        return [m.put(lower, columns, k, m.only(rows >= k, new)), failed]

    start = g.full(a.shape, 0, a.dtype), g.full((*a.shape[:-2], 1, 1), False, DType.bool)
    lower = m.repeat(a.shape[-1], step, *start)[0]
    return lower.swap() if upper else lower, m.first_true(~(m.diagonal(lower) > 0))


@translates("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(g: Builder, b: Value, half: Value, upper: bool) -> Value:
    lower = m.precise(half.swap() if upper else half)
    return m.substitute(lower.swap(), m.substitute(lower, m.precise(b), upper=False), upper=True)


@translates("cholesky_inverse")
def cholesky_inverse(g: Builder, half: Value, upper: bool) -> Value:
    lower = m.precise(half.swap() if upper else half)
    undone = m.substitute(lower, m.eye(lower, *lower.shape[-2:]), upper=False)
    return undone.swap() @ undone
