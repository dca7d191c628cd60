import pytest
import torch
from torch import nn

import torchferry
from torchferry import ExportError
from torchferry.verify.compare import difference

R = torch.randn


class TwoFaced(nn.Module):
    """Differs under export by `change`, which only verification can see."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(x) if torch.onnx.is_in_onnx_export() else x


def test_a_mismatch_names_the_first_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Tanh(), TwoFaced(lambda x: x * 1.01)), nn.Linear(3, 3))
    with pytest.raises(ExportError, match=r"(?s)test_verifier.py.*on the example.*first to differ is module '1.1'"):
        torchferry.export(model, R(2, 3))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("change", [lambda x, axis: x.narrow(axis, 0, 4), lambda x, axis: x * x.shape[axis] / 4])
def test_every_dynamic_axis_is_varied(axis, change):
    with pytest.raises(ExportError, match="Verification failed on a=5, b=6"):
        torchferry.export(TwoFaced(lambda x: change(x, axis)), R(4, 4), dynamic_shapes=[["a", "b"]])


def test_axes_that_must_change_together_are_varied():
    def model(x, y):
        return x.reshape(-1, 8) + y

    result = torchferry.export(model, (R(16), R(2, 8)), dynamic_shapes=[{0: "a"}, {0: "b"}])
    assert "a=32, b=4" in result.verification.inputs


def test_both_sides_of_a_far_condition_are_tried():
    def model(x):
        return TwoFaced(torch.neg)(x) if x.shape[0] > 500 else x

    with pytest.raises(ExportError, match="Verification failed on n=501"):
        torchferry.export(model, R(4), dynamic_shapes=[{0: "n"}])


def test_both_sides_of_a_branch_on_values_are_tried():
    def model(x, limit):
        return TwoFaced(torch.neg)(x) if x.sum() < limit else x

    with pytest.raises(ExportError, match="Verification failed on negated values"):
        torchferry.export(model, (torch.rand(4), 0))
    assert "went one way" in str(torchferry.export(model, (torch.rand(4), -1e9)).verification)
    with pytest.raises(ExportError, match=r"verify_inputs\[0\]"):
        torchferry.export(model, (torch.rand(4), -1e9), verify_inputs=[(torch.full([4], -1e10), -1e9)])


def test_a_loop_that_made_up_values_never_leave():
    def model(x):
        while x.sum() < 100:
            x = x * 2
        return x

    assert "negated values" not in torchferry.export(model, torch.rand(3) + 0.1).verification.inputs


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_tolerance_follows_the_scale(scale):
    x = R(50) * scale
    assert difference(x * (1 + 1e-5), x) is None
    assert "differs in" in difference(x + 0.01 * scale, x)


def test_a_mask_does_not_widen_the_tolerance():
    want = torch.tensor([1.0, -torch.inf, torch.finfo().min, torch.nan])
    assert difference(want.clone(), want) is None
    assert "at [0] it is 1.1" in difference(want + 0.1, want)
    assert "differs in 1" in difference(want.nan_to_num(0, neginf=-torch.inf), want)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x: x + torch.randn_like(x), R(9)),
        (lambda x: x.relu().topk(40)[1], R(3, 50)),
        (lambda x: x.sort(descending=True)[1], torch.randint(3, (300,))),
        (lambda x: (x.exp() + 1e4).sum(-1) - 1e6 - x.exp().sum(-1), R(4, 100)),
        (lambda x: (x.softmax(-1) @ x.t()).tanh(), R(8, 64).half()),
    ],
)
def test_no_false_alarm(model, x):
    assert len(torchferry.export(model, x, dynamic_shapes=[{0: "n"}]).verification.inputs) == 3


def test_a_random_output_does_not_excuse_the_others():
    def model(x):
        return torch.rand_like(x), TwoFaced(torch.neg)(x)

    with pytest.raises(ExportError, match="output 'output_1' differs"):
        torchferry.export(model, R(5))


@pytest.mark.parametrize("model", [lambda x: x[x > 1e6], lambda x: (-x.abs() - 1).log()])
def test_an_output_that_holds_nothing_is_not_verified(model):
    with pytest.warns(UserWarning, match="not verified.*nothing to compare in 'output'"):
        assert not torchferry.export(model, R(5)).verification.verified


def test_one_input_with_a_result_is_enough():
    assert torchferry.export(lambda x: x[x > 1e6], R(2), verify_inputs=[torch.full([2], 1e7)]).verification.verified


def test_a_list_of_integers_is_compared_exactly():
    def model(x):
        return list(TwoFaced(lambda x: x + 1)(x).unbind())

    with pytest.raises(ExportError, match="output 'output' differs"):
        torchferry.export(model, torch.full([3, 2], 10**6), dynamic_shapes=[{0: "n"}])


def test_an_axis_that_cannot_change_does_not_cost_a_run_for_each_other():
    def model(*xs):
        assert torch.onnx.is_in_onnx_export() or xs[5].shape[0] == 2
        return torch.cat(xs)

    found = torchferry.export(model, (R(2),) * 64, dynamic_shapes=[{0: f"n{i}"} for i in range(64)]).verification
    assert found.notes == ["The model accepted no other size of 'n5' that was tried."]
    assert len(found.inputs) == 7


def test_a_model_that_reads_the_strides_of_its_example():
    with pytest.raises(ExportError, match="on the example made contiguous"):
        torchferry.export(lambda x: x + x.is_contiguous(), R(2, 3).t())


def test_a_frozen_size_that_matters_only_at_zero():
    with pytest.raises(ExportError, match="freeze"):
        torchferry.export(lambda x, n: x.softmax(n.shape[0]), (R(5, 5), R(1)), dynamic_shapes=[None, {0: "n"}])
