"""Operators that the optimiser and the lowering find in transformer layers."""

from __future__ import annotations

from typing import Any

from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("Rotate", "RotaryEmbedding")
def rotate(x: Value, cos: Value, sin: Value) -> Type:
    """Rotate is ours: `x * cos + concat(-b, a) * sin`, for the halves a and b of the last axis of x."""
    return Type(x.dtype, x.shape)


@shape_rule("Attention")
def attention(q: Value, k: Value, v: Value, mask: Value | None = None, **_: Any) -> Type:
    """With four axes: batch, heads, rows and features."""
    return Type(q.dtype, (*q.shape[:-1], v.shape[-1]))
