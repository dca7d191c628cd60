"""Operators that give the same elements in another shape, order or dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, Value, dims
from torchferry.ops.registry import Axis, Ints, Promoted, translates


@translates(
    *("alias", "detach", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg"),
    *("to", "_to_copy", "type_as", "positive"),
)
def same(g: Builder, x: Promoted, *_: Any) -> Value:
    return x


@translates("copy")
def copy(g: Builder, x: Value, source: Promoted, *_: Any) -> Value:
    return source.reshape(*source.shape[max(source.rank - x.rank, 0) :]).expand(*x.shape)


def resolve_sizes(g: Builder, sizes: Sequence[Dim], total: Dim) -> list[Dim]:
    """Replace a -1 by the size that makes `total` elements."""
    wild = [g.decide(dims.eq(size, -1)) if isinstance(size, int) else False for size in sizes]
    rest = dims.prod(size for size, is_wild in zip(sizes, wild, strict=True) if not is_wild)
    if any(wild):
        for size in sizes:
            g.require(dims.ne(size, 0))
    return [total // rest if is_wild else size for size, is_wild in zip(sizes, wild, strict=True)]


@translates("view.default", "reshape", "_unsafe_view", "_reshape_alias")
def reshape(g: Builder, x: Value, sizes: Sequence[Dim], *_: Any) -> Value:
    return x.reshape(*resolve_sizes(g, sizes, x.numel))


@translates("view_as", "reshape_as")
def reshape_as(g: Builder, x: Value, other: Value) -> Value:
    return x.reshape(*other.shape)


@translates("flatten")
def flatten(g: Builder, x: Value, first: Axis, last: Axis) -> Value:
    return x.reshape(*x.shape[:first], dims.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


@translates("unflatten")
def unflatten(g: Builder, x: Value, axis: Axis, sizes: Sequence[Dim]) -> Value:
    return x.reshape(*x.shape[:axis], *resolve_sizes(g, sizes, x.shape[axis]), *x.shape[axis + 1 :])


@translates("unsqueeze")
def unsqueeze(g: Builder, x: Value, axis: int) -> Value:
    return x.unsqueeze(axis)


@translates("squeeze")
def squeeze(g: Builder, x: Value, axes: Ints | None = None) -> Value:
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return x.squeeze(*(axis for axis in listed if x.rank and g.decide(dims.eq(x.shape[axis], 1))))


@translates("permute")
def permute(g: Builder, x: Value, perm: Ints) -> Value:
    return x.permute(*perm)


@translates("transpose", "swapaxes", "swapdims")
def transpose(g: Builder, x: Value, a: Axis, b: Axis) -> Value:
    return x.swap(a, b) if x.rank else x


@translates("t", "numpy_T")
def reverse_axes(g: Builder, x: Value) -> Value:
    return x.permute(*reversed(range(x.rank)))


@translates("expand", "broadcast_to")
def expand(g: Builder, x: Value, sizes: Sequence[Dim]) -> Value:
    before = (1,) * (len(sizes) - x.rank) + x.shape
    return x.expand(*(old if new == -1 else new for old, new in zip(before, sizes, strict=True)))


@translates("expand_as")
def expand_as(g: Builder, x: Value, other: Value) -> Value:
    return x.expand(*other.shape)


@translates("slice")
def slice_(g: Builder, x: Value, axis: Axis, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    return x.slice(axis, 0 if start is None else start, dims.END if end is None else end, step)


@translates("narrow.default")
def narrow(g: Builder, x: Value, axis: Axis, start: Dim, length: Dim) -> Value:
    start = dims.select(dims.lt(start, 0), start + x.shape[axis], start)
    return g.shaped(x.slice(axis, start, start + length), (*x.shape[:axis], length, *x.shape[axis + 1 :]))


@translates("select")
def select(g: Builder, x: Value, axis: Axis, index: Dim) -> Value:
    if isinstance(index, int):
        g.require(dims.gt(x.shape[axis], max(index, -index - 1)))
    return x.select(axis, index)


@translates("split_with_sizes", "unsafe_split_with_sizes", "split.sizes")
def split_with_sizes(g: Builder, x: Value, sizes: Sequence[Dim], axis: Axis) -> Sequence[Value]:
    return g.Split(x, axis=axis, split=list(sizes), outputs=len(sizes)) if sizes else []


@translates("split.Tensor", "unsafe_split")
def split(g: Builder, x: Value, length: Dim, axis: Axis) -> Sequence[Value]:
    total = x.shape[axis]
    full = 0 if length == 0 else g.fixed(dims.maximum(dims.ceildiv(total, length), 1)) - 1
    return split_with_sizes(g, x, [*[length] * full, total - length * full], axis)


@translates("chunk", "unsafe_chunk")
def chunk(g: Builder, x: Value, count: int, axis: Axis) -> Sequence[Value]:
    total = x.shape[axis]
    length = dims.ceildiv(total, count)
    last = total - length * (count - 1)
    if last == length or g.decide(dims.gt(last, 0)):
        return split_with_sizes(g, x, [*[length] * (count - 1), last], axis)
    return split(g, x, length, axis)


@translates("unbind")
def unbind(g: Builder, x: Value, axis: Axis) -> Sequence[Value]:
    return [part.squeeze(axis) for part in split_with_sizes(g, x, [1] * g.fixed(x.shape[axis]), axis)]


@translates("meshgrid")
def meshgrid(g: Builder, vectors: Sequence[Value], *, indexing: str = "ij") -> Sequence[Value]:
    places = list(range(len(vectors)))
    if indexing == "xy":
        places[:2] = reversed(places[:2])
    shape = [vectors[place].numel for place in places]
    lined = (x.reshape(x.numel, *[1] * (len(places) - 1 - place)) for x, place in zip(vectors, places, strict=True))
    return [x.expand(*shape) for x in lined]
