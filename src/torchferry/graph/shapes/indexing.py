"""Operators that read or write at indices.

An index may be negative only if it comes from SignedIndex, or is a constant given to Gather.
"""

from __future__ import annotations

from typing import Any

from torchferry.graph.dims import Dim
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("SignedIndex")
def signed_index(index: Value, *, size: Dim) -> Type:
    """Ours: marks an index that may count from the end of an axis of `size`. Old opsets need to know."""
    return Type(index.dtype, index.shape)


@shape_rule("Gather")
def gather(x: Value, index: Value, *, axis: int) -> Type:
    return Type(x.dtype, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@shape_rule("GatherElements")
def gather_elements(x: Value, index: Value, *, axis: int) -> Type:
    return Type(x.dtype, index.shape)


@shape_rule("GatherND")
def gather_nd(x: Value, index: Value) -> Type:
    return Type(x.dtype, (*index.shape[:-1], *x.shape[x.g.fixed(index.shape[-1]) :]))


@shape_rule("ScatterElements", "ScatterND", "Scatter")
def scatter(x: Value, index: Value, updates: Value, **_: Any) -> Type:
    return Type(x.dtype, x.shape)


@shape_rule("NonZero")
def nonzero(x: Value) -> Type:
    return Type(DType.int64, (x.rank, None))


@shape_rule("Compress")
def compress(x: Value, mask: Value, *, axis: int) -> Type:
    return Type(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :]))
