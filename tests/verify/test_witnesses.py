import torch
from harness import check
from torch import nn


def test_noise_on_a_magnified_witness_does_not_block_an_export():
    """Autograd asks whether the batch is 1. At large inputs tanh saturates, and its slope is rounding noise."""

    def slope(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_(True)
            return torch.autograd.grad(layer(x).tanh().reshape(-1).square().sum(), x)[0]

    for _ in range(25):
        layer = nn.Linear(3, 5)
        check(slope, torch.randn(4, 3), torch.randn(1, 3))
