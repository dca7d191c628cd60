import pytest
import torch
from harness import all_operators, check, exported, newest_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import linalg

import torchferry


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def definite(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


def of_rank(rank, *shape):
    return random(*shape[:-1], rank) @ random(*shape[:-2], rank, shape[-1])


# Functions of a square matrix and a right side. The unread triangles hold other values than the read ones.
SQUARE = {
    "inverse": lambda a, b: (linalg.inv(a), a.inverse(), linalg.inv_ex(a), linalg.matrix_power(a, -3)),
    "solve": lambda a, b: (linalg.solve(a, b), linalg.solve_ex(a, b.mT, left=False), linalg.solve(a, b[..., 0])),
    "determinant": lambda a, b: (a.det(), linalg.det(a), linalg.slogdet(a), a.slogdet(), a.logdet()),
    "lu_solve": lambda a, b: (
        linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True),
        linalg.lu_solve(*linalg.lu_factor(a), b.mT, left=False),
        b.lu_solve(*linalg.lu_factor(a)),
    ),
    "triangular": lambda a, b: (
        linalg.solve_triangular(a, b, upper=True),
        linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True),
        torch.triangular_solve(b, a, upper=False, transpose=True),
    ),
    "cholesky": lambda a, b: (
        linalg.cholesky(definite(a) + a.triu(1)),
        linalg.cholesky_ex(definite(a) + a.tril(-1), upper=True),
        torch.cholesky_solve(b, a),
        torch.cholesky_inverse(a, upper=True),
    ),
    "ldl": lambda a, b: (linalg.ldl_factor_ex(a), linalg.ldl_solve(*linalg.ldl_factor(a), b)),
    "ormqr": lambda a, b: (
        torch.ormqr(*a.geqrf(), b),
        torch.ormqr(*a.geqrf(), b.mT, left=False),
        torch.orgqr(*a.geqrf()),
    ),
    "symmetric": lambda a, b: (linalg.eigvalsh(a), linalg.eigh(a, "U")[0], linalg.pinv(a, hermitian=True)),
    "roots": lambda a, b: (linalg.matrix_sqrth(definite(a)), linalg.polar(torch.cat([a, b.mT], -2))),
    "exponential": lambda a, b: (linalg.matrix_exp(a * 3), linalg.matrix_power(a, 0), a.matrix_power(5)),
    "cond": lambda a, b: [linalg.cond(a, p) for p in (None, -2, 1, "fro")],
}
RECTANGULAR = {
    "lu": lambda a: (linalg.lu(a), linalg.lu_factor_ex(a), torch.lu_unpack(*linalg.lu_factor(a))),
    "qr": lambda a: (a.geqrf(), linalg.qr(a), linalg.qr(a, "complete"), linalg.qr(a, "r")),
    "singular_values": lambda a: (linalg.svdvals(a), linalg.svd(a).S, a.svd().S, a.svd(compute_uv=False)),
    "pinv": lambda a: (linalg.pinv(a), a.pinverse(0.3), linalg.matrix_rank(a), linalg.matrix_rank(a, atol=1.0)),
    "norms": lambda a: (
        [linalg.matrix_norm(a, order) for order in ("fro", "nuc", 1, 2, torch.inf)],
        linalg.norm(a, 2, (2, 1), keepdim=True),
        torch.norm(a, "nuc", (1, 2)),
    ),
    "lstsq": lambda a: linalg.lstsq(a, a.sin()),
    "vander": lambda a: (linalg.vander(a.long(), N=3), torch.vander(a.sum((0, 1)))),
}


