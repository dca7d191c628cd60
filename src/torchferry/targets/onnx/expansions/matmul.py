"""Matrix products that ONNX Runtime gets wrong."""

from __future__ import annotations

from torchferry.graph import DType, Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("MatMul")
def vector_as_column(g: Lowerer, a: Value, b: Value) -> Value | None:
    """ONNX Runtime fuses a Transpose of `a` into the product, and then misreads `a` if `b` is a vector."""
    return (a @ b.unsqueeze(1)).squeeze(-1) if b.rank == 1 and a.rank > 1 else None


@expands("Cast")
def cast_before_transpose(g: Lowerer, x: Value, *, to: DType) -> Value | None:
    """ONNX Runtime crashes as it loads a Transpose that moves a batch axis, then a Cast, then a MatMul."""
    if x.node.op != "Transpose" or x.static or x.rank < 3 or x.node.attrs["perm"][0] == 0 or not to.is_float:
        return None
    return x.node.needs()[0].to(to).permute(*x.node.attrs["perm"])
