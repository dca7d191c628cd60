"""Real checkpoints export with dynamic axes, and raise no false alarm."""

import pytest
import timm
import torch
import transformers
from harness import assert_same

import torchferry

pytestmark = pytest.mark.download


def example(name, batch, length):
    if "distil" not in name:
        return {"pixel_values" if "vit" in name else "x": torch.randn(batch, 3, 224, 224)}
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("timm/resnet18.a1_in1k", lambda name: timm.create_model(f"hf_hub:{name}", pretrained=True).eval()),
        ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification.from_pretrained),
        ("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM.from_pretrained),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM.from_pretrained),
    ],
)
def test_pretrained_model(name, load):
    model, inputs, other = load(name), example(name, 2, 12), example(name, 3, 31)
    axes = {0: "batch", 1: "sequence"} if "distil" in name else {0: "batch"}
    with torch.no_grad():
        want = model(**other)
    for opset in (11, 13, 20):
        result = torchferry.export(
            model, kwargs=inputs, dynamic_shapes=dict.fromkeys(inputs, axes), opset_version=opset
        )
        assert len(result.verification.inputs) >= 3
        assert not any("rounding" in note for note in result.verification.notes)
        assert_same(result(**other)[:1], [getattr(want, "logits", want)])
