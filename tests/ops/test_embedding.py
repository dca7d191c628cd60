import pytest
import torch
from harness import check, exported, operators
from torch import nn

import torchferry


@pytest.mark.parametrize("opset", [9, 20])
def test_an_embedding_is_one_gather(opset):
    proto = check(nn.Embedding(9, 4), torch.randint(9, (2, 3)), torch.randint(9, (4, 1)), opset=opset)
    assert operators(proto) == ["Gather"]


@pytest.mark.parametrize("power", [1, 2, 3, torch.inf])
def test_max_norm(power):
    def model(table, index):
        return nn.functional.embedding(index, table.clone(), max_norm=1.5, norm_type=power)

    check(model, *((torch.randn(9, 4), torch.randint(9, shape)) for shape in [(2, 3), (4, 5)]), opset=11)


@pytest.mark.parametrize("opset", [9, 13, 20])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("padding", "last"), [(None, False), (None, True), (-8, False)])
def test_bags_of_any_length(mode, padding, last, opset):
    def inputs(index, offsets):
        weights = [torch.randn(len(index))] * (mode == "sum")
        return torch.tensor(index).long(), torch.tensor(offsets + [len(index)] * last), *weights

    bags = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=padding, include_last_offset=last)
    others = inputs([1, 1, 5, 5, 8, 0], [0, 0, 2, 5, 5, 6]), inputs([], [0])
    check(bags, inputs([3, 1, 2, 7], [0, 1, 3]), *others, opset=opset)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_one_length_are_a_reduction(mode):
    proto = check(nn.EmbeddingBag(9, 4, mode=mode), torch.randint(9, (2, 3)), torch.randint(9, (4, 5)), opset=11)
    assert not {"ScatterElements", "Loop"} & set(operators(proto))


def test_what_a_bag_keeps_for_backward_is_refused():
    with pytest.raises(torchferry.ExportError, match="backward"):
        exported(lambda *xs: torch.embedding_bag(*xs)[2], (torch.randn(3, 2), torch.tensor([1]), torch.tensor([0])))
