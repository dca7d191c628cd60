"""Elementwise identities."""

from __future__ import annotations

import numpy as np

from torchferry.graph import Dim, DType, Node, Shape, Value, dims
from torchferry.graph.ranges import RESHAPES, value_range
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.patterns import Pattern, any_of, op, rule

# Each comparison as (whether its inputs swap, whether equal inputs pass) in `a < b`.
_ORDERINGS = {"Less": (0, 0), "LessOrEqual": (0, 1), "Greater": (1, 0), "GreaterOrEqual": (1, 1)}


def _broadcast(x: Value, node: Node) -> Value:
    return x.expand(*node.outputs[0].shape)


@rule(*any_of(["Mul", "Div", "Pow"], "x", "one"), lowering=True)
def drop_unit_factor(g: Rewriter, x: Value, one: Value) -> Value | None:
    return x if one.scalar == 1 and one.rank <= x.rank else None


@rule(*any_of(["Add", "Sub"], "x", "zero", node="node"), lowering=True)
def drop_zero(g: Rewriter, node: Node, x: Value, zero: Value) -> Value | None:
    if zero.scalar != 0 or zero.rank > x.rank:
        return None
    # For floats, -0.0 + 0.0 is 0.0.
    return x if x.dtype.is_integer or np.signbit(zero.scalar) == (node.op == "Add") else None


@rule(op.Not(op.Not("x")), op.Neg(op.Neg("x")), lowering=True)
def cancel_negation(g: Rewriter, x: Value) -> Value:
    return x


@rule(op.Relu(op.Relu(node="inner")), op.Abs(op.Abs(node="inner")))
def apply_once(g: Rewriter, inner: Node) -> Value:
    return inner.outputs[0]


@rule(*any_of(["And", "Or"], "x", "other", node="node"))
def settle_logic(g: Rewriter, node: Node, x: Value, other: Value) -> Value | None:
    if other is x or other.scalar == (node.op == "And"):
        return _broadcast(x, node)
    return None if other.scalar is None else _broadcast(other, node)


@rule(op.Where("condition", "a", "b", node="node"))
def settle_where(g: Rewriter, node: Node, condition: Value, a: Value, b: Value) -> Value | None:
    truth = condition.known
    if a is b or (truth is not None and truth.all()):
        return _broadcast(a, node)
    return _broadcast(b, node) if truth is not None and not truth.any() else None


@rule(op.Where(op.Not("condition"), "a", "b"))
def swap_where(g: Rewriter, condition: Value, a: Value, b: Value) -> Value | None:
    # ONNX Runtime's Where turns a -0.0 of its first choice into 0.0.
    safe = not b.dtype.is_float or (b.known is not None and not np.signbit(b.known[b.known == 0]).any())
    return g.Where(condition, b, a) if safe else None


@rule(*any_of(_ORDERINGS, "a", "b", node="node"))
def settle_comparison(g: Rewriter, node: Node, a: Value, b: Value) -> Value | None:
    """Positions are never negative, say."""
    if not a.dtype.is_integer or g.foldable(a, b):
        return None
    swap, slack = _ORDERINGS[node.op]
    (a_low, a_high), (b_low, b_high) = map(value_range, (b, a) if swap else (a, b))
    always, never = a_high < b_low + slack, a_low >= b_high + slack
    return _broadcast(g.tensor(always), node) if always or never else None


def _is_lossless(source: DType, to: DType) -> bool:
    return (source is DType.bool or source.is_float == to.is_float) and np.can_cast(source.numpy, to.numpy)


@rule(op.Cast(op.Cast("x", to="between"), to="to"), lowering=True)
def skip_lossless_cast(g: Rewriter, x: Value, between: DType, to: DType) -> Value | None:
    return x.to(to) if _is_lossless(x.dtype, between) else None


@rule(
    *(op.Cast(Pattern(name, op.Cast("x"), node="move"), to="to") for name in (*RESHAPES, "Transpose", "Slice")),
    lowering=True,
)
def cancel_casts_around_move(g: Rewriter, x: Value, move: Node, to: DType) -> Value | None:
    moved = move.outputs[0]
    if x.dtype is to and _is_lossless(to, moved.dtype) and g.has_one_user(moved) and not moved.static:
        # Lowering may have widened this very move, for want of a kernel.
        return g.emit(move.op, x, **move.attrs) if to in (DType.bool, DType.float32, DType.int32) else None
    return None


@rule(*any_of(["Sizes", "Holds"], value="size", node="node"), lowering=True)
def settle_size(g: Rewriter, node: Node, size: Dim | Shape) -> Value | None:
    """What was learnt after this size was made may have fixed it."""
    settled = dims.substitute(size, {}) if isinstance(size, dims.Expr) else size
    is_fixed = dims.is_static(settled if isinstance(settled, tuple) else [settled])
    return g.tensor(settled, node.outputs[0].dtype) if is_fixed else None
