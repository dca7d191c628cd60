"""Linear algebra on complex matrices, through real ones of twice the size.

Each entry x + iy becomes the block [[x, -y], [y, x]]. That keeps sums, products and conjugate
transposes, and so whatever they define uniquely. Singular values and eigenvalues appear twice.
"""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Value
from torchferry.ops import linalg_elimination as elimination
from torchferry.ops import linalg_jacobi as jacobi
from torchferry.ops import matrices as m
from torchferry.ops.registry import translated, translates_complex
from torchferry.ops.values import Complex


def _embedded(a: Complex) -> Value:
    g = a.real.g
    down, across = (g.arange(2 * size) for size in a.shape[-2:])
    blocks = a.map(lambda x: g.Gather(g.Gather(x, down / 2, axis=x.rank - 2), across / 2, axis=x.rank - 1))
    side = (down % 2).unsqueeze(1) - across % 2
    return g.Where(g.Equal(side, 0), blocks.real, g.Where(side > 0, blocks.imag, -blocks.imag))


def _extracted(a: Value) -> Complex:
    left = a.slice(-1, step=2)
    return Complex(left.slice(-2, step=2), left.slice(-2, 1, step=2))


def _hermitian(a: Complex, *, upper: bool = False) -> Value:
    """The embedding of the Hermitian matrix that has this triangle of `a`."""
    imag = m.triangle(a.imag, upper=upper, strict=True)
    return _embedded(Complex(m.symmetric(a.real, upper=upper), imag - imag.swap()))


def _triangular(a: Complex, *, upper: bool, unit: bool = False) -> Value:
    """The embedding of one triangle. It is not itself triangular unless the diagonal is real."""
    a = a.map(lambda x: m.triangle(x, upper=upper, strict=unit))
    return _embedded(Complex(a.real + m.eye(a.real, *a.shape[-2:]), a.imag) if unit else a)


@translates_complex("linalg_matrix_exp", "matrix_exp", "linalg_matrix_power", "matrix_power")
def series(g: Builder, a: Complex, *arguments: int, op: str) -> Complex:
    return _extracted(translated(op, _embedded(a), *arguments))


@translates_complex("linalg_inv_ex")
def inverse(g: Builder, a: Complex, *, check_errors: bool = False) -> tuple[Complex, Value]:
    undone, info = elimination.inverse(g, _embedded(a))
    return _extracted(undone), (info + 1) / 2


@translates_complex("linalg_solve_ex")
def solve_ex(g: Builder, a: Complex, b: Complex, *, left: bool = True, check_errors: bool = False) -> Any:
    vectors = m.holds_vectors(a.real, b.real)
    b = b.map(lambda x: x.unsqueeze(-1)) if vectors else b
    whole, info = elimination.solve_matrices(_embedded(a), _embedded(b), left=left)
    return _extracted(whole).map(lambda x: x.squeeze(-1) if vectors else x), (info + 1) / 2


@translates_complex("linalg_solve")
def solve(g: Builder, a: Complex, b: Complex, *, left: bool = True) -> Complex:
    return solve_ex(g, a, b, left=left)[0]


@translates_complex("linalg_solve_triangular")
def solve_triangular(
    g: Builder, a: Complex, b: Complex, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Complex:
    whole = _triangular(a, upper=upper, unit=unitriangular)
    return _extracted(elimination.solve_matrices(whole, _embedded(b), left=left)[0])


@translates_complex("linalg_cholesky_ex")
def cholesky(g: Builder, a: Complex, *, upper: bool = False, check_errors: bool = False) -> tuple[Complex, Value]:
    half, info = elimination.cholesky(g, _hermitian(a, upper=upper), upper=upper)
    return _extracted(half), (info + 1) / 2


def _cholesky_inverse(half: Complex, upper: bool) -> Value:
    undone = elimination.inverse(half.real.g, _triangular(half, upper=upper))[0]
    return undone @ undone.swap() if upper else undone.swap() @ undone


@translates_complex("cholesky_inverse")
def cholesky_inverse(g: Builder, half: Complex, upper: bool) -> Complex:
    return _extracted(_cholesky_inverse(half, upper))


@translates_complex("cholesky_solve")
def cholesky_solve(g: Builder, b: Complex, half: Complex, upper: bool) -> Complex:
    return _extracted(_cholesky_inverse(half, upper) @ m.precise(_embedded(b)))


@translates_complex("linalg_svdvals")
def svdvals(g: Builder, a: Complex, *, driver: str = "") -> Value:
    return jacobi.singular_values(_embedded(a)).slice(-1, step=2)


@translates_complex("linalg_eigvalsh")
def eigvalsh(g: Builder, a: Complex, triangle: str) -> Value:
    return jacobi.eigvalsh(g, _hermitian(a, upper=triangle.upper() == "U"), "L").slice(-1, step=2)


@translates_complex("linalg_matrix_sqrth")
def matrix_sqrth(g: Builder, a: Complex) -> Complex:
    return _extracted(jacobi.matrix_sqrth(g, _hermitian(a)))


@translates_complex("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float")
def pinv(g: Builder, a: Complex, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Complex:
    atol, rtol = jacobi.tolerances(a.real, atol, rtol)
    return _extracted(jacobi.pinv(g, _hermitian(a) if hermitian else _embedded(a), atol=atol, rtol=rtol))


@translates_complex("linalg_matrix_rank.atol_rtol_tensor", "linalg_matrix_rank.atol_rtol_float")
def matrix_rank(g: Builder, a: Any, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Value:
    """`a` is not annotated Complex, which would cast it to the result's int64."""
    atol, rtol = jacobi.tolerances(a.real, atol, rtol)
    return jacobi.matrix_rank(g, _hermitian(a) if hermitian else _embedded(a), atol=atol, rtol=rtol) / 2
