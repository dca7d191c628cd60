"""Reductions and scans at old opsets."""

from __future__ import annotations

from torchferry.graph import Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("Softmax", "LogSoftmax", below=13)
def softmax_on_last_axis(g: Lowerer, x: Value, *, axis: int) -> Value | None:
    """Before opset 13 these work on all axes from `axis` on."""
    last = x.rank - 1
    return None if axis == last else g.emit(g.node.op, x.swap(axis, last), axis=last).swap(axis, last)
