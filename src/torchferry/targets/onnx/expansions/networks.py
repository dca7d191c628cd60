"""Matrix products and norms at old opsets."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Value
from torchferry.optimize.facts import never_empty
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands


@expands("Gemm", below=11)
def gemm_needs_bias(g: Lowerer, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Value | None:
    return None if c else g.Gemm(a, b, g.tensor([0], a.dtype), **attrs)


def _unit_scale(g: Lowerer, x: Value, first_axis: int, epsilon: float, *, centre: bool) -> Value:
    """The nodes are those that ONNX Runtime knows, and fuses again."""
    wide, axes = x.to(x.dtype.wide), range(first_axis, x.rank)
    if centre:
        wide = wide - g.ReduceMean(wide, axes=axes, keepdims=1)
    return (wide / g.Sqrt(g.ReduceMean(g.Pow(wide, 2), axes=axes, keepdims=1) + epsilon)).to(x.dtype)


@emulates("LayerNormalization")
def layer_norm(g: Lowerer, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float) -> Value:
    y = _unit_scale(g, x, axis, epsilon, centre=True) * scale
    return y + bias if bias else y


@emulates("RMSNormalization")
def rms_norm(g: Lowerer, x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    return _unit_scale(g, x, axis, epsilon, centre=False) * scale


@expands("InstanceNormalization")
def instance_norm(g: Lowerer, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value | None:
    """ONNX Runtime's kernel crashes on channels that have no elements. After a convolution, they have some."""
    if g.has_kernel and never_empty(*x.shape[2:]):
        return None
    spatial = range(1, x.rank - 1)
    return _unit_scale(g, x, 2, epsilon, centre=True) * scale.unsqueeze(*spatial) + bias.unsqueeze(*spatial)
