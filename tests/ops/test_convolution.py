import pytest
import torch
import torch.nn.functional as F
from harness import OPSETS, check, operators
from hypothesis import given, settings
from hypothesis import strategies as st

DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.int64])


def integers(*shape, dtype):
    return torch.randint(-5, 6, shape).to(dtype)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 3), st.booleans(), st.integers(1, 2), DTYPES, st.sampled_from(OPSETS))
def test_convolutions(data, rank, transposed, groups, dtype, opset):
    kernel, stride, dilation, padding = ([data.draw(st.integers(n, n + 2)) for _ in range(rank)] for n in (1, 1, 1, 0))
    how = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if transposed:
        how["output_padding"] = [
            data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
        ]
    elif data.draw(st.booleans()):
        how |= {"stride": 1, "padding": data.draw(st.sampled_from(["same", "valid"]))}
    weight = integers(*((2 * groups, 3) if transposed else (3 * groups, 2)), *kernel, dtype=dtype)
    bias = data.draw(st.sampled_from([None, integers(3 * groups, dtype=dtype)]))
    conv = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    batches = data.draw(st.sampled_from([[(), ()], [(2,), (1,)], [(2,)]]))
    inputs = [integers(*batch, 2 * groups, *[7 + i] * rank, dtype=dtype) for i, batch in enumerate(batches)]
    check(lambda x: conv(x, weight, bias, **how), *inputs, opset=opset)


def test_convolution_is_one_node():
    weight, inputs = torch.randn(4, 2, 2, 3), (torch.randn(1, 2, 5, 5), torch.randn(2, 2, 4, 7))
    assert operators(check(lambda x: F.conv2d(x, weight, padding="same"), *inputs, opset=9)) == ["Conv"]


@pytest.mark.parametrize("conv", [F.conv2d, F.conv_transpose2d])
def test_one_group_for_each_sample(conv):
    def model(x, weights):
        return conv(x.flatten(0, 1)[None], weights.flatten(0, 1), padding=1, groups=x.shape[0])

    check(model, *((torch.randn(n, 2, 5, 4), torch.randn(n, 2, 2, 3, 3)) for n in (2, 3, 1)))


def test_same_padding_for_a_dynamic_kernel():
    inputs = [(torch.randn(1, 2, 9), torch.randn(3, 2, k)) for k in (3, 4, 1)]
    check(lambda x, weight: F.conv1d(x, weight, padding="same"), *inputs)


def test_conv_tbc():
    weight, bias = torch.randn(3, 2, 4), torch.randn(4)
    check(lambda x: F.conv_tbc(x, weight, bias, 1), torch.randn(5, 2, 2), torch.randn(3, 1, 2))


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unfold_and_fold(dtype, batch, opset):
    window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (3, 2)}

    def model(x):
        columns = F.unfold(x, **window)
        return columns, F.fold(columns + 1, x.shape[-2:], **window)

    check(model, *(torch.randn(*batch, 2, *sizes, dtype=dtype) for sizes in [(6, 7), (1, 4), (8, 2)]), opset=opset)


@pytest.mark.parametrize("opset", [9, 11, 28])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_shuffles(dtype, batch, opset):
    def model(x):
        large = F.pixel_shuffle(x, 2)
        return large, F.pixel_unshuffle(large.mT, 2), F.channel_shuffle(x[None].movedim(-3, 1), 4)

    check(model, integers(*batch, 8, 2, 3, dtype=dtype), integers(*batch, 8, 4, 1, dtype=dtype), opset=opset)
