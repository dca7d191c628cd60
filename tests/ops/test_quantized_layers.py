"""Eager int8 models, static and dynamic."""

import onnx
import onnxruntime
import pytest
import torch
from harness import check, eager, exported, operators, run
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore")
ops = torch.ops.quantized
GRID = (0.0371, 120)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def converted(layers, shape, fuse=(), backend="x86"):
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model = quantization.fuse_modules(model, fuse) if fuse else model
    model.qconfig = quantization.get_default_qconfig(backend)
    model = quantization.prepare(model)
    model(torch.randn(8, *shape))
    return quantization.convert(model)


def assert_within_ties(model, shape, step, share=0.03, **options):
    """With the runtime's own integer kernels, few elements differ, and by one step."""
    example = (torch.randn(2, *shape),)
    proto = exported(model, example, dynamic_shapes=({0: "n"},), **options)
    other = (1.5 * torch.randn(9, *shape),)
    gap = (run(proto, other)[0] - eager(model, other)[0]).abs() / step
    assert gap.max() < 1.01
    assert (gap > 0.01).float().mean() <= share
    assert torchferry.export(model, example, dynamic_shapes=({0: "n"},), **options).verification.inputs
    return proto


@pytest.mark.parametrize(
    ("layers", "shape", "options"),
    [
        (lambda: [nn.Linear(16, 8)], (16,), {}),
        (lambda: [nn.Linear(16, 8, bias=False), nn.ReLU()], (3, 16), {"fuse": ["1", "2"]}),
        (lambda: [nn.Conv1d(4, 6, 3, 2, 1, groups=2)], (4, 9), {}),
        (
            lambda: [nn.Conv2d(4, 6, 3, 1, (1, 2), 2), nn.BatchNorm2d(6), nn.ReLU()],
            (4, 7, 7),
            {"fuse": ["1", "2", "3"]},
        ),
        (lambda: [nn.Conv3d(2, 3, 2)], (2, 3, 4, 5), {}),
        (lambda: [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1)], (4, 5, 5), {"backend": "qnnpack"}),
    ],
)
def test_layers_with_weights(layers, shape, options):
    model = converted(layers(), shape, **options)
    proto = assert_within_ties(model, shape, model[1].scale, opset_version=13)
    weight = next(x for x in proto.graph.initializer if x.name == "1.weight")
    assert weight.data_type == weight.INT8
    assert operators(proto)[:3] == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear"]
    assert operators(proto)[-2:] == ["QuantizeLinear", "DequantizeLinear"]


def test_per_tensor_weights_need_only_opset_11():
    model = converted([nn.Linear(6, 4)], (6,), backend="qnnpack")
    assert_within_ties(model, (6,), model[1].scale, opset_version=11)
    with pytest.raises(torchferry.ExportError, match="needs opset 11"):
        exported(model, (torch.randn(2, 6),), opset_version=10)


def quantized(x, scale=0.0213):
    return torch.quantize_per_tensor(x, scale, 110, torch.quint8)


