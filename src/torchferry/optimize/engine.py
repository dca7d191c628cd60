"""The rewrite engine: copy a graph through a builder that applies rules to each node it emits.

A node's inputs are rewritten before it is, and what a rule emits is rewritten in turn, so one
pass takes linear time and leaves little. Nodes that nothing uses are never copied.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from torchferry.graph import Builder, Graph, Node, Value
from torchferry.optimize.patterns import RULES, Rule

_MOST_PASSES = 8


class Rewriter(Builder):
    def __init__(self, rules: Mapping[str, Sequence[Rule]], *, fold_weights: bool = True) -> None:
        super().__init__()
        self.rules, self.fold_weights = rules, fold_weights
        self.rewrites = 0
        self.copies: dict[Value, Value] = {}
        self._users_before: Counter[Value] = Counter()
        self._users: Counter[Value] = Counter()

    def has_one_user(self, value: Value) -> bool:
        """Whether replacing its user frees the value. Fit for judging profit, not correctness."""
        return self._users[value] <= 1

    def foldable(self, *values: Value | None) -> bool:
        """Whether arithmetic on these values will be done when the file is written."""
        return self.fold_weights and all(value is None or value.static for value in values)

    def rebuild(self, graph: Graph) -> Graph:
        self._users_before.update(graph.outputs)
        for node in graph.walk():
            self._users_before.update(filter(None, node.inputs))
            for subgraph in node.subgraphs():
                self._users_before.update(subgraph.outputs)
        inputs = [self.input(x.dtype, x.shape, x.node.attrs["name"]) for x in graph.inputs]
        return Graph(inputs, self.inline(graph, *inputs), self.scope)

    def inline(self, graph: Graph, *inputs: Value) -> list[Value]:
        """Copy a graph's nodes into the current scope, and return its outputs."""
        self._map(graph.inputs, inputs)
        origin = self.origin
        for node in graph.nodes:
            self.origin = node.origin
            self._map(node.outputs, self._copy(node))
        self.origin = origin
        return [self.copies[value] for value in graph.outputs]

    def _map(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new, strict=True):
            self.copies[before] = after
            self._users[after] += self._users_before[before]

    def _copy(self, node: Node) -> Sequence[Value]:
        first = node.outputs[0]
        if first.known is not None:
            return [self.constant(first.known)]
        if node.op == "Weight":
            return [self.weight(node.attrs["weight"], first.dtype, first.shape)]
        attrs = node.attrs
        if node.op in ("If", "Loop"):
            attrs = {name: self._copy_subgraph(graph) for name, graph in attrs.items()}
        inputs = tuple([value and self.copies[value] for value in node.inputs])
        return self.add(node.op, inputs, attrs, node.outputs)

    def _copy_subgraph(self, graph: Graph) -> Graph:
        return self.subgraph(lambda *inputs: self.inline(graph, *inputs), *graph.inputs)

    def finish(self, node: Node) -> tuple[Value, ...]:
        for pattern, replace in self.rules.get(node.op, ()):
            for bindings in pattern.match(self, node, {}):
                if (replacement := replace(self, **bindings)) is not None:
                    return self.replace(node, replacement)
        return self.keep(node)

    def keep(self, node: Node) -> tuple[Value, ...]:
        """Finish a node that no rule replaces."""
        return super().finish(node)

    def replace(self, node: Node, replacement: Value | Sequence[Value]) -> tuple[Value, ...]:
        """Check a replacement, and hand it what was known of the node's sizes."""
        values = (replacement,) if isinstance(replacement, Value) else tuple(replacement)
        self.rewrites += 1
        for old, new in zip(node.outputs, values, strict=False):
            pairs = list(zip(old.shape, new.shape, strict=False))
            clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            if clash or (old.dtype, old.rank) != (new.dtype, new.rank):
                raise TypeError(f"{node.op} of type {old} was replaced by a value of type {new}")
            if new.shape != old.shape and new.node.serial > node.serial:
                self.shaped(new, [b if isinstance(b, int) else a for a, b in pairs])
        return values[: len(node.outputs)]


def optimize(graph: Graph, *, fold_weights: bool = True) -> Graph:
    """Apply the rules until none fires. Later passes see the users that earlier ones removed."""
    for _ in range(_MOST_PASSES):
        rewriter = Rewriter(RULES, fold_weights=fold_weights)
        graph = rewriter.rebuild(graph)
        if not rewriter.rewrites:
            break
    return graph
