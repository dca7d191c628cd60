import pytest
import torch
import torch.nn.functional as F
from harness import check
from torch import nn

R = torch.randn


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), [(1, 0, 1, 1), (2, 1, 1, 2), (3, 1, 2, 4)])
def test_convolution_backward(transposed, stride, padding, dilation, groups):
    weight = R(4, 8 // groups, 3, 2) if transposed else R(8, 4 // groups, 3, 2)
    how = [stride, 1], [padding] * 2, [dilation] * 2, transposed, [transposed * (stride - 1), 0], groups

    def model(x):
        grad = torch.convolution(x, weight, None, *how).sin()
        return torch.ops.aten.convolution_backward(grad, x, weight, [8], *how, [True, True, groups == 1])

    check(model, R(2, 4, 7, 5), R(1, 4, 8, 6), R(3, 4, 9, 4), opset=13)


def with_gradient(function):
    def model(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_(True)
            energy = function(x).sin().sum()
            return energy.detach(), torch.autograd.grad(energy, x)

    return model


LAYERS = {
    "mlp": lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 5), nn.Sigmoid(), nn.Linear(5, 2)),
    "activations": lambda: lambda x: F.gelu(x) + F.silu(x) + F.relu(x) + F.softplus(x) + F.elu(x) + F.leaky_relu(x),
    "more_activations": lambda: lambda x: F.mish(x) + F.softshrink(x) + F.hardtanh(x) + F.gelu(x, approximate="tanh"),
    "softmax": lambda: lambda x: x.softmax(-1) + x.log_softmax(1),
    "layer_norm": lambda: nn.LayerNorm(6),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "batch_norm": lambda: nn.BatchNorm2d(4).eval(),
    "slices": lambda: lambda x: torch.cat([x[:, 1:3, ::2, 0], x[:, :1, ::2, -1]], 1),
    "indices": lambda: lambda x: x[:, torch.tensor([1, 1, 3])] + x.index_select(1, torch.tensor([0, 2, 0])),
    "distances": lambda: lambda x: (x[:, :, None] - x[:, :, :, None] + 1).norm(dim=-1).mean(1),
    "conv": lambda: nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(6, 2, 2, 2)),
    "max_pool": lambda: nn.MaxPool2d(2),
    "avg_pool": lambda: nn.AvgPool2d(3, 2, 1),
    "avg_pool_edges": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "global_pool": lambda: nn.AdaptiveAvgPool2d(1),
    "avg_pool_divisor": lambda: nn.AvgPool2d((2, 3), divisor_override=5),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d((3, 4)),
    "attention": lambda: lambda x: F.scaled_dot_product_attention(x, x * 2, x.cos(), is_causal=True),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_gradient_inside_forward(kind):
    check(with_gradient(LAYERS[kind]()), R(2, 4, 5, 6), R(3, 4, 8, 6), R(1, 4, 4, 6))


@pytest.mark.parametrize("how", [(None, 2), (None, 1.3, "nearest-exact"), ((7, 4), None, "bilinear", True)])
def test_gradient_of_upsampling(how):
    check(with_gradient(nn.Upsample(*how)), R(2, 4, 5, 6), R(2, 4, 5, 6))
