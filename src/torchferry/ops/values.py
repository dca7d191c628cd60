"""How PyTorch's tensors and dtypes appear in the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Shape, Value
from torchferry.graph.builder import SMALL
from torchferry.graph.ir import Array, Weight
from torchferry.graph.kernels import evaluate

META_REMEDY = "Build the model under torchferry.parameters_on_meta(), and pass its checkpoint as weights=."
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}
_DTYPES |= {torch.complex32: DType.float16, torch.complex64: DType.float32, torch.complex128: DType.float64}
_DTYPES |= dict.fromkeys([torch.quint8, torch.qint8, torch.qint32], DType.float32)  # Held as what they stand for.


@dataclass(frozen=True)
class Complex:
    """A complex tensor: two real Values of one shape. `*` also takes a real operand on its right."""

    real: Value
    imag: Value

    @property
    def dtype(self) -> DType:
        return self.real.dtype

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def rank(self) -> int:
        return self.real.rank

    @staticmethod
    def of(g: Builder, data: Any, dtype: DType) -> Complex:
        """Any tensor or number, with parts of `dtype`."""
        if isinstance(data, Complex | complex):
            return Complex(g.tensor(data.real, dtype), g.tensor(data.imag, dtype))
        real = g.tensor(data, dtype)
        return Complex(real, g.full(real.shape, 0, dtype))

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex | Value | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)


Held: TypeAlias = Value | Complex


def parts(held: Held) -> tuple[Value, ...]:
    return (held.real, held.imag) if isinstance(held, Complex) else (held,)


def from_parts(*values: Value) -> Held:
    return Complex(*values) if len(values) == 2 else values[0]


def each(held: Held, function: Callable[[Value], Value]) -> Held:
    return from_parts(*map(function, parts(held)))


def dtype_of(dtype: torch.dtype) -> DType:
    """For a complex dtype, that of its parts."""
    if dtype not in _DTYPES:
        raise Unsupported(f"Tensors of {dtype} cannot be exported.", "Use a plain float, integer or bool dtype.")
    return _DTYPES[dtype]


def array_of(tensor: torch.Tensor) -> Array:
    """A real tensor as numpy sees it, without a copy if it is on the CPU."""
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DType.bfloat16.numpy)
    return tensor.numpy()


def tensor_of(value: Value) -> torch.Tensor:
    """A constant or a weight, in place if it is contiguous. Do not write to it."""
    data = torch.from_numpy(np.require(evaluate(value), requirements=["C", "W"]).reshape(-1).view("uint8"))
    return data.view(getattr(torch, value.dtype.name)).reshape(value.shape)  # type: ignore[arg-type]


def stored(g: Builder, tensor: torch.Tensor, name: str = "", *, overridable: bool = False) -> Held:
    """A tensor whose contents go into the file. If it is named or large, it is read only then."""
    if tensor.is_meta:
        raise Unsupported(f"{name or 'A tensor'} is on the meta device.", META_REMEDY)
    if tensor.layout is not torch.strided:
        raise Unsupported(f"{name or 'A tensor'} is of layout {tensor.layout}.", "Use a dense tensor.")
    if tensor.is_complex():
        tensor = tensor.detach().resolve_conj()
        pair = {"real": tensor.real, "imag": tensor.imag}.items()
        return Complex(*(stored(g, x, name and f"{name}.{part}", overridable=overridable) for part, x in pair))  # type: ignore[arg-type]
    dtype = dtype_of(tensor.dtype)
    if not name and tensor.numel() <= SMALL:
        return g.constant(array_of(tensor))
    return g.weight(Weight(name, lambda: array_of(tensor), overridable), dtype, tuple(tensor.shape))
