"""Attention, repeated keys and rotary positions."""

from __future__ import annotations

import numpy as np

from torchferry.graph import DType, Node, Value, dims
from torchferry.graph.ranges import value_range
from torchferry.graph.shapes.layout import slice_bounds
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import fits, inputs_of, keeps_a_key
from torchferry.optimize.patterns import op, rule
from torchferry.optimize.rules.affine import is_tame, scaled
from torchferry.optimize.rules.slicing import bounds_of


def _unrepeated(x: Value) -> Value | None:
    """The heads (axis -3) of `x`, if it has each of them several times in a row."""
    if x.rank < 3 or not isinstance(heads := x.shape[-3], int):
        return None
    lead, tail, source = x.shape[:-3], x.shape[-2:], (inputs_of(x) or [x])[0]
    if x.node.op == "Transpose" and x.node.attrs["perm"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
        return (inner := _unrepeated(source)) and inner.swap()
    if x.node.op == "Expand":
        return source if source.shape == (*lead, 1, *tail) else None
    if x.node.op in ("Reshape", "Squeeze") and source.node.op in ("Expand", "Tile") and source.rank == x.rank + 1:
        narrow, few = inputs_of(source)[0], source.shape[-4]
        grouped = isinstance(few, int) and 0 < few < heads and source.shape == (*lead, few, heads // few, *tail)
        return narrow.squeeze(-3) if grouped and narrow.shape == (*lead, few, 1, *tail) else None
    if x.node.op == "Gather" and x.node.attrs["axis"] == x.rank - 3 and source.rank == x.rank:
        few, index = source.shape[-3], inputs_of(x)[1].known
        if isinstance(few, int) and 0 < few < heads and index is not None:
            return source if np.array_equal(index, np.arange(few).repeat(heads // few)) else None
    return None


@rule(op.ScaledAttention("q", "k", "v", "mask", node="node"))
def share_key_heads(g: Rewriter, node: Node, q: Value, k: Value, v: Value, mask: Value | None) -> Value | None:
    if not q.shape[-3:-2] == k.shape[-3:-2] == v.shape[-3:-2]:
        return None
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys and values and keys.shape[-3] == values.shape[-3]:
        return g.ScaledAttention(q, keys, values, mask, **node.attrs)
    return None


@rule(op.MatMul("a", "b"))
def stack_rows_of_a_group(g: Rewriter, a: Value, b: Value) -> Value | None:
    """Heads that share a matrix multiply it at once, so that it is not copied."""
    if a.rank < 3 or a.shape[:-2] != b.shape[:-2] or (shared := _unrepeated(b)) is None:
        return None
    *lead, heads, rows, width = a.shape
    few = shared.shape[-3]
    return (a.reshape(*lead, few, heads // few * rows, width) @ shared).reshape(*lead, heads, rows, b.shape[-1])


@rule(op.ScaledAttention("q", "k", "v", op.Expand("mask"), node="node"))
def broadcast_mask(g: Rewriter, node: Node, q: Value, k: Value, v: Value, mask: Value) -> Value | None:
    scores = (*q.shape[:-1], k.shape[-2])
    if not fits(inputs_of(node.outputs[0])[3], scores):
        return None
    return g.ScaledAttention(q, k, v, mask if mask.rank else mask.unsqueeze(0), **node.attrs)


@rule(op.ScaledAttention("q", "k", "v", "mask", node="node"))
def drop_open_mask(g: Rewriter, node: Node, q: Value, k: Value, v: Value, mask: Value | None) -> Value | None:
    if mask is None or not mask.static or not fits(mask, (*q.shape[:-1], k.shape[-2])):
        return None
    neutral = mask.dtype is DType.bool
    is_open = value_range(mask) == (neutral, neutral) and np.all(g.contents(mask, most=2**24) == neutral)
    return g.ScaledAttention(q, k, v, **node.attrs) if is_open else None


@rule(op.ScaledAttention("q", "k", "v", "mask", scale="scale", node="node"))
def scale_into_queries(
    g: Rewriter, node: Node, q: Value, k: Value, v: Value, mask: Value | None, scale: float
) -> Value | None:
    if scale == 1 or not is_tame(g, q, gain := g.tensor(scale, q.dtype)):
        return None
    return (queries := scaled(g, q, gain)) and g.ScaledAttention(queries, k, v, mask, **node.attrs | {"scale": 1.0})


@rule(op.MatMul(op.Softmax("scores", axis=3, sole=True), "v"))
def find_attention(g: Rewriter, scores: Value, v: Value) -> Value | None:
    """A row that is wholly masked is NaN here and zero in ScaledAttention, so there must be none."""
    if scores.dtype is not DType.float32 or scores.rank != 4 or not g.has_one_user(scores):
        return None
    terms = inputs_of(scores)
    for product, mask in [terms, terms[::-1]] if scores.node.op == "Add" else [(scores, None)]:
        scale = 1.0
        if product.node.op in ("Mul", "Div") and g.has_one_user(product):
            factor = inputs_of(product)[1].scalar
            if not factor or not 2.0**-32 < abs(factor) < 2.0**32:
                continue
            product, scale = inputs_of(product)[0], factor if product.node.op == "Mul" else 1 / factor
        if product.node.op != "MatMul" or product.shape != scores.shape or not g.has_one_user(product):
            continue
        q, keys = inputs_of(product)
        alike = q.rank == keys.rank == v.rank == 4 and q.shape[:2] == keys.shape[:2] == v.shape[:2]
        if alike and keys.node.op == "Transpose" and (not mask or (mask.rank and keeps_a_key(mask))):
            return g.ScaledAttention(q, keys.swap(), v, mask, causal=False, scale=scale)
    return None


def _is_half(part: Value, x: Value, which: int) -> bool:
    node, last, half = part.node, x.rank - 1, x.shape[-1] // 2
    if node.inputs[:1] != (x,) or part.shape != (*x.shape[:-1], half):
        return False
    if node.op == "Split":
        return len(node.outputs) == 2 and node.outputs[which] is part
    bounds = bounds_of(node) if node.op == "Slice" else {}
    return (
        list(bounds) == [last] and bounds[last][2] == 1 and slice_bounds(x.shape[-1], *bounds[last])[0] == which * half
    )


@rule(
    op.Add(
        op.Mul("x", "cos", sole=True), op.Mul(op.Concat(op.Neg("b"), "a", node="turned", sole=True), "sin", sole=True)
    )
)
def find_rotation(g: Rewriter, turned: Node, x: Value, a: Value, b: Value, cos: Value, sin: Value) -> Value | None:
    if not x.dtype.is_float or len(turned.inputs) != 2 or not x.rank or turned.attrs["axis"] != x.rank - 1:
        return None
    width = x.shape[-1]
    if not isinstance(width, int) or width % 2 or not width or not (_is_half(a, x, 0) and _is_half(b, x, 1)):
        return None
    same_shape = dims.broadcast_shapes(x.shape, cos.shape, sin.shape) == x.shape
    return g.Rotate(x, cos, sin) if same_shape else None
