"""Operators that make tensors from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.ops.registry import Promoted, translates


@translates("full")
def full(g: Builder, shape: Sequence[Dim], fill: Promoted) -> Value:
    return fill.expand(*shape)


@translates("new_full")
def new_full(g: Builder, x: Value, shape: Sequence[Dim], fill: Promoted) -> Value:
    return fill.expand(*shape)


@translates("full_like", "fill")
def full_like(g: Builder, x: Value, fill: Promoted) -> Value:
    return fill.expand(*x.shape)


@translates("zeros", "ones", "empty", "empty_strided", "empty_permuted")
def zeros(g: Builder, shape: Sequence[Dim], *_: Any, op: str, result: DType) -> Value:
    return g.full(shape, int("ones" in op), result)


@translates("new_zeros", "new_ones", "new_empty", "new_empty_strided")
def new_zeros(g: Builder, x: Value, shape: Sequence[Dim], *_: Any, op: str, result: DType) -> Value:
    return zeros(g, shape, op=op, result=result)


@translates("zeros_like", "ones_like", "empty_like", "zero")
def zeros_like(g: Builder, x: Value, *, op: str, result: DType) -> Value:
    return zeros(g, x.shape, op=op, result=result)


@translates("scalar_tensor")
def scalar_tensor(g: Builder, number: Promoted) -> Value:
    return number


@translates("arange")
def arange(g: Builder, *bounds: Any, result: DType) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(bound, Dim) for bound in (start, end, step)):
        count = dims.ceildiv(end - start, step)
        g.require(dims.ge(count, 0))
        return g.arange(count) * step + start
    start, end, step = (g.tensor(bound, DType.float64) for bound in (start, end, step))
    count = g.as_size(g.Ceil((end - start) / step).to(DType.int64), 0, math.inf)
    return g.arange(count).to(DType.float64) * step + start
