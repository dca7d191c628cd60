"""Each rule where it fires, and where it must not. Every case is also compared with PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, eager, operators, run
from torch import nn

from torchferry import ExportError

SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0, -0.0, 1e-30])


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def rms(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 1e-6)


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)


def positions(x):
    return torch.arange(x.shape[0])[:, None, None]


W, B = torch.linspace(0.5, 2, 16), torch.linspace(-1, 1, 16)
# Functions of a tensor of (batch, 4, 16), and the operators that are left.
CASES = {
    "unit factor": (lambda x: (x * 1 / 1).sin(), "Sin"),
    "nearly a unit factor": (lambda x: x * (1 + 2**-20), "Mul"),
    "integer zero": (lambda x: (x > 0).long() + 0, "Greater Cast"),
    "minus zero": (lambda x: (x - 0.0).sin(), "Sin"),
    "float zero": (lambda x: x + 0.0, "Add"),
    "two negations": (lambda x: x.neg().neg().sin(), "Sin"),
    "three negations": (lambda x: x.neg().neg().neg(), "Neg"),
    "relu twice": (lambda x: x.relu().relu(), "Relu"),
    "relu of abs": (lambda x: x.abs().relu(), "Abs Relu"),
    "and true": (lambda x: (x > 0) & torch.tensor(True), "Greater"),
    "and a mask": (lambda x: (x > 0) & (B > 0), "Greater And"),
    "where true": (lambda x: torch.where(W > 0, x.sin(), x.cos()), "Sin"),
    "where mixed": (lambda x: torch.where(B > 0, x, 2.0), "Where"),
    "where not": (lambda x: torch.where(~(x > 0), x, 2.0), "Greater Where"),
    "where not, keeping a negative zero": (lambda x: torch.where(~(x > 0), 2.0, x), "Greater Not Where"),
    "positions are not negative": (lambda x: (x > 0) & (positions(x) >= 0), "Greater"),
    "positions may be 0": (
        lambda x: (x > 0) & (positions(x) >= 1),
        "Greater Shape Squeeze Range Unsqueeze GreaterOrEqual And",
    ),
    "lossless casts": (lambda x: x.double().float().sin(), "Sin"),
    "lossy casts": (lambda x: x.half().float(), "Cast Cast"),
    "lossless casts around a move": (lambda x: x.double().transpose(1, 2).float(), "Transpose"),
    "lossy casts around a move": (lambda x: x.half().transpose(1, 2).float(), "Cast Transpose Cast"),
    "expand into broadcast": (lambda x: x + x[:, :1].expand(-1, 4, -1), "Slice Add"),
    "expand after the work": (lambda x: x[:, :1].expand(-1, 4, -1).sin() * 2, "Slice Sin Mul Expand"),
    "shared expand": (lambda x: ((y := x[:, :1].expand(-1, 4, -1)), y.sin()), "Slice Expand Sin"),
    "expand twice": (lambda x: x[:, :1, :1].expand(-1, 4, 1)[:, None].expand(-1, 2, 4, 3), "Slice Unsqueeze Expand"),
    "expand that adds an axis": (lambda x: x.expand(1, -1, -1, -1), "Unsqueeze"),
    "leading axes into broadcast": (lambda x: x[:, None] + x.sin()[None], "Unsqueeze Sin Add"),
    "leading axes that raise the rank": (lambda x: x + x.sin()[None], "Sin Unsqueeze Add"),
    "unbind before a transpose of the last axis": (
        lambda x: x.unflatten(2, (2, 2, 4)).permute(2, 0, 3, 4, 1).unbind(),
        "Reshape Split Squeeze Transpose Squeeze Transpose",
    ),
    "unbind after a transpose of whole rows": (
        lambda x: x.unflatten(2, (2, 2, 4)).permute(2, 0, 3, 1, 4).unbind(),
        "Reshape Transpose Split Squeeze Squeeze",
    ),
    "transposes cancel": (lambda x: x.transpose(1, 2).transpose(1, 2).sin(), "Sin"),
    "transposes merge": (lambda x: x.transpose(1, 2).transpose(0, 1), "Transpose"),
    "transposes around elementwise": (lambda x: (F.silu(x.mT) * W[:, None]).mT, "Sigmoid Mul Mul"),
    "transposes around softmax": (lambda x: x.mT.softmax(-1).mT, "Transpose Softmax Transpose"),
    "transposes of both operands": (lambda x: x.sin().mT + x.cos().mT, "Sin Cos Add Transpose"),
    "transposes around a split axis": (lambda x: x.mT.unflatten(1, (2, 8)).transpose(1, 2), "Reshape Transpose"),
    "transposes around mixed axes": (
        lambda x: x.mT.flatten(1).unflatten(1, (8, 8)).mT,
        "Transpose Reshape Transpose",
    ),
    "transposes around a softmax of rows": (lambda x: x.transpose(0, 1).softmax(-1).transpose(0, 1), "Softmax"),
    "reshapes around a transpose": (lambda x: x.unflatten(2, (4, 4)).mT.unflatten(1, (2, 2)), "Reshape Transpose"),
    "reshapes that mix a transpose": (lambda x: x.unflatten(2, (4, 4)).mT.flatten(2), "Reshape Transpose Reshape"),
    "select of a transpose": (lambda x: x.permute(2, 0, 1)[3], "Gather"),
    "select of a transpose that stays": (lambda x: x.permute(2, 1, 0)[3], "Transpose Gather"),
    "reshapes merge": (lambda x: x.flatten(1).unflatten(1, (8, 8)).unsqueeze(2), "Reshape"),
    "unit axes cancel": (lambda x: x[:, None, :, None].squeeze(1).squeeze(2).sin(), "Sin"),
    "transpose of a unit axis": (lambda x: x[:, None].transpose(1, 2), "Unsqueeze"),
    "slices merge": (lambda x: x[:, 1:, ::2][:, :, 1:6][1:], "Slice"),
    "slices of a dynamic axis merge": (lambda x: x[1:][:2], "Slice"),
    "slices from the end of a dynamic axis": (lambda x: x[-2:][:1], "Slice Slice"),
    "slice of one part": (lambda x: torch.cat([x.sin(), x.cos()], 1)[:, 4:], "Cos"),
    "slice of two parts": (lambda x: torch.cat([x, x.cos()], 1)[:, 3:], "Cos Concat Slice"),
    "select of a stack": (lambda x: torch.stack([x.sin(), x.cos()], 1)[:, -1], "Cos"),
    "split of a concat": (lambda x: torch.cat([x.sin(), x.cos()], 1).split(4, 1), "Sin Cos"),
    "split across parts": (lambda x: torch.cat([x, x.cos()], 1).split(5, 1), "Cos Concat Split"),
    "nested concat": (lambda x: torch.cat([torch.cat([x, x], 1), x], 1), "Concat"),
    "concat on two axes": (lambda x: torch.cat([torch.cat([x, x], 1)] * 2, 2), "Concat Concat"),
    "concat of a split": (lambda x: torch.cat(x.chunk(2, 2), 2).sin(), "Sin"),
    "concat of a split, swapped": (lambda x: torch.cat(x.chunk(2, 2)[::-1], 2), "Split Concat"),
    "concat of neighbours": (lambda x: torch.cat([x[:, 1:2], x[:, 2:]], 1), "Slice"),
    "roll of long blocks": (lambda x: x.roll(1, 1), "Gather"),
    "roll of single elements": (lambda x: x.roll(1, 2), "Slice Slice Concat"),
    "gather in order": (lambda x: x.index_select(1, torch.arange(4)).sin(), "Sin"),
    "gather out of order": (lambda x: x.index_select(1, torch.tensor([0, 2, 1, 3])), "Gather"),
    "gelu by erf": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "Gelu"),
    "gelu by tanh": (gelu_tanh, "Gelu"),
    "gelu with another constant": (lambda x: gelu_tanh(x, 0.04471), "Mul Pow Mul Add Mul Tanh Add Mul"),
    "gelu that overflows": (lambda x: x * (1 + torch.erf(x / math.sqrt(2))) * 0.5, "Div Erf Add Mul Mul"),
    "rms norm": (lambda x: W * rms(x), "RMSNormalization"),
    "rms norm over another axis": (lambda x: rms(x, 1), "Pow ReduceMean Add Sqrt Reciprocal Mul"),
    "layer norm": (lambda x: layer_norm(x) * W + B, "LayerNormalization"),
    "layer norm with a wider scale": (lambda x: layer_norm(x) * W.expand(4, 16).cumsum(0), "LayerNormalization Mul"),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    function, expected = CASES[name]
    proto = check(function, torch.randn(2, 4, 16), torch.randn(5, 4, 16), torch.randn(0, 4, 16), opset=23)
    assert " ".join(operators(proto)) == expected
    if "norm" not in name and "overflows" not in name:  # ONNX Runtime fuses that Gelu by itself.
        x = SPECIAL.repeat(16)[torch.randperm(128)].view(2, 4, 16)
        assert_same(run(proto, (x,)), eager(function, (x,)))


@pytest.mark.parametrize("function", [rms, layer_norm])
@pytest.mark.parametrize("opset", [13, 23])
def test_fused_norms_keep_nan_and_infinity(function, opset):
    x = torch.randn(4, 16)
    x[:3, 0] = SPECIAL[:3]
    check(function, x, opset=opset)


def test_reshapes_stay_apart_to_keep_constant_targets():
    proto = check(lambda x: x.unflatten(2, (4, 4))[None], torch.randn(2, 3, 16), torch.randn(4, 5, 16))
    assert operators(proto) == ["Reshape", "Unsqueeze"]


@pytest.mark.parametrize("least", [0, 1])
def test_expand_goes_into_a_product_or_a_lookup_unless_it_may_be_empty(least):
    def function(x):
        rows = torch.tensor([[2, 0]]).expand(x.shape[0], 2)
        return W.view(4, 4).expand(x.shape[0], 4, 4) @ x, F.embedding(rows, x.sum(0)) + x[:, :2]

    cases = [torch.randn(batch, 4, 16) for batch in (2, least)]
    proto = check(function, *cases, dynamic_shapes=({0: torch.export.Dim("batch", min=least)},))
    assert operators(proto).count("Expand") == (0 if least else 2)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    ("function", "branches"),
    [
        (lambda x, n: F.pad(x, (0, 5 - n), value=2.0) if n < 5 else x, False),
        (lambda x, n: x if n % 3 == 0 else F.pad(x, (1, 3 - n % 3)), False),
        (lambda x, n: F.pad(x, (0, 5 - n)) if x.sum() > 0 else x, False),
        (lambda x, n: F.pad(x, (0, 5 - n)) if n < 5 else x.sin(), True),
        (lambda x, n: F.pad(x, (0, 1), "reflect") if n > 1 else x, True),
    ],
)
def test_padding_needs_no_branch(function, branches, opset):
    proto = check(lambda x: function(x, x.shape[1]) * 2, *(torch.randn(2, n) for n in (4, 0, 3, 5, 8)), opset=opset)
    assert ("If" in operators(proto)) == branches


def test_half_precision_norm_keeps_its_overflow():
    assert "RMSNormalization" not in operators(check(rms, torch.randn(2, 16).half(), opset=23))


class Around(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def normed(layer, norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return nn.Sequential(layer, norm).eval()


def conv():
    return nn.Conv2d(4, 6, 3, padding=1)


def linear():
    return nn.Linear(8, 6)


IMAGE, ROWS, TOKENS = (4, 8, 8), (8,), (3, 8)
GAIN = torch.linspace(0.5, 2, 6)
MAP = GAIN[:, None, None]
LAYERS = {
    "batch norm into conv": (lambda: normed(conv(), nn.BatchNorm2d(6)), IMAGE, "Conv"),
    "batch norm into grouped transposed conv": (
        lambda: normed(nn.ConvTranspose2d(4, 6, 3, 2, groups=2, bias=False), nn.BatchNorm2d(6)),
        IMAGE,
        "ConvTranspose",
    ),
    "batch norm into gemm": (lambda: normed(linear(), nn.BatchNorm1d(6)), ROWS, "Gemm"),
    "batch norm of flattened tokens": (
        lambda: Around(normed(linear(), nn.BatchNorm1d(6)), lambda f, x: f[1](f[0](x).flatten(0, 1)).view(-1, 3, 6)),
        TOKENS,
        "MatMul Add",
    ),
    "scale of transposed channels": (
        lambda: Around(linear(), lambda f, x: f(x).mT * GAIN[:, None]),
        TOKENS,
        "MatMul Add Transpose",
    ),
    "scale of transposed tokens": (
        lambda: Around(linear(), lambda f, x: f(x).mT * GAIN[:3]),
        TOKENS,
        "MatMul Add Transpose Mul",
    ),
    "two biases": (lambda: Around(linear(), lambda f, x: f(x) + GAIN), TOKENS, "MatMul Add"),
    "bias and a table": (lambda: Around(linear(), lambda f, x: f(x) + GAIN[:3, None]), TOKENS, "MatMul Add Add"),
    "transposes around a projection": (
        lambda: Around(linear(), lambda f, x: f(x.transpose(0, 1)).transpose(0, 1)),
        TOKENS,
        "MatMul Add",
    ),
    "transposes around a product of columns": (
        lambda: Around(linear(), lambda f, x: f(x.mT).mT),
        (8, 3),
        "Transpose MatMul Add Transpose",
    ),
    "batch norm over tokens": (lambda: normed(linear(), nn.BatchNorm1d(3)), TOKENS, "MatMul Add BatchNormalization"),
    "affine into conv": (lambda: Around(conv(), lambda f, x: f(x) * MAP - MAP), IMAGE, "Conv"),
    "affine into batch norm": (
        lambda: Around(normed(nn.Identity(), nn.BatchNorm2d(6)), lambda f, x: f(x) / MAP + 1),
        (6, 2, 2),
        "BatchNormalization",
    ),
    "scale along the width": (lambda: Around(conv(), lambda f, x: f(x) * W[:8]), IMAGE, "Conv Mul"),
    "huge scale": (lambda: Around(conv(), lambda f, x: (f(x) * 2.0**100).clamp(-1, 1)), IMAGE, "Conv Mul Clip"),
    "shift that rounds": (
        lambda: Around(linear(), lambda f, x: f(x) + 3 * 2.0**22 - 3 * 2.0**22),
        ROWS,
        "Gemm Add Sub",
    ),
    "division by zero": (lambda: Around(conv(), lambda f, x: f(x) / (MAP - 2)), IMAGE, "Conv Div"),
    "scale of a shared result": (lambda: Around(conv(), lambda f, x: (f(x) * 3, f(x))), IMAGE, "Conv Mul"),
    "scale of a shared weight": (lambda: Around(conv(), lambda f, x: f(x) * 3 + f(-x)), IMAGE, "Conv Mul Neg Conv Add"),
    "scale into matmul": (lambda: Around(linear(), lambda f, x: f(x) * GAIN), TOKENS, "MatMul Add"),
    "scale through a transpose": (lambda: Around(linear(), lambda f, x: f(x).mT / 3), TOKENS, "MatMul Add Transpose"),
    "scale through relu": (lambda: Around(linear(), lambda f, x: f(x).relu() * -3), ROWS, "Gemm Relu Mul"),
    "scale of the input": (lambda: Around(conv(), lambda f, x: f(x * 3)), IMAGE, "Conv"),
    "shift of the input": (lambda: Around(conv(), lambda f, x: f(x + 3)), IMAGE, "Add Conv"),
    "bias into gemm": (lambda: Around(linear(), lambda f, x: x @ f.weight.T + f.bias), ROWS, "Gemm"),
    "bias that adds an axis": (lambda: Around(linear(), lambda f, x: x @ f.weight.T + MAP), ROWS, "Gemm Add"),
    "flattened tokens": (lambda: Around(linear(), lambda f, x: f(x.view(-1, 8)).view(-1, 3, 6)), TOKENS, "MatMul Add"),
    "tokens flattened across features": (
        lambda: Around(linear(), lambda f, x: f(x.view(-1, 8)).view(-1, 2, 9)),
        TOKENS,
        "Reshape Gemm Reshape",
    ),
    "pad into conv": (lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), conv()), IMAGE, "Conv"),
    "pad with ones": (lambda: nn.Sequential(nn.ConstantPad2d(1, 1.0), conv()), IMAGE, "Pad Conv"),
    "pad by reflection": (lambda: nn.Sequential(nn.ReflectionPad2d(1), conv()), IMAGE, "Pad Conv"),
    "pad of channels": (lambda: nn.Sequential(nn.ZeroPad3d((0, 0, 0, 0, 1, 0)), conv()), (3, 8, 8), "Pad Conv"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_folding_into_layers(name):
    build, shape, expected = LAYERS[name]
    proto = check(build().eval(), torch.randn(2, *shape), torch.randn(3, *shape))
    assert " ".join(operators(proto)) == expected


@pytest.mark.parametrize(("shape", "stored"), [((1, 1, 6), [6]), ((1, 3, 6), [1, 3, 6]), ((1, 1, 1, 6), [1, 1, 1, 6])])
def test_a_bias_is_stored_as_a_vector(shape, stored):
    model = Around(linear(), lambda f, x: x @ f.weight.T + f.bias)
    next(x for x in model.modules() if isinstance(x, nn.Linear)).bias = nn.Parameter(torch.randn(shape))
    proto = check(model, torch.randn(2, *TOKENS), torch.randn(3, *TOKENS))
    assert [list(x.dims) for x in proto.graph.initializer if x.name.endswith("bias")] == [stored]


@pytest.mark.parametrize("options", [{"do_constant_folding": False}, {"keep_initializers_as_inputs": True}])
def test_weights_that_must_stay_are_not_folded(options):
    model = normed(conv(), nn.BatchNorm2d(6))
    proto = check(model, torch.randn(2, *IMAGE), **options)
    assert operators(proto) == ["Conv", "BatchNormalization"]
    assert {tensor.name for tensor in proto.graph.initializer} == set(model.state_dict()) - {"1.num_batches_tracked"}


def test_half_precision_weights_are_not_scaled():
    model = Around(linear().half(), lambda f, x: f(x) * 3)
    assert "Mul" in operators(check(model, torch.randn(2, 8).half()))


def test_folded_weights_keep_their_names():
    proto = check(normed(conv(), nn.BatchNorm2d(6)), torch.randn(2, *IMAGE))
    assert [tensor.name for tensor in proto.graph.initializer] == ["0.weight", "1.bias"]


@pytest.mark.parametrize(
    "function", [lambda f, x: x @ f.weight.T @ f.weight, lambda f, x: x @ f.weight.T + x @ f.weight.flip(0).T]
)
def test_tied_weight_is_stored_once(function):
    proto = check(Around(nn.Linear(80, 80), function), torch.randn(2, 3, 80))
    assert [tensor.name for tensor in proto.graph.initializer if len(tensor.dims) == 2] == ["layer.weight"]


def test_weight_that_is_used_twice_to_make_one_is_folded():
    model = Around(nn.Linear(80, 80), lambda f, x: x @ (f.weight * f.weight.sigmoid()))
    assert operators(check(model, torch.randn(2, 3, 80))) == ["MatMul"]


def test_large_expand_stays_an_operator():
    proto = check(lambda x: torch.cat([x, W.expand(8192, 16)]), torch.randn(2, 16))
    assert operators(proto) == ["Expand", "Concat"]
    assert proto.ByteSize() < 1000


@pytest.mark.parametrize(
    "function",
    [
        lambda w: w[:, 2:].cumsum(1).softmax(0).erf().clamp(-0.1, 0.2),
        lambda w: F.pad(w, (1, 2), mode="reflect")[:, :6].tril(1) + F.pad(w, (-1, -1), value=2),
        lambda w: w.gather(1, torch.tensor([[1, 0, 7, 2, 2, 3]] * 6)) - w.mean(1, keepdim=True) * w.prod(),
        lambda w: w[:, :6].scatter_add(1, torch.zeros(6, 6, dtype=torch.int64), w[:, 2:]),
        lambda w: F.linear(w, w, w[:, 0]).atan(),
    ],
)
def test_arithmetic_on_weights_folds(function):
    assert operators(check(Around(linear(), lambda f, x: x + function(f.weight)), torch.randn(6, 6))) == ["Add"]


def test_output_that_is_an_input_needs_an_identity_for_its_dtype():
    x = torch.ones(2, dtype=torch.bfloat16)
    assert operators(check(lambda x: x, x, opset=13)) == ["Identity"]
    with pytest.raises(ExportError, match="needs opset 13"):
        check(lambda x: x, x, opset=12)
