"""Models on the meta device, exported with the weights of a checkpoint."""

import json
import os
import sys
import zipfile

import psutil
import pytest
import torch
import transformers
from harness import assert_same, eager, exported, run
from safetensors.torch import save_file
from torch import nn

import torchferry
from torchferry.mapping import read_safetensors

IDS = (torch.tensor([[3, 9, 7], [0, 1, 2]]),)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 6), nn.Linear(6, 10)
        self.memory, self.norm = nn.GRU(6, 6), nn.BatchNorm1d(3)
        self.head.weight = self.table.weight
        self.register_buffer("scale", torch.arange(1.0, 7.0) / 4, persistent=False)

    def forward(self, ids):
        return self.head(self.norm(self.memory(self.table(ids))[0]) * self.scale)


def hollow():
    with torchferry.parameters_on_meta():
        return Net()


@pytest.fixture
def real():
    model = Net().eval()
    model.norm.running_mean.normal_()
    return model


@pytest.fixture
def state(real):
    return {name: x.clone() for name, x in real.state_dict().items() if name != "head.weight"}


def saved(folder, state, name="model.safetensors"):
    save_file(state, folder / name)
    return folder / name


def refusal(model, weights):
    with pytest.raises(torchferry.ExportError) as raised:
        torchferry.export(model, IDS, weights=weights)
    return str(raised.value)


@pytest.mark.parametrize(
    "form", ["file", "folder", "index", "folder with index", "dict", "prefixed", "pickle", "compressed"]
)
def test_each_form_of_checkpoint(tmp_path, real, state, form):
    shard_of = {name: f"part{n % 2}.safetensors" for n, name in enumerate(state)}
    for shard in set(shard_of.values()):
        saved(tmp_path, {name: x for name, x in state.items() if shard_of[name] == shard}, shard)
    if form != "folder":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
        saved(tmp_path, state, "whole.safetensors")
    torch.save({"epoch": 3, "net": state}, tmp_path / "w.pt")
    with (
        zipfile.ZipFile(tmp_path / "w.pt") as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    sources = {
        "pickle": tmp_path / "w.pt",
        "compressed": tmp_path / "z.pt",
        "file": str(tmp_path / "whole.safetensors"),
        "index": tmp_path / "model.safetensors.index.json",
        "dict": real.state_dict(),
        "prefixed": {f"module.{name}": x for name, x in state.items()},
    }
    model = hollow()
    before = model.state_dict(keep_vars=True)
    proto = exported(model, IDS, weights=sources.get(form, tmp_path), verify=True)
    assert_same(run(proto, IDS), eager(real, IDS))
    assert all(x is before[name] for name, x in model.state_dict(keep_vars=True).items())
    assert all(x.is_meta for x in model.parameters()) and model.training


def test_the_result_names_its_checkpoint_and_saves_again(tmp_path, real, state):
    result = torchferry.export(hollow(), IDS, weights=saved(tmp_path, state))
    again = result.save(tmp_path / "m.onnx", opset_version=13)
    assert "model.safetensors" in str(result.verification) and "model.safetensors" in str(again.verification)
    assert_same(again(*IDS), eager(real, IDS))
    assert "not verified" in repr(torchferry.export(hollow(), IDS, weights=state, verify=False))


def test_weights_take_the_models_dtype(tmp_path, real, state):
    narrow = {name: x.bfloat16() if x.is_floating_point() else x for name, x in state.items()}
    result = torchferry.export(hollow(), IDS, weights=saved(tmp_path, narrow))
    real.load_state_dict(narrow, strict=False)
    assert_same(result(*IDS), eager(real, IDS))
    assert "bfloat16 to float32" in str(result.verification)


def test_a_model_with_weights_of_its_own_keeps_them(real, state):
    model = Net().eval()
    before = eager(model, IDS)
    assert_same(torchferry.export(model, IDS, weights=state)(*IDS), eager(real, IDS))
    assert_same(eager(model, IDS), before)


def test_every_misfit_is_named(tmp_path, state):
    del state["head.bias"]
    state |= {"extra": torch.ones(1), "norm.bias": torch.ones(4), "norm.weight": torch.ones(3, dtype=torch.int8)}
    state["head.weight"] = state["table.weight"] + 1
    message = refusal(hollow(), saved(tmp_path, state))
    for words in ("Missing", "head.bias", "model: extra", "norm.bias is [4], not [3]", "is torch.int8", "ties them"):
        assert words in message


def test_buffers_that_no_checkpoint_holds(real, state):
    with torch.device("meta"):
        model = Net()
    assert "scale" in (message := refusal(model, state)) and "parameters_on_meta" in message
    assert_same(torchferry.export(model, IDS, weights=state | {"scale": real.scale})(*IDS), eager(real, IDS))


def test_a_meta_model_without_weights_is_told_of_them():
    assert "weights=" in refusal(hollow(), None)
    with torch.device("meta"):
        model = nn.Conv1d(2, 2, 1)
    with pytest.raises(torchferry.ExportError, match="weights="):
        torchferry.export(model, torch.ones(1, 2, 3))


def test_a_write_by_the_model_never_reaches_the_checkpoint(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Buffer(torch.empty(3, device="meta"))

        def forward(self, x):
            return x + self.count.add_(1)

    path = saved(tmp_path, {"count": torch.ones(3)})
    assert torchferry.export(Counter(), torch.zeros(3), weights=path)(torch.zeros(3))[0].tolist() == [2, 2, 2]
    assert read_safetensors(path)["count"].tolist() == [1, 1, 1]


def test_bad_files_are_refused(tmp_path, state):
    whole = saved(tmp_path, state).read_bytes()
    torch.save(state, tmp_path / "pickle")
    for contents in (
        whole[:5],
        whole[:60],
        whole[:-1],
        (tmp_path / "pickle").read_bytes(),
        b"\2" + bytes(7) + b"[]",
        (10**5).to_bytes(8, "little") + b"[" * 10**5,
        whole.replace(b"[10,6]", b'[9,""]'),
    ):
        (bad := tmp_path / "bad.safetensors").write_bytes(contents)
        assert "not a safetensors file" in refusal(hollow(), bad)
        bad.unlink()
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "i.json").write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    assert "outside its folder" in refusal(hollow(), tmp_path / "inner" / "i.json")
    assert "holds no .safetensors" in refusal(hollow(), tmp_path / "inner")
    assert "does not exist" in refusal(hollow(), tmp_path / "absent.safetensors")
    saved(tmp_path, state, "copy.safetensors")
    assert "Two files" in refusal(hollow(), tmp_path)
    assert "needs an nn.Module" in refusal(lambda ids: ids, state)


def test_an_archive_that_unpacks_to_far_more_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data.pkl", b"")
        archive.infolist()[0].file_size = 2**32
    assert "over 2 GB when it is unpacked" in refusal(hollow(), tmp_path / "w.pt")


def test_tensors_are_read_as_the_library_wrote_them(tmp_path):
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64)
    state = {f"{dtype}{shape}": (torch.rand(shape) * 9).to(dtype) for dtype in dtypes for shape in ((), (0, 2), (3, 5))}
    torch.testing.assert_close(read_safetensors(saved(tmp_path, state)), state, rtol=0, atol=0)


