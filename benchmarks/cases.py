"""What the benchmarks export. Weights are random, so nothing is downloaded."""

from typing import Any, NamedTuple

import torch
import torchvision
import transformers


class Case(NamedTuple):
    model: Any
    inputs: dict
    axes: list  # The dynamic axes of each input.
    opset: int = 20
    timed: dict | None = None  # The inputs whose latency counts, if they are not the example's.


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class DecodeStep(FirstOutput):
    def forward(self, input_ids, attention_mask, k0, v0, k1, v1, k2, v2):
        cache = transformers.DynamicCache([(k0, v0), (k1, v1), (k2, v2)])
        logits = self.model(input_ids, attention_mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class Detections(FirstOutput):
    def forward(self, image):
        return tuple(self.model([image])[0].values())


def images(name, **options):
    model = torchvision.models.get_model(name, **options).eval()
    return Case(model, {"image": torch.randn(2, 3, 224, 224)}, [{0: "batch"}])


def language_model(head, kind, **sizes):
    return head.from_config(transformers.AutoConfig.for_model(kind, use_cache=False, **sizes), dtype=torch.float32)


def tokens(model):
    ids = torch.randint(5, 1000, (2, 48))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Case(FirstOutput(model).eval(), inputs, [{0: "batch", 1: "sequence"}] * 2)


def qwen2(layers):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    return language_model(
        transformers.AutoModelForCausalLM, "qwen2", num_hidden_layers=layers, vocab_size=8000, **sizes
    )


def decode_step():
    def inputs(batch, new, past):
        ids, mask = torch.randint(5, 1000, (batch, new)), torch.ones(batch, past + new, dtype=torch.int64)
        cache = {f"{part}{layer}": torch.randn(batch, 2, past, 64) for layer in range(3) for part in "kv"}
        return {"input_ids": ids, "attention_mask": mask} | cache

    axes = [{0: "batch", 1: "new"}, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 6]
    return Case(DecodeStep(qwen2(3)).eval(), inputs(2, 4, 7), axes, timed=inputs(1, 1, 2048))


def detector():
    sizes = {"min_size": 256, "max_size": 320, "rpn_post_nms_top_n_test": 20, "rpn_score_thresh": 0}
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(
        weights_backbone=None, num_classes=3, **sizes
    )
    return Case(Detections(model).eval(), {"image": torch.rand(3, 240, 300)}, [{1: "height", 2: "width"}])


def converted(case, convert):
    return case._replace(model=convert(case.model, tuple(case.inputs.values())))


def program(model, args):
    return torch.export.export(model, args, dynamic_shapes=[{0: torch.export.Dim("batch")}])


MODELS = {
    "resnet34": lambda: images("resnet34"),
    "efficientnet_b0": lambda: images("efficientnet_b0"),
    "vit_b_32": lambda: images("vit_b_32"),
    "distilbert": lambda: tokens(language_model(transformers.AutoModel, "distilbert")),
    "roberta": lambda: tokens(language_model(transformers.AutoModel, "roberta")),
    "qwen2": lambda: tokens(qwen2(24)),
}
# Either peer may be unable to export these.
FEATURES = {
    "decode_step": decode_step,
    "control_flow": detector,
    "opset_11": lambda: MODELS["distilbert"]()._replace(opset=11),
    "torchscript": lambda: converted(images("regnet_y_1_6gf"), lambda model, _: torch.jit.script(model)),
    "exported_program": lambda: converted(images("regnet_y_1_6gf"), program),
    "quantised": lambda: images("quantized_resnet50", quantize=True),
}


def built(name):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return (MODELS | FEATURES)[name]()
