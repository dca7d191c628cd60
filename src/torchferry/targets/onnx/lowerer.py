"""The builder that emits only what one opset has, and the table of expansions that it uses."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torchferry.errors import Unsupported
from torchferry.graph import DType, Graph, Node, Value
from torchferry.graph.builder import Source
from torchferry.graph.ir import serials
from torchferry.graph.polynomial import Atom
from torchferry.optimize import Rewriter
from torchferry.optimize.patterns import Rule
from torchferry.targets.onnx.kernel_gaps import widened
from torchferry.targets.onnx.schemas import schema_of
from torchferry.targets.onnx.spelling import spell

F = TypeVar("F", bound=Callable[..., Any])
EXPANSIONS: defaultdict[str, list[tuple[float, Callable[..., Any]]]] = defaultdict(list)


def expands(*ops: str, below: float = math.inf) -> Callable[[F], F]:
    """Register another way to compute an operator, for opsets under `below`.

    The function gets the builder, then the node's inputs and attributes; `g.node` is the node.
    It returns the results, or None to keep the node, or raises Unsupported.
    """

    def register(expansion: F) -> F:
        for op in ops:
            EXPANSIONS[op].append((below, expansion))
        return expansion

    return register


def emulates(*ops: str) -> Callable[[F], F]:
    """Register an expansion that is used only where the opset lacks the operator, or ONNX Runtime a kernel for it."""

    def register(expansion: F) -> F:
        def unless_it_runs(g: Lowerer, *inputs: Value | None, **attrs: Any) -> Any:
            return None if g.has_kernel else expansion(g, *inputs, **attrs)

        expands(*ops)(unless_it_runs)
        return expansion

    return register


class Lowerer(Rewriter):
    """Every node that it keeps has a `spelling`: a Spelling, or the Unsupported that says why not."""

    node: Node

    def __init__(self, opset: int, rules: Mapping[str, Sequence[Rule]], *, fold_weights: bool) -> None:
        super().__init__(rules, fold_weights=fold_weights)
        self.opset = opset
        self.loops_need_state = opset < 11
        self.atoms: dict[Atom, Value] = {}  # The parts of sizes that have been computed.

    def runs(self, op: str, dtype: DType) -> bool:
        """Whether this opset has the operator, and ONNX Runtime a kernel for that first input."""
        schema = schema_of(op, self.opset)
        return schema is not None and dtype in schema.types[next(iter(schema.inputs.values()))]

    @property
    def has_kernel(self) -> bool:
        """Whether the node that is being expanded runs, at worst between casts to float32."""
        return self.runs(self.node.op, self.node.needs()[0].dtype.wide)

    def rebuild(self, graph: Graph) -> Graph:
        """An output that no node computes is written with an Identity, so the opset must have one for it."""
        lowered = super().rebuild(graph)
        outputs = [y if self.runs("Identity", y.dtype) else self.Identity(y) for y in lowered.outputs]
        return lowered if tuple(outputs) == lowered.outputs else Graph(lowered.inputs, outputs, self.scope)

    def keep(self, node: Node) -> tuple[Value, ...]:
        if node.op == "AsSize":
            symbol, value = node.attrs["symbol"], node.needs()[0]
            self.learn(self.sources, symbol, Source(value, None, symbol.expr))
            return (value,)
        if node.op == "Missing":
            node.spelling = node.attrs["problem"]
            return node.outputs
        try:
            if (replacement := self._expanded(node) or widened(self, node)) is not None:
                return self.replace(node, replacement)
            node.spelling = spell(self, node)
        except Unsupported as problem:  # No error yet: the node may turn out to be unused.
            node.spelling = problem
        else:
            fed = [x for x, own in itertools.zip_longest(node.spelling.inputs, node.inputs) if x and x is not own]
            node.implicit = (*fed, *(x for graph in node.subgraphs() for x in graph.captured))
            node.serial = next(serials)
        return node.outputs

    def _expanded(self, node: Node) -> Value | Sequence[Value] | None:
        outer = self.__dict__.get("node", node)
        try:
            for below, expansion in EXPANSIONS.get(node.op, ()):
                self.node = node
                if self.opset < below and (result := expansion(self, *node.inputs, **node.attrs)):
                    return result
            return None
        finally:
            self.node = outer
