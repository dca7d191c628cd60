"""The rewrite engine: copy a graph through a builder that applies rules to each node it emits.

A node's inputs are rewritten before it is, and what a rule emits is rewritten in turn, so one
pass takes linear time and leaves little. Nodes that nothing uses are never copied.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Graph, Node, Value, dims
from torchferry.graph.ir import Scope, Type
from torchferry.optimize import control_flow
from torchferry.optimize.patterns import Rule

Replacements: TypeAlias = Mapping[Node, Callable[["Rewriter"], Value]]
_LONGEST_WALK = 32  # Nodes. A search up from one value stops here, which keeps a pass linear.


def count_users(graph: Graph) -> Counter[Value]:
    """Reading a size from a value counts as a use."""
    used = list(graph.outputs)
    for node in graph.walk():
        used += filter(None, node.inputs)
        subgraphs = node.subgraphs()
        used += [x for subgraph in subgraphs for x in subgraph.outputs] if subgraphs else node.implicit
    return Counter(used)


class Rewriter(Builder):
    loops_need_state = False

    def __init__(
        self,
        rules: Mapping[str, Sequence[Rule]],
        *,
        fold_weights: bool = True,
        replacements: Replacements | None = None,
    ) -> None:
        super().__init__()
        self.rules, self.fold_weights, self._replacements = rules, fold_weights, replacements or {}
        self.rewrites = 0
        self.copies: dict[Value, Value] = {}
        self._found_shared: set[Value] = set()
        self.users_before: Counter[Value] = Counter()
        self._users: Counter[Value] = Counter()
        self._sizes: dict[dims.Symbol, dims.Dim] = {}

    def has_one_user(self, value: Value) -> bool:
        """Whether replacing its user frees the value. Fit for judging profit, not correctness."""
        if self._users[value] > 1:
            self._found_shared.add(value)
            return False
        # Work from outside a loop must not be drawn into it.
        return value.static or value.node.scope is self.scope

    def recount(self, graph: Graph) -> bool:
        """Count users in the finished graph. Returns whether a value whose users held a rule back has lost them."""
        self._users = count_users(graph)
        return any(self._users[value] == 1 for value in self._found_shared)

    def owns(self, weight: Value) -> bool:
        """Whether a changed copy of this weight would be stored in its place, and not beside it."""
        if weight.known is not None or not self.foldable(weight):
            return False
        for _ in range(_LONGEST_WALK):
            if not self.has_one_user(weight):
                return False
            sources = weight.node.needs()
            if not sources or weight.node.op == "Split":
                return weight.known is None
            weight = max(sources, key=lambda x: x.byte_size)
        return False

    def rebuild(self, graph: Graph) -> Graph:
        self.users_before = count_users(graph)
        inputs = [self.input(x.dtype, x.shape, x.node.attrs["name"]) for x in graph.inputs]
        return Graph(inputs, self.inline(graph, *inputs), self.scope)

    def inline(self, graph: Graph, *inputs: Value) -> list[Value]:
        """Copy a graph's nodes into the current scope, and return its outputs."""
        self._map(graph.inputs, inputs)
        origin = self.origin
        # A replacement may need weights that came later.
        for node in sorted(graph.nodes, key=lambda n: not n.outputs[0].static) if self._replacements else graph.nodes:
            self.origin = node.origin
            if node in self._replacements:
                self._map(node.outputs, [self._replacements[node](self)])
            elif node.op in control_flow.COPIERS:
                copies = control_flow.COPIERS[node.op](self, node)
                self._map(list(copies), list(copies.values()))
            else:
                self._map(node.outputs, self._copy(node))
        self.origin = origin
        return [self.copies[value] for value in graph.outputs]

    def stand_in(self, old: Value, new: Value) -> Value:
        """Let later nodes use the sizes of `new` for those that only `old` could tell."""
        if old.shape == new.shape:
            return new
        for before, after in zip(old.shape, new.shape, strict=True):
            if self.rules and (form := dims.linear(self._settled(before))):
                symbol, scale, offset = form
                source = self.sources.get(symbol)
                unread = source is None or (source.value is new and source.axis is not None)
                if unread and symbol not in dims.symbols_of(*new.shape) and self.visible(after) is not None:
                    self.learn(self._sizes, symbol, (after - offset) // scale)
        self._learn_sizes(new, [self._settled(size) for size in old.shape])
        return new

    def _settled(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self._settled, item))
        replaced = isinstance(item, dims.Expr) and not item.symbols.isdisjoint(self._sizes)
        return dims.substitute(item, self._sizes) if replaced else item

    def _node(
        self, op: str, inputs: tuple[Value | None, ...], attrs: dict[str, Any], types: Sequence[Any], scope: Scope
    ) -> Node:
        if self._sizes:
            attrs = {name: self._settled(attr) for name, attr in attrs.items()}
            types = [Type(t.dtype, self._settled(tuple(t.shape))) for t in types]
        return super()._node(op, inputs, attrs, types, scope)

    def _map(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new, strict=True):
            self.copies[before] = after
            self._users[after] += self.users_before[before]

    def _copy(self, node: Node) -> Sequence[Value]:
        first = node.outputs[0]
        if first.known is not None:
            return [self.constant(first.known)]
        if node.op == "Weight":
            return [self.weight(node.attrs["weight"], first.dtype, first.shape)]
        inputs = tuple([value and self.copies[value] for value in node.inputs])
        results = self.add(node.op, inputs, node.attrs, node.outputs)
        return list(map(self.stand_in, node.outputs, results))

    def finish(self, node: Node) -> tuple[Value, ...]:
        if rules := self.rules.get(node.op):
            present = {x.node.op for x in node.inputs if x}
            for rule in rules:
                if rule.feeders <= present and (replacement := self._apply(rule, node)):
                    return self.replace(node, replacement)
        return self.keep(node)

    def _apply(self, rule: Rule, node: Node) -> Sequence[Value]:
        for bindings in rule.pattern.match(self, node, {}):
            try:
                result = rule.replace(self, **bindings)
            except Unsupported:  # It needs a size that cannot be read here.
                continue
            values = (result,) if isinstance(result, Value) else result
            if values and (values[0].static or not self.foldable(node.outputs[0])):
                return values
        return ()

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
