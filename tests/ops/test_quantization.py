"""Fake quantisation, the operators of PT2E and torchao, 16-bit floats and autocast."""

import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from harness import check, exported, operators
from torch import nn
from torch.ao import quantization

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore")
decomposed = torch.ops.quantized_decomposed
PAIR = ["QuantizeLinear", "DequantizeLinear"]
SCALES, ZEROS = torch.tensor([0.02, 0.05, 0.011]), torch.tensor([3, 0, 17], dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batches(*shape):
    return torch.randn(2, *shape), 4 * torch.randn(5, *shape)


def matrices(proto):
    """The dtype of each stored tensor with two axes or more."""
    return {x.name: onnx.numpy_helper.to_array(x).dtype.name for x in proto.graph.initializer if len(x.dims) > 1}


@pytest.mark.parametrize(
    ("low", "high", "opset", "expected"),
    [
        (0, 255, 10, PAIR),
        (-128, 127, 13, PAIR),
        (0, 127, 13, ["QuantizeLinear", "Clip", "DequantizeLinear"]),
        (-8, 7, 10, None),
        (-32768, 32767, 21, PAIR),
        (-(2**17), 2**17, 11, None),
    ],
)
def test_fake_per_tensor(low, high, opset, expected):
    proto = check(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.03, 5, low, high), *batches(7), opset=opset)
    assert expected is None or operators(proto) == expected


@pytest.mark.parametrize("zeros", [ZEROS, ZEROS.float(), ZEROS + 0.25])
def test_fake_per_channel(zeros):
    proto = check(lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, zeros, 1, 0, 255), *batches(3, 4))
    assert (operators(proto) == PAIR) == bool((zeros == zeros.int()).all())


def test_scale_from_an_input():
    def model(x, scale):
        return torch.fake_quantize_per_tensor_affine(x, scale, ZEROS[:1], 0, 255)

    check(model, (torch.randn(9), SCALES[:1]), (torch.randn(9), SCALES[1:2]))


def test_learnt_grids():
    def model(x):
        zeros = torch.tensor([2.6, -9, 300])
        return (
            torch._fake_quantize_learnable_per_tensor_affine(x, SCALES[:1], zeros[:1], 0, 255),
            torch._fake_quantize_learnable_per_channel_affine(x, SCALES, zeros, 1, 0, 255),
        )

    check(model, *batches(3))


@pytest.mark.parametrize(
    ("model", "opset", "remedy"),
    [
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), 9, "needs opset 10"),
        (lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, 0, 255), 12, "needs opset 13"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 9, 0, 65535), 20, "needs opset 21"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), 28, "opset_version=27"),
    ],
)
def test_error_names_the_opset(model, opset, remedy):
    with pytest.raises(torchferry.ExportError, match=remedy):
        exported(model, (torch.randn(2, 3),), opset_version=opset)


def trained_with_quantization(version):
    model = nn.Sequential(quantization.QuantStub(), nn.Conv1d(3, 4, 2), nn.ReLU(), nn.Linear(4, 2))
    model.qconfig = quantization.get_default_qat_qconfig("qnnpack" if version else "x86", version)
    model = quantization.prepare_qat(model)
    model(torch.randn(16, 3, 5))
    return model.eval()


@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(version):
    model = trained_with_quantization(version).apply(quantization.disable_observer)
    x = torch.randn(2, 3, 5)
    result = torchferry.export(model, (x,), dynamic_shapes=({0: "n"},))
    assert result.verification.largest_error < 1e-5
    proto = exported(model, (x,))
    assert matrices(proto)["3.weight"] == "int8"
    assert "Transpose" not in operators(proto)
    assert set(operators(exported(model.apply(quantization.disable_fake_quant), (x,)))).isdisjoint(PAIR)


@pytest.mark.parametrize("version", [0, 1])
def test_observers_must_be_off(version):
    with pytest.raises(torchferry.ExportError, match="disable_observer"):
        exported(trained_with_quantization(version), (torch.randn(2, 3, 5),))


def test_weights_get_pytorchs_integers_at_ties():
    weight = (torch.arange(-100, 100).reshape(20, 10) + 0.5) * 0.013
    proto = check(lambda x: x + torch.fake_quantize_per_tensor_affine(weight, 0.013, 0, -128, 127), torch.zeros(10))
    assert list(matrices(proto).values()) == ["int8"]


