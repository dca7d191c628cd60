"""An Expand moves down the graph until broadcasting does its work."""

from __future__ import annotations

from torchferry.graph import Node, Shape, Value, dims
from torchferry.graph.shapes.elementwise import ARITHMETIC, COMPARISONS, UNARY
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import inputs_of, never_empty
from torchferry.optimize.patterns import Pattern, op, rule

BROADCASTING = tuple(name for name in (*ARITHMETIC, *COMPARISONS, "Where") if name != "PRelu")
ELEMENTWISE = (*UNARY, *BROADCASTING, "Cast", "IsNaN", "IsInf")


def _fed_by(feeder: Pattern, names: tuple[str, ...]) -> list[Pattern]:
    places = [(feeder,), ("a", feeder), ("a", "b", feeder)]
    return [Pattern(name, *inputs, node="node") for name in names for inputs in places[: 2 + (name == "Where")]]


@rule(op.Expand(op.Expand("x"), shape="shape"), lowering=True)
def merge_expands(g: Rewriter, x: Value, shape: Shape) -> Value:
    return x.expand(*shape)


@rule(op.Expand("x", shape="shape"))
def expand_as_unsqueeze(g: Rewriter, x: Value, shape: Shape) -> Value | None:
    added = len(shape) - x.rank
    return x.unsqueeze(*range(added)) if shape == (1,) * added + x.shape else None


def _only_broadcasts(y: Value) -> bool:
    """Whether it is an Expand, or adds nothing but leading axes."""
    node = y.node
    if node.op == "Unsqueeze":
        return not y.static and node.attrs["axes"] == tuple(range(len(node.attrs["axes"])))
    return node.op == "Expand"


@rule(*_fed_by(op.Expand(), BROADCASTING), *_fed_by(op.Unsqueeze(), BROADCASTING), lowering=True)
def expand_into_broadcast(g: Rewriter, node: Node, **_: Value) -> Value | None:
    inputs = inputs_of(node.outputs[0])
    for place, value in enumerate(inputs):
        if _only_broadcasts(value):
            narrow = [*inputs[:place], inputs_of(value)[0], *inputs[place + 1 :]]
            if dims.broadcast_shapes(*(x.shape for x in narrow)) == node.outputs[0].shape:
                return g.emit(node.op, *narrow, **node.attrs)
    return None


@rule(*_fed_by(op.Expand(), ELEMENTWISE))
def compute_before_expand(g: Rewriter, node: Node, **_: Value) -> Value | None:
    (y,), inputs = node.outputs, inputs_of(node.outputs[0])
    if node.op in ("Div", "Mod") and y.dtype.is_integer and not never_empty(*y.shape):
        return None  # An empty result divides by nothing, not by zero.
    freed = [x.node.op == "Expand" and (g.has_one_user(x) or inputs_of(x)[0].known is not None) for x in inputs]
    narrow = [inputs_of(x)[0] if free else x for x, free in zip(inputs, freed, strict=True)]
    return g.emit(node.op, *narrow, **node.attrs).expand(*y.shape) if any(freed) else None


@rule(op.Unsqueeze(op.Expand("x", sole=True), axes="axes", node="node"))
def unsqueeze_before_expand(g: Rewriter, node: Node, x: Value, axes: tuple[int, ...]) -> Value:
    (y,) = node.outputs
    lead = [axis for axis in range(y.rank) if axis not in axes][: y.rank - len(axes) - x.rank]
    added = sorted([*axes, *lead])
    # Broadcasting supplies the leading axes.
    start = next((i for i, axis in enumerate(added) if axis != i), len(added))
    return x.unsqueeze(*(axis - start for axis in added[start:])).expand(*y.shape)


@rule(op.Gather("table", op.Expand("index", sole=True), axis=0, node="node"))
def gather_before_expand(g: Rewriter, node: Node, table: Value, index: Value) -> Value | None:
    shape = node.outputs[0].shape
    return g.Gather(table, index, axis=0).expand(*shape) if never_empty(*shape) else None


@rule(op.MatMul(op.Expand(), node="node"), op.MatMul("a", op.Expand(), node="node"))
def expand_into_matmul(g: Rewriter, node: Node, **_: Value) -> Value | None:
    inputs, batch = inputs_of(node.outputs[0]), node.outputs[0].shape[:-2]
    # ONNX Runtime's MatMul cannot broadcast 1 to 0.
    if min(x.rank for x in inputs) < 2 or not never_empty(*batch):
        return None
    for place, value in enumerate(inputs):
        if value.node.op == "Expand" and (x := inputs_of(value)[0]).shape[-2:] == value.shape[-2:]:
            other = inputs[1 - place]
            if dims.broadcast_shapes(x.shape[:-2], other.shape[:-2]) == batch:
                return other @ x if place else x @ other
    return None
