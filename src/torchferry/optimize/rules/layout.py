"""Chains of reshapes and transposes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torchferry.graph import Node, Shape, Value
from torchferry.graph.reshaping import added_axes, axis_groups, constant_target
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import RESHAPES, inputs_of
from torchferry.optimize.patterns import Pattern, op, rule
from torchferry.optimize.rules.broadcasting import BROADCASTING, ELEMENTWISE

Perm = tuple[int, ...]
_DEEPEST_REGION = 8


def _keeps_order(x: Value, perm: Perm) -> bool:
    """Whether a transpose moves only axes of 1, and so no element."""
    long_axes = [axis for axis in perm if x.shape[axis] != 1]
    return long_axes == sorted(long_axes)


def _is_reshape(y: Value) -> bool:
    node = y.node
    return node.op in RESHAPES or (node.op == "Transpose" and _keeps_order(inputs_of(y)[0], node.attrs["perm"]))


def _reads_sizes(y: Value) -> bool:
    return y.node.op == "Reshape" and constant_target(inputs_of(y)[0], y.shape) is None


def _by_unit_axes(x: Value, shape: Shape) -> Value | None:
    if (axes := added_axes(x.shape, shape)) is not None:
        return x.unsqueeze(*axes)
    return None if (axes := added_axes(shape, x.shape)) is None else x.squeeze(*axes)


@rule(op.Transpose(op.Transpose("x", perm="inner"), perm="outer"), lowering=True)
def merge_transposes(g: Rewriter, x: Value, inner: Perm, outer: Perm) -> Value:
    return x.permute(*(inner[axis] for axis in outer))


@rule(
    *(op.Reshape(Pattern(name, "x", node="inner"), node="outer") for name in RESHAPES),
    *(Pattern(a, Pattern(b, "x", node="inner"), node="outer") for a in RESHAPES[1:] for b in RESHAPES[1:]),
    lowering=True,
)
def merge_reshapes(g: Rewriter, x: Value, inner: Node, outer: Node) -> Value | None:
    """Two constant targets are better than one that is put together at run time."""
    shape = outer.outputs[0].shape
    if outer.op == "Reshape" and constant_target(x, shape) is not None:
        return x.reshape(*shape)
    if squeezed := _by_unit_axes(x, shape):
        return squeezed
    return x.reshape(*shape) if _reads_sizes(outer.outputs[0]) or _reads_sizes(inner.outputs[0]) else None


@rule(
    *(
        Pattern(a, Pattern(b, "x", node="inner"), node="outer")
        for a in (*RESHAPES, "Transpose")
        for b in (*RESHAPES, "Transpose")
    )
)
def merge_unit_moves(g: Rewriter, x: Value, inner: Node, outer: Node) -> Value | None:
    (between,), (y,) = inner.outputs, outer.outputs
    if not _is_reshape(between) or not _is_reshape(y):
        return None
    if squeezed := _by_unit_axes(x, y.shape):
        return squeezed
    no_worse = _reads_sizes(y) or (_reads_sizes(between) and g.has_one_user(between))
    return x.reshape(*y.shape) if no_worse or constant_target(x, y.shape) is not None else None


@rule(op.Reshape("x", shape="shape"))
def reshape_by_unit_axes(g: Rewriter, x: Value, shape: Shape) -> Value | None:
    return _by_unit_axes(x, shape) if constant_target(x, shape) is None else None


def _in_a_row(axes: Sequence[int]) -> bool:
    return all(b == a + 1 for a, b in itertools.pairwise(axes))


@rule(
    *(
        op.Transpose(Pattern(name, op.Transpose("x", perm="inner", sole=True), node="node", sole=True), perm="outer")
        for name in RESHAPES
    )
)
def merge_transposes_around_reshape(g: Rewriter, x: Value, inner: Perm, node: Node, outer: Perm) -> Value | None:
    """One transpose can cross the reshape if it keeps together each run of axes that the reshape mixes."""
    (between,) = node.outputs
    groups = axis_groups(inputs_of(between)[0].shape, between.shape)
    if groups is None:
        return None
    sources = [([inner[i] for i in before], list(after)) for before, after in groups]
    if all(_in_a_row(axes) for axes, _ in sources):
        order = [axis for _, after in sorted(sources) for axis in after]
        return _reshaped(x, tuple(between.shape[axis] for axis in order)).permute(*map(order.index, outer))
    targets = [([outer.index(axis) for axis in after], axes) for axes, after in sources]
    if all(_in_a_row(places) for places, _ in targets):
        moved = x.permute(*(axis for _, axes in sorted(targets) for axis in axes))
        return _reshaped(moved, tuple(between.shape[axis] for axis in outer))
    return None


def _reshaped(x: Value, shape: Shape) -> Value:
    return _by_unit_axes(x, shape) or x.reshape(*shape)


@rule(
    *(
        Pattern(name, op.Transpose("a", perm="perm", sole=True), op.Transpose("b", perm="perm", sole=True), node="node")
        for name in BROADCASTING
        if name != "Where"
    )
)
def share_transpose(g: Rewriter, node: Node, a: Value, b: Value, perm: Perm) -> Value:
    return g.emit(node.op, a, b, **node.attrs).permute(*perm)


@rule(op.Transpose("x", perm="perm"))
def transpose_through_elementwise(g: Rewriter, x: Value, perm: Perm) -> Value | None:
    if x.node.op not in ELEMENTWISE or x.static:
        return None
    added, build = _transposed(g, x, perm, _DEEPEST_REGION)
    return build() if added < 1 else None


def _transposed(g: Rewriter, x: Value, perm: Perm, depth: int) -> tuple[int, Callable[[], Value]]:
    """How many more nodes the graph has once `x` is transposed in the best way, and that way."""

    def directly() -> Value:
        return x.unsqueeze(*range(len(perm) - x.rank)).permute(*perm)

    if x.numel == 1 and x.rank < len(perm):
        return 0, lambda: x
    if g.foldable(x) and (x.known is not None or g.owns(x)):
        return 0, directly
    if x.rank < len(perm):
        return 2, directly
    if x.node.op == "Transpose":
        cancels = all(x.node.attrs["perm"][axis] == place for place, axis in enumerate(perm))
        return 1 - cancels - g.has_one_user(x), directly
    if depth and x.node.op in ELEMENTWISE and g.has_one_user(x):
        costs, builds = zip(*(_transposed(g, value, perm, depth - 1) for value in inputs_of(x)), strict=True)
        if sum(costs) < 1:
            return sum(costs), lambda: g.emit(x.node.op, *(build() for build in builds), **x.node.attrs)
    return 1, directly
