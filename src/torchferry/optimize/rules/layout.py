"""Chains of reshapes and transposes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torchferry.graph import Node, Shape, Value
from torchferry.graph.ranges import RESHAPES
from torchferry.graph.reshaping import added_axes, axis_groups, constant_target
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import inputs_of
from torchferry.optimize.patterns import Pattern, op, rule
from torchferry.optimize.rules.broadcasting import BROADCASTING, ELEMENTWISE

Perm = tuple[int, ...]
_DEEPEST_REGION = 8
_MOST_PARTS = 3  # Queries, keys and values. Each part gets a transpose of its own.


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


def _runs(g: Rewriter, y: Value) -> tuple[Value, list[tuple[list[int], list[int]]]]:
    """For a reshape of a transpose of `x`: `x`, and each run of its axes beside the axes of `y` that it becomes."""
    if y.node.op not in RESHAPES or (moved := inputs_of(y)[0]).node.op != "Transpose" or not g.has_one_user(moved):
        return y, []
    perm, groups = moved.node.attrs["perm"], axis_groups(moved.shape, y.shape)
    return inputs_of(moved)[0], [([perm[i] for i in old], list(new)) for old, new in groups or ()]


def _reshape_first(g: Rewriter, y: Value) -> tuple[Value, Shape, list[int]] | None:
    """A reshape of a transpose the other way round, if the transpose keeps each run of axes together."""
    x, runs = _runs(g, y)
    if not runs or not all(_in_a_row(old) for old, _ in runs):
        return None
    order = [axis for _, new in sorted(runs) for axis in new]
    return x, tuple(y.shape[axis] for axis in order), [order.index(axis) for axis in range(y.rank)]


def _with_one_transpose(g: Rewriter, y: Value, perm: Perm) -> Callable[[], Value] | None:
    """A transpose of a reshape of a transpose, where one of the transposes can cross the reshape."""
    if swapped := _reshape_first(g, y):
        x, shape, back = swapped
        return lambda: _reshaped(x, shape).permute(*(back[axis] for axis in perm))
    x, runs = _runs(g, y)
    places = sorted(([perm.index(axis) for axis in new], old) for old, new in runs)
    if not runs or not all(_in_a_row(new) for new, _ in places):
        return None
    return lambda: _reshaped(x.permute(*(axis for _, old in places for axis in old)), tuple(y.shape[i] for i in perm))


@rule(*(Pattern(a, op.Transpose(Pattern(b, "x", sole=True)), node="node") for a in RESHAPES for b in RESHAPES))
def merge_reshapes_around_transpose(g: Rewriter, node: Node, x: Value) -> Value | None:
    if (swapped := _reshape_first(g, node.outputs[0])) is None:
        return None
    _, shape, back = swapped
    is_free = _by_unit_axes(x, shape) or constant_target(x, shape) is not None
    return _reshaped(x, shape).permute(*back) if is_free else None


@rule(op.Gather(op.Transpose("x", perm="perm"), "index", axis="axis"))
def select_before_transpose(g: Rewriter, x: Value, index: Value, perm: Perm, axis: int) -> Value | None:
    """A transpose that only brings the selected axis forward."""
    others = [*perm[:axis], *perm[axis + 1 :]]
    return g.Gather(x, index, axis=perm[axis]) if index.rank == 0 and others == sorted(others) else None


@rule(op.Squeeze("part", axes="axes"))
def unbind_before_transpose(g: Rewriter, part: Value, axes: tuple[int, ...]) -> Value | None:
    """A runtime copies element by element when the last axis moves, unless only one axis does."""
    split = part.node
    if split.op != "Split" or axes != (split.attrs["axis"],) or set(split.attrs["split"]) != {1}:
        return None
    (moved,) = split.needs()
    if moved.node.op != "Transpose" or moved.static or not g.has_one_user(moved):
        return None
    perm, last = moved.node.attrs["perm"], moved.rank - 1
    axis = perm[axes[0]]
    if last in (perm[last], axis) or len(split.outputs) > _MOST_PARTS:
        return None
    parts = g.Split(inputs_of(moved)[0], axis=axis, split=split.attrs["split"], outputs=len(split.outputs))
    return parts[split.outputs.index(part)].squeeze(axis).permute(*(a - (a > axis) for a in perm if a != axis))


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
def transpose_earlier(g: Rewriter, x: Value, perm: Perm) -> Value | None:
    """Move a transpose up through the operators that do not mind it, if it meets another there."""
    if x.static or x.node.op == "Transpose":
        return None
    added, build = _transposed(g, x, perm, _DEEPEST_REGION)
    return build() if added < 1 else None


def _transposed(g: Rewriter, x: Value, perm: Perm, depth: int) -> tuple[int, Callable[[], Value]]:
    """How many more nodes the graph has once `x` is transposed in the best way, and that way."""

    def directly() -> Value:
        return x.unsqueeze(*range(len(perm) - x.rank)).permute(*perm)

    if x.rank < len(perm) and set(x.shape) <= {1}:
        return 0, lambda: x
    if g.foldable(x) and (x.known is not None or g.owns(x)):
        return 0, directly
    if x.rank < len(perm):
        return 2, directly
    if x.node.op == "Transpose":
        cancels = all(x.node.attrs["perm"][axis] == place for place, axis in enumerate(perm))
        return 1 - cancels - g.has_one_user(x), directly
    if not depth or not g.has_one_user(x):
        return 1, directly
    if merged := _with_one_transpose(g, x, perm):
        return 0, merged
    inputs = inputs_of(x)
    moving = inputs if x.node.op in ELEMENTWISE else inputs[:1] if _acts_on_last_axis(x, perm) else []
    if moving:
        costs, builds = zip(*(_transposed(g, value, perm, depth - 1) for value in moving), strict=True)
        if sum(costs) < 1:
            rest = inputs[len(moving) :]
            return sum(costs), lambda: g.emit(x.node.op, *(build() for build in builds), *rest, **x.node.attrs)
    return 1, directly


def _acts_on_last_axis(y: Value, perm: Perm) -> bool:
    """Whether `y` is a function of each row of its first input, and `perm` leaves the rows whole."""
    node, last = y.node, y.rank - 1
    if node.op == "MatMul":
        return perm[last] == last and inputs_of(y)[1].rank == 2
    return node.op in ("Softmax", "LayerNormalization", "RMSNormalization") and perm[last] == node.attrs["axis"] == last
