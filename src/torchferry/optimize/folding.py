"""Which computations on weights are done once, while the file is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from torchferry.graph import DType, Graph, Node, Value
from torchferry.graph.builder import LEAVES, SMALL
from torchferry.graph.kernels import INDEXED, evaluate

_GROWTH_ALLOWED = 256 * 1024  # Bytes. A larger result must not outgrow its inputs,
_SPARE_SHARE = 0.02  # but for masks and tables, which together may add this share of the weights.


def byte_size(values: Iterable[Value]) -> int:
    return sum(value.byte_size for value in values)


def main_sources(nodes: Iterable[Node]) -> dict[Node, Value]:
    """The weight that each static node is mostly made of. `nodes` has inputs before their users."""
    sources: dict[Node, Value] = {}
    for node in nodes:
        if node.op == "Weight":
            sources[node] = node.outputs[0]
        elif found := [sources[x.node] for x in node.inputs if x and x.node in sources]:
            sources[node] = max(found, key=lambda x: (bool(x.node.attrs["weight"].name), x.dtype.is_float, x.numel))
    return sources


def folded_nodes(graph: Graph) -> set[Node]:
    """The nodes whose results are stored in place of the node."""
    nodes = list(graph.walk())
    static = [node for node in nodes if node.outputs[0].static]
    folded = _affordable(static, ())
    # A tied weight is stored once: its transpose, say, is left to the runtime.
    used = {x for node in nodes if node not in folded for x in node.inputs if x}
    used.update(graph.outputs, *(subgraph.outputs for node in nodes for subgraph in node.subgraphs()))
    # A small product of weights is a new table, and no copy of either.
    tables = {node for node in folded if node.op in ("MatMul", "Gemm") and byte_size(node.outputs) <= _GROWTH_ALLOWED}
    sources = main_sources(node for node in static if node.op == "Weight" or (node in folded and node not in tables))
    copies = Counter(w for x in used if (w := sources.get(x.node)) and x.byte_size >= w.byte_size)
    tied = {w for w, count in copies.items() if count > 1 and (w.rank > 1 or w.byte_size > SMALL)}
    return _affordable(static, tied) if tied else folded


def _affordable(static: Sequence[Node], tied: Collection[Value]) -> set[Node]:
    spare = _SPARE_SHARE * byte_size(node.outputs[0] for node in static if node.op == "Weight")
    folded: set[Node] = set()
    for node in static:
        inputs = [x for x in node.inputs if x]
        if node.op in LEAVES or not all(x.node.op in LEAVES or x.node in folded for x in inputs):
            continue
        size = byte_size(node.outputs)
        if any(x in tied and size > x.byte_size / 8 for x in inputs) or _fails(node) or _widens_weight(node):
            continue
        if size > max(byte_size(inputs), _GROWTH_ALLOWED):
            if node.op in ("Expand", "Tile") or size > spare:
                continue
            spare -= size
        folded.add(node)
    return folded


def _widens_weight(node: Node) -> bool:
    """A matrix of int8 or of 16-bit floats is stored as the model has it, and cast by the runtime."""
    if node.op != "Cast":
        return False
    x, y = node.needs()[0], node.outputs[0]
    narrow = x.dtype is not DType.bool and x.dtype.numpy.itemsize <= 2
    return narrow and x.rank > 1 and y.byte_size > x.byte_size


def _fails(node: Node) -> bool:
    """An index may be out of range in a branch that is never taken."""
    if node.scope.depth and node.op in INDEXED:
        try:
            evaluate(node.outputs[0])
        except IndexError:
            return True
    return False
