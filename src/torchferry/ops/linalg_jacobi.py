"""Singular values and symmetric eigenvalues by Jacobi's rotations, and what is built on them.

The signs of singular vectors and eigenvectors are LAPACK's free choice, so those are refused.
Results in which the signs cancel are exported.
"""

from __future__ import annotations

import math
from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import any_true, epsilon, total
from torchferry.graph.ir import Type
from torchferry.ops import matrices as m
from torchferry.ops.linalg_householder import qr
from torchferry.ops.registry import translates, translates_complex

_MOST_SWEEPS = 60  # Convergence is quadratic, and takes about ten.
_ORTHOGONAL = 1e-14  # The cosine below which two rows are left alone.
_NEGLIGIBLE = 1e-60  # The squared length below which a row is zero, in a matrix of size one.


def _dot(a: Value, b: Value) -> Value:
    return m.along("ReduceSum", a * b, -1)


def _normalised(a: Value) -> tuple[Value, Value]:
    """Matrices whose squares cannot overflow, and their scales. Those are NaN if an entry is not finite."""
    a = m.precise(a)
    scale = m.along("ReduceSum", a.g.Abs(a), -2, -1)
    scale = m.divisor(scale + (scale - scale))
    return a / scale, scale


def _orthogonalised(a: Value, *riders: Value) -> tuple[Value, ...]:
    """Rotate pairs of rows until all are orthogonal, and give the riders the same rotations.

    Round r pairs row i with row (r - i) mod n, so all pairs of a round turn at once.
    """
    g, count = a.g, a.shape[-2]

    def turn(r: Value, turned: Value, *state: Value) -> list[Value]:
        own = g.arange(count)
        partner = g.Where(own > r, r - own + count, r - own)

        def other(x: Value) -> Value:
            return g.Gather(x, partner, axis=x.rank - 2)

        square, overlap = _dot(state[0], state[0]), _dot(state[0], other(state[0]))
        overlap = overlap + other(overlap)  # Both rows must see the same number, whatever the order of summing.
        gap, order = other(square) - square, m.precise(partner - own).unsqueeze(1)
        large = (square > _NEGLIGIBLE) & ~g.Equal(order, 0)
        active = large & other(large) & (g.Abs(overlap) > g.Sqrt(square * other(square)) * _ORTHOGONAL)
        sign = g.Sign(g.Where(g.Equal(gap, 0), order, gap))
        tangent = m.only(active, sign * overlap / (g.Abs(gap) + g.Sqrt(gap * gap + overlap * overlap)))
        secant = g.Sqrt(tangent * tangent + 1)
        return [turned | active, *((x - tangent * other(x)) / secant for x in state)]

    def sweep(_: Value, *state: Value) -> list[Value]:
        turned, *rest = m.repeat(count, turn, g.full((*a.shape[:-1], 1), False, DType.bool), *state)
        return [any_true(turned), *rest]

    return g.loop(_MOST_SWEEPS, [a, *riders], sweep, proceed=g.tensor(True))


def _is_tall(a: Value) -> bool:
    """Whether there may be fewer columns than rows. Either answer is right; this one saves work."""
    return not dims.nonnegative(a.shape[-1] - a.shape[-2])


def _largest(values: Value, count: Dim) -> tuple[Value, Value]:
    """The largest of a column of values in falling order, and their places."""
    return values.g.TopK(values.squeeze(-1), K=count, axis=values.rank - 2, outputs=2)


def singular_values(a: Value) -> Value:
    unit, scale = _normalised(a.swap() if _is_tall(a) else a)
    (w,) = _orthogonalised(unit)
    return _largest(a.g.Sqrt(_dot(w, w)), m.steps(a))[0] * scale.squeeze(-1)


def _decomposed(a: Value) -> tuple[Value, Value, Value]:
    """(u, s, v) with `a == u.T @ (s * v)`. The column `s` is unsorted; where it is zero, so is the row of `v`."""
    unit, scale = _normalised(a)
    w, u = _orthogonalised(unit, m.eye(unit, a.shape[-2], a.shape[-2]))
    length = a.g.Sqrt(m.only(_dot(w, w) > _NEGLIGIBLE, _dot(w, w)))
    return u, length * scale, m.only(length > 0, w / length)


