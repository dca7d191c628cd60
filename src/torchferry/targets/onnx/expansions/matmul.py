"""Matrix products that ONNX Runtime gets wrong."""

from __future__ import annotations

from torchferry.graph import Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("MatMul")
def vector_as_column(g: Lowerer, a: Value, b: Value) -> Value | None:
    """ONNX Runtime fuses a Transpose of `a` into the product, and then misreads `a` if `b` is a vector."""
    return (a @ b.unsqueeze(1)).squeeze(-1) if b.rank == 1 and a.rank > 1 else None
