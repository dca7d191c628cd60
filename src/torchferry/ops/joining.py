"""Operators that join, repeat, pad or reorder tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.ops.registry import Ints, translates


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
        return roll(g, x.reshape(x.numel), shifts, [0]).reshape(*x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % dims.maximum(x.shape[axis], 1)
        if cut != 0:
            x = g.shaped(g.Concat(x.slice(axis, cut), x.slice(axis, 0, cut), axis=axis % x.rank), x.shape)
    return x


@translates("constant_pad_nd")
def constant_pad(g: Builder, x: Value, amounts: Sequence[Dim], fill: float) -> Value:
    return pad(g, x, amounts, "constant", fill)


@translates("pad")
def pad(g: Builder, x: Value, amounts: Sequence[Dim], mode: str, fill: float | None) -> Any:
    if mode == "circular":
        return NotImplemented
    last_first = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    pads = [*last_first[-2::-2], *last_first[::-2]]
    if mode == "constant":
        return g.Pad(x, pads=pads, constant_value=fill or None)
    return g.Pad(x, pads=pads, mode={"replicate": "edge"}.get(mode, mode))


@translates("tril", "triu")
def triangle(g: Builder, x: Value, diagonal: Dim, *, op: str) -> Value:
    return g.Trilu(x, upper=int(op == "triu"), k=diagonal if diagonal != 0 else None)
