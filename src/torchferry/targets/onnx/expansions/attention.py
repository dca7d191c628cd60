"""Attention and rotary positions. What depends only on a mask or a table is shared by all layers."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import Dim, DType, Value
from torchferry.graph.ranges import value_range
from torchferry.graph.shapes.elementwise import UNARY
from torchferry.optimize.facts import fits, inputs_of, keeps_a_key, never_empty
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("ScaledAttention")
def attention(
    g: Lowerer, q: Value, k: Value, v: Value, mask: Value | None = None, *, causal: bool, scale: float
) -> Value:
    dtype, wide, rows = q.dtype, q.dtype.wide, q.shape[-2]
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    groups = _group_size(q, k, v)
    # ONNX Runtime's Attention takes a row of the lowest finite number for one that is wholly masked.
    whole = _suits_attention(g, q, k, v, mask) and (
        not mask or mask.dtype is DType.bool or value_range(mask)[0] > np.finfo(np.float32).min
    )
    if whole and causal and not mask and groups == 1:
        return g.Attention(q, k, v, is_causal=1, scale=scale).to(dtype)
    bias, alive = _bias(g, mask, (rows, k.shape[-2]) if causal else None, wide)
    heads = q.shape[-3:-2]
    if groups > 1:  # Queries that share keys are stacked along their rows, so that the keys are not copied.
        q = q.reshape(*q.shape[:-3], k.shape[-3], groups * rows, q.shape[-1])
        bias = bias and _stacked(g, bias, heads[0], groups, rows)
    if whole:
        y = g.Attention(q, k, v, bias and bias.expand(*bias.shape[:-2], q.shape[2], k.shape[2]), scale=scale)
    else:
        scores = q @ k.swap()
        scores = scores if scale == 1 else scores * scale
        scores = scores + bias if bias else scores
        y = g.Softmax(scores, axis=scores.rank - 1) @ v
    if groups > 1:
        y = y.reshape(*y.shape[:-3], *heads, rows, y.shape[-1])
    return (y * alive if alive else y).to(dtype)


def _group_size(q: Value, k: Value, v: Value) -> int:
    if min(q.rank, k.rank, v.rank) < 3 or k.shape[-3] != v.shape[-3]:
        return 1
    many, few = q.shape[-3], k.shape[-3]
    return many // few if isinstance(many, int) and isinstance(few, int) and many > few > 0 else 1


def _suits_attention(g: Lowerer, q: Value, k: Value, v: Value, mask: Value | None) -> bool:
    """ONNX Runtime's Attention refuses empty tensors, and does not broadcast.

    It is also slower than MatMul for one query, which is what keys appended to a cache usually meet.
    """
    if q.shape[-2] == 1 or k.node.op == "Concat":
        return False
    if not g.runs("Attention", q.dtype) or not q.rank == k.rank == v.rank == 4 or g.node.attrs["scale"] <= 0:
        return False
    alike = k.shape[:3] == v.shape[:3] and q.shape[:2] == (k.shape[0], k.shape[1] * _group_size(q, k, v))
    mask_fits = not mask or fits(mask, (*q.shape[:3], k.shape[2]))
    return alike and mask_fits and never_empty(*q.shape, *v.shape) and isinstance(q.shape[1], int)


def _bias(
    g: Lowerer, mask: Value | None, causal: tuple[Dim, Dim] | None, dtype: DType
) -> tuple[Value | None, Value | None]:
    """What to add to the scores, and a factor that is 0 for rows with no key left, if there can be any."""

    def additive(kept: Value) -> Value:
        return g.Where(kept, g.tensor(0, dtype), -math.inf)

    future = (
        g.Where(g.arange(causal[0]).unsqueeze(1) < g.arange(causal[1]), g.tensor(-math.inf, dtype), 0)
        if causal
        else None
    )
    if mask is None:
        return future, None
    mask = mask if mask.rank else mask.unsqueeze(0)
    is_bool = mask.dtype is DType.bool
    bias = additive(mask) if is_bool else mask.to(dtype)
    if future:
        bias = bias + future
    elif keeps_a_key(mask if is_bool else bias):
        return bias, None
    kept = mask if is_bool and not future else ~(bias < np.finfo(dtype.numpy).min)
    alive = g.ReduceSum(kept.to(dtype), axes=[kept.rank - 1], keepdims=1) > 0
    # Such a row gets plain weights, since its softmax would be NaN, which no factor removes.
    if kept is mask:
        return g.Where(mask, 0, g.Where(alive, g.tensor(-math.inf, dtype), 0)), alive.to(dtype)
    return g.Where(alive, bias, 0), alive.to(dtype)


def _stacked(g: Lowerer, bias: Value, heads: Dim, groups: int, rows: Dim) -> Value:
    if all(size == 1 for size in bias.shape[-3:-1]):
        return bias
    if bias.shape[-3:-2] in ((), (1,)):
        return g.Concat(*[bias.expand(*bias.shape[:-2], rows, bias.shape[-1])] * groups, axis=bias.rank - 2)
    *lead, _, _, keys = bias.shape
    return bias.expand(*lead, heads, rows, keys).reshape(*lead, heads // groups, groups * rows, keys)


@expands("Rotate")
def rotate(g: Lowerer, x: Value, cos: Value, sin: Value) -> Value:
    last, half = x.rank - 1, g.fixed(x.shape[-1]) // 2
    if g.runs("RotaryEmbedding", x.dtype) and x.rank == 4 and isinstance(x.shape[1], int) and x.shape[1]:
        batch, _, rows, width = x.shape
        tables = [
            _either_half(g, t) for t in (cos, sin) if fits(t, (batch, 1, rows, width)) and t.shape[-1:] == (width,)
        ]
        if len(tables) == 2 and all(tables):
            headless = (t.squeeze(-3) if t.rank > 2 else t for t in filter(None, tables))
            return g.RotaryEmbedding(x, *(t.expand(batch, rows, half) for t in headless))
    a, b = g.Split(x, axis=last, split=[half, half], outputs=2)
    return x * cos + g.Concat(b, a, axis=last) * (sin * g.tensor([-1] * half + [1] * half, x.dtype))


def _either_half(g: Lowerer, table: Value, depth: int = 8) -> Value | None:
    """Half of the last axis, if both halves are the same."""
    op, attrs, inputs, last = table.node.op, table.node.attrs, inputs_of(table), table.rank - 1
    if (array := g.contents(table, most=2**24)) is not None:
        a, b = np.split(array, 2, -1)
        return table.slice(last, 0, a.shape[-1]) if np.array_equal(a, b) else None
    if op == "Concat":
        return inputs[0] if attrs["axis"] == last and inputs == [inputs[0]] * 2 else None
    spares_last_axis = (
        op in (*UNARY, "Cast")
        or (op == "Mul" and inputs[1].rank == 0)
        or (op in ("Unsqueeze", "Slice") and last not in attrs["axes"])
        or (op == "Gather" and attrs["axis"] < inputs[0].rank - 1)
    )
    half = _either_half(g, inputs[0], depth - 1) if depth and spares_last_axis else None
    return half and g.emit(op, half, *inputs[1:], **attrs)
