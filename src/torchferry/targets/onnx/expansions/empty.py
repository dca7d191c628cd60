"""Empty tensors that ONNX Runtime's kernels refuse."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Value, dims
from torchferry.graph.indices import merged
from torchferry.targets.onnx.lowerer import Lowerer, expands

_POOLS = ("AveragePool", "GlobalAveragePool")


@expands(*_POOLS, "ConvTranspose", "TopK")
def no_elements(g: Lowerer, *inputs: Value | None, **_: Any) -> list[Value] | None:
    results = g.node.outputs
    return [g.full(y.shape, 0, y.dtype) for y in results] if 0 in results[0].shape else None


@expands(*_POOLS)
def channels_as_batch(g: Lowerer, x: Value, **attrs: Any) -> Value | None:
    """Only the batch may be empty."""
    if dims.nonnegative(x.shape[1] - 1):
        return None
    y: Value = g.emit(g.node.op, merged(x, 0, 2).unsqueeze(1), **attrs)
    return y.reshape(*x.shape[:2], *y.shape[2:])
