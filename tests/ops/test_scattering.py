import pytest
import torch
from harness import all_operators, check, operators
from hypothesis import assume, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8]


def small(dtype, *shape):
    """Values whose sums and products are exact in every dtype, with a few NaNs and infinities."""
    x = torch.randint(-1 if dtype.is_signed else 0, 3, shape).to(dtype)
    if dtype.is_floating_point:
        x[torch.rand(shape) < 0.1] = torch.nan
        x[torch.rand(shape) < 0.05] = torch.inf
    return x


@settings(max_examples=60)
@given(
    st.sampled_from(["sum", "prod", "mean", "amax", "amin"]),
    st.booleans(),
    st.sampled_from(DTYPES),
    st.sampled_from([9, 11, 13, 16, 18]),
    st.integers(0, 1),
    st.booleans(),
)
def test_reductions_at_repeated_indices(how, include_self, dtype, opset, axis, dynamic):
    def model(x, index, source):
        slices = (x, axis, index.select(1 - axis, 0), source.narrow(1 - axis, 0, x.shape[1 - axis]))
        by_slices = (
            torch.index_add(*slices) if how == "sum" else torch.index_reduce(*slices, how, include_self=include_self)
        )
        return x.scatter_reduce(axis, index, source, how, include_self=include_self), by_slices

    def inputs(size, count):
        tensors = small(dtype, size, 3), torch.randint(size, (count, 2)), small(dtype, count, 4)
        return tuple(x.transpose(0, axis) for x in tensors)

    assume(opset >= 13 or dtype is not torch.bfloat16)
    others = [inputs(2, 9), inputs(4, 1), inputs(1, 0)] if dynamic else [inputs(3, 5)]
    check(model, inputs(3, 5), *others, opset=opset)


@pytest.mark.parametrize("opset", [9, 13, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_accumulating_joins_an_index_with_its_negative_twin(dtype, opset):
    def model(x, i, values):
        return x.index_put((i,), values[:, None], True), x.index_put((i, i), values, True), x.put(i, values, True)

    def inputs(*index):
        return torch.randint(2, (3, 3)).to(dtype), torch.tensor(index), torch.randint(2, (len(index),)).to(dtype)

    check(model, inputs(2, -1, 0), inputs(-3, 0, 0, 1, -2, 2), opset=opset)


def test_fixed_sizes_need_no_loop():
    inputs = torch.randn(4, 2), torch.randint(4, (50,)), torch.randn(50, 2)
    assert "Loop" not in all_operators(check(lambda x, i, y: x.index_add(0, i, y, alpha=2), inputs, opset=11).graph)


def test_one_value_under_a_mask_is_a_where():
    def model(x, mask):
        x = x.clone()
        x[:, mask] = 1
        return x

    assert operators(check(model, (torch.randn(2, 3, 4), torch.rand(3, 4) > 0.5), opset=9)) == ["Where"]


@pytest.mark.parametrize("opset", [9, 20])
def test_other_writes(opset):
    def model(x, i):
        mask, rows = x[:, 0] > 0, x.clone()
        rows[mask] = x[0]
        yield rows, x.index_put((mask,), x[:1], accumulate=True)
        yield x.index_fill(1, -i - 1, 5), x.index_copy(0, i, -x[: i.shape[0]]), x.scatter(1, i[None], 2.5)
        yield x.masked_scatter(x > 0, -x), x.masked_scatter(x[0] > 0, -x), x.masked_scatter(x[0, 0] > 0, -x)
        yield x.slice_scatter(-x[1:], 0, 1), x.slice_scatter(-x[:, -3::2], 1, -3, None, 2)
        yield x.select_scatter(x[0], 1, -1), x.diagonal_scatter(x[0, 1:], -1)

    cases = (torch.randn(3, 3), torch.tensor([2, 0])), (torch.randn(4, 4), torch.tensor([3, 1, 0]))
    check(lambda *inputs: list(model(*inputs)), *cases, opset=opset)
