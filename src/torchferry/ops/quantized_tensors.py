"""Tensors of `torch.quint8` and its kin, and the packed parameters of eager int8 modules.

The graph holds a quantised tensor as the floats that it stands for, the result of a DequantizeLinear.
An operator on it is the float operator, and then a QuantizeLinear to the grid of PyTorch's own result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchferry import torch_private
from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Value
from torchferry.ops.quantization import Grid, span
from torchferry.ops.registry import Arguments, Axis, Translation, translates
from torchferry.ops.values import parts, stored

_INTEGERS = {torch.quint8: DType.uint8, torch.qint8: DType.int8, torch.qint32: DType.int32}
_MAKERS = ("aten::quantize_per_", "aten::_make_per_")  # Their translations bring their own grid.
_QUESTIONS = ("aten::q_", "aten::qscheme")
_SMALLEST_SCALE = 6.1e-5


def _stored(g: Builder, tensor: torch.Tensor, name: str = "", *, overridable: bool = False) -> Value:
    return parts(stored(g, tensor, name, overridable=overridable))[0]


def _integers(dtype: torch.dtype) -> DType:
    if dtype not in _INTEGERS:
        raise Unsupported(f"Tensors of {dtype} cannot be exported.", "Quantise to torch.quint8 or torch.qint8.")
    return _INTEGERS[dtype]


def grid_of(g: Builder, tensor: torch.Tensor, name: str = "") -> Grid:
    dtype = _integers(tensor.dtype)
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return Grid.of(g, tensor.q_scale(), tensor.q_zero_point(), dtype)
    scale = _stored(g, tensor.q_per_channel_scales().float(), name and f"{name}_scale")
    points = tensor.q_per_channel_zero_points()
    points = points if points.is_floating_point() else points.to(getattr(torch, dtype.name))
    zero = _stored(g, points, name and f"{name}_zero_point")
    return Grid.of(g, scale, zero, dtype, tensor.q_per_channel_axis())


@contextlib.contextmanager
def _in_main_graph(g: Builder) -> Iterator[None]:
    """The nodes of a weight must outlast the branch or loop that first uses it."""
    inner, g.scope = g.scope, g.root
    try:
        yield
    finally:
        g.scope = inner


def stored_quantized(g: Builder, tensor: torch.Tensor, name: str, *, overridable: bool) -> Value:
    with _in_main_graph(g):
        return grid_of(g, tensor, name).dequantize(_stored(g, tensor.int_repr(), name, overridable=overridable))


def is_constant(x: Value) -> bool:
    """A dequantised weight is, though it is never folded."""
    return x.static or (x.node.op == "DequantizeLinear" and all(part.static for part in x.node.needs()))


def dynamic_grid(x: Value, reduce_range: bool) -> Grid:
    """The grid of uint8 that PyTorch chooses at run time, to span the values of x and zero."""
    g, top = x.g, 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    low, high = span(x)
    step = (high - low) / top
    step = g.Where(step > 0, step, 0.1)
    return Grid(g.Max(step, _SMALLEST_SCALE), g.Round(-low / step).to(DType.uint8), DType.uint8)


@dataclass(frozen=True)
class Layer:
    """The contents of a linear, convolution or embedding module. Float16 weights have no grid."""

    stored: Value
    grid: Grid | None
    bias: Value | None

    @staticmethod
    def unpacked(g: Builder, source: Any, name: str) -> Layer:
        """`name` has a place for "weight" or "bias"."""
        contents = source.unpack()
        weight, bias = (contents, None) if isinstance(contents, torch.Tensor) else contents
        label = name.replace("{}", "weight")
        bias = None if bias is None else _stored(g, bias, name.replace("{}", "bias"))
        if not weight.is_quantized:
            return Layer(_stored(g, weight.half(), label), None, bias)
        with _in_main_graph(g):
            return Layer(_stored(g, weight.int_repr(), label), grid_of(g, weight, label), bias)

    @property
    def weight(self) -> Value:
        return self.grid.dequantize(self.stored) if self.grid else self.stored.to(DType.float32)


class Packed:
    """Parameters in the form that PyTorch's kernels want. They are named after the module that first uses them."""

    def __init__(self, g: Builder, source: Any) -> None:
        self.g, self.source, self.prefix = g, source, g.origin.module and f"{g.origin.module}."
        self._layers: dict[str, Layer] = {}

    def layer(self, suffix: str = "", source: Any = None) -> Layer:
        if suffix not in self._layers:
            source = self.source if source is None else source
            self._layers[suffix] = Layer.unpacked(self.g, source, f"{self.prefix}{{}}{suffix}")
        return self._layers[suffix]

    @functools.cached_property
    def cell(self) -> tuple[Any, Any, bool]:
        """A recurrent cell's input and hidden parameters, and whether it reduces the range."""
        return torch_private.cell_contents(self.source)


