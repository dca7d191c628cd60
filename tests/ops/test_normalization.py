"""Norm layers."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, operators
from torch import nn

aten = torch.ops.aten
LAYERS = {
    "batch": lambda: nn.BatchNorm1d(6),
    "batch_statistics": lambda: nn.BatchNorm1d(6, track_running_stats=False, affine=False),
    "instance": lambda: nn.InstanceNorm1d(6, affine=True),
    "instance_tracked": lambda: nn.InstanceNorm1d(6, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 6),
    "layer": lambda: nn.LayerNorm([6, 5]),
    "layer_plain": lambda: nn.LayerNorm(5, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(5),
    "local_response": lambda: nn.LocalResponseNorm(2, alpha=0.5),
}


def trained(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer.eval()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("opset", "dtype"), [(9, torch.float32), (17, torch.float64), (23, torch.bfloat16)], ids=str)
def test_layers(name, opset, dtype):
    check(trained(LAYERS[name]()).to(dtype), *(torch.randn(n, 6, 5, dtype=dtype) for n in (2, 3, 1)), opset=opset)


@pytest.mark.parametrize("name", ["batch", "group", "layer", "rms"])
def test_half_input_with_float32_parameters(name):
    check(trained(LAYERS[name]()), (torch.randn(2, 6, 5) * 400).half(), opset=13)


@pytest.mark.parametrize(
    ("name", "node"), [("batch", "Batch"), ("instance", "Instance"), ("layer", "Layer"), ("rms", "RMS")]
)
def test_one_node(name, node):
    proto = check(trained(LAYERS[name]()), torch.randn(2, 6, 5), torch.randn(3, 6, 5), opset=23)
    assert operators(proto) == [f"{node}Normalization"]


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(6), nn.GroupNorm(2, 6)], ids=["batch", "group"])
def test_rank_two(layer):
    check(trained(layer), torch.randn(2, 6), torch.randn(5, 6), torch.randn(0, 6))


def test_group_norm_at_any_image_size():
    check(trained(nn.GroupNorm(3, 6)), torch.randn(2, 6, 4, 5), torch.randn(1, 6, 7, 3), opset=11)


def test_default_epsilon_of_half_rms_norm():
    check(lambda x: F.rms_norm(x, [4]), torch.full((2, 4), 1e-3).half())


@pytest.mark.parametrize("training", [False, True])
def test_functional_batch_norm_returns_new_statistics(training):
    def model(x, mean, variance):
        return (
            aten._native_batch_norm_legit_functional(x, None, mean, mean, variance, training, 0.3, 1e-5),
            aten._native_batch_norm_legit_no_training(x, variance, None, mean, variance, 0.3, 1e-5),
            aten._batch_norm_with_update_functional(x, None, None, mean, variance, 0.3, 1e-5),
        )

    check(model, *((torch.randn(n, 3, 4), torch.randn(3), torch.rand(3) + 1) for n in (2, 5)))


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_weight_norm_is_folded(dim):
    layer = trained(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=dim))
    assert operators(check(layer, torch.randn(1, 2, 9))) == ["Conv"]