def test_a_tensor_at_an_odd_offset(tmp_path):
    model = nn.Embedding(10, 6)
    header = json.dumps({"weight": {"dtype": "F32", "shape": [10, 6], "data_offsets": [0, 240]}}).encode().ljust(99)
    (tmp_path / "odd").write_bytes((99).to_bytes(8, "little") + header + model.weight.detach().numpy().tobytes())
    result = torchferry.export(nn.Embedding(10, 6, device="meta"), IDS, weights=tmp_path / "odd")
    assert_same(result(*IDS), eager(model, IDS))


def test_a_sharded_transformers_checkpoint(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, use_cache=False, **sizes)
    real = transformers.LlamaForCausalLM(config).eval()
    real.save_pretrained(tmp_path, max_shard_size="4KB")
    with torchferry.parameters_on_meta():
        model = transformers.LlamaForCausalLM(config)
    result = torchferry.export(model, IDS, weights=tmp_path, dynamic_shapes=({0: "batch", 1: "seq"},))
    assert_same(result(IDS[0].T), eager(real, (IDS[0].T,)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = json.dumps({"huge": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (tmp_path / "sparse").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7")
    huge = read_safetensors(tmp_path / "sparse")["huge"]
    (tmp_path / "sparse").unlink()
    assert huge.shape == (size,) and huge[-2:].tolist() == [0, 7]
