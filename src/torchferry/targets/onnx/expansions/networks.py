"""Matrix products and norms at old opsets."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("Gemm", below=11)
def gemm_needs_bias(g: Lowerer, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Value | None:
    return None if c else g.Gemm(a, b, g.tensor([0], a.dtype), **attrs)


@expands("LayerNormalization", below=17)
def layer_norm(g: Lowerer, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float) -> Value:
    wide, axes = x.to(x.dtype.wide), range(axis, x.rank)
    centred = wide - g.ReduceMean(wide, axes=axes, keepdims=1)
    variance = g.ReduceMean(g.Pow(centred, 2), axes=axes, keepdims=1)
    y: Value = (centred / g.Sqrt(variance + epsilon)).to(x.dtype) * scale
    return y + bias if bias else y
