"""Views that step through elements at even distances: windows, diagonals and `as_strided`."""

from __future__ import annotations

from collections.abc import Sequence

from torchferry.graph import Builder, Dim, Value, dims
from torchferry.graph.indices import along, at_least_1d, cropped, merged
from torchferry.ops.indexing import coordinates
from torchferry.ops.joining import padded
from torchferry.ops.registry import Axis, Promoted, translates
from torchferry.ops.scattering import scatter_slices


def _strided_places(g: Builder, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Value:
    places = g.tensor(offset)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = places + along(g.arange(size) * stride, axis, len(sizes))
    return places


def _strided(x: Value, axis: int, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Value:
    """`x` with one axis replaced by several, which step through it."""
    if all(size == 1 or strides[i] == dims.prod(sizes[i + 1 :]) for i, size in enumerate(sizes)):
        return cropped(x, axis, dims.prod(sizes), offset).reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    return x.g.Gather(x, _strided_places(x.g, sizes, strides, offset), axis=axis)


@translates("as_strided")
def as_strided(g: Builder, memory: Value, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Value:
    return _strided(merged(memory), 0, sizes, strides, 0 if offset is None else offset)


@translates("as_strided_scatter")
def as_strided_scatter(
    g: Builder, x: Value, source: Promoted, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> Value:
    """Capture sees to it that `x` lies in memory in the order of its elements."""
    places = _strided_places(g, sizes, strides, 0 if offset is None else offset)
    return scatter_slices(merged(x), 0, merged(places), merged(source)).reshape(*x.shape)


@translates("unfold")
def unfold(g: Builder, x: Value, axis: Axis, size: Dim, step: Dim) -> Value:
    if not x.rank:
        return cropped(at_least_1d(x), 0, size)
    g.require(dims.ge(x.shape[axis], size))
    return _strided(x, axis, [(x.shape[axis] - size) // step + 1, size], [step, 1], 0).move(axis + 1, -1)


def _diagonal_places(x: Value, offset: int, first: int, second: int) -> tuple[list[int], Value]:
    """The order that puts two axes last, and where their diagonal is once they are merged."""
    rows, columns = x.shape[first], x.shape[second]
    down, right = max(-offset, 0), max(offset, 0)
    count = dims.maximum(dims.minimum(rows - down, columns - right), 0)
    perm = [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second]
    return perm, _strided_places(x.g, [count], [columns + 1], down * columns + right)


@translates("diagonal")
def diagonal(g: Builder, x: Value, offset: int, first: Axis, second: Axis) -> Value:
    perm, places = _diagonal_places(x, offset, first, second)
    return g.Gather(merged(x.permute(*perm), x.rank - 2), places, axis=x.rank - 2)


@translates("diagonal_scatter")
def diagonal_scatter(g: Builder, x: Value, source: Promoted, offset: int, first: Axis, second: Axis) -> Value:
    perm, places = _diagonal_places(x, offset, first, second)
    x = x.permute(*perm)
    result = scatter_slices(merged(x, x.rank - 2), x.rank - 2, places, source)
    return result.reshape(*x.shape).permute(*map(perm.index, range(x.rank)))


@translates("diag_embed")
def diag_embed(g: Builder, x: Value, offset: int, first: int = -2, second: int = -1) -> Value:
    rank, places = x.rank + 1, g.arange(x.shape[-1] + abs(offset))
    x = padded(x, -1, 0, abs(offset))
    square = g.Where(g.Equal(places.unsqueeze(1) + offset, places), x.unsqueeze(-1 if offset >= 0 else -2), 0)
    others = iter(range(rank))
    moved = {first % rank: rank - 2, second % rank: rank - 1}
    return square.permute(*(moved[axis] if axis in moved else next(others) for axis in range(rank)))


@translates("diag", "diagflat")
def diag(g: Builder, x: Value, offset: int, *, op: str) -> Value:
    return diagonal(g, x, offset, 0, 1) if op == "diag" and x.rank == 2 else diag_embed(g, merged(x), offset)


@translates("tril", "triu")
def triangle(g: Builder, x: Value, offset: Dim, *, op: str) -> Value:
    return g.Trilu(x, upper=int("triu" in op), k=offset if offset != 0 else None)


@translates("tril_indices", "triu_indices")
def triangle_indices(g: Builder, rows: Dim, columns: Dim, offset: Dim, *, op: str) -> Value:
    edge, places = g.arange(rows).unsqueeze(1) + offset, g.arange(columns)
    return coordinates(places >= edge if "triu" in op else places <= edge)
