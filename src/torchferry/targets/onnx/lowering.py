"""Lower a graph to one opset, or say what stands in the way."""

from __future__ import annotations

from torchferry.errors import Blocker, ExportError, Origin, Unsupported
from torchferry.graph import Graph, Node
from torchferry.optimize import LOWERING_RULES, folded_nodes
from torchferry.targets.onnx import expansions  # noqa: F401  (fills the table)
from torchferry.targets.onnx.lowerer import Lowerer
from torchferry.targets.onnx.schemas import OPSETS


def lower(graph: Graph, opset: int, *, optimize: bool, fold_weights: bool) -> tuple[Graph, set[Node]]:
    """Return the lowered graph and those of its nodes that are folded, or raise ExportError."""

    def attempt(opset: int) -> tuple[Graph, set[Node], list[Node]]:
        lowered = Lowerer(opset, LOWERING_RULES if optimize else {}, fold_weights=fold_weights).rebuild(graph)
        folded = folded_nodes(lowered) if fold_weights else set()
        stuck = [n for n in lowered.walk() if isinstance(n.spelling, Unsupported) and n not in folded]
        return lowered, folded, stuck

    lowered, folded, stuck = attempt(opset)
    if not stuck:
        return lowered, folded
    waiting = {node.origin for node in stuck}
    lowest: dict[Origin, int] = {}
    for newer in range(opset + 1, OPSETS[-1] + 1):
        if waiting:
            solved = waiting - {node.origin for node in attempt(newer)[2]}
            lowest |= dict.fromkeys(solved, newer)
            waiting -= solved
    blockers = []
    for node in stuck:
        enough = lowest.get(node.origin)
        remedy = f"It needs opset {enough}. Pass opset_version={enough}." if enough else node.spelling.remedy
        blockers.append(Blocker(node.spelling.cause, remedy or "No opset has it: rewrite this line.", node.origin))
    raise ExportError(blockers, opset)
