"""Gathers and scatters at old opsets."""

from __future__ import annotations

from torchferry.graph import Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("ScatterElements", below=11)
def scatter_elements(
    g: Lowerer, x: Value, index: Value, updates: Value, *, axis: int, reduction: str = ""
) -> Value | None:
    return None if reduction else g.Scatter(x, index, updates, axis=axis)
