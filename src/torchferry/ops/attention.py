"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, DType, Value
from torchferry.ops.registry import translates


@translates("scaled_dot_product_attention")
def attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout:
        return NotImplemented
    width = q.shape[-1]
    if scale is None:
        scale = 1 / (math.sqrt(max(width, 1)) if isinstance(width, int) else g.Sqrt(g.tensor(width, DType.float64)))
    if not isinstance(scale, float):
        q, scale = q * g.tensor(scale, q.dtype), 1.0
    return g.ScaledAttention(q, k, v, mask, causal=causal, scale=scale)
