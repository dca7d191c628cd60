"""Example inputs for a transformers model, from its signature, its processors and its config.

Each processor is given two batches, of other lengths and sizes. The axes on which they then differ are dynamic.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry.errors import ExportError
from torchferry.hub.part import BATCH

Batch = dict[str, torch.Tensor]
Processors = Callable[[str], Any]  # From the name of an Auto class to the repository's processor, or None.
SEQUENCE = "sequence_length"
_TEXTS = (
    ["The ferry leaves the harbour at dawn.", "It is late."],
    ["A longer sentence, which goes on for a good many more words than the others do.", "Yes.", "No."],
)


def samples(model: Any, processors: Processors, *, main_only: bool) -> tuple[Batch, dict[str, dict[int, str]]]:
    """The example, and its dynamic axes."""
    parameters = inspect.signature(model.forward).parameters
    leading = [name for name in _MAKERS if name in parameters and (name == model.main_input_name or not main_only)]
    if not leading:
        raise ExportError(
            f"No example can be made for {type(model).__name__}, whose main input is {model.main_input_name!r}. "
            "Describe its inputs with --input."
        )
    example: Batch = {}
    axes = {}
    for name in leading:
        make, labels = _MAKERS[name]
        first, second = (make(model.config, processors, variant) for variant in (0, 1))
        # A model of two kinds of input, such as CLIP, takes any number of each.
        names = {(2, 3): f"{name}_{BATCH}" if example else BATCH}
        for key, tensor in first.items():
            if (key in parameters or key == name) and isinstance(tensor, torch.Tensor) and key not in example:
                example[key] = tensor.to(model.dtype) if tensor.is_floating_point() else tensor
                sizes = zip(tensor.shape, second[key].shape, strict=True)
                varying = {axis: pair for axis, pair in enumerate(sizes) if pair[0] != pair[1]}
                for axis, pair in varying.items():
                    unused = (label for label in labels if label not in names.values())
                    names.setdefault(pair, next(unused, f"{key}_dim{axis}"))
                axes[key] = {axis: names[pair] for axis, pair in varying.items()}
    return example, axes


def _text(config: Any, processors: Processors, variant: int) -> Batch:
    vocabulary = config.get_text_config().vocab_size
    if (tokenizer := processors("AutoTokenizer")) is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        batch = dict(tokenizer(_TEXTS[variant], padding=True, return_tensors="pt"))
        # Without its files a tokenizer may still load, and know next to no words.
        if batch["input_ids"].unique().numel() > 4 and batch["input_ids"].max() < vocabulary:
            return batch
    ids = torch.randint(vocabulary, (2 + variant, 7 + variant))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch["attention_mask"][1, -2:] = 0
    return batch | ({"token_type_ids": torch.zeros_like(ids)} if getattr(config, "type_vocab_size", 0) > 1 else {})


def _images(config: Any, processors: Processors, variant: int) -> Batch:
    if (processor := processors("AutoImageProcessor")) is not None:
        pixels = torch.randint(256, (2 + variant, *((240, 260, 3), (270, 240, 3))[variant]), dtype=torch.uint8)
        return dict(processor(images=list(pixels.numpy()), return_tensors="pt"))
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = np.broadcast_to(getattr(config, "image_size", 224), 2).tolist()
    return {"pixel_values": torch.randn(2 + variant, getattr(config, "num_channels", 3), *size)}


def _sound(config: Any, processors: Processors, variant: int) -> Batch:
    if (extractor := processors("AutoFeatureExtractor")) is None:
        raise ExportError(
            "The model has no feature extractor to make an example with. Describe its inputs with --input."
        )
    rate = extractor.sampling_rate
    waves = torch.randn(2 + variant, rate * (2 + variant) // 2) / 8
    return dict(extractor(list(waves.numpy()), sampling_rate=rate, return_tensors="pt"))


# By the parameter that a processor fills: how to make it, and names for the axes that vary after the batch.
_MAKERS = {
    "input_ids": (_text, [SEQUENCE]),
    "pixel_values": (_images, ["height", "width"]),
    "input_values": (_sound, ["samples"]),
    "input_features": (_sound, ["frames"]),
}
