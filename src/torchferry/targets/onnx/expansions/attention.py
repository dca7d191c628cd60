"""Attention as matrix products and a softmax."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import Dim, DType, Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("ScaledAttention")
def attention(
    g: Lowerer, q: Value, k: Value, v: Value, mask: Value | None = None, *, causal: bool, scale: float
) -> Value:
    dtype, wide = q.dtype, q.dtype.wide
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    # Grouped queries are stacked along their rows, so that keys and values are not copied.
    grouped = q.rank > 2 and k.shape[-3:-2] == v.shape[-3:-2] and _is_group(q.shape[-3], k)
    heads, rows = q.shape[-3:-2], q.shape[-2]
    if grouped:
        q = q.reshape(*q.shape[:-3], k.shape[-3], q.shape[-3] // k.shape[-3] * rows, q.shape[-1])
    scores = q @ k.swap() * scale
    stacked = scores.shape[-3:]
    if grouped:
        scores = scores.reshape(*scores.shape[:-3], *heads, rows, k.shape[-2])
    if causal:
        scores = scores + g.Where(g.arange(rows).unsqueeze(1) < g.arange(k.shape[-2]), g.tensor(-math.inf, wide), 0)
    if mask:
        mask = g.Where(mask, g.tensor(0, wide), -math.inf) if mask.dtype is DType.bool else mask.to(wide)
        scores = scores + mask
    weights = g.Softmax(scores, axis=scores.rank - 1)
    if grouped:
        y = weights.reshape(*weights.shape[:-3], *stacked) @ v
        y = y.reshape(*y.shape[:-3], *heads, rows, y.shape[-1])
    else:
        y = weights @ v
    if mask:
        y = g.Where(g.ReduceMax(mask, axes=[mask.rank - 1], keepdims=1) < np.finfo(wide.numpy).min, 0, y)
    return y.to(dtype)


def _is_group(query_heads: Dim, k: Value) -> bool:
    key_heads = k.shape[-3] if k.rank > 2 else 1
    return isinstance(query_heads, int) and isinstance(key_heads, int) and query_heads > key_heads > 1