@pytest.mark.filterwarnings("ignore:torch.*deprecated")
@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", [pytest.param(x, marks=[newest_torch] * (x == "roots")) for x in SQUARE])
def test_square_matrices_of_any_size(name, opset):
    sizes = [(2, 5, 3), (1, 1, 1), (3, 2, 4), (2, 12, 2), (0, 3, 2), (2, 0, 2)]
    check(SQUARE[name], *((random(batch, n, n), random(batch, n, k)) for batch, n, k in sizes), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", RECTANGULAR)
def test_tall_and_wide_matrices_of_any_size(name, opset):
    sizes = [(2, 5, 3), (1, 1, 1), (3, 2, 7), (2, 12, 12), (0, 3, 2), (2, 0, 2), (2, 3, 0)]
    check(RECTANGULAR[name], *(random(*shape) for shape in sizes), opset=opset)


@pytest.mark.parametrize("name", ["inverse", "solve", "determinant"])
def test_small_matrices_need_no_loop(name):
    proto = check(SQUARE[name], *((torch.randn(n, 4, 4) + 3 * torch.eye(4), torch.randn(n, 4, 2)) for n in (2, 5)))
    assert "Loop" not in all_operators(proto.graph)


COMPLEX = {
    "solvers": lambda a, b: (
        linalg.inv_ex(a),
        linalg.solve(a, b),
        linalg.solve(a, b[..., 0]),
        linalg.solve(a, b.mT, left=False),
        linalg.solve_triangular(a, b, upper=True),
        linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
    ),
    "hermitian": lambda a, b: (
        linalg.cholesky_ex(a @ a.mH + a.triu(1)),
        linalg.cholesky(a @ a.mH, upper=True),
        torch.cholesky_solve(b, linalg.cholesky(a @ a.mH)),
        torch.cholesky_inverse(linalg.cholesky(a @ a.mH, upper=True), upper=True),
        linalg.eigvalsh(a),
        linalg.eigvalsh(a, "U"),
        linalg.matrix_sqrth(a @ a.mH),
        linalg.pinv(a, hermitian=True),
    ),
    "functions": lambda a, b: (
        linalg.svdvals(b),
        linalg.pinv(b),
        linalg.matrix_rank(b @ b.mH),
        linalg.matrix_exp(a),
        linalg.matrix_power(a, -2),
    ),
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", [pytest.param(x, marks=[newest_torch] * (x == "hermitian")) for x in COMPLEX])
def test_complex_matrices(name, opset):
    shapes = [[(batch, n, n), (batch, n, k)] for batch, n, k in [(2, 5, 3), (1, 1, 1), (3, 2, 4)]]
    inputs = [tuple(torch.randn(shape, dtype=torch.complex128) for shape in pair) for pair in shapes]
    check(COMPLEX[name], *inputs, opset=opset)


def test_batches_broadcast():
    def model(a, b):
        return linalg.solve(a, b), linalg.solve_triangular(a, b, upper=False), torch.cholesky_solve(b, a)

    check(model, *((random(i, 1, 5, 5), random(j, 3, 5, 2)) for i, j in [(2, 2), (1, 3), (3, 1)]))


def test_tensor_forms():
    def model(a, b):
        return linalg.tensorinv(a, 1), linalg.tensorsolve(a.permute(1, 0, 2), b, dims=(0, 2))

    check(model, *((random(2 * n, n, 2), random(2 * n)) for n in (3, 2)))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.permutations(range(6)))
def test_zeros_on_the_diagonal_are_pivoted_away(order):
    a = torch.eye(6, dtype=torch.float64)[order] + 1e-18 * random(6, 6)
    check(lambda a: (linalg.inv(a), linalg.det(a), linalg.lu_factor(a)), a)


def test_singular_and_indefinite_matrices_are_reported():
    def model(a):
        factors = linalg.lu_factor_ex(a), linalg.cholesky_ex(a), linalg.ldl_factor_ex(a)
        return factors, linalg.slogdet(a), linalg.inv_ex(a).info, linalg.cond(a, 1), a.geqrf()

    indefinite = torch.tensor([[4.0, 9, 9], [2, -1, 9], [2, 7, 1]])
    check(model, torch.stack([indefinite, torch.zeros(3, 3), torch.diag(torch.tensor([1.0, 0, 2])), torch.eye(3)]))


def test_the_other_triangle_is_never_read():
    def model(a):
        return linalg.cholesky(a), linalg.solve_triangular(a, a[:, :1], upper=False), linalg.eigvalsh(a)

    check(model, definite(random(5, 5)) + torch.full((5, 5), torch.nan).triu(1))


@newest_torch
def test_low_rank_and_repeated_values():
    def model(a):
        u, h = linalg.polar(a)
        return linalg.pinv(a), linalg.matrix_rank(a), linalg.svdvals(a), linalg.eigvalsh(a), h, u @ h, u.mT @ u

    holed = random(6, 6) * torch.tensor([1, 0, 1, 0, 1, 1])
    special = [of_rank(2, 6, 6), holed, holed.T, torch.ones(6, 6), torch.zeros(6, 6), torch.eye(6).flip(0)]
    check(model, torch.stack([a.double() for a in special]))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_scales(scale):
    def model(a):
        return linalg.svdvals(a) / scale, linalg.eigvalsh(a) / scale, linalg.qr(a).Q, linalg.pinv(a) * scale

    check(model, random(5, 5) * scale)


def test_entries_that_are_not_finite():
    def model(a):
        return linalg.matrix_exp(a), linalg.matrix_norm(a, 1), linalg.matrix_norm(a, -torch.inf)

    a = random(3, 3, 3)
    a[0, 1, 1], a[1, 2, 0] = torch.nan, torch.inf
    check(model, a)


@pytest.mark.parametrize("driver", ["gels", "gelsd"])
def test_residuals_are_empty_unless_the_matrix_is_tall_and_of_full_rank(driver):
    matrices = [random(6, 3), random(2, 3), random(3, 3)] + [of_rank(2, 5, 3)] * (driver == "gelsd")
    check(lambda a, b: linalg.lstsq(a, b, driver=driver), *((a, random(len(a), 2)) for a in matrices))


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        (lambda a: linalg.svd(a).U, "svdvals"),
        (lambda a: linalg.eigh(a).eigenvectors, "eigvalsh"),
        (lambda a: linalg.eigvals(a), "is symmetric"),
        (lambda a: torch.view_as_real(linalg.eig(a).eigenvectors), "is symmetric"),
        (lambda a: linalg.lstsq(a, a, rcond=0.1).solution, "gelsd"),
    ],
)
def test_what_has_no_single_answer_is_refused(model, remedy):
    with pytest.raises(torchferry.ExportError, match=remedy):
        exported(model, (random(3, 3),))
