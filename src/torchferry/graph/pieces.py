"""A stored value in contiguous pieces, so that a large weight is never copied or computed whole."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from torchferry.graph.ir import Array, Value
from torchferry.graph.kernels import evaluate, run_kernel
from torchferry.graph.shapes.elementwise import ARITHMETIC, COMPARISONS, UNARY

PIECE = 2**23  # Bytes.
_ELEMENTWISE = frozenset([*UNARY, *ARITHMETIC, *COMPARISONS, "Cast", "Where"])
_DEEPEST = 8  # Operands can be shared, so the work may double at each level.
_BAND, _TILE = 256, 64


def pieces(value: Value) -> Iterator[Array]:
    if value.byte_size <= PIECE:
        yield from _contiguous(evaluate(value))
        return
    whole = functools.cache(evaluate)
    rows = value.g.fixed(value.shape[0])
    step = max(PIECE * rows // value.byte_size, 1)
    for top in range(0, rows, step):
        yield from _contiguous(_part(value, 0, top, top + step, whole, _DEEPEST))


def _part(value: Value, axis: int, start: int, end: int, whole: Callable[[Value], Array], depth: int) -> Array:
    """A slice of a value, computed from slices of its operands where the operator allows."""
    node, operands = value.node, [x for x in value.node.inputs if x]

    def part(x: Value, axis: int, skipped: int = 0) -> Array:
        return _part(x, axis, max(start - skipped, 0), max(end - skipped, 0), whole, depth - 1)

    if depth and node.op == "Transpose":
        arrays = [part(operands[0], node.attrs["perm"][axis])]
    elif depth and node.op == "Concat":
        sizes = [x.g.fixed(x.shape[axis]) if node.attrs["axis"] % value.rank == axis else 0 for x in operands]
        arrays = [
            part(x, axis, skipped) for x, skipped in zip(operands, itertools.accumulate([0, *sizes]), strict=False)
        ]
    elif depth and node.op in _ELEMENTWISE:
        own_axes = [axis - value.rank + x.rank for x in operands]
        arrays = [
            part(x, own) if own >= 0 and x.shape[own] == value.shape[axis] else whole(x)
            for x, own in zip(operands, own_axes, strict=True)
        ]
    else:
        return whole(value)[(*[slice(None)] * axis, slice(start, end))]
    return run_kernel(node, arrays)[0]


def _contiguous(array: Array) -> Iterator[Array]:
    if array.flags.c_contiguous or array.ndim != 2:
        yield np.ascontiguousarray(array)
        return
    # A transposed matrix, copied in tiles that fit the cache: twenty times as fast as numpy's copy.
    for top in range(0, array.shape[0], _BAND):
        rows = array[top : top + _BAND]
        band = np.empty(rows.shape, rows.dtype)
        for left in range(0, array.shape[1], _TILE):
            band[:, left : left + _TILE] = rows[:, left : left + _TILE]
        yield band
