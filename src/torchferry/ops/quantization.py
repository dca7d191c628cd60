"""Operators that quantise ordinary tensors: fake quantisation, and those of PT2E and torchao."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchferry.errors import Blocker, Unsupported
from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.kernels import evaluate
from torchferry.ops.registry import Axis, Fixed, translates

_STORAGE = (DType.uint8, DType.int8, DType.uint16, DType.int16)  # What QuantizeLinear can give.
STILL_OBSERVING = Blocker(
    "This fake quantisation still observes its input, so its scale moves with every call.",
    "Call model.apply(torch.ao.quantization.disable_observer) first.",
)


@dataclass(frozen=True)
class Grid:
    """The numbers `(q - zero) * scale`, for integers q of `dtype`. With an axis, each index has its own."""

    scale: Value
    zero: Value
    dtype: DType
    axis: int | None = None

    @staticmethod
    def of(g: Builder, scale: Any, zero: Any, dtype: DType, axis: int | None = None) -> Grid:
        scale = g.tensor(scale, DType.float32)
        axis = None if scale.numel == 1 else axis
        shape = () if axis is None else (scale.numel,)
        zero = g.full(shape, 0, dtype) if zero is None else g.tensor(zero).reshape(*shape)
        if zero.static:  # Zero points of a float dtype are mostly whole, and then need no arithmetic.
            points = evaluate(zero)
            fits = dtype in _STORAGE and (points.astype(dtype.numpy) == points).all()
        else:
            fits = dtype in _STORAGE and (zero.dtype.is_integer or _is_rounded(zero))
        return Grid(scale.reshape(*shape), zero.to(dtype if fits else DType.float32), dtype, axis)

    def _spread(self, parameter: Value, x: Value) -> Value:
        return parameter if self.axis is None else parameter.reshape(parameter.numel, *[1] * (x.rank - self.axis - 1))

    def quantize(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        g, x, dtype = x.g, x.to(DType.float32), self.dtype
        low, high = dtype.lowest if low is None else low, dtype.highest if high is None else high
        if self.zero.dtype is not dtype:
            steps = g.Round(x * self._spread(1 / self.scale, x) + self._spread(self.zero, x))
            return g.Clip(steps.to(DType.float64), min=low, max=high).to(dtype)
        integers: Value = g.QuantizeLinear(x, self.scale, self.zero, axis=self.axis)
        return integers if (low, high) == (dtype.lowest, dtype.highest) else g.Clip(integers, min=low, max=high)

    def dequantize(self, integers: Value) -> Value:
        if self.zero.dtype is not self.dtype:
            return (integers.to(DType.float32) - self._spread(self.zero, integers)) * self._spread(self.scale, integers)
        return integers.g.DequantizeLinear(integers, self.scale, self.zero, axis=self.axis)

    def snap(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        """The nearest number of the grid."""
        return self.dequantize(self.quantize(x, low, high))


def _is_rounded(x: Value) -> bool:
    while x.node.op in ("Cast", "Reshape", "Squeeze", "Unsqueeze"):
        x = x.node.needs()[0]
    return x.node.op == "Round"


def span(x: Value) -> tuple[Value, Value]:
    """The least and the greatest of the elements and zero."""
    g, everything = x.g, {"axes": range(x.rank), "keepdims": 0}
    return g.Min(g.ReduceMin(x, **everything), 0), g.Max(g.ReduceMax(x, **everything), 0)


def _storage(low: int, high: int) -> DType:
    return next((dtype for dtype in _STORAGE if dtype.lowest <= low and high <= dtype.highest), DType.int64)


@translates("fake_quantize_per_tensor_affine")
def fake_per_tensor(g: Builder, x: Value, scale: Any, zero: Any, low: int, high: int) -> Value:
    return Grid.of(g, scale, zero, _storage(low, high)).snap(x, low, high)


@translates("fake_quantize_per_channel_affine", "quantized_decomposed::fake_quant_per_channel")
def fake_per_channel(g: Builder, x: Value, scale: Value, zero: Value, axis: Axis, low: int, high: int) -> Value:
    return Grid.of(g, scale, zero, _storage(low, high), axis).snap(x, low, high)


def _whole(zero: Value, low: int, high: int) -> Value:
    return zero.g.Clip(zero.g.Round(zero.to(DType.float32)), min=low, max=high).to(DType.int64)


@translates("_fake_quantize_learnable_per_tensor_affine")
def learnt_per_tensor(g: Builder, x: Value, scale: Value, zero: Value, low: int, high: int, *_: Any) -> Value:
    return fake_per_tensor(g, x, scale, _whole(zero, low, high), low, high)


@translates("_fake_quantize_learnable_per_channel_affine")
def learnt_per_channel(
    g: Builder, x: Value, scale: Value, zero: Value, axis: Axis, low: int, high: int, *_: Any
) -> Value:
    return fake_per_channel(g, x, scale, _whole(zero, low, high), axis, low, high)


@translates("fused_moving_avg_obs_fake_quant")
def fake_with_observer(g: Builder, x: Value, observing: Value, enabled: Value, *rest: Fixed) -> Value:
    _least, _most, scale, zero, _averaging, low, high, axis, *_ = rest
    if not enabled.scalar:
        return g.Identity(x)
    if observing.scalar:
        raise Unsupported(STILL_OBSERVING.cause, STILL_OBSERVING.remedy)
    return fake_per_channel(g, x, scale, zero, axis % max(x.rank, 1), low, high)


@translates("quantized_decomposed::quantize_per_tensor")
def quantize_per_tensor(
    g: Builder, x: Value, scale: Any, zero: Any, low: Any, high: Any, *_: Any, result: DType
) -> Value:
    if isinstance(low, Value) or not result.is_integer:
        return NotImplemented
    return Grid.of(g, scale, zero, result).quantize(x, low, high)


@translates("quantized_decomposed::dequantize_per_tensor")
def dequantize_per_tensor(g: Builder, x: Value, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Value:
    return Grid.of(g, scale, zero, x.dtype).dequantize(x)


@translates("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(
    g: Builder, x: Value, scale: Value, zero: Value, axis: Axis, low: int, high: int, *_: Any, result: DType
) -> Value:
    return Grid.of(g, scale, zero, result, axis).quantize(x, low, high)


@translates("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    g: Builder, x: Value, scale: Value, zero: Value | None, axis: Axis, *_: Any, out_dtype: Any = None
) -> Value:
    return Grid.of(g, scale, zero, x.dtype, axis).dequantize(x)


@translates("quantized_decomposed::choose_qparams.tensor", "quantized_decomposed::choose_qparams_symmetric.tensor")
def choose_grid(
    g: Builder, x: Value, low: int, high: int, eps: float, dtype: torch.dtype, *, op: str
) -> tuple[Value, Value]:
    least, most = span(x)
    if op.endswith("symmetric"):
        scale = g.Max(g.Max(-least, most) / ((high - low) / 2), eps)
        return scale.reshape(1), g.tensor([128 if dtype is torch.uint8 else 0])
    scale = g.Max((most - least) / (high - low), eps)
    return scale.reshape(1), g.Clip(low - g.Round(least / scale), min=low, max=high).reshape(1)


def _in_blocks(
    x: Value, block: Sequence[Dim], scale: Value, zero: Value | None, dtype: DType, *bounds: Any
) -> Value | Any:
    """Quantise x to `dtype` between `bounds`, or without them dequantise it, with one scale for each block."""
    cut = [axis for axis, size in enumerate(x.shape) if block[axis] != size]
    if len(cut) <= 1 and all(block[axis] == 1 for axis in cut):
        rows, axis = x, next(iter(cut), None)
    elif all(size == 1 for size in block[: cut[-1]]):  # Each block is one run of elements.
        rows, axis = x.reshape(scale.numel, dims.prod(block)), 0
    else:
        return NotImplemented
    grid = Grid.of(x.g, scale, zero if zero and zero.numel != 0 else None, dtype, axis)
    if grid.axis is None and scale.numel != 1:
        return NotImplemented
    return (grid.quantize(rows, *bounds) if bounds else grid.dequantize(rows)).reshape(*x.shape)


@translates("torchao::quantize_affine")
def quantize_affine(
    g: Builder, x: Value, block: Sequence[Dim], scale: Value, zero: Value | None, *target: Fixed, result: DType
) -> Value:
    dtype, low, high = target
    # In 16-bit floats, torchao rounds the quotient twice. A dtype of a few bits has bounds of its own.
    if x.dtype is not DType.float32 or not result.is_integer or dtype is not getattr(torch, result.name):
        return NotImplemented
    if zero and zero.dtype.is_float and not zero.static:
        return NotImplemented
    return _in_blocks(x, block, scale, zero, result, low, high)


@translates("torchao::dequantize_affine")
def dequantize_affine(g: Builder, x: Value, block: Sequence[Dim], scale: Value, zero: Value | None, *_: Any) -> Value:
    return _in_blocks(x, block, scale, zero, x.dtype)


def _last_axis(x: Value, scale: Value, group: Dim | None = None) -> list[Dim]:
    """The block of one token, or of one group of a row. A group too long for the row is the row."""
    whole = group is None or scale.numel == dims.prod(x.shape[:-1])
    return [*[1] * (x.rank - 1), x.shape[-1] if whole or group is None else group]


@translates("quantized_decomposed::quantize_per_token", "quantized_decomposed::quantize_per_channel_group")
def quantize_rows(
    g: Builder, x: Value, scale: Value, zero: Value, low: int, high: int, _dtype: Any, *group: Dim, result: DType
) -> Value:
    return _in_blocks(x, _last_axis(x, scale, *group), scale, zero, result, low, high)


@translates("quantized_decomposed::dequantize_per_token", "quantized_decomposed::dequantize_per_channel_group")
def dequantize_rows(g: Builder, x: Value, scale: Value, zero: Value | None, *rest: Any, op: str) -> Value:
    return _in_blocks(x, _last_axis(x, scale, rest[3] if op.endswith("group") else None), scale, zero, x.dtype)
