"""Reductions and scans, with NaN, infinity, ties, empty axes and integers that float64 cannot hold."""

import pytest
import torch
from harness import check, operators
from hypothesis import given, settings
from hypothesis import strategies as st

NAN, INF = float("nan"), float("inf")
AWKWARD = torch.tensor(
    [[NAN, 1, 2, 2], [1, NAN, NAN, 0], [INF, 2, 2, NAN], [-INF] * 4, [INF, -INF, 0, INF], [3, 1, 3, 1], [0, -2, 0, 5]]
)
HUGE = torch.tensor([[2**60 + 1, 2, -5], [2**62 + 3, 2**62 + 1, 2**62 + 2], [3**20, 3**19, -1]])


def each(*names, **arguments):
    return lambda x: [getattr(torch, name)(x, **arguments) for name in names]


@pytest.mark.parametrize("opset", [9, 10, 13, 20])
@pytest.mark.parametrize("dim", [0, 1])
def test_extremes_find_the_first_nan_or_tie(opset, dim):
    model = each("amax", "amin", "max", "min", "argmax", "argmin", "aminmax", "logsumexp", dim=dim)
    check(model, torch.randn(3, 5), AWKWARD, AWKWARD.repeat(9, 11), torch.randn(1, 1), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("dim", [0, 1])
def test_empty_axes(opset, dim):
    model = each("sum", "mean", "prod", "any", "all", "var", "std", "nansum", "nanmean", "norm", dim=dim)
    check(model, torch.randn(3, 5), torch.randn(0, 2), torch.randn(2, 0), torch.randn(1, 1), AWKWARD, opset=opset)


def test_mean_of_a_selection_that_may_be_empty():
    check(lambda x: x[x > 0].mean(), torch.randn(6), -torch.ones(6))


def test_scalars():
    names = ("sum", "mean", "amax", "max", "argmin", "any", "var", "cumsum", "cumprod", "cummax", "logcumsumexp")
    check(each(*names, dim=0), torch.tensor(2.5), torch.tensor(NAN))


@pytest.mark.parametrize("opset", [9, 11, 26])
def test_int64_loses_nothing(opset):
    model = each("sum", "prod", "amax", "min", "cumsum", "cumprod", "cummin", dim=1)
    check(model, HUGE, opset=opset)
    check(model, HUGE[:2, :2], HUGE, opset=opset)
    check(each("sum", "prod", dim=1), HUGE, HUGE[:2, :0], opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32], ids=str)
def test_small_integers(opset, dtype):
    def model(x):
        same = [x.sum(1, dtype=dtype), x.prod(1, dtype=dtype)]
        return same, each("sum", "prod", "max", "any", "all", "count_nonzero", "cumsum", "cummax", dim=1)(x)

    check(model, *(torch.randint(0, 3, shape).mul(100).to(dtype) for shape in [(3, 4), (5, 7)]), opset=opset)


def test_variance_survives_a_large_mean_and_half_precision():
    check(lambda x: x.var(1), torch.randn(3, 64) + 1e3)
    check(lambda x: (x.std(1), x.mean(1), x.norm(dim=1)), *((torch.randn(2, n) * 300 + 900).half() for n in (99, 500)))


@pytest.mark.parametrize("p", [0, 1, 2, 3, -1, 0.5, INF, -INF])
def test_vector_norms(p):
    check(lambda x: torch.linalg.vector_norm(x, p, dim=1), torch.randn(2, 3), AWKWARD)


def test_common_reductions_are_one_node():
    x = torch.randn(2, 3, 4)
    assert operators(check(lambda x: x.mean((1, 2)), x, torch.randn(5, 3, 4))) == ["ReduceMean"]
    assert operators(check(lambda x: x.sum(1), x)) == ["ReduceSum"]
    assert operators(check(lambda x: x.sum(1), x > 0)) == ["Cast", "ReduceSum"]
    assert operators(check(lambda x: x.argmax(1, keepdim=True), x)) == ["TopK"]


@settings(max_examples=12)
@given(st.integers(0, 2**16), st.integers(0, 33), st.sampled_from([0, 1]), st.sampled_from([9, 11, 26]), st.booleans())
def test_scans(seed, size, dim, opset, dynamic):
    torch.manual_seed(seed)
    x = torch.tensor([-2, -0.5, -1, 0.5, 1, 3] * 5 + [0, NAN, INF, -INF])[torch.randint(34, (size, 5))].movedim(0, dim)
    example = [torch.randn(4, 4)] * dynamic
    check(each("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", dim=dim), *example, x, opset=opset)


def test_cumprod_stays_zero_before_large_factors():
    check(lambda x: x.cumprod(0), torch.tensor([0.0] + [4.0] * 200))


@pytest.mark.parametrize("how", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize("initial", [None, 1.5])
def test_segments(how, initial):
    def model(x, lengths):
        return torch.segment_reduce(x, how, lengths=lengths, initial=initial, unsafe=True)

    check(model, (torch.randn(5, 4), torch.tensor([2, 3])), (AWKWARD, torch.tensor([0, 1, 2, 0, 4, 0])), opset=11)
