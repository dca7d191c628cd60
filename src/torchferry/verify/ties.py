"""Quantise as another correct runtime might: a value a hair from a rounding tie goes to the other step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchferry import torch_private

HAIR = 1e-5  # Relative. Sums of float32 in another order differ by less.
_FROM_FLOATS = ("fake_quant", "fq_helper", "::quantize_per_", "_dynamic")
# These keep their input's grid, and often land exactly between two of its steps.
_AVERAGES = ("avg_pool", "::mean", "upsample_bilinear", "leaky_relu")


def across_ties(func: Any, args: Sequence[Any], kwargs: dict[str, Any], shift: float) -> Any:
    """The operator's result, or None if it quantises nothing. Shifts of HAIR and -HAIR between them cross every tie."""
    name, (first, *rest) = func.name(), args or [None]
    if not isinstance(first, torch.Tensor):
        return None
    if name.startswith(("aten::quantized_lstm", "aten::quantized_gru")):
        cells = 1 if name.endswith(".input") else 2
        rest[cells] = [_nudged_cell(cell, shift) for cell in rest[cells]]
        return func(_nudged(first, shift), *rest, **kwargs)
    if first.is_floating_point():
        quantises = ("quant" in name or "fq_helper" in name) and any(word in name for word in _FROM_FLOATS)
        return func(_nudged(first, shift), *rest, **kwargs) if quantises else None
    if name.startswith("quantized::") and (place := _scale_place(func)) and isinstance(args[place], float):
        scale, zero = args[place : place + 2]
        steps = func(*args[:place], scale * (1 - 4 * shift), *args[place + 1 :], **kwargs).int_repr()
        return torch_private.quantized(steps, scale, zero)
    if first.is_quantized and any(word in name for word in _AVERAGES) and name[-1] != "_":
        exact = func(*args, **kwargs)
        floats = _nudged(func(first.dequantize(), *rest, **kwargs), shift)
        return torch.quantize_per_tensor(floats, exact.q_scale(), exact.q_zero_point(), exact.dtype)
    return None


def _nudged(x: torch.Tensor, shift: float) -> torch.Tensor:
    size = x.abs().nan_to_num(0, 0)
    return x + shift * (size + size.mean())


def _nudged_cell(cell: Any, shift: float) -> Any:
    """The hidden state is quantised inside the kernel. Its biases are the only way to move it."""
    *layers, reduce_range = torch_private.cell_contents(cell)
    contents = [layer.unpack() for layer in layers]
    if not contents[0][0].is_quantized:
        return cell
    biases = [bias + shift for _, bias in contents]
    packed = [torch.ops.quantized.linear_prepack(w, bias) for (w, _), bias in zip(contents, biases, strict=True)]
    return torch.ops.quantized.make_quantized_cell_params_dynamic(*packed, *biases, reduce_range)


@functools.cache
def _scale_place(func: Any) -> int | None:
    """Where an operator takes its result's scale, which its zero point follows."""
    names = [parameter.name for parameter in torch_private.parameters_of(func)]
    return next((place - 1 for place, name in enumerate(names) if "zero_point" in name), None)
