"""Which computations on weights are done once, while the file is written."""

from __future__ import annotations

from collections.abc import Iterable

from torchferry.graph import Graph, Node, Value
from torchferry.graph.builder import LEAVES, SMALL

_GROWTH_ALLOWED = 256 * 1024  # Bytes. A larger result than this must not outgrow its inputs.


def byte_size(values: Iterable[Value]) -> int:
    return sum(value.byte_size for value in values)


def folded_nodes(graph: Graph) -> set[Node]:
    """The nodes whose results are stored in place of the node."""
    nodes = [node for node in graph.walk() if node.op not in LEAVES]
    stored_anyway = {x for node in nodes if not node.outputs[0].static for x in node.inputs}
    folded: set[Node] = set()
    for node in nodes:
        inputs = [x for x in node.inputs if x]
        if not node.outputs[0].static or not all(x.node.op in LEAVES or x.node in folded for x in inputs):
            continue
        size = byte_size(node.outputs)
        # A tied weight is stored once: its transpose, say, is left to the runtime.
        tied = [x for x in inputs if x in stored_anyway and _is_large_weight(x)]
        if size <= max(byte_size(inputs), _GROWTH_ALLOWED) and not (tied and size >= byte_size(tied)):
            folded.add(node)
    return folded


def _is_large_weight(value: Value) -> bool:
    return value.known is None and (value.rank > 1 or value.byte_size > SMALL)
