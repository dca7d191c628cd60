"""Faults planted in models that magnify rounding must fail, and the same models without them must pass."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import torchferry
from torchferry import ExportError
from torchferry.verify import steps

pytestmark = pytest.mark.filterwarnings("error:The export was not verified", "ignore::DeprecationWarning")
aten = torch.ops.aten


class Swapped(nn.Module):
    """Under export, another layer runs."""

    def __init__(self, layer, other):
        super().__init__()
        self.layer, self.other = layer, [other]

    def forward(self, x):
        return (self.other[0] if torch.onnx.is_in_onnx_export() else self.layer).forward(x)


class Wave(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return (x * self.gain).sin()


def chaotic(dtype, depth):
    return nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(32, 32), nn.Tanh(), Wave(9)))).to(dtype).eval()


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 14), (torch.float16, 6)])
def test_a_chaotic_network(dtype, depth):
    model, x = chaotic(dtype, depth), torch.randn(8, 32).to(dtype)
    found = torchferry.export(model, x).verification
    assert found.verified and found.largest_error > 0.1 and "Each step matches" in str(found)
    with pytest.raises(ExportError, match=r"(?s)Rounding is not the cause.*first to differ is module '1'"):
        torchferry.export(model, x, custom_translation_table={aten.tanh: lambda g, x: g.Tanh(x * 1.25)})
    other = copy.deepcopy(model[3])
    other.weight.data[0] *= -1
    model[3] = Swapped(model[3], other)
    with pytest.raises(ExportError, match="first to differ is module '3'"):
        torchferry.export(model, x)


def test_a_deep_int8_network():
    layers = [x for _ in range(12) for x in (nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True))]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig, x = quantization.default_qconfig, torch.randn(4, 8, 32, 32)
    quantization.prepare(model, inplace=True)(x)
    quantization.convert(model, inplace=True)
    assert "Each step matches" in str(torchferry.export(model, x).verification)
    other = copy.deepcopy(model[3])
    other.set_weight_bias(other.weight(), other.bias() + other.scale / 5)
    model[3] = Swapped(model[3], other)
    with pytest.raises(ExportError, match="first to differ is module '3'"):
        torchferry.export(model, x)


def ranking(x):
    """The scores differ only in their last places, as an untrained detector's do."""
    return (x * 1e-7).softmax(-1)[:, 0].topk(20)[1]


def test_a_ranking_of_nearly_equal_scores():
    x = torch.randn(500, 7)
    assert "Each step matches" in str(torchferry.export(ranking, x).verification)
    table = {aten.softmax: lambda g, x, *_: g.Softmax(x * 1e6, axis=1)}
    with pytest.warns(UserWarning, match="not verified. Rounding alone changes output 'output'"):
        found = torchferry.export(ranking, x, custom_translation_table=table).verification
    assert not found.verified and str(found).startswith("Not verified.")


def test_a_module_that_also_runs_in_a_branch_is_not_mistaken():
    layer, model = nn.Linear(32, 32), chaotic(torch.float32, 14)

    def function(x):
        return model(layer(layer(x) if x.sum() > 0 else x))

    assert torchferry.export(function, torch.rand(8, 32)).verification.verified


def test_a_weight_that_a_module_returns_is_not_overwritten():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.ones(9, 3))

        def forward(self, x):
            return self.rows[: x.shape[0]] * 2 if torch.onnx.is_in_onnx_export() else self.rows[: x.shape[0]]

    model = nn.Sequential(Table())
    with pytest.raises(ExportError, match="first to differ is module '0'"):
        torchferry.export(model, torch.ones(2), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    assert model[0].rows.eq(1).all()


def test_past_its_limit_locating_names_a_module_soon_after(monkeypatch):
    monkeypatch.setattr(steps, "_MOST_VALUES", 10)
    model = nn.Sequential(*(nn.Tanh() for _ in range(40)))
    model[21] = Swapped(nn.Tanh(), nn.Sigmoid())
    with pytest.raises(ExportError, match="first to differ is module '25'"):
        torchferry.export(model, torch.randn(3))


def test_an_operator_that_magnifies_rounding_by_itself_is_no_fault():
    x = torch.randn(6, 6)
    x[1] = x[0] + 1e-2 * x[1]
    found = torchferry.export(lambda x: (x @ x.T).inverse(), x).verification
    assert found.verified and found.largest_error > 1


def test_a_fault_that_ties_hide_is_not_called_verified():
    model = nn.Sequential(nn.Tanh(), Swapped(nn.Tanh(), nn.Sigmoid()))

    def ranked(x):
        return (model(x) * 1e-12 + 1).topk(5)[1]

    with pytest.warns(UserWarning, match="hide whether it matters that module 'Sequential.1' differs"):
        torchferry.export(ranked, torch.randn(100))


def test_values_that_all_lie_on_ties():
    def model(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.0213, 0, -128, 127).mul(999).sin()

    found = torchferry.export(model, (torch.arange(-100, 100) + 0.5) * 0.0213).verification
    assert "Each step matches" in str(found) and found.largest_error > 0.01
