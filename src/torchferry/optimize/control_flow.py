"""Copy an If or a Loop without the parts that do nothing. With no rules, they are copied whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torchferry.graph import Graph, Node, Value
from torchferry.graph.ir import Scope

if TYPE_CHECKING:
    from torchferry.optimize.engine import Rewriter

Copies = dict[Value, Value]


def _giving(graph: Graph, outputs: Sequence[Value], holder: Node) -> Graph:
    """The part of a subgraph that computes `outputs`."""
    return Graph(graph.inputs, outputs, Scope(holder.scope.depth + 1))


def _copy_if(g: Rewriter, node: Node) -> Copies:
    condition = g.copies[node.needs()[0]]
    places = [i for i, y in enumerate(node.outputs) if g.users_before[y] or not g.rules]
    branches = {name: _giving(graph, [graph.outputs[i] for i in places], node) for name, graph in node.attrs.items()}
    wanted = [node.outputs[i] for i in places]
    if g.rules and (truth := g.contents(condition)) is not None:
        g.rewrites += 1
        taken = g.inline(branches["then_branch" if truth.item() else "else_branch"])
        return {old: g.stand_in(old, new) for old, new in zip(wanted, taken, strict=True)}
    g.rewrites += len(places) < len(node.outputs)
    attrs = {name: g.subgraph(functools.partial(g.inline, graph)) for name, graph in branches.items()}
    copies = dict(zip(wanted, g.add("If", (condition,), attrs, wanted), strict=True))
    for old, a, b in zip(wanted, *(graph.outputs for graph in attrs.values()), strict=True):
        if a is b and g.rules:
            g.rewrites += 1
            copies[old] = g.stand_in(old, a)
    return copies


def _live_places(g: Rewriter, node: Node, body: Graph) -> list[int]:
    """The results that are used, and the state that they or the condition depend on."""
    state = {value: place for place, value in enumerate(body.inputs[2:])}
    live = {place for place, y in enumerate(node.outputs) if g.users_before[y] or not g.rules}
    pending = [body.outputs[0], *(body.outputs[1 + place] for place in live)]
    seen: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in seen and value.node.scope.depth > node.scope.depth:
            seen.add(value)
            pending += value.node.needs()
            if value in state:
                live.add(state[value])
                pending.append(body.outputs[1 + state[value]])
    return sorted(live)


def _copy_loop(g: Rewriter, node: Node) -> Copies:
    body: Graph = node.attrs["body"]
    limit, proceed = (x and g.copies[x] for x in node.inputs[:2])
    first = [g.copies[x] for x in node.inputs[2:] if x]
    live = _live_places(g, node, body)
    unchanged = [i for i in live if g.rules and i < len(first) and body.outputs[1 + i] is body.inputs[2 + i]]
    kept = [i for i in live if i not in unchanged]
    state = [i for i in kept if i < len(first)]
    copies = {node.outputs[i]: g.stand_in(node.outputs[i], first[i]) for i in unchanged}
    g.rewrites += len(kept) < len(node.outputs)
    if not kept:
        return copies
    part = _giving(body, [body.outputs[0], *(body.outputs[1 + i] for i in kept)], node)
    spare = [g.tensor(0)] if g.loops_need_state and not state else []

    def step(index: Value, go: Value, *carried: Value) -> list[Value]:
        inputs = {i: g.stand_in(body.inputs[2 + i], first[i]) for i in unchanged}
        inputs.update(zip(state, carried, strict=False))
        # State that is dropped is never read, so any value may stand for it.
        again, *results = g.inline(part, index, go, *(inputs.get(i, index) for i in range(len(first))))
        return [again, *carried[: len(spare)], *results]

    graph = g.subgraph(step, *body.inputs[:2], *spare, *(body.inputs[2 + i] for i in state))
    wanted = [node.outputs[i] for i in kept]
    results = g.add("Loop", (limit, proceed, *spare, *(first[i] for i in state)), {"body": graph}, [*spare, *wanted])
    return copies | dict(zip(wanted, results[len(spare) :], strict=True))


COPIERS: dict[str, Callable[[Rewriter, Node], Copies]] = {"If": _copy_if, "Loop": _copy_loop}
