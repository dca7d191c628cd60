"""Operators that join, repeat, pad or reorder tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.indices import along, merged, resized, without_edges
from torchferry.ops.elementwise import mul
from torchferry.ops.indexing import coordinates
from torchferry.ops.registry import Ints, Promoted, translates


@translates("cat", "concat", "concatenate")
def cat(g: Builder, parts: Sequence[Value], axis: int, *, result: DType) -> Value:
    rank = max(part.rank for part in parts)
    # A tensor of shape (0,) may stand among tensors of any rank.
    parts = [part for part in parts if part.rank == rank]
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return g.Concat(*(part.to(result) for part in filled), axis=axis % rank)


@translates("stack")
def stack(g: Builder, parts: Sequence[Value], axis: int, *, result: DType) -> Value:
    return cat(g, [part.unsqueeze(axis) for part in parts], axis, result=result)


@translates("repeat", "tile")
def repeat(g: Builder, x: Value, repeats: Sequence[Dim]) -> Value:
    x = x.unsqueeze(*range(len(repeats) - x.rank))
    repeats = [*[1] * (x.rank - len(repeats)), *repeats]
    if all(1 in pair for pair in zip(x.shape, repeats, strict=True)):
        return x.expand(*(size * n for size, n in zip(x.shape, repeats, strict=True)))
    return g.Tile(x, repeats=repeats)


@translates("flip")
def flip(g: Builder, x: Value, axes: Ints) -> Value:
    for axis in axes if x.rank else ():
        x = x.slice(axis, -1, -dims.END, -1)
    return x


@translates("roll")
def roll(g: Builder, x: Value, shifts: Sequence[Dim], axes: Ints) -> Value:
    if not axes:
        return roll(g, merged(x), shifts, [0]).reshape(*x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % dims.maximum(x.shape[axis], 1)
        if cut != 0:
            x = g.shaped(g.Concat(x.slice(axis, cut), x.slice(axis, 0, cut), axis=axis % x.rank), x.shape)
    return x


@translates("constant_pad_nd")
def constant_pad(g: Builder, x: Value, amounts: Sequence[Dim], fill: float) -> Value:
    return pad(g, x, amounts, "constant", fill)


@translates(*(f"{mode}_pad{count}d" for mode in ("reflection", "replication") for count in (1, 2, 3)), "_pad_circular")
def pad_in_mode(g: Builder, x: Value, amounts: Sequence[Dim], *, op: str) -> Value:
    return pad(g, x, amounts, "reflect" if "reflection" in op else "replicate" if "replication" in op else "circular")


@translates("pad")
def pad(g: Builder, x: Value, amounts: Sequence[Dim], mode: str, fill: float | None = None) -> Value:
    last_first = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    pads = [*last_first[-2::-2], *last_first[::-2]]
    if mode == "constant":
        # Pad itself can crop, but not every runtime's does, so it gets only amounts whose sign is unknown.
        crops = [amount if dims.nonnegative(-amount) else 0 for amount in pads]
        rest = [amount - crop for amount, crop in zip(pads, crops, strict=True)]
        return g.Pad(without_edges(x, crops), pads=rest, constant_value=fill or None)
    rest = [dims.maximum(amount, 0) for amount in pads]
    if mode != "circular":  # What is cropped from one end can still be mirrored at the other.
        return without_edges(g.Pad(x, pads=rest, mode={"replicate": "edge"}.get(mode, mode)), pads)
    x = without_edges(x, pads)
    for axis, size in enumerate(x.shape):
        before, after = rest[axis], rest[axis + x.rank]
        g.require(dims.le(dims.maximum(before, after), size))
        tail = x.slice(axis, size - before if isinstance(before, dims.Expr) else -before or size)
        joined = cat(g, [tail, x, x.slice(axis, 0, after)], axis, result=x.dtype)
        x = g.shaped(joined, resized(x.shape, axis, before + size + after))
    return x


def padded(x: Value, axis: int, before: Dim, after: Dim, fill: float = 0) -> Value:
    """Negative amounts crop."""
    return constant_pad(x.g, x, [*[0, 0] * (x.rank - 1 - axis % x.rank), before, after], fill)


@translates("block_diag")
def block_diag(g: Builder, blocks: Sequence[Value], *, result: DType) -> Value:
    blocks = [block.to(result).unsqueeze(*range(2 - block.rank)) for block in blocks]
    widths = [block.shape[1] for block in blocks]
    rows = [padded(block, 1, sum(widths[:i]), sum(widths[i + 1 :])) for i, block in enumerate(blocks)]
    return cat(g, rows, 0, result=result)


@translates("kron")
def kron(g: Builder, a: Promoted, b: Promoted) -> Value:
    rank = max(a.rank, b.rank)
    a, b = (x.unsqueeze(*range(rank - x.rank)) for x in (a, b))
    shape = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    a, b = a.unsqueeze(*range(1, 2 * rank, 2)), b.unsqueeze(*range(0, 2 * rank, 2))
    return mul(g, a, b).reshape(*shape)


@translates("combinations")
def combinations(g: Builder, x: Value, length: int, with_replacement: bool) -> Value:
    if length == 0:
        return g.full([0], 0, x.dtype)
    places = [along(g.arange(x.numel), axis, length) for axis in range(length)]
    ordered = g.full(x.shape, True, DType.bool)
    for a, b in itertools.pairwise(places):
        ordered = ordered & (a <= b if with_replacement else a < b)
    return g.Gather(x, coordinates(ordered).swap(), axis=0)
