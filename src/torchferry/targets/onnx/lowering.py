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
    waiting = {node.origin for node in stuck if node.op != "Missing"}
    enough: dict[Origin, int] = {}
    # An older opset helps where ONNX Runtime has no kernel yet for an operator's newest version.
    for other in [*range(opset + 1, OPSETS.stop), *reversed(range(OPSETS.start, opset))]:
        if waiting:
            solved = waiting - {node.origin for node in attempt(other)[2]}
            enough |= dict.fromkeys(solved, other)
            waiting -= solved
    raise ExportError([_blocker(node, opset, enough.get(node.origin)) for node in stuck], opset)


def _blocker(node: Node, opset: int, enough: int | None) -> Blocker:
    problem: Unsupported = node.spelling
    if enough is None:
        return Blocker(problem.cause, problem.remedy or "No opset has it: rewrite this line.", node.origin)
    remedy = f"It needs opset {enough}. Pass opset_version={enough}."
    return Blocker(problem.cause, remedy, node.origin, enough if enough > opset else 0)
