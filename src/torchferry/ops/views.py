"""Operators that give the same elements in another shape, order or dtype."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.indices import cropped, merged, signed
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


def is_wild(size: Dim) -> Dim:
    """Whether a size is -1. One made from the sizes of tensors never is, but one read from a tensor's value may be."""
    from_values = any(symbol.low < 0 for symbol in dims.symbols_of(size))
    return dims.eq(size, -1) if isinstance(size, int) or from_values else 0


def resolve_sizes(g: Builder, sizes: Sequence[Dim], total: Dim) -> list[Dim]:
    """Replace a -1 by the size that makes `total` elements."""
    if -1 in sizes:
        others = [size for size in sizes if size != -1]
        for size in others:
            g.require(dims.gt(size, 0))
        return [total // dims.prod(others) if size == -1 else size for size in sizes]
    resolved = list(sizes)
    for place, size in enumerate(sizes):
        if sizes.count(size) == 1 and (wild := is_wild(size)) != 0:
            rest = dims.prod([*sizes[:place], *sizes[place + 1 :]])
            resolved[place] = dims.select(wild, total // dims.maximum(rest, 1), size)
    return resolved


@translates("view.default", "reshape", "_unsafe_view", "_reshape_alias")
def reshape(g: Builder, x: Value, sizes: Sequence[Dim], *_: Any) -> Value:
    return x.reshape(*resolve_sizes(g, sizes, x.numel))


def _bits_as(x: Value, dtype: DType) -> Value:
    """The same bits as another dtype of the same width."""
    if DType.bool in (x.dtype, dtype) or not (x.dtype.is_float or dtype.is_float):
        return x.to(dtype)
    return x if x.dtype is dtype else x.g.BitCast(x, to=dtype)


@translates("view.dtype")
def view_dtype(g: Builder, x: Value, *_: Any, result: DType) -> Value:
    old, new = (8 * dtype.numpy.itemsize for dtype in (x.dtype, result))
    if old == new:
        return _bits_as(x, result)
    # The narrow elements are the digits of a wide one, lowest first.
    digit, base = DType[f"uint{min(old, new)}"], 2 ** min(old, new)
    if old > new:
        rest, digits = _bits_as(x, DType[f"int{old}"]).to(DType.int64).unsqueeze(-1), []
        for _place in range(old // new):
            digits.append(rest.to(digit))
            rest = (rest - digits[-1].to(DType.int64)) / base
        return _bits_as(merged(g.Concat(*digits, axis=x.rank), x.rank - 1), result)
    grouped = unflatten(g, _bits_as(x, digit).to(DType.int64), x.rank - 1, [-1, new // old])
    whole = functools.reduce(lambda high, low: high * base + low, unbind(g, grouped, x.rank)[::-1])
    return _bits_as(whole.to(DType[f"int{new}"]), result)


@translates("view_as", "reshape_as")
def reshape_as(g: Builder, x: Value, other: Value) -> Value:
    return x.reshape(*other.shape)


@translates("flatten")
def flatten(g: Builder, x: Value, first: Axis, last: Axis) -> Value:
    return merged(x, first, last + 1)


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
    added = len(sizes) - x.rank
    kept = (dims.select(is_wild(new), old, new) for old, new in zip(x.shape, sizes[added:], strict=True))
    return x.expand(*sizes[:added], *kept)


@translates("expand_as")
def expand_as(g: Builder, x: Value, other: Value) -> Value:
    return x.expand(*other.shape)


@translates("broadcast_tensors")
def broadcast_tensors(g: Builder, tensors: Sequence[Value]) -> list[Value]:
    return [x.expand(*dims.broadcast_shapes(*(other.shape for other in tensors))) for x in tensors]


@translates("slice")
def slice_(g: Builder, x: Value, axis: Axis, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    return x.slice(axis, 0 if start is None else start, dims.END if end is None else end, step)


@translates("narrow")
def narrow(g: Builder, x: Value, axis: Axis, start: Dim | Value, length: Dim) -> Value:
    start = g.as_size(start) if isinstance(start, Value) else start
    return cropped(x, axis, length, dims.select(dims.lt(start, 0), start + x.shape[axis], start))


@translates("select")
def select(g: Builder, x: Value, axis: Axis, index: Dim) -> Value:
    if isinstance(index, int):
        g.require(dims.gt(x.shape[axis], max(index, -index - 1)))
        return x.select(axis, index)
    return g.Gather(x, signed(g.tensor(index), x.shape[axis]), axis=axis)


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
    # A short axis gives fewer chunks than were asked for, but an empty one gives them all.
    while last != length and count > 1 and not g.decide(dims.gt(last, 0) + dims.eq(total, 0)):
        count, last = count - 1, last + length
    return split_with_sizes(g, x, [*[length] * (count - 1), last], axis)


@translates("tensor_split")
def tensor_split(g: Builder, x: Value, cuts: Any, axis: Axis) -> Sequence[Value]:
    if isinstance(cuts, Value):
        cuts = [g.as_size(cut) for cut in unbind(g, cuts, 0)] if cuts.rank else g.as_size(cuts)
    if isinstance(cuts, Sequence):
        return [x.slice(axis, start, end) for start, end in itertools.pairwise([0, *cuts, dims.END])]
    count = g.fixed(cuts)
    return split_with_sizes(g, x, [(x.shape[axis] + count - 1 - i) // count for i in range(count)], axis)


@translates("vsplit", "hsplit", "dsplit")
def split_named_axis(g: Builder, x: Value, cuts: Any, *, op: str) -> Sequence[Value]:
    return tensor_split(g, x, cuts, min("vhd".index(op[0]), x.rank - 1))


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