def _eigenpairs(a: Value) -> tuple[Value, Value]:
    """An unsorted column of the eigenvalues of a symmetric matrix, and its eigenvectors as rows."""
    g, (unit, scale) = a.g, _normalised(a)
    # The singular vectors of a positive definite matrix are its eigenvectors.
    shift = m.divisor(g.Sqrt(m.along("ReduceSum", unit * unit, -2, -1))) * 2
    (w,) = _orthogonalised(unit + m.eye(unit, *a.shape[-2:]) * shift)
    vectors = w / g.Sqrt(_dot(w, w))
    return _dot(vectors @ unit, vectors) * scale, vectors


def _vectors(a: Value, kind: str, values: str, *shapes: tuple[Dim, Dim]) -> tuple[Value, ...]:
    problem = Unsupported(
        f"This uses {kind}, whose signs LAPACK chooses in a way that no other program can repeat.",
        f"Use only the values (torch.linalg.{values}), or torch.linalg.pinv, polar or matrix_sqrth.",
    )
    return a.g.missing(problem, [a], [Type(a.dtype, (*a.shape[:-2], *shape)) for shape in shapes])


@translates("_linalg_svd")
def svd(g: Builder, a: Value, full: bool, with_vectors: bool, *, driver: str = "") -> tuple[Value, ...]:
    height, width = a.shape[-2:]
    shapes = [(height, height), (width, width)] if full else [(height, m.steps(a)), (m.steps(a), width)]
    u, vh = _vectors(a, "singular vectors", "svdvals", *shapes) if with_vectors else [g.full([0], 0, a.dtype)] * 2
    return u, singular_values(a), vh


@translates("svd")
def old_svd(g: Builder, a: Value, reduced: bool, with_vectors: bool) -> tuple[Value, ...]:
    u, s, vh = svd(g, a, not reduced, with_vectors)
    if with_vectors:
        return u, s, vh.swap()
    u, v = (g.full((*a.shape[:-2], size, size), 0, a.dtype) for size in a.shape[-2:])
    return u, s, v


@translates("linalg_eigvalsh")
def eigvalsh(g: Builder, a: Value, triangle: str) -> Value:
    return -_largest(-_eigenpairs(m.symmetric(a, upper=triangle.upper() == "U"))[0], a.shape[-1])[0]


@translates("_linalg_eigh")
def eigh(g: Builder, a: Value, triangle: str, with_vectors: bool) -> tuple[Value, Value]:
    (vectors,) = _vectors(a, "eigenvectors", "eigvalsh", (a.shape[-2], a.shape[-1]))
    return eigvalsh(g, a, triangle), vectors if with_vectors else g.full([0], 0, a.dtype)


@translates_complex("linalg_eig", "linalg_eigvals", "_linalg_eigvals")
def eig(g: Builder, a: Any) -> Value:
    raise Unsupported(
        "The eigenvalues of a general matrix come in an order that only LAPACK can repeat.",
        "If the matrix is symmetric, use torch.linalg.eigvalsh. Or give it a form with custom_translation_table=.",
    )


@translates("linalg_matrix_sqrth")
def matrix_sqrth(g: Builder, a: Value) -> Value:
    values, vectors = _eigenpairs(m.symmetric(a))
    return vectors.swap() @ (g.Sqrt(g.Where(values < 0, 0, values)) * vectors)


@translates("linalg_polar")
def polar(g: Builder, a: Value) -> tuple[Value, Value]:
    right, s, left = _decomposed(a.swap())
    # QR finds directions for the zero singular values, if they come last, and keeps the others up to sign.
    order = m.precise(g.Equal(_largest(s, a.shape[-1])[1].unsqueeze(-1), m.columns(a)))
    q, r = qr(g, (order @ left).swap())
    return g.Where(m.diagonal(r).unsqueeze(-2) < 0, -q, q) @ (order @ right), right.swap() @ (s * right)