WEIGHT, BIAS = torch.tensor([0.5, 1.1, 0.8, 1.3]), torch.tensor([0.1, -0.2, 0.3, 0])
FUNCTIONS = {
    "add": lambda q: ops.add(q, quantized(q.dequantize().flip(1), 0.0317), *GRID),
    "add_relu": lambda q: ops.add_relu(q, q.flip(2), *GRID),
    "mul": lambda q: ops.mul(q, q.flip(2), *GRID),
    "add_scalar": lambda q: ops.add_scalar(q, 0.337),
    "add_large_scalar": lambda q: ops.add_scalar(q, 4.21),
    "mul_scalar": lambda q: ops.mul_scalar(q, -1.7),
    "cat": lambda q: ops.cat([q, quantized(q.dequantize(), 0.0317)], -3, *GRID),
    "aten_cat": lambda q: torch.cat([q, q], 1),
    "matmul": lambda q: ops.matmul(q, q.transpose(2, 3), *GRID),
    "batch_norm": lambda q: ops.batch_norm2d(q, WEIGHT, BIAS, BIAS, WEIGHT, 1e-5, *GRID),
    "layer_norm": lambda q: ops.layer_norm(q, [6], None, None, 1e-5, *GRID),
    "group_norm": lambda q: ops.group_norm(q, 2, WEIGHT, BIAS, 1e-5, *GRID),
    "instance_norm": lambda q: ops.instance_norm(q, WEIGHT, BIAS, 1e-5, *GRID),
    "hardswish": lambda q: ops.hardswish(q, *GRID),
    "elu": lambda q: ops.elu(q, *GRID, 0.7),
    "celu": lambda q: ops.celu(q, *GRID, 0.7),
    "leaky_relu": lambda q: ops.leaky_relu(q, 0.13, False, *GRID),
    "sigmoid": lambda q: ops.sigmoid(q, 1 / 256, 0),
    "softmax": lambda q: ops.softmax(q, -1, 1 / 256, 0),
    "threshold": lambda q: ops.threshold(q, 0.3, -1),
    "relu6_in_place": lambda q: (ops.relu6(q, True), q)[1],
    "relu_in_place": lambda q: (q.relu_(), q)[1],
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "tanh": torch.tanh,
    "max_pool": lambda q: F.max_pool2d(q, 3, 2, 1),
    "views": lambda q: q.permute(0, 2, 3, 1).contiguous().view(q.size(0), -1)[:, 1:].chunk(2, 1)[1],
    "nearest": lambda q: F.interpolate(q, scale_factor=2),
    "pad": lambda q: F.pad(q, (1, 2), value=0.5),
    "own_grid": lambda q: ops.add(q, q, 2 * q.q_scale(), q.q_zero_point()),
    "avg_pool": lambda q: F.avg_pool2d(q, 2),
    "adaptive_avg_pool": lambda q: F.adaptive_avg_pool2d(q, 1),
    "mean": lambda q: q.mean((2, 3)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_on_quantized_tensors(name):
    function, shape = FUNCTIONS[name], (4, 6, 6)
    step = function(quantized(torch.randn(2, *shape))).q_scale()
    share = 0.25 if name in ("avg_pool", "adaptive_avg_pool", "mean") else 0.01
    assert_within_ties(lambda x: function(quantized(x)).dequantize(), shape, step, share)


def test_quantized_results_and_their_integers():
    x = torch.randn(3, 4)
    result = run(exported(lambda x: (quantized(x), quantized(x).int_repr()), (x,)), (x,))
    assert torch.equal(result[0], quantized(x).dequantize())
    assert torch.equal(result[1], quantized(x).int_repr())
    assert torchferry.export(quantized, (x,)).verification.inputs


def test_quantized_input_is_refused():
    with pytest.raises(torchferry.ExportError, match="QuantStub"):
        exported(torch.dequantize, (quantized(torch.randn(3)),))


def test_a_grid_that_varies_is_never_frozen():
    def by_branch(x):
        q = quantized(x) if x.sum() > 0 else quantized(x, 0.5)
        return q.relu().dequantize()

    def by_values(x):
        return torch.quantize_per_tensor_dynamic(x, torch.quint8, False).relu().dequantize()

    for model in (by_branch, by_values):
        with pytest.raises(torchferry.ExportError, match="known only at run time"):
            exported(model, (torch.rand(4),))
    check(
        lambda x: torch.quantize_per_tensor_dynamic(x, torch.quint8, False).dequantize(), torch.rand(4), torch.randn(9)
    )


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(6, 5), (3, 6)),
        (lambda: nn.LSTM(6, 5, 2, bidirectional=True), (3, 6)),
        (lambda: nn.GRU(6, 5, batch_first=True), (3, 6)),
        (lambda: nn.LSTMCell(6, 5), (6,)),
        (lambda: nn.GRUCell(6, 5), (6,)),
        (lambda: nn.RNNCell(6, 5), (6,)),
    ],
)
def test_dynamic(layer, shape, dtype):
    model = quantization.quantize_dynamic(nn.Sequential(layer()), dtype=dtype)
    proto = check(model, torch.randn(2, *shape), 3 * torch.randn(4, *shape), torch.zeros(1, *shape), opset=13)
    weights = [x for x in proto.graph.initializer if x.name.startswith("0.weight") and len(x.dims) > 1]
    assert weights
    assert dtype is torch.float16 or {x.data_type for x in weights} == {weights[0].INT8}


