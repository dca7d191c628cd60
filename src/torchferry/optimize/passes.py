"""How many passes a graph gets."""

from __future__ import annotations

from torchferry.graph import Graph
from torchferry.optimize.control_flow import COPIERS
from torchferry.optimize.engine import Replacements, Rewriter
from torchferry.optimize.patterns import RULES
from torchferry.optimize.projections import merged_projections

_MOST_PASSES = 8


def optimize(graph: Graph, *, fold_weights: bool = True) -> Graph:
    """Apply the rules. Another pass follows only if this one has left something for it."""
    replacements: Replacements = {}
    for _ in range(_MOST_PASSES):
        g = Rewriter(RULES, fold_weights=fold_weights, replacements=replacements)
        graph = g.rebuild(graph)
        unsettled = g.recount(graph) or any(node.op in COPIERS for node in graph.nodes)
        replacements = merged_projections(g, graph)
        if not replacements and not (g.rewrites and unsettled):
            break
    return graph
