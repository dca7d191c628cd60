"""Distances, covariance, differences and integrals."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, operators


@pytest.mark.parametrize("p", [0, 1, 2, 3.5, float("inf")])
def test_distances(p):
    def model(a, b):
        return torch.cdist(a, b, p), F.pdist(b, p), torch.dist(a, b[:1], p)

    check(model, *((torch.randn(2, n, 3), torch.randn(m, 3)) for n, m in [(4, 5), (30, 7), (1, 1)]), opset=11)


def test_many_points_use_a_matrix_product():
    assert "MatMul" in operators(check(torch.cdist, (torch.randn(2, 30, 4), torch.randn(2, 5, 4))))


def test_cosine_similarity_broadcasts_and_guards_zero():
    def model(a, b):
        return F.cosine_similarity(a[:, None], b, dim=-1), F.cosine_similarity(a, a[:, :1])

    check(model, (torch.randn(2, 4), torch.randn(3, 4)), (torch.zeros(5, 4), torch.randn(1, 4)), opset=9)


def test_covariance():
    def model(x, counts, weights):
        return (
            torch.cov(x),
            torch.cov(x[0], correction=0),
            torch.cov(x, fweights=counts, aweights=weights),
            x.corrcoef(),
        )

    check(model, *((torch.randn(3, n), torch.randint(1, 4, (n,)), torch.rand(n)) for n in (5, 11)), opset=9)


def test_high_differences_of_a_dynamic_axis():
    check(lambda x: (x.diff(n=12), (x > 0).diff(n=2, prepend=x[:1] > 1)), *(torch.randn(n) for n in (20, 15, 3, 0)))


@pytest.mark.parametrize("edge_order", [1, 2])
def test_slopes_and_integrals(edge_order):
    def model(y, x):
        slopes = [torch.gradient(y, spacing=step, dim=0, edge_order=edge_order) for step in (0.5, [x])]
        return slopes, torch.trapezoid(y, x, dim=0), torch.cumulative_trapezoid(y, dx=3, dim=0)

    check(model, *((torch.randn(n, 2), (torch.rand(n) + 0.5).cumsum(0)) for n in (5, 9, 3)), opset=9)


def test_short_integers_wrap_around():
    y = torch.tensor([120, 100, -120, 90], dtype=torch.int8)
    check(lambda y: (torch.trapezoid(y, y), torch.cumulative_trapezoid(y), torch.gradient(y)), y)
