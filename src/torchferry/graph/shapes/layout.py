"""Operators that rearrange elements, and those that turn sizes into tensors and back."""

from __future__ import annotations

from typing import Any

from torchferry.graph import dims
from torchferry.graph.dims import Dim, Shape, Symbol
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("Sizes")
def sizes(*, value: Dim | Shape) -> Type:
    """Ours: a Dim as an int64 scalar, or a tuple of Dims as a vector."""
    return Type(DType.int64, (len(value),) if isinstance(value, tuple) else ())


@shape_rule("Holds")
def holds(*, value: Dim) -> Type:
    """Ours: a Dim that is 0 or 1, as a bool scalar."""
    return Type(DType.bool, ())


@shape_rule("AsSize")
def as_size(x: Value, *, symbol: Symbol) -> Type:
    """Ours: returns its int64 scalar, and defines `symbol` as that number."""
    return Type(DType.int64, ())


@shape_rule("Iota")
def iota(*, count: Dim) -> Type:
    """Ours: the int64 values 0 to count - 1."""
    return Type(DType.int64, (count,))


@shape_rule("Range")
def range_(start: Value, limit: Value, delta: Value) -> Type:
    return Type(start.dtype, (None,))


@shape_rule("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Type:
    return Type(DType.int64, (len(x.shape[start:end]),))


def _unless_same(x: Value, shape: Shape) -> Type | Value:
    return x if shape == x.shape else Type(x.dtype, shape)


@shape_rule("Reshape")
def reshape(x: Value, *, shape: Shape) -> Type | Value:
    """`shape` is the result's own: no -1, and 0 means zero."""
    return _unless_same(x, shape)


@shape_rule("Flatten")
def flatten(x: Value, *, axis: int) -> Type:
    return Type(x.dtype, (dims.prod(x.shape[:axis]), dims.prod(x.shape[axis:])))


@shape_rule("Expand")
def expand(x: Value, *, shape: Shape) -> Type | Value:
    """`shape` is the result's own."""
    return _unless_same(x, shape)


@shape_rule("Tile")
def tile(x: Value, *, repeats: Shape) -> Type | Value:
    return _unless_same(x, tuple(size * n for size, n in zip(x.shape, repeats, strict=True)))


@shape_rule("Squeeze")
def squeeze(x: Value, *, axes: tuple[int, ...]) -> Type | Value:
    return _unless_same(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@shape_rule("Unsqueeze")
def unsqueeze(x: Value, *, axes: tuple[int, ...]) -> Type | Value:
    rest = iter(x.shape)
    return _unless_same(x, tuple(1 if i in axes else next(rest) for i in range(x.rank + len(axes))))


@shape_rule("Transpose")
def transpose(x: Value, *, perm: tuple[int, ...]) -> Type | Value:
    return x if perm == tuple(range(x.rank)) else Type(x.dtype, [x.shape[axis] for axis in perm])


def slice_bounds(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first index of a slice, and how many elements it takes. A negative step is an int."""
    if isinstance(step, int) and step < 0:
        first, last = (dims.clamp_index(bound, size, -1, size - 1) for bound in (start, end))
        return first, dims.ceildiv(dims.maximum(first - last, 0), -step)
    first, last = (dims.clamp_index(bound, size, 0, size) for bound in (start, end))
    # A start past the end need not be clamped to give no elements, and the formula stays simpler.
    count = last if start == 0 else dims.maximum(last - (start if dims.nonnegative(start) else first), 0)
    return first, dims.ceildiv(count, step)


@shape_rule("Slice")
def slice_(x: Value, *, axes: tuple[int, ...], starts: Shape, ends: Shape, steps: Shape) -> Type | Value:
    shape = list(x.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        shape[axis] = slice_bounds(shape[axis], start, end, step)[1]
    return _unless_same(x, tuple(shape)) if set(steps) == {1} else Type(x.dtype, shape)


@shape_rule("Split")
def split(x: Value, *, axis: int, split: Shape) -> list[Type] | Value:
    if len(split) == 1:
        return x
    return [Type(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in split]


@shape_rule("SplitToSequence")
def split_to_sequence(x: Value, lengths: Value | None = None, *, axis: int, keepdims: int = 1) -> Type:
    """Only ever a graph's output. The type is that of the sequence's items."""
    return Type(x.dtype, (*x.shape[:axis], *[None] * keepdims, *x.shape[axis + 1 :]))


@shape_rule("Concat")
def concat(*parts: Value, axis: int) -> Type | Value:
    if len(parts) == 1:
        return parts[0]
    if len({part.dtype for part in parts}) > 1 or axis < 0:
        raise TypeError(f"cannot join {parts} along axis {axis}")
    columns = list(zip(*(part.shape for part in parts), strict=True))
    shape = [next((size for size in column if isinstance(size, int)), column[0]) for column in columns]
    shape[axis] = dims.total(columns[axis])
    return Type(parts[0].dtype, shape)


@shape_rule("Pad")
def pad(x: Value, *, pads: Shape, **_: Any) -> Type | Value:
    """`pads` holds every axis's start, then every axis's end. The fill is `constant_value`."""
    if all(amount == 0 for amount in pads):
        return x
    return Type(x.dtype, [size + pads[i] + pads[i + x.rank] for i, size in enumerate(x.shape)])


@shape_rule("Trilu")
def trilu(x: Value, *, upper: int, k: Dim = 0) -> Type:
    return Type(x.dtype, x.shape)


@shape_rule("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, **_: Any) -> Type:
    n, c, h, w = x.shape
    return Type(x.dtype, (n, c // blocksize**2, h * blocksize, w * blocksize))


@shape_rule("BitCast")
def bit_cast(x: Value, *, to: DType) -> Type:
    return Type(to, x.shape)


@shape_rule("Identity")
def identity(x: Value) -> Type:
    return Type(x.dtype, x.shape)
