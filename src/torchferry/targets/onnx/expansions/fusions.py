"""Forms that keep ONNX Runtime from fusing nodes into a slower one."""

from __future__ import annotations

from typing import Any

from torchferry.graph import DType, Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("LayerNormalization")
def norm_of_a_residual(g: Lowerer, x: Value, *others: Value, **attrs: Any) -> Value | None:
    """An Add here would become SkipLayerNormalization, whose CPU kernel costs a BERT layer nearly a tenth more."""
    fuses = x.node.op == "Add" and x.dtype is DType.float32 and x.rank == 3 and g.has_one_user(x)
    if not g.rules or not fuses or any(term.shape != x.shape for term in x.node.needs()):
        return None
    return g.LayerNormalization(g.Sum(*x.node.inputs), *others, **attrs)
