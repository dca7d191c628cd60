"""Scaled dot-product attention, and the fused operators that PyTorch builds on it."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.ops.registry import Axis, Fixed, Promoted, translated, translates


def _scale(q: Value, scale: Any) -> float | Value:
    g, width = q.g, q.shape[-1]
    if scale is None:
        scale = 1 / (math.sqrt(max(width, 1)) if isinstance(width, int) else g.Sqrt(g.tensor(width, DType.float64)))
    return float(scale) if isinstance(scale, int | float) else g.tensor(scale, q.dtype.wide)


def _per_query_head(x: Value, q: Value) -> Value:
    """Keys or values, with each head repeated for its group of queries."""
    if min(x.rank, q.rank) < 3 or x.shape[-3] in (1, q.shape[-3]):
        return x
    *batch, heads, rows, width = x.shape
    groups = x.unsqueeze(-3).expand(*batch, heads, q.shape[-3] // heads, rows, width)
    return groups.reshape(*batch, q.shape[-3], rows, width)


def scores_of(q: Value, k: Value, mask: Value | None, causal: bool, scale: Any) -> Value:
    """What the softmax is taken of, in the dtype that PyTorch computes in."""
    g, scores = q.g, (wide(q) * _scale(q, scale)) @ wide(k).swap()
    if causal:
        scores = g.Where(g.arange(q.shape[-2]).unsqueeze(1) < g.arange(k.shape[-2]), -math.inf, scores)
    if mask:
        scores = g.Where(mask, scores, -math.inf) if mask.dtype is DType.bool else scores + mask.to(scores.dtype)
    return scores


def _nothing_kept(x: Value, axis: int) -> Value:
    kept = (~x.g.Equal(x, -math.inf)).to(DType.float32)
    return x.g.ReduceSum(kept, axes=[axis], keepdims=1) < 1


@translates("_safe_softmax")
def safe_softmax(g: Builder, x: Promoted, axis: Axis, *_: Any) -> Value:
    rows = x.reshape(*x.shape or [1])
    return g.Where(_nothing_kept(rows, axis), 0, g.Softmax(rows, axis=axis)).reshape(*x.shape)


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
        return with_weights(g, q, k, v, mask, dropout, causal, None, scale=scale, enable_gqa=enable_gqa)[0]
    heads = [x.shape[-3] for x in (q, k, v) if x.rank > 2]
    if enable_gqa and not (dims.is_static(heads) and len(set(heads[1:])) == 1):
        k, v = _per_query_head(k, q), _per_query_head(v, q)
    scale = _scale(q, scale)
    if isinstance(scale, Value):  # Softmax would magnify the rounding of a scaled 16-bit query.
        q, k, v, scale = wide(q) * scale, wide(k), wide(v), 1.0
        mask = mask and wide(mask)
    return g.ScaledAttention(q, k, v, mask, causal=causal, scale=scale)


@translates("_scaled_dot_product_attention_math")
def with_weights(
    g: Builder, q: Value, k: Value, v: Value, *options: Fixed, scale: Any = None, enable_gqa: bool = False
) -> tuple[Value, Value]:
    mask, dropout, causal, dropout_mask = options
    if enable_gqa:
        k, v = _per_query_head(k, q), _per_query_head(v, q)
    scores = scores_of(q, k, mask, causal, scale)
    weights = safe_softmax(g, scores, scores.rank - 1)
    if dropout and dropout_mask:
        weights = g.Where(dropout_mask.to(DType.bool), weights, 0)
        return weights @ v.to(weights.dtype) / (1 - dropout), weights
    weights = translated("dropout", weights, dropout, True)
    return (weights @ v.to(weights.dtype)).to(q.dtype), weights


@translates("_scaled_dot_product_flash_attention_for_cpu")
def flash(
    g: Builder, q: Value, k: Value, v: Value, dropout: float, causal: bool, *, attn_mask: Any = None, scale: Any = None
) -> tuple[Value, Value]:
    scores = scores_of(q, _per_query_head(k, q), attn_mask, causal, scale)
    top = g.ReduceMax(scores, axes=[3], keepdims=1)
    log_total = g.Log(g.ReduceSum(g.Exp(scores - top), axes=[3], keepdims=1)) + top
    y = attention(g, q, k, v, attn_mask, dropout, causal, scale=scale, enable_gqa=True)
    return y, g.Where(_nothing_kept(scores, 3), 0, log_total).squeeze(3)


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_backward(
    g: Builder, *arguments: Fixed, attn_mask: Any = None, scale: Any = None
) -> tuple[Value, Value, Value]:
    grad, q, k, v, y = map(wide, arguments[:5])
    causal = arguments[-1]
    keys = _per_query_head(k, q)
    weights = safe_softmax(g, scores_of(q, keys, attn_mask, causal, scale), 3)
    centre = g.ReduceSum(grad * y, axes=[3], keepdims=1)
    slope = weights * (grad @ _per_query_head(v, q).swap() - centre) * _scale(q, scale)

    def per_key_head(x: Value) -> Value:
        groups = x.reshape(x.shape[0], k.shape[1], x.shape[1] // k.shape[1], *x.shape[2:])
        return x if k.shape[1] == q.shape[1] else g.ReduceSum(groups, axes=[2], keepdims=0)

    return slope @ keys, per_key_head(slope.swap() @ q), per_key_head(weights.swap() @ grad)


@translates("_native_multi_head_attention")
def multi_head(
    g: Builder, q: Value, k: Value, v: Value, width: int, heads: int, *rest: Fixed
) -> tuple[Value, Value | None]:
    weight, bias, out_weight, out_bias, mask, need_weights, average, mask_type = rest

    def projected(x: Value, place: int) -> Value:
        y = translated("linear", x, *(p.slice(0, place * width, (place + 1) * width) for p in (weight, bias)))
        return y.reshape(*x.shape[:2], heads, width // heads).swap(1, 2)

    if mask:  # Whatever its dtype, it hides where it is not zero. Type 1 is a mask of padded keys.
        mask = ~mask.to(DType.bool).unsqueeze(*((1, 2) if mask_type == 1 and mask.rank == 2 else ()))
    weights = g.Softmax(scores_of(projected(q, 0), projected(k, 1), mask, False, None), axis=3).to(q.dtype)
    y = translated("linear", (weights @ projected(v, 2)).swap(1, 2).reshape(*q.shape), out_weight, out_bias)
    return y, None if not need_weights else g.ReduceMean(weights, axes=[1], keepdims=0) if average else weights


@translates("_transformer_encoder_layer_fwd")
def encoder_layer(g: Builder, x: Value, width: int, heads: int, *rest: Fixed) -> Value:
    gelu, norm_first, eps = rest[4:7]
    mask, mask_type = rest[15:]

    def attend(x: Value) -> Value:
        return multi_head(g, x, x, x, width, heads, *rest[:4], mask, False, False, mask_type)[0]

    def feed_forward(x: Value) -> Value:
        hidden = translated("gelu" if gelu else "relu", translated("linear", x, *rest[11:13]))
        return translated("linear", hidden, *rest[13:15])

    for block, norm in ((attend, rest[7:9]), (feed_forward, rest[9:11])):
        if norm_first:
            x = x + block(translated("layer_norm", x, [width], *norm, eps, False))
        else:
            x = translated("layer_norm", x + block(x), [width], *norm, eps, False)
    return x
