"""What can be seen of an index tensor, and the arithmetic that turns several indices into one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from torchferry.graph import dims
from torchferry.graph.dims import Dim, Shape
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Value
from torchferry.graph.ranges import RESHAPES, is_nonnegative


def progression(index: Value, depth: int = 32) -> tuple[Dim, Dim] | None:
    """The first element and the step, if the elements in order are visibly evenly spaced."""
    node = index.node
    if index.known is not None:
        flat = index.known.ravel()
        steps = set(np.diff(flat).tolist()) or {1}
        return (int(flat[0]), steps.pop()) if flat.size and len(steps) == 1 else None
    if node.op == "Iota":
        return 0, 1
    if depth and node.op in RESHAPES:
        return progression(node.needs()[0], depth - 1)
    if depth and node.op in ("Add", "Mul"):
        for run, other in (node.needs(), node.needs()[::-1]):
            number = other.node.attrs["value"] if other.node.op == "Sizes" and not other.rank else other.scalar
            if number is not None and (found := progression(run, depth - 1)):
                first, step = found
                return (first + number, step) if node.op == "Add" else (first * number, step * number)
    return None


def wrapped(index: Value, size: Dim) -> Value:
    """The same places, counted from the start of the axis."""
    if index.known is not None and (index.known < 0).all():
        return index + size
    return index.g.Where(index < 0, index + size, index)


def signed(index: Value, size: Dim) -> Value:
    """Prepare an index that may count from the end, for a Gather or a Scatter along an axis of `size`."""
    if is_nonnegative(index):
        return index
    return wrapped(index, size) if index.static and isinstance(size, int) else index.g.SignedIndex(index, size=size)


def checked(index: Value, size: Dim) -> Value:
    """An int64 index that is safe to calculate with: looking it up undoes a sign, and fails if it is out of range."""
    return index.to(DType.int64) if is_nonnegative(index) else index.g.Gather(index.g.arange(size), index, axis=0)


def flat_index(indices: Sequence[Value], sizes: Shape) -> Value:
    """One index into the merged axes, for an index into each. The indices broadcast together."""
    terms = [checked(index, size) for index, size in zip(indices, sizes, strict=True)]
    scaled = [term * dims.prod(sizes[place + 1 :]) for place, term in enumerate(terms[:-1])]
    return functools.reduce(operator.add, [*scaled, terms[-1]])


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, turned so that it broadcasts along one axis of a tensor of that rank."""
    return vector.unsqueeze(*range(1, rank - axis))


def spread(index: Value, axis: int, shape: Shape) -> Value:
    """A vector of places along an axis, as the index of every element of those slices."""
    return along(index, axis, len(shape)).expand(*shape)


def merged(x: Value, first: int = 0, end: int | None = None) -> Value:
    """`x` with a run of axes as one; by default, all of them."""
    end = x.rank if end is None else end
    return x.reshape(*x.shape[:first], dims.prod(x.shape[first:end]), *x.shape[end:])


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def at_least_1d(x: Value) -> Value:
    return x if x.rank else x.unsqueeze(0)


def cropped(x: Value, axis: int, size: Dim, start: Dim = 0, step: Dim = 1) -> Value:
    """`size` slices of an axis that is known to have them."""
    if (size, start, step) == (x.shape[axis], 0, 1):
        return x
    return x.g.shaped(x.slice(axis, start, start + size * step, step), resized(x.shape, axis, size))


def spliced(x: Value, axis: int, start: Dim, new: Value) -> Value:
    """`x` with the slices from `start` on replaced by those of `new`."""
    pieces = [x.slice(axis, 0, start), new, x.slice(axis, start + new.shape[axis])]
    return x.g.shaped(x.g.Concat(*[p for p in pieces if p.shape[axis] != 0] or [x], axis=axis), x.shape)


def without_edges(x: Value, pads: Sequence[Dim]) -> Value:
    """`x` cropped by those of Pad's amounts that are negative."""
    for axis, size in enumerate(x.shape):
        before, after = (dims.maximum(-amount, 0) for amount in (pads[axis], pads[axis + x.rank]))
        if (before, after) != (0, 0):
            end = size - after if isinstance(after, dims.Expr) else -after or dims.END
            x = x.g.shaped(x.slice(axis, before, end), resized(x.shape, axis, size - before - after))
    return x
