"""Sorting, order statistics, searches, distinct values and histograms."""

import pytest
import torch
from harness import check, exported, operators
from hypothesis import given, settings
from hypothesis import strategies as st

import torchferry

NAN, INF = float("nan"), float("inf")


def tied(*shape, choices=(NAN, INF, -INF, 0, 1, 1, 2, -3, 0.5)):
    return torch.tensor(choices)[torch.randint(len(choices), shape)]


def sorts(x):
    return [torch.sort(x, stable=True, dim=dim, descending=down) for dim in (0, 1) for down in (False, True)]


@pytest.mark.parametrize("opset", [9, 10, 11, 24])
@pytest.mark.parametrize(
    "choices",
    [(NAN, INF, -INF, 0, 1, 2), (2**62, 2**62 + 1, -(2**63), 2**63 - 1, -1, 1, -(2**32), 2**32 - 1), (False, True)],
    ids=["float", "int64", "bool"],
)
def test_sort_is_stable(opset, choices):
    check(sorts, tied(6, 40, choices=choices), opset=opset)
    check(sorts, *(tied(*shape, choices=choices) for shape in [(3, 4), (7, 30), (1, 1), (0, 2)]), opset=opset)


@pytest.mark.parametrize("opset", [9, 10, 20])
@pytest.mark.parametrize("largest", [True, False])
def test_k_from_a_size(opset, largest):
    def model(x, like):
        return x.topk(like.shape[0], largest=largest)

    check(model, *((torch.randn(2, 9), torch.ones(k)) for k in (3, 9, 1, 0)), opset=opset)


def test_topk_is_one_node():
    assert operators(check(lambda x: x.topk(2), torch.randn(3, 5), torch.randn(4, 9))) == ["TopK"]


@pytest.mark.parametrize("opset", [10, 20])
def test_medians(opset):
    def model(x):
        return x.median(1), x.nanmedian(1), x.nanmedian(0, keepdim=True), x.kthvalue(1).values

    check(model, torch.randn(3, 4), tied(30, 5), tied(9, 2), torch.full((2, 3), NAN), opset=opset)
    check(lambda x: (x.median(), x.nanmedian()), torch.randn(4), tied(21), torch.randn(0), opset=opset)


def test_mode():
    check(lambda x: x.mode(1), tied(40, 9, choices=(1, 2, 3, 4)), opset=9)
    check(lambda x: x.mode(0).values, *(tied(n, 5, choices=(1.0, 2, -INF)) for n in (4, 50, 1)))
    with pytest.raises(torchferry.ExportError, match="Use only the values"):
        exported(lambda x: x.mode(), (torch.randn(17),))


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles(interpolation):
    def model(x, q):
        return [f(x, q, dim=1, interpolation=interpolation) for f in (torch.quantile, torch.nanquantile)]

    other = tied(20, 5, choices=(NAN, 1, 2, 4, 8, 9)), torch.tensor([0, 0.125, 0.375, 0.5, 1])
    check(model, (torch.randn(3, 4), torch.rand(2)), other)


@settings(max_examples=10)
@given(st.integers(0, 2**16), st.integers(0, 17), st.booleans(), st.booleans(), st.sampled_from([9, 20]))
def test_search_agrees_on_any_row(seed, size, right, dynamic, opset):
    def model(rows, x):
        return torch.searchsorted(rows, x, right=right), torch.bucketize(x, rows[0], right=right, out_int32=True)

    torch.manual_seed(seed)
    rows = torch.cat([tied(2, size).sort().values, tied(1, size)])
    check(model, *[(torch.randn(3, 20), torch.randn(3, 2))] * dynamic, (rows, tied(3, 12)), opset=opset)


@pytest.mark.parametrize("right", [False, True])
def test_few_constant_boundaries_need_no_search(right):
    boundaries = torch.tensor([-3.0, 0, 1, 1, 5])
    assert len(operators(check(lambda x: torch.bucketize(x, boundaries, right=right), tied(50)))) <= 5


def test_isin():
    check(torch.isin, (tied(4, 5), tied(3)))
    check(torch.isin, *((tied(n, 5), tied(m, choices=(NAN, -3, -INF))) for n, m in [(3, 4), (9, 100), (9, 0)]))


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_unique(opset, function, dim):
    def model(x):
        return function(x, return_inverse=True, return_counts=True, dim=dim)

    shapes = [(4, 5), (30, 3), (2, 30), (1, 1), *[(0, 3)] * (dim != 1)]
    check(model, *(tied(*shape, choices=(2**60, 2**60 + 1)) for shape in shapes), opset=opset)


def test_each_nan_is_distinct():
    check(lambda x: x.unique(return_counts=True), torch.randn(3), torch.tensor([NAN, 1, NAN, 1, 0]))


@pytest.mark.parametrize("opset", [11, 20])
def test_bincount(opset):
    def model(x, weights):
        return x.bincount(), x.bincount(weights, minlength=6)

    check(model, *((torch.randint(top, (n,)), torch.randn(n)) for top, n in [(3, 8), (20, 50)]), opset=opset)
    check(lambda x: x.bincount(minlength=2), torch.tensor([4, 4]), torch.tensor([], dtype=torch.int64), opset=opset)


def test_histograms_at_their_edges():
    def model(x):
        fixed = torch.histc(x, 8, -1, 1), torch.histogram(x, 8, range=(-1.0, 1.0), weight=x, density=False)
        return fixed, torch.histc(x, 5), torch.histogram(x, 4, density=True)

    check(model, torch.randn(9), torch.arange(-12, 13) / 8, torch.full((3,), 2.0), torch.randn(0))
    check(lambda x: (torch.histc(x, 4, 0, 2), torch.histogram(x, 4, range=(0.0, 2.0))), tied(40))
    check(lambda x: torch.histogramdd(x, [2, 3], density=True), torch.randn(9, 2), torch.randn(40, 2))
