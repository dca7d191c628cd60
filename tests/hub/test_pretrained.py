"""Hub models through the command: small ones from folders, and real ones where downloads are asked for."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers as hf
from command import outputs, refusal, run

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "generate.py")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WHISPER = {f"{half}_{size}": 2 for half in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for file in tmp_path.glob("*.onnx*"):
        file.unlink()


def saved(model, *processors):
    for part in (model, *processors):
        part.save_pretrained("my model")
    return model.eval()


def exported(name="hf:my model", *arguments):
    """The shapes of the main file's inputs."""
    report = run("export", name, *arguments, "-o", "m.onnx", "--json").report
    assert all(len(file["verification"]["inputs"]) > 1 for file in report["files"])
    return {port["name"]: port["shape"] for port in report["files"][-1]["inputs"]}


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=30, **SMALL))


def test_a_text_encoder():
    model = saved(bert())
    assert exported() == {
        name: ["batch_size", "sequence_length"] for name in ("input_ids", "attention_mask", "token_type_ids")
    }
    ids = torch.randint(30, (3, 11))
    inputs = {"input_ids": ids, "attention_mask": (ids > 3).long(), "token_type_ids": ids % 2}
    torch.testing.assert_close(outputs("m.onnx", **inputs)["logits"], model(**inputs).logits)
    assert exported("my model", "--input", "input_ids:long[1,n=4]") == {"input_ids": [1, "n"]}


@pytest.mark.parametrize(
    ("size", "shape"),
    [({"height": 32, "width": 48}, [32, 48]), ({"shortest_edge": 32, "longest_edge": 40}, ["height", "width"])],
)
def test_the_processor_decides_which_axes_of_an_image_vary(size, shape):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    saved(hf.ResNetForImageClassification(config), hf.ViTImageProcessor(size=size))
    assert exported() == {"pixel_values": ["batch_size", 3, *shape]}


def test_sound():
    stem = {"conv_dim": [4], "conv_stride": [400], "conv_kernel": [400], "num_conv_pos_embedding_groups": 2}
    saved(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **stem)), hf.Wav2Vec2FeatureExtractor())
    assert exported() == {"input_values": ["batch_size", "samples"]}


def test_a_decoder_generates_with_its_cache():
    model = saved(
        hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, **SMALL, num_key_value_heads=1, initializer_range=1.0))
    )
    assert exported()["past_key_values.0.key"] == ["batch_size", 1, "past_sequence_length", 8]
    want = model.generate(torch.tensor([[5, 9, 7]]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    assert EXAMPLE["greedy"]("m.onnx", [5, 9, 7], steps=12, end=None) == want[0].tolist()
    assert "If" not in run("inspect", "m.onnx", "--json").report["operators"]
    run("verify", "hf:my model", "m.onnx")
    assert list(exported("hf:my model", "--no-cache")) == ["input_ids", "attention_mask"]


def test_an_encoder_decoder_generates_from_two_files():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    model = saved(hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)))
    assert exported()["past_key_values.0.encoder.key"] == ["batch_size", 2, "encoder_sequence_length", 4]
    source = {"input_ids": torch.randint(50, (1, 13)), "attention_mask": torch.ones(1, 13, dtype=torch.int64)}
    want = model.generate(**source, do_sample=False, max_new_tokens=8, eos_token_id=None)[0].tolist()
    assert len(set(want)) > 2
    assert EXAMPLE["greedy"]("m.onnx", [0], {k: x.numpy() for k, x in source.items()}, steps=8, end=None) == want
    run("verify", "hf:my model", "m.onnx")
    run("verify", "hf:my model", "m.encoder.onnx")


def test_an_encoder_is_not_written_without_its_decoder():
    saved(hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=9, d_model=4, d_kv=2, d_ff=2, num_layers=1)))
    run("export", "my model", "-o", "m.onnx", *(f"--output-name=y{n}" for n in range(4)), code=2)
    assert not list(Path().glob("*.onnx"))