def test_pt2e():
    integers = torch.randint(-127, 128, (3, 8), dtype=torch.int8)

    def model(x):
        grid = (0.04, -3, -128, 127, torch.int8)
        x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)
        y = nn.functional.linear(x, decomposed.dequantize_per_channel(integers, SCALES, None, 0, -127, 127, torch.int8))
        return y, decomposed.quantize_per_channel(x[:, :3], SCALES, ZEROS, 1, 0, 255, torch.uint8)

    proto = check(model, *batches(8), opset=13)
    assert list(matrices(proto).values()) == ["int8"]
    assert operators(proto)[:4] == [*PAIR, "DequantizeLinear", "Gemm"]


@pytest.mark.parametrize("way", ["tensor", "token"])
def test_pt2e_with_grids_chosen_at_run_time(way):
    def model(x):
        limits = (-128, 127, torch.int8)
        if way == "tensor":
            grid = (*decomposed.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8), *limits)
            return decomposed.dequantize_per_tensor.tensor(decomposed.quantize_per_tensor.tensor(x, *grid), *grid)
        grid = (*decomposed.choose_qparams_per_token_asymmetric(x, torch.int8), *limits)
        return decomposed.dequantize_per_token(decomposed.quantize_per_token(x, *grid), *grid, torch.float32)

    assert [op for op in operators(check(model, *batches(3, 8))) if op in PAIR] == PAIR


def test_pt2e_groups():
    scales, zeros = torch.rand(4, 2) / 4 + 0.1, torch.randint(-2, 2, (4, 2))

    def model(x):
        grid = (scales, zeros, -8, 7, torch.int8, 4)
        integers = decomposed.quantize_per_channel_group(x, *grid)
        return integers, decomposed.dequantize_per_channel_group(integers, *grid, torch.float32)

    check(model, torch.randn(4, 8), 3 * torch.randn(4, 8))


@pytest.mark.parametrize("block", [(4, 8), (1, 8), (4, 1), (1, 4), (2, 4)])
def test_torchao_blocks(block):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    scale = torch.rand(4 // block[0], 8 // block[1]) / 20 + 0.01
    zero = torch.randint(-9, 9, scale.shape, dtype=torch.int32)

    def model(x):
        integers = primitives.quantize_affine(x, block, scale, zero, torch.int8)
        return integers, primitives.dequantize_affine(integers, block, scale, zero, torch.int8)

    proto = check(model, torch.randn(4, 8), 3 * torch.randn(4, 8))
    assert (set(PAIR) <= set(operators(proto))) == (block != (2, 4))


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "IntxWeightOnlyConfig"]
)
def test_torchao_weights_stay_int8(config, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4))
    torchao.quantize_(model, getattr(torchao, config)())
    torchferry.export(model, (torch.randn(2, 3, 32),), tmp_path / "m.onnx", dynamic_shapes=({0: "n"},))
    stored = matrices(onnx.load(tmp_path / "m.onnx"))
    assert stored["0.weight.qdata"] == stored["2.weight.qdata"] == "int8"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_keep_their_dtype(dtype):
    model = nn.Sequential(nn.Conv1d(3, 4, 2), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 2)).to(dtype)
    proto = check(model, *(x.to(dtype) for x in batches(3, 5)))
    assert set(matrices(proto).values()) == {str(dtype).removeprefix("torch.")}


class Autocast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.linear = dtype, nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", self.dtype):
            y = self.linear(x).relu()
            if x.sum() > 0:
                y = y + x @ self.linear.weight
            with torch.autocast("cpu", enabled=False):
                exact = self.linear(x)
            made_of_products = torch.tensordot(x, self.linear.weight, 1), torch.einsum("ij,kj->ik", x, x)
            return (
                y,
                exact,
                y + x,
                nn.functional.mse_loss(y, x),
                torch.linalg.multi_dot([x.T, x, x.T]),
                made_of_products,
            )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    x = torch.rand(2, 4)
    check(Autocast(dtype), x, -x, torch.rand(5, 4))


def test_export_inside_autocast():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    with torch.autocast("cpu"):
        check(model, *batches(4))
        assert torchferry.export(model, (torch.randn(2, 4),)).verification.inputs
        assert type(model(torch.randn(2, 4))) is torch.Tensor
