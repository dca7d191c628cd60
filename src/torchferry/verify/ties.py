"""Quantise as another correct runtime might: a value a hair from a rounding tie goes to the other step."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import torch_private

aten = torch.ops.aten
_HAIR = 1e-5  # Relative. Sums of float32 in another order differ by less.
_FROM_FLOATS = ("fake_quant", "fq_helper", "::quantize_per_", "_dynamic")
# These keep their input's grid, and often land exactly between two of its steps.
_AVERAGES = ("avg_pool", "::mean", "upsample_bilinear", "leaky_relu")


class Ties:
    """Values move up with `direction` 1 and down with -1, so between them the two cross every tie."""

    def __init__(self, direction: int) -> None:
        self.shift = direction * _HAIR
        self.met = False  # Whether the model quantises anything.
        self.product: Any = None  # The last result of `mul`. To round that is to quantise by hand.

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's result, or None if it quantises nothing."""
        result = self._moved(func, list(args), kwargs)
        self.met |= result is not None
        return result

    def _nudged(self, x: torch.Tensor) -> torch.Tensor:
        size = x.abs().nan_to_num(0, 0)
        return x + self.shift * (size + size.mean())

    def _moved(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = func.name()
        if name.startswith(("aten::quantized_lstm", "aten::quantized_gru")):
            cells = 2 if name.endswith(".input") else 3
            args[cells] = [self._cell(cell) for cell in args[cells]]
            return func(self._nudged(args[0]), *args[1:], **kwargs)
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if first is not None and first.is_floating_point():
            if func is aten.round.default and first is self.product:
                return func(first * (1 + self.shift))
            if "quant" in name or "fq_helper" in name:
                wanted = any(word in name for word in _FROM_FLOATS)
                return func(self._nudged(first), *args[1:], **kwargs) if wanted else None
        elif name.startswith("quantized::") and (place := _scale_place(func)) and isinstance(args[place], float):
            scale, zero = args[place : place + 2]
            args[place] = scale * (1 - 4 * self.shift)
            return torch_private.quantized(func(*args, **kwargs).int_repr(), scale, zero)
        elif first is not None and first.is_quantized and any(word in name for word in _AVERAGES) and name[-1] != "_":
            exact = func(*args, **kwargs)
            floats = self._nudged(func(first.dequantize(), *args[1:], **kwargs))
            return torch.quantize_per_tensor(floats, exact.q_scale(), exact.q_zero_point(), exact.dtype)
        return None

    def _cell(self, cell: Any) -> Any:
        """The hidden state is quantised inside the kernel. Its biases are the only way to move it."""
        *layers, reduce_range = torch_private.cell_contents(cell)
        contents = [layer.unpack() for layer in layers]
        if not contents[0][0].is_quantized:
            return cell
        biases = [bias + self.shift for _, bias in contents]
        packed = [torch.ops.quantized.linear_prepack(w, bias) for (w, _), bias in zip(contents, biases, strict=True)]
        return torch.ops.quantized.make_quantized_cell_params_dynamic(*packed, *biases, reduce_range)


@functools.cache
def _scale_place(func: Any) -> int | None:
    """Where an operator takes its result's scale, which its zero point follows."""
    names = [parameter.name for parameter in torch_private.parameters_of(func)]
    return next((place - 1 for place, name in enumerate(names) if "zero_point" in name), None)
