import math

import pytest
import torch
import torch.nn.functional as F
from harness import OPSETS, check, operators
from hypothesis import assume, given, settings
from hypothesis import strategies as st


@st.composite
def poolings(draw, dilate):
    """A rank, a window's arguments, and one or three input shapes that it fits."""
    rank = draw(st.integers(1, 3))
    kernel, stride, dilation = ([draw(st.integers(1, top)) for _ in range(rank)] for top in (4, 4, 3 if dilate else 1))
    padding, ceil_mode = [draw(st.integers(0, k // 2)) for k in kernel], draw(st.booleans())
    axes = list(zip(kernel, stride, padding, dilation, strict=True))
    least = [max((k - 1) * d + 1 - 2 * p - (s - 1) * ceil_mode, 1 if dilate or rank < 3 else k) for k, s, p, d in axes]
    planes = draw(st.sampled_from([1, 2]))
    shapes = [
        [draw(st.integers(1, 3)) for _ in range(planes)] + [n + draw(st.integers(0, 6)) for n in least]
        for _ in range(draw(st.sampled_from([1, 3])))
    ]
    window = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    return rank, window | ({"dilation": dilation} if dilate else {}), shapes


def with_ties(shape, dtype=torch.float32):
    """Few distinct values, and many that are the lowest possible."""
    x = torch.randint(0, 3, shape).to(dtype)
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    return x.masked_fill(torch.rand(shape) < 0.6, lowest)


@settings(max_examples=120)
@given(poolings(dilate=True), st.sampled_from([9, 10, 12, 21, 22]))
def test_max_pool_indices_come_from_one_node(pooling, opset):
    rank, window, shapes = pooling
    pool = getattr(F, f"max_pool{rank}d")
    proto = check(lambda x: pool(x, **window, return_indices=True), *map(with_ties, shapes), opset=opset)
    assert operators(proto).count("MaxPool") == 1


@settings(max_examples=40)
@given(poolings(dilate=True), st.sampled_from([9, 10, 21, 22]))
def test_max_pool_values(pooling, opset):
    rank, window, shapes = pooling
    proto = check(lambda x: getattr(F, f"max_pool{rank}d")(x, **window), *map(torch.randn, shapes), opset=opset)
    assert [len(node.output) for node in proto.graph.node if node.op_type == "MaxPool"] == [1]


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64])
def test_max_pool_dtypes(dtype, opset):
    inputs = with_ties((2, 2, 6, 7), dtype), with_ties((1, 2, 5, 4), dtype)
    check(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), *inputs, opset=opset)


def test_zero_padding_takes_part_in_the_maximum():
    check(lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2), -torch.rand(1, 2, 6, 6) - 1)


@pytest.mark.parametrize("opset", [9, 20])
def test_window_of_nothing_but_padding(opset):
    inputs = torch.randn(1, 2, 5, 4), torch.randn(1, 2, 1, 4), torch.randn(1, 2, 2, 1)
    check(lambda x: F.max_pool2d(x, 2, 1, 1, (3, 2), return_indices=True), inputs[0], inputs[2], opset=opset)
    check(lambda x: F.max_pool2d(x, 2, 1, 1, 2), inputs[1], opset=opset)


@settings(max_examples=120)
@given(
    poolings(dilate=False),
    st.booleans(),
    st.sampled_from([None, None, 5]),
    st.sampled_from([torch.float32, torch.float32, torch.float64, torch.int64]),
    st.sampled_from([9, 10, 19, 22]),
)
def test_avg_pool(pooling, count_include_pad, divisor, dtype, opset):
    rank, window, shapes = pooling
    assume(rank > 1 or not divisor)
    window |= {"count_include_pad": count_include_pad} | ({"divisor_override": divisor} if divisor else {})
    inputs = [(torch.randn(shape) * 9).to(dtype) for shape in shapes]
    check(lambda x: getattr(F, f"avg_pool{rank}d")(x, **window), *inputs, opset=opset)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 3), st.booleans(), st.sampled_from(OPSETS))
def test_adaptive_pools(data, rank, dynamic, opset):
    sizes, *shapes = ([data.draw(st.integers(1, top)) for _ in range(rank)] for top in (5, 13, 13, 13))
    average, largest = (getattr(F, f"adaptive_{kind}_pool{rank}d") for kind in ("avg", "max"))
    inputs = [with_ties((2, 2, *shape)) for shape in shapes[: 1 + 2 * dynamic]]
    check(lambda x: (average(x.clamp(min=-3), sizes), largest(x, sizes, return_indices=True)), *inputs, opset=opset)


@pytest.mark.parametrize(("size", "node"), [(1, "GlobalAveragePool"), ((3, 2), "AveragePool"), (4, "AveragePool")])
def test_regular_adaptive_pool_is_one_node(size, node):
    proto = check(lambda x: F.adaptive_avg_pool2d(x, size), torch.randn(2, 2, 9, 8), torch.randn(3, 2, 9, 8), opset=9)
    assert operators(proto) == [node]


def test_adaptive_average_keeps_infinity_in_its_bin():
    x = torch.randn(1, 1, 7, 5, dtype=torch.float64)
    x[..., 0, 0] = math.inf
    check(lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 1)), x)


def test_adaptive_pool_to_a_dynamic_size():
    inputs = [(torch.randn(2, 7, a), torch.randn(b)) for a, b in [(9, 4), (3, 5), (6, 1), (2, 0)]]
    check(lambda x, like: F.adaptive_avg_pool2d(x, (None, like.shape[0])), *inputs)


@pytest.mark.parametrize("opset", [9, 20])
def test_unpool_and_lp_pool(opset):
    def model(x):
        values, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return F.max_unpool2d(values, indices, 3, 2, 1, x.shape[2:]), F.lp_pool2d(x, 2, 2, ceil_mode=True)

    check(model, torch.randn(2, 2, 6, 7), torch.randn(1, 2, 9, 4), opset=opset)


def test_max_pool_backward_adds_where_windows_overlap():
    def model(x):
        values, indices = F.max_pool2d(x, 3, 1, return_indices=True)
        return torch.ops.aten.max_pool2d_with_indices_backward(values, x, 3, 1, 0, 1, False, indices)

    check(model, torch.randn(2, 2, 6, 7), torch.randn(1, 2, 9, 4))


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
def test_pooling_to_one_pixel_takes_any_rank(batch):
    check(lambda x: F.adaptive_avg_pool2d(x, 1), torch.randn(*batch, 3, 5), torch.randn(*batch, 4, 2))
