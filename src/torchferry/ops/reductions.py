"""Reductions and scans."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Value
from torchferry.ops.registry import Axes, Axis, Promoted, translates


def reduce(op: str, x: Value, axes: Axes | None, keepdim: bool = False) -> Value:
    axes = tuple(range(x.rank)) if axes is None else axes
    return x.g.emit(op, x, axes=axes, keepdims=int(keepdim)) if axes else x


@translates("sum")
def sum_(g: Builder, x: Promoted, axes: Axes | None = None, keepdim: bool = False) -> Value:
    return reduce("ReduceSum", x, axes, keepdim)


@translates("mean")
def mean(g: Builder, x: Promoted, axes: Axes | None = None, keepdim: bool = False) -> Value:
    return reduce("ReduceMean", x, axes, keepdim)


@translates("amax", "max.default")
def amax(g: Builder, x: Value, axes: Axes | None = None, keepdim: bool = False) -> Value:
    return reduce("ReduceMax", x, axes, keepdim)


@translates("amin", "min.default")
def amin(g: Builder, x: Value, axes: Axes | None = None, keepdim: bool = False) -> Value:
    return reduce("ReduceMin", x, axes, keepdim)


@translates("cumsum")
def cumsum(g: Builder, x: Promoted, axis: Axis, *_: Any) -> Value:
    return g.CumSum(x, axis=axis) if x.rank else x
