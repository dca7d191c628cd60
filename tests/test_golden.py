"""Small graphs as readable text. After a change that is meant, rewrite them: python tests/test_golden.py"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import check
from torch import nn

import torchferry

R = torch.randn


def halved_until_small(x):
    while x.sum() > 1:
        x = x / 2
    return x


CASES = {
    "classifier": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
        ),
        (3, 8, 8),
        13,
    ),
    "max_pool_indices": (lambda: lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (3, 9, 8), 11),
    "split_opset11": (lambda: lambda x: [part.squeeze(1).sum(-1) for part in x.split([1, 3], 1)], (4, 2), 11),
    "split_opset18": (lambda: lambda x: [part.squeeze(1).sum(-1) for part in x.split([1, 3], 1)], (4, 2), 18),
    "gru": (lambda: nn.GRU(4, 3, batch_first=True), (5, 4), 9),
    "branch": (lambda: lambda x: x.sin() if len(x) > 2 else x.cos(), (3,), 20),
    "loop": (lambda: halved_until_small, (3,), 20),
}


def text_of(name):
    build, shape, opset = CASES[name]
    result = torchferry.export(build(), R(2, *shape), dynamic_shapes=[{0: "batch"}], opset_version=opset, verify=False)
    return f"{result}\n"


def file_of(name):
    return Path(__file__).parent / "golden" / f"{name}.txt"


@pytest.mark.parametrize("name", CASES)
def test_golden_graph(name):
    assert text_of(name) == file_of(name).read_text()
    build, shape, opset = CASES[name]
    model = build()
    check(model.eval() if isinstance(model, nn.Module) else model, R(2, *shape), R(5, *shape), opset=opset)


if __name__ == "__main__":
    for name in CASES:
        file_of(name).write_text(text_of(name))
