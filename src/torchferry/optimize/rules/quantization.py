"""Keep a weight's DequantizeLinear next to the operator that uses it, where runtimes look for it."""

from __future__ import annotations

from torchferry.graph import Node, Value
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.patterns import op, rule


@rule(op.Transpose(op.DequantizeLinear("integers", node="node", sole=True), perm="perm"))
def transpose_integers(g: Rewriter, integers: Value, node: Node, perm: tuple[int, ...]) -> Value | None:
    if not g.foldable(integers):
        return None
    axis = perm.index(node.attrs["axis"]) if "axis" in node.attrs else None
    return g.DequantizeLinear(integers.permute(*perm), *node.inputs[1:], axis=axis)
