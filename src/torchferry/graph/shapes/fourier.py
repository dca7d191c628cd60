"""Fourier transforms."""

from __future__ import annotations

from typing import Any

from torchferry.graph.dims import Dim
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("Fourier")
def fourier(real: Value, imag: Value | None = None, *, length: Dim, bins: Dim) -> list[Type]:
    """Ours: both parts of the first `bins` terms of the forward transform along the last axis.

    That axis may be shorter than `length`, and then counts as padded with zeros.
    """
    return [Type(real.dtype, (*real.shape[:-1], bins))] * 2


@shape_rule("UnitRoots")
def unit_roots(*, rows: Dim, columns: Dim, length: Dim, dtype: DType) -> list[Type]:
    """Ours: both parts of exp(-2 pi i * row * column / length)."""
    return [Type(dtype, (rows, columns))] * 2


@shape_rule("DFT")
def dft(x: Value, *, axis: int, onesided: int = 0, **_: Any) -> Type:
    length = x.shape[axis]
    return Type(x.dtype, (*x.shape[:axis], length // 2 + 1 if onesided else length, *x.shape[axis + 1 : -1], 2))