def tolerances(a: Value, atol: Any, rtol: Any) -> tuple[Value, Value]:
    """The absolute and the relative size up to which a singular value counts as zero, with PyTorch's defaults."""
    g = a.g
    absolute = g.tensor(0 if atol is None else atol, DType.float64)
    if rtol is None:
        rounding = g.tensor(dims.maximum(*a.shape[-2:]), DType.float64) * epsilon(a.dtype)
        rtol = g.Where(absolute > 0, 0, rounding)
    return absolute, g.tensor(rtol, DType.float64)


def _cutoff(a: Value, s: Value, atol: Any, rtol: Any) -> Value:
    """For each matrix, the larger of the two tolerances. `s` has the singular values on its last axis."""
    absolute, relative = tolerances(a, atol, rtol)
    return a.g.Max(absolute, relative * m.along("ReduceMax", s, -1, keep=False)).unsqueeze(-1)


def _pseudoinverse(a: Value, atol: Any, rtol: Any) -> tuple[Value, Value, Value]:
    """Also the rank, and the singular values."""
    tall = _is_tall(a)
    u, s, v = _decomposed(a.swap() if tall else a)
    cutoff = _cutoff(a, s.squeeze(-1), atol, rtol).unsqueeze(-1)
    inverse = v.swap() @ a.g.Where(s <= cutoff, 0, u / s)
    rank = total((s > cutoff).to(DType.int64), -2, -1)
    return inverse.swap() if tall else inverse, rank, _largest(s, m.steps(a))[0]


@translates("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float")
def pinv(g: Builder, a: Value, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Value:
    return _pseudoinverse(m.symmetric(a) if hermitian else a, atol, rtol)[0]


@translates("linalg_matrix_rank.atol_rtol_tensor", "linalg_matrix_rank.atol_rtol_float")
def matrix_rank(g: Builder, a: Value, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Value:
    s = singular_values(m.symmetric(a) if hermitian else a)
    return total((s > _cutoff(a, s, atol, rtol)).to(DType.int64), -1)


@translates("linalg_lstsq")
def lstsq(g: Builder, a: Value, b: Value, rcond: float | None, *, driver: str = "gelsy") -> tuple[Value, ...]:
    driver = driver.lower()
    if driver == "gelsy" and rcond is not None and not 0 <= rcond <= math.sqrt(epsilon(a.dtype)):
        raise Unsupported(
            "With this rcond, the default driver of lstsq cuts the rank by an estimate of LAPACK's own.",
            'Pass driver="gelsd", which cuts by singular values.',
        )
    ratio = 0 if driver == "gels" else epsilon(a.dtype) if rcond is not None and rcond < 0 else rcond
    vectors = m.holds_vectors(a, b)
    b = m.precise(b.unsqueeze(-1) if vectors else b)
    inverse, rank, values = _pseudoinverse(a, None, ratio)
    x, nothing = inverse @ b, g.full([0], 0, a.dtype)
    batch = x.shape[:-2]
    return (
        x.squeeze(-1) if vectors else x,
        nothing if driver == "gelsy" else _residuals(a, x, b, None if driver == "gels" else rank),
        nothing if driver == "gels" else rank.expand(*batch),
        values.expand(*batch, m.steps(a)) if driver in ("gelsd", "gelss") else nothing,
    )


def _residuals(a: Value, x: Value, b: Value, rank: Value | None) -> Value:
    """They are empty unless the matrices are tall, and all of full rank where the driver finds the rank."""
    g, (height, width) = a.g, a.shape[-2:]
    present = dims.gt(height, width)
    if present == 0 or (x.rank > 2 and not g.decide(present)):
        return g.full([0], 0, a.dtype)
    if rank:
        present = present * g.as_size(g.Equal(total(width - rank), 0))
    errors = (m.precise(a) @ x - b).swap()
    return _dot(errors, errors).squeeze(-1).slice(-1, 0, present * x.shape[-1])
