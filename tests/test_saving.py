"""Large models, with the limits lowered so that small ones count as large."""

import io
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from harness import assert_same, eager, run
from torch import nn

import torchferry
from torchferry import saving
from torchferry.graph import pieces
from torchferry.targets.onnx import writer
from torchferry.verify import runtime


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(301, 33), nn.Linear(33, 33), nn.Linear(33, 301, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.inner(self.table(ids)))


IDS = (torch.tensor([[3, 300, 7], [0, 1, 2]]),)


@pytest.fixture
def loaded(monkeypatch):
    """Each model that verification gives to ONNX Runtime, without its external data."""
    protos, start = [], runtime.Session.__init__

    def recording(self, path, *args, **kwargs):
        protos.append(onnx.load(path, "protobuf", load_external_data=False))
        start(self, path, *args, **kwargs)

    monkeypatch.setattr(runtime.Session, "__init__", recording)
    monkeypatch.setattr(runtime, "LARGE_FILE", 10_000)
    monkeypatch.setattr(saving, "LARGE_FILE", 10_000)
    return protos


def places(proto):
    return [{entry.key: entry.value for entry in x.external_data} for x in proto.graph.initializer if x.external_data]


def test_past_the_limit_weights_go_to_an_aligned_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FILE", 2**20)
    model, x = nn.Sequential(nn.Linear(7, 555), nn.Tanh(), nn.Linear(555, 555)), (torch.randn(2, 7),)
    torchferry.export(model, x, tmp_path / "m.onnx")
    found = places(onnx.load(tmp_path / "m.onnx", load_external_data=False))
    assert len(found) == 4 and {place["location"] for place in found} == {"m.onnx.data"}
    assert all(int(place["offset"]) % (2**16 if int(place["length"]) > 2**20 else 64) == 0 for place in found)
    assert_same(run(onnx.load(tmp_path / "m.onnx"), x), eager(model, x))
    for f, options in [(io.BytesIO(), {}), (tmp_path / "n.onnx", {"external_data": False})]:
        with pytest.raises(torchferry.ExportError, match="over 2 GB"):
            torchferry.export(model, x, f, **options)


@pytest.mark.parametrize("name", ["m.onnx", "twin", "twin.data", "a..b é.onnx"])
def test_a_large_file_is_verified_in_place(tmp_path, loaded, name):
    model, path = Tied(), tmp_path / name
    result = torchferry.export(model, IDS, path, dynamic_shapes=({1: "n"},))
    assert "optimisations off" in str(result.verification) and list(tmp_path.iterdir()) == [path]
    (twin,), proto, contents = loaded, onnx.load(path, "protobuf"), path.read_bytes()
    assert all(len(x.raw_data) <= 1024 for x in twin.graph.initializer)
    assert "Transpose" not in [node.op_type for node in twin.graph.node]
    inside = [(int(x["offset"]), int(x["length"])) for x in places(twin) if x["location"] == name]
    assert len(inside) == 2 and all(offset % 64 == 0 for offset, _ in inside)
    assert {contents[a : a + n] for a, n in inside} <= {x.raw_data for x in proto.graph.initializer}
    assert len(contents) < 1.5 * model.table.weight.nbytes
    onnx.checker.check_model(proto, full_check=True)
    assert_same(run(proto, IDS), eager(model, IDS))
    assert_same(result(*IDS), eager(model, IDS))


def test_a_widened_weight_is_mapped_too(tmp_path, loaded):
    model = Tied()
    model.table.weight = model.head.weight = nn.Parameter(torch.randn(999, 33))
    torchferry.export(model.bfloat16(), IDS, tmp_path / "m.onnx")
    stored = {(tuple(x.dims), x.data_type) for x in loaded[0].graph.initializer if x.external_data}
    assert ((33, 999), onnx.TensorProto.FLOAT) in stored


@pytest.mark.parametrize("external_data", [False, True])
def test_verification_reads_the_bytes_that_were_written(tmp_path, loaded, monkeypatch, external_data):
    def wrong(value):
        return (piece + 1 if value.shape == (33, 33) else piece for piece in pieces.pieces(value))

    monkeypatch.setattr(writer, "pieces", wrong)
    with pytest.raises(torchferry.ExportError, match="Verification failed"):
        torchferry.export(Tied(), IDS, tmp_path / "m.onnx", external_data=external_data)
    assert not list(tmp_path.iterdir())


FOLDS = {
    "scaled": lambda a, b, row: a * row + b,
    "transposed": lambda a, b, row: (a * row[:, None]).T - b,
    "joined": lambda a, b, row: torch.cat([a, b * 2, row[None]]),
    "joined across": lambda a, b, row: torch.cat([a, b / row], 1),
    "joined and transposed": lambda a, b, row: torch.cat([a[:100], b], 0).T * 3,
    "chosen": lambda a, b, row: torch.where(a > b, a, row),
    "permuted": lambda a, b, row: a.reshape(64, 8, 512).permute(2, 0, 1) * 2,
}


@pytest.mark.parametrize("fold", FOLDS)
def test_a_folded_weight_is_computed_in_pieces(tmp_path, monkeypatch, fold):
    monkeypatch.setattr(pieces, "PIECE", 30_000)
    weights = torch.randn(512, 512), torch.randn(512, 512), torch.randn(512)
    result = torchferry.export(lambda x: torch.maximum(x, FOLDS[fold](*weights)), torch.zeros(1), verify=False)
    tracemalloc.start()
    result.save(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (stored,) = onnx.load(tmp_path / "m.onnx").graph.initializer
    np.testing.assert_allclose(onnx.numpy_helper.to_array(stored), FOLDS[fold](*weights), rtol=1e-5, atol=1e-6)
    assert peak < weights[0].nbytes / 3


def test_reduced_float32_precision_is_off_while_the_model_runs(request):
    matmul, seen = torch.backends.mkldnn.matmul, set()
    request.addfinalizer(lambda before=matmul.fp32_precision: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "bf16"
    torchferry.export(lambda x: seen.add(matmul.fp32_precision) or x @ x, torch.randn(64, 64))
    assert seen == {"ieee"} and matmul.fp32_precision == "bf16"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_model_on_a_gpu_stays_there(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(nn.Conv1d(64, 64, 3), nn.BatchNorm1d(64), nn.ReLU())
            self.memory = nn.LSTM(64, 32, batch_first=True)

        def forward(self, x):
            y = self.memory(self.features(x).mT)[0]
            y = y + torch.arange(y.shape[1], device=x.device)[:, None]
            return (y if y.sum() > 0 else -y).cpu(), torch.rand_like(y)

    model, x = Net().cuda().eval(), torch.randn(2, 64, 9, device="cuda")
    state, precision = torch.cuda.get_rng_state(), torch.backends.cudnn.conv.fp32_precision
    torchferry.export(model, x, tmp_path / "m.onnx", dynamic_shapes=({0: "batch", 2: "time"},))
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    assert torch.equal(state, torch.cuda.get_rng_state()) and torch.backends.cudnn.conv.fp32_precision == precision
    other = (torch.randn(3, 64, 12),)
    assert_same(run(onnx.load(tmp_path / "m.onnx"), other)[:1], eager(model.cpu(), other)[:1])
