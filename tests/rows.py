"""Inputs that take a branch both ways, by their size or by their values."""

import pytest
import torch

R, T = torch.randn, torch.tensor
ROWS = [R(4, 3), R(1, 3), R(2, 3), R(7, 3), R(12, 3)]
SIGNS = [R(2, 3).abs(), -R(2, 3).abs(), R(2, 3).abs() * 50, R(2, 3).abs() / 50]
either_example = pytest.mark.parametrize("first", [0, 1, 3])


def turned(inputs, first):
    return inputs[first:] + inputs[:first]
