import pytest
import torch
from harness import check, operators
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F


@settings(max_examples=80)
@given(
    st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    st.lists(st.integers(-2, 3), min_size=4, max_size=4),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16]),
    st.sampled_from([9, 11, 20]),
    st.booleans(),
)
def test_padding(mode, amounts, dtype, opset, dynamic):
    def model(x):
        shift = (x.shape[0] - 2) * dynamic  # An amount whose sign is known only at run time.
        return F.pad(x, [amounts[0] + shift, *amounts[1:]], mode, 7.1 if mode == "constant" else None)

    assume(opset >= 13 or dtype is not torch.bfloat16)
    check(model, *((torch.randn(shape) * 9).to(dtype) for shape in [(2, 6, 7), (1, 8, 7), (3, 5, 9)]), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_plain_padding_is_one_node(mode, opset):
    proto = check(lambda x: F.pad(x, (1, 2), mode), torch.randn(2, 3), torch.randn(1, 5), opset=opset)
    assert operators(proto) == ["Pad"]


@pytest.mark.parametrize("opset", [9, 20])
def test_padding_is_not_confused_with_a_pools_own(opset):
    def model(x):
        return F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2), F.avg_pool2d(F.pad(x, (1, 0, 1, 0)), 3, 1, 1, False, False)

    check(model, -torch.rand(1, 2, 4, 4), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
def test_a_crop_may_leave_nothing_but_padding(opset):
    check(lambda x: F.pad(x, (-x.shape[0], 2), value=1), torch.randn(2, 3), torch.randn(4, 4), opset=opset)
    check(lambda x: F.pad(x, (2, x.shape[0] - 5), value=1), torch.randn(6, 2), torch.randn(2, 3), opset=opset)


JOINS = {
    "stacks": lambda x: [f([x, x.long()]) for f in (torch.hstack, torch.vstack, torch.dstack, torch.column_stack)],
    "vectors": lambda x: (torch.column_stack([x[0], x[0]]), torch.cat([torch.tensor([]), x])),
    "block_diag": lambda x: torch.block_diag(x, x[0].long(), x[0, 0], x.t()),
    "kron": lambda x: (torch.kron(x, x[0]), torch.kron(x > 0, x < 1)),
    "rot90": lambda x: [x.rot90(turns) for turns in range(-1, 3)],
    "cartesian_prod": lambda x: torch.cartesian_prod(x[0], x[:, 0], x[0]),
    "combinations": lambda x: [torch.combinations(x[0], n, repeats) for n in (1, 3) for repeats in (False, True)],
    "repeat": lambda x: (x.repeat(2, 1, x.shape[0]), x.tile(2), x.repeat(0, 2), x[:1].repeat(0, 1)),
    "roll": lambda x: (x.roll(-4), x.roll((1, x.shape[0]), (0, 1)), x.fliplr(), x.flipud()),
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", JOINS)
def test_joins(name, opset):
    check(JOINS[name], torch.randn(3, 4), torch.randn(5, 2), torch.randn(1, 1), opset=opset)
