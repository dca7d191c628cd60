import pytest
import torch
from harness import check, operators
from torch import nn

from torchferry import ExportError

R = torch.randn

VIEWS = {
    "row": lambda y: y[-1],
    "columns": lambda y: y[:, 1:3],
    "stepped": lambda y: y[::2, ::3],
    "transposed": lambda y: y.t()[1:],
    "reshaped": lambda y: y.view(-1, 2)[:, 0],
    "chunk": lambda y: y.chunk(2, 1)[1],
    "unbound": lambda y: y.unbind(1)[2],
    "diagonal": lambda y: y.diagonal(),
    "moved": lambda y: y[None].movedim(0, 2).narrow(1, 1, 2),
    "detached": lambda y: y.detach().data,
    "copied_by_reshape": lambda y: y[:, :3].clone().reshape(-1),
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", VIEWS)
def test_a_write_shows_in_the_base_and_in_other_views(name, opset):
    def model(x):
        y = x * 2
        other, before = y.t()[:3], y + 1
        VIEWS[name](y).mul_(-3).add_(1)
        later = VIEWS[name](y)
        y += 10
        return y, other, before, later

    check(model, R(3, 4), R(6, 4), R(1, 4), opset=opset)


def test_writes_to_constants_inputs_and_out_arguments():
    def model(x):
        table = torch.zeros(2, 4)
        table[0] = x[0]
        table[1, 2:] += 1
        x.unsqueeze_(0).transpose_(0, 1).relu_()
        total = torch.empty(0)
        torch.add(table, x[:1, 0], out=total)
        counts = torch.zeros(4, dtype=torch.int64).copy_(x[0, 0] * 5)
        return table, x, total, counts

    check(model, R(3, 4), R(5, 4))


def test_a_slice_is_assigned_without_a_scatter():
    def model(x):
        y = x.clone()
        y[:, :2] = y[:, :2].sigmoid()
        return y

    assert "ScatterElements" not in operators(check(model, R(3, 4), R(5, 4)))


def test_a_write_to_what_is_a_view_only_at_size_one_is_refused():
    def model(x):
        y = x * 1
        y.t().contiguous().add_(1)
        return y

    with pytest.raises(ExportError, match="Clone it first"):
        check(model, R(1, 3), R(4, 3))
    check(lambda x: x.t().contiguous().add_(1), R(1, 3), R(4, 3))


@pytest.mark.parametrize("write_first", [False, True])
def test_tensors_that_share_memory_are_refused_if_one_is_written(write_first):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("half_of_it", self.whole[:2])

        def forward(self, x):
            x = x if write_first else x + self.half_of_it
            self.whole.add_(1)
            return x + self.half_of_it

    with pytest.raises(ExportError, match="share memory"):
        check(Shared(), torch.randn(2))