def test_a_model_with_other_state_exports_without_a_cache():
    saved(hf.MambaForCausalLM(hf.MambaConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1)))
    assert "--no-cache" in refusal("check", "my model")
    assert "input_ids" in exported("my model", "--no-cache")


def test_an_encoder_of_one_length_has_a_static_cache():
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = hf.WhisperConfig(vocab_size=50, d_model=8, max_source_positions=50, **WHISPER, **tokens)
    saved(hf.WhisperForConditionalGeneration(config), hf.WhisperFeatureExtractor(chunk_length=1))
    assert exported()["past_key_values.1.encoder.value"] == ["batch_size", 2, 50, 4]


def test_a_missing_weight_is_an_error_if_the_model_uses_it():
    state = saved(bert()).state_dict()
    del state["classifier.bias"]
    safetensors.torch.save_file(state, "my model/model.safetensors", {"format": "pt"})
    assert "classifier.bias" in refusal("check", "hf:my model")


def test_a_repositorys_code_runs_only_when_asked(monkeypatch, tmp_path):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    saved(bert())
    Path("my model").rename("own")
    Path("own/net.py").write_text(
        "import pathlib\nimport transformers\npathlib.Path('ran').touch()\n"
        "class OwnConfig(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Own(transformers.BertForSequenceClassification):\n    config_class = OwnConfig\n"
    )
    own = {
        "model_type": "own",
        "architectures": ["Own"],
        "auto_map": {"AutoConfig": "net.OwnConfig", "AutoModel": "net.Own"},
    }
    Path("own/config.json").write_text(json.dumps(json.loads(Path("own/config.json").read_text()) | own))
    assert "--trust-code" in refusal("check", "hf:own") and not Path("ran").exists()
    assert "input_ids" in exported("hf:own", "--trust-code") and Path("ran").exists()


def test_a_folder_that_holds_no_model():
    Path("my model").mkdir()
    assert "no config.json" in refusal("check", "my model")
    for content in ("{", "[]", "[" * 10**5, '{"model_type": "bert", "architectures": ["pipeline"]}', '{"auto_map": 1}'):
        Path("my model/config.json").write_text(content)
        assert "my model" in refusal("check", "my model")


@pytest.mark.parametrize(
    ("name", "build"),
    [("timm:test_resnet", timm.create_model), ("torchvision:squeezenet1_1", torchvision.models.get_model)],
)
def test_timm_and_torchvision(name, build):
    torch.manual_seed(3)
    model = build(name.partition(":")[2]).eval()
    torch.save(model.state_dict(), "w.pt")
    batch, *shape = exported(name, "--weights", "w.pt")["x"]
    x = torch.randn(1, *shape)
    assert batch == "batch_size"
    torch.testing.assert_close(outputs("m.onnx", x=x)["output"], model(x), atol=1e-4, rtol=1e-4)
    assert "Did you mean" in refusal("check", name + "x")


def test_a_timm_repository_keeps_its_classifier():
    timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=7), "my model", safe_serialization=True)
    assert outputs("m.onnx", x=torch.randn(1, *exported()["x"][1:]))["output"].shape == (1, 7)


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-cased-distilled-squad",
        "timm/resnet18.a1_in1k",
        "microsoft/resnet-50",
        "facebook/dinov2-small",
        "facebook/detr-resnet-50",
        "facebook/wav2vec2-base-960h",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_name_is_enough(name):
    assert all(shape[0] == "batch_size" for shape in exported(f"hf:{name}").values())


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("distilbert/distilgpt2", "The ferry left the harbour and"),
        ("google-t5/t5-small", "translate English to German: The ferry leaves the harbour at dawn."),
        ("openai/whisper-tiny", np.sin(np.arange(48000) ** 1.2 / 40) / 4),
    ],
    ids=["gpt2", "t5", "whisper"],
)
def test_greedy_generation_gives_the_tokens_of_generate(name, given):
    ours, theirs = EXAMPLE["both_ways"](name, given, ".")
    assert ours == theirs and len(ours) > 5
