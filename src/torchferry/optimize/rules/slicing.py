"""Chains of operators that cut tensors and join them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchferry.graph import Dim, Node, Shape, Value, dims
from torchferry.graph.shapes.layout import slice_bounds
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import inputs_of
from torchferry.optimize.patterns import op, rule

Bounds = tuple[Dim, Dim, Dim]
_MOST_PARTS = 64  # A Concat that grows by one part at a time would take quadratic time to flatten.
_SHORTEST_BLOCK = 16  # Gather copies block by block, and is slow on shorter ones.


def bounds_of(node: Node) -> dict[int, Bounds]:
    """A Slice's start, end and step for each axis."""
    rows = zip(*(node.attrs[name] for name in ("starts", "ends", "steps")), strict=True)
    return dict(zip(node.attrs["axes"], rows, strict=True))


def _composed(size: Dim, inner: Bounds, outer: Bounds) -> Bounds | None:
    if not dims.is_static((*inner, *outer)):
        return None
    (a, b, c), (d, e, f) = (tuple(map(int, bounds)) for bounds in (inner, outer))  # type: ignore[arg-type]
    if min(c, f) < 0:
        return None
    if isinstance(size, int):
        taken = range(size)[a:b:c][d:e:f]
        return (taken[0], taken[-1] + 1, taken.step) if taken else (0, 0, 1)
    if min(a, d) < 0 or max(a + d * c, c * f) >= 2**31:
        return None
    if e >= dims.END // 2:
        return a + d * c, b, c * f
    return (a + d * c, min(b, a + e * c), c * f) if min(b, e) >= 0 else None


@rule(op.Slice(op.Slice("x", node="inner"), node="outer"))
def merge_slices(g: Rewriter, x: Value, inner: Node, outer: Node) -> Value | None:
    merged = bounds_of(inner)
    for axis, bounds in bounds_of(outer).items():
        if (both := _composed(x.shape[axis], merged[axis], bounds) if axis in merged else bounds) is None:
            return None
        merged[axis] = both
    axes = sorted(merged)
    starts, ends, steps = zip(*map(merged.get, axes), strict=True)
    return g.Slice(x, axes=axes, starts=starts, ends=ends, steps=steps)


def _part_holding(joined: Value, first: Dim, count: Dim) -> tuple[Value, Dim] | None:
    """The input of a Concat that has these elements, and where they start in it."""
    axis = joined.node.attrs["axis"]
    for part in inputs_of(joined)[:_MOST_PARTS]:
        if dims.nonnegative(first) and dims.nonnegative(part.shape[axis] - first - count):
            return part, first
        first -= part.shape[axis]
    return None


@rule(op.Slice(op.Concat(axis="axis", node="concat"), steps=(1,), node="node"))
def slice_of_one_part(g: Rewriter, node: Node, concat: Node, axis: int) -> Value | None:
    (joined,), bounds = concat.outputs, bounds_of(node)
    if axis not in bounds:
        return None
    first, count = slice_bounds(joined.shape[axis], *bounds[axis])
    if (found := _part_holding(joined, first, count)) is None:
        return None
    part, start = found
    if start == 0 and count == part.shape[axis]:
        return part
    return part.slice(axis, start, start + count) if dims.is_static((start, count)) else None


@rule(op.Gather(op.Concat(axis="axis", node="concat"), "index", axis="axis"))
def select_of_one_part(g: Rewriter, concat: Node, index: Value, axis: int) -> Value | None:
    (joined,) = concat.outputs
    if index.rank or index.scalar is None:
        return None
    found = _part_holding(joined, index.scalar + (joined.shape[axis] if index.scalar < 0 else 0), 1)
    return found[0].select(axis, found[1]) if found and isinstance(found[1], int) else None


@rule(op.Gather("x", "index", axis="axis"))
def gather_everything(g: Rewriter, x: Value, index: Value, axis: int) -> Value | None:
    size = x.shape[axis]
    if index.rank == 0:
        return x.squeeze(axis) if size == 1 and index.scalar in (0, -1) else None
    places, added = index, tuple[int, ...]()
    if index.node.op == "Unsqueeze":
        places, added = inputs_of(index)[0], index.node.attrs["axes"]
    if places.shape != (size,):
        return None
    known = places.known
    in_order = places.node.op == "Iota" or (known is not None and np.array_equal(known, np.arange(known.size)))
    return x.unsqueeze(*(axis + i for i in added)) if in_order else None


@rule(op.Split(op.Concat(axis="axis", node="concat"), axis="axis", split="sizes"))
def split_into_parts(g: Rewriter, concat: Node, axis: int, sizes: Shape) -> Sequence[Value] | None:
    parts = inputs_of(concat.outputs[0])
    return parts if tuple(part.shape[axis] for part in parts) == sizes else None


@rule(op.Concat(axis="axis", node="node"))
def flatten_concat(g: Rewriter, node: Node, axis: int) -> Value | None:
    def pieces(x: Value) -> list[Value]:
        nested = x.node.op == "Concat" and x.node.attrs["axis"] == axis and len(x.node.inputs) < _MOST_PARTS
        return inputs_of(x) if nested and not x.static and g.has_one_user(x) else [x] * (x.shape[axis] != 0)

    parts = tuple(piece for x in inputs_of(node.outputs[0]) for piece in pieces(x))
    return g.Concat(*parts, axis=axis) if parts and parts != node.inputs else None


@rule(op.Concat(op.Split("x", axis="axis", node="split"), axis="axis", node="node"))
def rejoin_split(g: Rewriter, node: Node, split: Node, x: Value, axis: int) -> Value | None:
    return x if node.inputs == split.outputs else None


@rule(op.Concat(op.Slice("x"), axis="axis", node="node"))
def rejoin_slices(g: Rewriter, node: Node, x: Value, axis: int) -> Value | None:
    """Pieces of one tensor in another order, as `roll` makes them, are one Gather."""
    parts, size = inputs_of(node.outputs[0]), x.shape[axis]
    if not isinstance(size, int) or size > 2**12:
        return None
    places: list[int] = []
    for part in parts:
        bounds = bounds_of(part.node) if part.node.op == "Slice" and part.node.inputs[0] is x else {}
        if list(bounds) != [axis] or not dims.is_static(bounds[axis]):
            return None
        places += range(size)[slice(*map(g.fixed, bounds[axis]))]
    if places and places == list(range(places[0], places[-1] + 1)):
        return x.slice(axis, places[0], places[-1] + 1)
    long_blocks = dims.nonnegative(dims.prod(x.shape[axis + 1 :]) - _SHORTEST_BLOCK)
    if places and long_blocks and all(map(g.has_one_user, parts)):
        return g.Gather(x, g.tensor(places), axis=axis)
    return None


@rule(op.If(op.Holds(value="condition"), node="node"))
def pad_without_asking(g: Rewriter, node: Node, condition: Dim) -> Value | None:
    """`if n > 0: x = pad(x, n)` is a Pad by max(n, 0), since padding by nothing does nothing."""
    if len(node.outputs) != 1:
        return None
    (a,), (b,) = node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs
    for padded, x, taken in ((a, b, condition), (b, a, 1 - condition)):
        pad = padded.node
        if pad.op == "Pad" and pad.inputs == (x,) and pad.attrs.get("mode", "constant") == "constant":
            pads = [
                dims.maximum(n, 0) if taken in (dims.gt(n, 0), dims.ge(n, 0)) else taken * n for n in pad.attrs["pads"]
            ]
            return g.Pad(x, **pad.attrs | {"pads": pads})
    return None
