"""Run exports in other runtimes. As a script, print the table in docs/runtimes.md.

    python tests/runtimes.py [--only REGEX] [--opsets 11 13 20]

Each model has random weights and dynamic axes, and is compared with PyTorch at two sizes, neither the example's.
"""

import argparse
import os
import re
import sys
import tempfile

import torch
from torch import nn

import torchferry

# Importing OpenVINO's converter sends usage statistics. The runtime does without it.
sys.modules.setdefault("openvino.tools.ovc", None)


def in_openvino(path):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda feeds: model(feeds)[0]


def in_opencv(path):
    import cv2

    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(path)

    def run(feeds):
        for name, array in feeds.items():
            net.setInput(array, name)
        return net.forward()

    return run


RUNTIMES = {"openvino": in_openvino, "cv2": in_opencv}


def compare(runtime, path, names, cases):
    """Raise AssertionError if the runtime's first output is not the expected one for each tuple of arguments."""
    run = RUNTIMES[runtime](str(path))
    for args, want in cases:
        got = torch.tensor(run({name: x.numpy() for name, x in zip(names, args, strict=True)}))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3 * float(want.abs().mean()))


class First(nn.Module):
    """The first entry of a model's dict of results. With names, the arguments go by keyword."""

    def __init__(self, inner, *names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *args):
        result = self.inner(**dict(zip(self.names, args, strict=True))) if self.names else self.inner(*args)
        return next(iter(result.values()))


def vision(library, name, size=224, **options):
    def build():
        import timm
        import torchvision

        model = (timm.create_model if library == "timm" else torchvision.models.get_model)(name, **options)
        return First(model) if "weights_backbone" in options else model

    return build, lambda batch, length: (torch.randn(batch, 3, size, size),), {0: "batch"}


def text(kind, head="AutoModel", *more_inputs, **options):
    def build():
        import transformers

        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        tokens = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **tokens, **sizes, **options)
        model = getattr(transformers, head).from_config(config, dtype=torch.float32)
        return First(model, "input_ids", "attention_mask", *more_inputs)

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[1:, length // 2 :] = 0
        return torch.randint(3, 300, mask.shape), mask, *(torch.randint(3, 300, mask.shape) for _ in more_inputs)

    return build, inputs, {0: "batch", 1: "seq"}


def encoder(kind, name, shape, axes, part=lambda model: model, **options):
    """A transformers model of one float input. `shape` takes the batch size and a length."""

    def build():
        import transformers

        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(kind, **sizes, **options)
        return First(part(transformers.AutoModel.from_config(config, dtype=torch.float32)), name)

    return build, lambda batch, length: (torch.randn(shape(batch, length)),), axes


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(8, 16, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]


def sequence(build):
    return build, lambda batch, length: (torch.randn(batch, length, 8),), {0: "batch", 1: "seq"}


MODELS = {
    **{
        name: vision("torchvision", name)
        for name in ("resnet18", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2_x0_5", "squeezenet1_1")
    },
    "convnext_atto": vision("timm", "convnext_atto"),
    "vit_tiny": vision("timm", "vit_tiny_patch16_224", depth=2),
    "swin_tiny": vision("timm", "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 1), embed_dim=24),
    "lraspp": vision("torchvision", "lraspp_mobilenet_v3_large", 128, weights_backbone=None),
    "deeplabv3": vision("torchvision", "deeplabv3_mobilenet_v3_large", 128, weights_backbone=None),
    "mobilevit_xxs": vision("timm", "mobilevit_xxs", 128),
    "lstm": sequence(lambda: Recurrent(nn.LSTM)),
    "gru": sequence(lambda: Recurrent(nn.GRU)),
    "transformer_layer": sequence(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    "clip_vision": encoder("clip_vision_model", "pixel_values", lambda batch, _: (batch, 3, 224, 224), {0: "batch"}),
    "wav2vec2": encoder(
        "wav2vec2",
        "input_values",
        lambda batch, n: (batch, 400 * n),
        {0: "batch", 1: "samples"},
        conv_dim=[32] * 7,
        mask_time_prob=0.0,
    ),
    "whisper_encoder": encoder(
        "whisper",
        "input_features",
        lambda batch, _: (batch, 80, 100),
        {0: "batch"},
        lambda model: model.encoder,
        max_source_positions=50,
        decoder_attention_heads=4,
    ),
    "deberta_v2": text("deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "bert": text("bert"),
    "roberta": text("roberta"),
    "gpt2": text("gpt2", "AutoModelForCausalLM"),
    "llama": text("llama", "AutoModelForCausalLM", num_key_value_heads=2),
    "qwen3": text("qwen3", "AutoModelForCausalLM", num_key_value_heads=2, head_dim=16),
    "t5": text("t5", "AutoModel", "decoder_input_ids", d_kv=16, d_ff=96, num_decoder_layers=2),
}


def outcome(*case):
    """In a child process, since a runtime may crash."""
    sys.stdout.flush()
    if child := os.fork():
        return {0: "yes", 1: "wrong", 2: "error"}.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "crash")
    try:
        compare(*case)
    except Exception as error:
        print(case[0], " ".join(str(error).split())[-400:], file=sys.stderr, flush=True)
        os._exit(1 if isinstance(error, AssertionError) else 2)
    os._exit(0)


def row(name, opsets):
    torch.manual_seed(0)
    build, inputs, axes = MODELS[name]
    model, example = build(), inputs(2, 12)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(*example)  # Without statistics, random networks give outputs that ignore the input.
        model.eval()
        cases = [(args, model(*args)) for args in (inputs(1, 7), inputs(3, 19))]
    names = [f"x{n}" for n, _ in enumerate(example)]
    dynamic = dict.fromkeys(names, axes)
    result = torchferry.export(model, example, input_names=names, dynamic_axes=dynamic, verify=False)
    with tempfile.TemporaryDirectory() as folder:
        for opset in opsets:
            result.save(f"{folder}/{opset}.onnx", opset_version=opset)
        return [outcome(runtime, f"{folder}/{opset}.onnx", names, cases) for runtime in RUNTIMES for opset in opsets]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--opsets", type=int, nargs="+", default=[11, 13, 20])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for package in RUNTIMES:
        __import__(package)
    print("| Model", *(f"{runtime} {opset}" for runtime in RUNTIMES for opset in options.opsets), sep=" | ", end=" |\n")
    for name in filter(re.compile(options.only).search, MODELS):
        print(f"| {name}", *row(name, options.opsets), sep=" | ", end=" |\n")