def test_dynamic_per_channel():
    config = {nn.Linear: quantization.per_channel_dynamic_qconfig}
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 5)), config)
    proto = check(model, torch.randn(2, 6), torch.rand(7, 6), -torch.rand(3, 6), 1e-4 * torch.randn(3, 6))
    assert {"QuantizeLinear", "MatMulInteger", "DequantizeLinear"} <= set(operators(proto))


def test_dynamic_convolution():
    mapping = {nn.Conv2d: torch.ao.nn.quantized.dynamic.Conv2d}
    model = quantization.quantize_dynamic(nn.Sequential(nn.Conv2d(2, 3, 2)), {nn.Conv2d}, mapping=mapping)
    assert torchferry.export(model, (torch.randn(2, 2, 4, 4),)).verification.largest_error < 1e-5


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_embeddings(kind):
    config = {kind: quantization.float_qparams_weight_only_qconfig}
    model = quantization.quantize_dynamic(nn.Sequential(kind(20, 8)), config)
    proto = check(model, torch.randint(20, (2, 3)), torch.randint(20, (4, 5)), opset=18)
    assert [x.data_type for x in proto.graph.initializer if x.name == "0.weight"] == [proto.graph.initializer[0].UINT8]


def test_verification_excuses_ties_but_not_a_step_everywhere():
    def model(x, shift=0.0):
        x = x + shift if torch.onnx.is_in_onnx_export() else x
        return F.avg_pool2d(quantized(x), 2).dequantize().flatten()[:1], ops.hardswish(quantized(x), *GRID).dequantize()

    x = torch.randn(8, 8, 16, 16)
    ties = (torch.randint(-90, 90, (512,)) + 0.5) * 0.0213
    x.view(-1)[-512:] = ties
    assert "ties and rounding" in str(torchferry.export(model, (x,)).verification)
    with pytest.raises(torchferry.ExportError, match="Verification failed"):
        torchferry.export(lambda x: model(x, 0.004)[1], (x,))


def test_a_residual_network_runs_on_integers(tmp_path):
    network = pytest.importorskip("torchvision").models.quantization.resnet18(num_classes=64).eval()
    network.fuse_model()
    network.qconfig = quantization.QConfig(
        quantization.MinMaxObserver.with_args(reduce_range=True), quantization.default_per_channel_weight_observer
    )
    x = torch.randn(2, 3, 64, 64)
    quantization.prepare(network, inplace=True)(x)
    quantization.convert(network, inplace=True)
    result = torchferry.export(network, (x,), tmp_path / "m.onnx", opset_version=13)
    assert result.verification.inputs
    assert (tmp_path / "m.onnx").stat().st_size < 12e6
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    assert operators(onnx.load(tmp_path / "fused.onnx")).count("QLinearConv") == 20


def test_dynamic_needs_only_opset_11():
    check(quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 5))), torch.randn(2, 6), torch.randn(3, 6), opset=11)


def test_packing_inside_the_model():
    def product(x, weight):
        packed = ops.linear_prepack(torch.quantize_per_tensor(weight, 0.02, 0, torch.qint8), None)
        return ops.linear_dynamic(x, packed, True) + ops.linear_unpack(packed)[0].dequantize()[:, 0]

    weight = torch.randn(3, 6)
    check(lambda x: product(x, weight), torch.randn(2, 6), torch.randn(4, 6))
    with pytest.raises(torchferry.ExportError, match="packs a tensor that varies"):
        exported(product, (torch.randn(2, 6), weight))


def test_weights_first_used_in_a_branch():
    model = converted([nn.Linear(4, 3)], (4,))
    result = torchferry.export(lambda x: (model(x) if x.sum() > 0 else -model(-x)) + model(2 * x), (torch.rand(2, 4),))
    assert str(result).count("int8[3, 4]") == 1