class Quantizing(Translation):
    """The translation of one call that takes or gives quantised data."""

    def __init__(self, inner: Translation | None, name: str, results: list[Any], packed: dict[int, Packed]) -> None:
        super().__init__(inner and inner.function, name.partition(".")[0])
        self.inner, self.results, self.packed = inner, results, packed

    def __call__(self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype) -> Any:
        quantized = [x for key in arguments for x, real in _pairs(arguments[key], reals[key]) if _is_quantized(real)]
        only_packed = self.op.startswith("quantized::") and all(
            isinstance(x, torch.ScriptObject) for x in reals.values()
        )
        if self.op.startswith(_QUESTIONS) or only_packed:
            _require_fixed_grids(quantized)
            return [_constant(g, x) for x in self.results]
        arguments = {key: self._unpacked(g, x) for key, x in arguments.items()}
        if self.op == "aten::fused_moving_avg_obs_fake_quant":  # It works out its grid anew, and leaves it here.
            arguments |= {place: _stored(g, reals[place].clone()) for place in (1, 2, 5, 6)}
        held = self.inner(g, arguments, reals, result) if self.inner else NotImplemented
        if held is NotImplemented and (quantized or any(map(_is_quantized, self.results))):
            raise Unsupported(
                f"{self.op} has no ONNX form for quantised tensors.",
                "Dequantise before it, or give it one with custom_translation_table=.",
            )
        if self.op.startswith(_MAKERS) or not any(map(_is_quantized, self.results)):
            return held
        if not self.op.startswith("quantized::") or not _states_grid(reals):
            _require_fixed_grids(quantized)
        pairs = zip(held if isinstance(held, list | tuple) else [held], self.results, strict=True)
        return [grid_of(g, real).snap(x) if _is_quantized(real) else x for x, real in pairs]

    def _unpacked(self, g: Builder, x: Any) -> Any:
        if isinstance(x, list):
            return [self._unpacked(g, item) for item in x]
        # Each call hands over a new Python object, but the hash is the address of what it wraps.
        return self.packed.setdefault(hash(x), Packed(g, x)) if isinstance(x, torch.ScriptObject) else x


def _constant(g: Builder, x: Any) -> Any:
    if _is_quantized(x):
        return stored_quantized(g, x, "", overridable=False)
    return _stored(g, x) if isinstance(x, torch.Tensor) else x


def _pairs(held: Any, real: Any) -> list[tuple[Any, Any]]:
    return list(zip(held, real, strict=True)) if isinstance(held, list) else [(held, real)]


def _is_quantized(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_quantized


def _states_grid(reals: Arguments) -> bool:
    """Whether a scale and a zero point stand among the arguments."""
    return any(type(reals[n]) is float and type(reals.get(n + 1)) is int for n in reals if isinstance(n, int))


def _require_fixed_grids(values: list[Value]) -> None:
    """A result that inherits its grid gets the example's, which is right only if every input has that one."""
    for x in values:
        if x.node.op != "DequantizeLinear" or not all(part.static for part in x.node.needs()[1:]):
            raise Unsupported(
                "The scale of this quantised tensor is known only at run time.", "Dequantise it before this line."
            )


@translates("quantize_per_tensor.default", "quantize_per_tensor.tensor_qparams")
def quantize_per_tensor(g: Builder, x: Value, scale: Any, zero: Any, dtype: torch.dtype) -> Value:
    return Grid.of(g, scale, zero, _integers(dtype)).snap(x)


@translates("quantize_per_channel")
def quantize_per_channel(g: Builder, x: Value, scale: Value, zero: Value, axis: Axis, dtype: torch.dtype) -> Value:
    return Grid.of(g, scale, zero, _integers(dtype), axis).snap(x)


@translates("quantize_per_tensor_dynamic")
def quantize_dynamic(g: Builder, x: Value, dtype: torch.dtype, reduce_range: bool) -> Value:
    return dynamic_grid(x, reduce_range).snap(x) if dtype is torch.quint8 else NotImplemented


@translates("_make_per_tensor_quantized_tensor", "_make_per_channel_quantized_tensor")
def from_integers(g: Builder, x: Value, scale: Any, zero: Any, axis: Axis | None = None) -> Value:
    return Grid.of(g, scale, zero, x.dtype, axis).dequantize(x)


@translates("dequantize.self", "dequantize.tensors")
def dequantize(g: Builder, x: Value) -> Value:
    return x


@translates("int_repr")
def int_repr(g: Builder, x: Value) -> Value:
    _require_fixed_grids([x])
    return x.node.needs()[0]
