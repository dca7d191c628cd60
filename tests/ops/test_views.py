import pytest
import torch
from harness import check, exported

import torchferry

VIEWS = {
    "axes": lambda x: (x.movedim(0, 1), x.mT, x.mH, x.T, x.ravel(), *torch.atleast_3d(x, x[0], x[0, 0])),
    "broadcast": lambda x: torch.broadcast_tensors(x[:, :1], x[0], x[0, 0]),
    "tensor_split": lambda x: (
        *x.tensor_split(3, 1),
        *x.tensor_split([2, 1, -1]),
        *x.tensor_split([x.shape[0]], 1),
        *x.hsplit([1]),
    ),
    "from the end": lambda x: (x[-1], x[:, -x.shape[1]], x.narrow(1, -1, 1), x[-x.shape[1] :], x[:, x.shape[1] - 2]),
    "empty": lambda x: (x[:0].reshape(3, 0), x[:0].reshape(x.shape[1], 0, 2), x[:, :1].expand(-1, 0) + 1),
}


@pytest.mark.parametrize("opset", [9, 13, 20])
@pytest.mark.parametrize("name", VIEWS)
def test_views(name, opset):
    check(VIEWS[name], torch.randn(3, 4), torch.randn(5, 2), torch.randn(1, 1), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
def test_a_size_read_from_a_tensor_may_be_minus_one(opset):
    def model(x, sizes):
        rows = x.view(sizes[0].item(), 2)
        wide = x[:1, None].expand(sizes[1].item(), 2)
        return rows.flip(0), wide.flip(0), torch.zeros(rows.shape[0], wide.shape[0])

    check(model, *((torch.randn(6), torch.tensor(sizes)) for sizes in ([3, 4], [-1, -1])), opset=opset)


def test_other_lengths_may_be_minus_one():
    def model(x, n):
        return torch.fft.fft2(x.float(), (n.item(), 4)), torch.nn.functional.one_hot(x, n.item())

    check(model, *((torch.arange(6).view(2, 3), torch.tensor(n)) for n in (7, -1, 9)))


@pytest.mark.parametrize("opset", [9, 20])
def test_integers_are_viewed_at_any_width(opset):
    def model(x):
        small = x.view(torch.int8)
        return small, x.view(torch.int32), small.view(torch.uint8), small.view(torch.int16), small.view(torch.int64)

    check(model, *(torch.randint(-(2**63), 2**63 - 1, shape) for shape in [(2, 3), (4, 1)]), opset=opset)


def test_the_bits_of_floats_need_opset_26():
    def model(x):
        return x.view(torch.int32), x.view(torch.uint8), x.view(torch.int64).view(torch.float32)

    check(model, torch.tensor([1.5, -0.0, torch.nan, torch.inf]), torch.randn(6), opset=26)
    with pytest.raises(torchferry.ExportError, match="opset 26"):
        exported(model, (torch.randn(2),), opset_version=20)


@pytest.mark.parametrize("count", [2, 3])
def test_chunks_of_a_dynamic_axis(count):
    check(lambda x: x.chunk(count)[count - 1], torch.randn(6), torch.randn(7), torch.randn(3), torch.randn(0))
    for size in range(6):
        check(lambda x: x.chunk(count), torch.randn(size))
