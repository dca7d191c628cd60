"""One product for the queries, keys and values of an attention that has a cache.

A step of one token pays more for each node than for its arithmetic. This is no rule, because it
replaces three values at once, and the first of them is copied before the attention is reached.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from torchferry.graph import Graph, Node, Value
from torchferry.optimize.engine import Replacements, Rewriter
from torchferry.optimize.facts import fits, inputs_of
from torchferry.optimize.patterns import op

_PRODUCTS = (op.MatMul("x", "w", sole=True), op.Add(op.MatMul("x", "w", sole=True), "bias", sole=True))
_HEADS = [op.Transpose(op.Reshape(product, sole=True), perm=(0, 2, 1, 3)) for product in _PRODUCTS]
_HEADS_OF_ONE_ROW = [op.Reshape(product) for product in _PRODUCTS]


class _Projection(NamedTuple):
    y: Value  # (batch, heads, rows, width)
    tables: tuple[Value, ...]  # The cosines and sines, if it is rotated.
    x: Value
    w: Value
    bias: Value | None = None


def _projection(g: Rewriter, y: Value) -> _Projection | None:
    heads, *tables = inputs_of(y) if y.node.op == "Rotate" else [y]
    if y.rank != 4 or (tables and not g.has_one_user(heads)):
        return None
    batch, _, rows, width = y.shape
    for pattern in _HEADS + _HEADS_OF_ONE_ROW * (rows == 1):
        for bound in pattern.match(g, heads.node, {}) if pattern.op == heads.node.op else ():
            found = _Projection(y, tuple(tables), **bound)
            plain = found.x.shape[:-1] == (batch, rows) and found.w.rank == 2 and isinstance(width, int) and width
            bias_fits = not found.bias or (found.bias.static and found.bias.shape == found.w.shape[1:])
            if plain and bias_fits and g.owns(found.w) and all(fits(t, (batch, 1, rows, width)) for t in tables):
                return found
    return None


def _group(g: Rewriter, attention: Node) -> list[_Projection]:
    queries, keys, values = attention.needs()[:3]
    if not all(x.node.op == "Concat" for x in (keys, values)):
        return []
    q, k, v = (_projection(g, y) for y in (queries, inputs_of(keys)[-1], inputs_of(values)[-1]))
    if not (q and k and v) or len({(p.x, p.y.shape[3]) for p in (q, k, v)}) > 1:
        return []
    return [q, k, v] if q.tables == k.tables and not v.tables else []


def _part(group: list[_Projection], place: int, g: Rewriter) -> Value:
    """The builder shares equal nodes, so the three parts have one product and one rotation."""
    first = group[0]
    y = g.copies[first.x] @ g.Concat(*(g.copies[p.w] for p in group), axis=1)
    if any(p.bias for p in group):  # Adding -0.0 changes nothing.
        y += g.Concat(*(g.copies[p.bias] if p.bias else g.full(p.w.shape[1:], -0.0, y.dtype) for p in group), axis=0)
    counts = [p.y.shape[1] for p in group]
    heads = y.reshape(*y.shape[:2], sum(counts), first.y.shape[3]).swap(1, 2)
    if not first.tables:
        return g.Split(heads, axis=1, split=counts, outputs=3)[place]
    turning, values = g.Split(heads, axis=1, split=[sum(counts[:2]), counts[2]], outputs=2)
    if place == 2:
        return values
    turned = g.Rotate(turning, *map(g.copies.get, first.tables))
    return g.Split(turned, axis=1, split=counts[:2], outputs=2)[place]


def merged_projections(g: Rewriter, graph: Graph) -> Replacements:
    """What the next pass is to put in place of the projections of a graph that `g` has built."""
    groups = (_group(g, node) for node in graph.nodes if node.op == "ScaledAttention")
    return {p.y.node: functools.partial(_part, group, place) for group in groups for place, p in enumerate(group)}
