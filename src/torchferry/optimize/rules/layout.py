"""Chains of operators that only move elements."""

from __future__ import annotations

from torchferry.graph import Node, Shape, Value, dims
from torchferry.graph.shapes.elementwise import ARITHMETIC, COMPARISONS
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.patterns import Pattern, op, rule

Perm = tuple[int, ...]
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


@rule(op.Transpose(op.Transpose("x", perm="inner"), perm="outer"))
def merge_transposes(g: Rewriter, x: Value, inner: Perm, outer: Perm) -> Value:
    return x.permute(*(inner[axis] for axis in outer))


@rule(*(op.Reshape(Pattern(inner, "x"), shape="shape") for inner in RESHAPES))
def merge_reshapes(g: Rewriter, x: Value, shape: Shape) -> Value:
    return x.reshape(*shape)


@rule(op.Unsqueeze(op.Unsqueeze("x", axes="inner"), axes="outer"))
def merge_unsqueezes(g: Rewriter, x: Value, inner: Perm, outer: Perm) -> Value:
    places = [axis for axis in range(x.rank + len(inner) + len(outer)) if axis not in outer]
    return x.unsqueeze(*outer, *(places[axis] for axis in inner))


@rule(op.Squeeze(op.Unsqueeze("x", axes="axes"), axes="axes"), op.Unsqueeze(op.Squeeze("x", axes="axes"), axes="axes"))
def cancel_squeeze(g: Rewriter, x: Value, axes: Perm) -> Value:
    return x


@rule(op.Expand(op.Expand("x"), shape="shape"))
def merge_expands(g: Rewriter, x: Value, shape: Shape) -> Value:
    return x.expand(*shape)


@rule(*(Pattern(name, node="node") for name in (*ARITHMETIC, *COMPARISONS, "Where") if name != "PRelu"))
def expand_into_broadcast(g: Rewriter, node: Node) -> Value | None:
    inputs = list(filter(None, node.inputs))
    for place, value in enumerate(inputs):
        if value.node.op == "Expand":
            narrow = [*inputs[:place], value.node.needs()[0], *inputs[place + 1 :]]
            if dims.broadcast_shapes(*(x.shape for x in narrow)) == node.outputs[0].shape:
                return g.emit(node.op, *narrow, **node.attrs)
    return None
