"""Sizes and values that Python code uses as numbers stay dynamic."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import check, exported, operators, run
from rows import ROWS, R, T

import torchferry


def doubled(n):
    return 2 * n if type(n) is int else 0


NUMBERS = {
    "len": lambda x: x.sum(0) / len(x),
    "int": lambda x: x[: int(x.shape[0] * 0.7)],
    "float": lambda x: x / float(x.shape[0]),
    "round": lambda x: x[: round(x.shape[0] / 2)],
    "min_max": lambda x: x[: min(x.shape[0], 3)] * max(x.shape[0], 5),
    "min_of_tensors": lambda x: x[max((x > 0).sum() - 4, 0) : min((x < 9).sum(), len(x))],
    "range": lambda x: x[:, 0] * torch.tensor(list(range(len(x)))) + torch.tensor(range(1, len(x) + 1)),
    "numel": lambda x: x / x.shape.numel(),
    "scale_factor": lambda x: [F.interpolate(x.t()[None], None, 15 / len(x), mode) for mode in ("nearest", "linear")],
    "sqrt": lambda x: x / math.sqrt(x.shape[0]),
    "power": lambda x: x * x.shape[0] ** -0.5,
    "ceil": lambda x: x[: math.ceil(x.shape[0] / 3)],
    "log2": lambda x: F.pad(x, (0, 0, 0, 2 ** math.ceil(math.log2(len(x))) - len(x))),
    "numpy": lambda x: x.reshape(int(np.prod(x.shape))) / np.sqrt(x.shape[0]),
    "divmod": lambda x: x * divmod(x.shape[0], 3)[1],
    "tensor": lambda x: x * torch.tensor(x.shape[0]) + torch.tensor([x.shape[0], 2, len(x)]),
    "tensor_of_shape": lambda x: torch.as_tensor(x.shape, dtype=torch.float32),
    "item": lambda x: x * x.max().item() + int(x.abs().sum()) - float(x[0, 0]),
    "tolist": lambda x: x * sum(x[0].tolist()),
    "dynamic_tolist": lambda x: torch.tensor(x[:, 0].tolist()) * max(x[:, 1].tolist()),
    "tensor_as_bound": lambda x: x[: (x[:, 0] > 0).sum()],
    "tensor_as_size": lambda x: torch.ones(2, (x > 0).sum()),
    "tensor_as_index": lambda x: x[x[:, 0].argmax()],
    "linspace": lambda x: x * torch.linspace(0, 1, x.shape[0])[:, None],
    "isinstance": lambda x: x * (len(x) if isinstance(x.shape[0], int) else 0),
    "type": lambda x: x * (2 if type(x.shape[0]) is int else 3),
    "type_in_a_helper": lambda x: x * doubled(x.shape[0]),
    "isqrt": lambda x: x[: math.isqrt(len(x))],
    "round_to_digits": lambda x: x * round(len(x) / 7, 2),
    "returned": lambda x: (len(x), x.shape[0] > 3, x.shape[0] / 4),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_stay_dynamic(name):
    assert "If" not in operators(check(NUMBERS[name], *ROWS))


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_sizes_in_a_warning_of_pytorch_stay_dynamic():
    check(F.mse_loss, (R(4, 3), R(4, 3)), (R(5, 3), R(1, 3)), (R(2, 3), R(2, 3)))


def test_text_that_a_branch_reads_is_no_message():
    def model(x):
        key = f"{x.shape[0]}"
        if key == "4":
            return x
        return -x

    with pytest.raises(torchferry.ExportError, match="made into text"):
        check(model, *ROWS)


def test_common_divisors():
    check(lambda x: x * math.gcd(len(x), 12) + math.lcm(4, len(x), int(x.sum() * 9)), ROWS[0] * 0, *ROWS)


def test_rounding_to_digits_breaks_near_ties_as_python_does():
    def model(x):
        return torch.tensor([round(x.item(), digits) for digits in (0, 1, 2, 5)], dtype=torch.float64)

    inputs = [T(x, dtype=torch.float64) for x in (1.15, 2.675, 0.25, 0.35, -1.15, 2.5, 1.005, 1e300, math.inf)]
    proto = exported(model, inputs[0])
    assert [run(proto, x)[0].tolist() for x in inputs] == [model(x).tolist() for x in inputs]
