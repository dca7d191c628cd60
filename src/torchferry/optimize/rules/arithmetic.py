"""Elementwise identities."""

from __future__ import annotations

import numpy as np

from torchferry.graph import DType, Value
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.patterns import op, rule


@rule(op.Mul("x", "one"), op.Div("x", "one"), op.Pow("x", "one"))
def drop_unit_factor(g: Rewriter, x: Value, one: Value) -> Value | None:
    return x if one.scalar == 1 and one.rank <= x.rank else None


@rule(op.Add("x", "zero"), op.Sub("x", "zero"))
def drop_integer_zero(g: Rewriter, x: Value, zero: Value) -> Value | None:
    # For floats, -0.0 + 0.0 is 0.0.
    return x if zero.scalar == 0 and zero.rank <= x.rank and x.dtype.is_integer else None


@rule(op.Not(op.Not("x")))
def cancel_not(g: Rewriter, x: Value) -> Value:
    return x


@rule(op.Cast(op.Cast("x", to="between"), to="to"))
def skip_lossless_cast(g: Rewriter, x: Value, between: DType, to: DType) -> Value | None:
    same_kind = x.dtype is DType.bool or x.dtype.is_float == between.is_float
    return x.to(to) if same_kind and np.can_cast(x.dtype.numpy, between.numpy) else None
