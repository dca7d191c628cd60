"""Reductions, scans and sorting."""

from __future__ import annotations

from typing import Any

from torchferry.graph.dims import Dim
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule

REDUCTIONS = (
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin"),
    *("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"),
)


@shape_rule(*REDUCTIONS)
def reduction(x: Value, *, axes: tuple[int, ...], keepdims: int) -> Type:
    """`axes` is never empty."""
    kept = [(1 if i in axes else size) for i, size in enumerate(x.shape) if keepdims or i not in axes]
    return Type(x.dtype, kept)


@shape_rule("ArgMax", "ArgMin")
def arg_extreme(x: Value, *, axis: int, keepdims: int, **_: Any) -> Type:
    return Type(DType.int64, reduction(x, axes=(axis,), keepdims=keepdims).shape)


@shape_rule("CumSum", "CumProd", "Softmax", "LogSoftmax")
def along_axis(x: Value, *, axis: int, **_: Any) -> Type:
    return Type(x.dtype, x.shape)


@shape_rule("TopK")
def top_k(x: Value, *, K: Dim, axis: int, **_: Any) -> list[Type]:
    """Equal elements keep their order, and NaN is above infinity, as in ONNX Runtime."""
    shape = (*x.shape[:axis], K, *x.shape[axis + 1 :])
    return [Type(x.dtype, shape), Type(DType.int64, shape)]
