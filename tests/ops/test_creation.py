"""Tensors made from dynamic sizes."""

import pytest
import torch
from harness import check

MAKERS = {
    "arange": lambda n: (torch.arange(n), torch.arange(n, 0, -2), torch.arange(0.0, n), torch.arange(0, n, 0.3)),
    "eye": lambda n: (torch.eye(n), torch.eye(n, 3, dtype=torch.bool)),
    "full": lambda n: (torch.full([n, 2], n), torch.ones(n, dtype=torch.int8), torch.zeros(2, n)),
    "linspace": lambda n: (torch.linspace(-1, 1, n), torch.linspace(0, n - 1, n), torch.linspace(0, n, 4)),
    "integer_linspace": lambda n: torch.linspace(-4.3, 50, n, dtype=torch.int64),
    "logspace": lambda n: torch.logspace(-1, 3, n, base=2),
    "hann": lambda n: (torch.hann_window(n), torch.hann_window(n, False)),
    "hamming": lambda n: (torch.hamming_window(n), torch.hamming_window(n, False, 0.6, 0.3)),
    "others": lambda n: (torch.bartlett_window(n), torch.blackman_window(n), torch.kaiser_window(n, False, 7.0)),
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", MAKERS)
def test_dynamic_size(name, opset):
    check(lambda x: MAKERS[name](x.shape[0]), *map(torch.ones, (5, 8, 2, 1, 0)), opset=opset)


@pytest.mark.parametrize("name", MAKERS)
def test_too_large_to_be_a_constant(name):
    check(lambda: MAKERS[name](70 if name == "eye" else 5001), ())
