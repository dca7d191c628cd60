import pytest
import torch
from harness import check

from torchferry import ExportError

X = torch.randn(5, 5, 5, 5)


def test_a_number_that_pytorch_froze_reaches_its_argument():
    check(lambda x, n: x.unfold(0, 2, n.item()), (X, torch.tensor(1)), (X, torch.tensor(3)))


@pytest.mark.parametrize(
    ("function", "example"), [(lambda x, d: x.unfold(d.item(), 4, 1), 1), (lambda x, d: x.select(d.item(), -1), -1)]
)
def test_it_does_not_go_to_another_argument_that_is_equal(function, example):
    with pytest.raises(ExportError, match="freeze"):
        check(function, (X, torch.tensor(example)), (X, torch.tensor(2)))
