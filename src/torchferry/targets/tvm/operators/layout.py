"""Views, which cost nothing, and the operators that join tensors or turn sizes into tensors and back."""

from __future__ import annotations

import functools

from tvm import relax

from torchferry.graph import Dim, DType, Shape, dims
from torchferry.graph.indices import resized
from torchferry.graph.shapes.layout import slice_bounds
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.kernel import Index, Storage, typical
from torchferry.targets.tvm.operators.pointwise import require_broadcast
from torchferry.targets.tvm.tensors import Tensor, broadcast_index, layout, of_size, plain, stored


@emits("Sizes")
def sizes(e: Emitter, *, value: Dim | Shape) -> Tensor:
    if not isinstance(value, tuple):
        return of_size(value)

    def pick(index: Index) -> Dim:
        return sum(size * dims.eq(index[0], place) for place, size in enumerate(value))

    return Tensor(DType.int64, e.shape, plain(1), formula=lambda k, index: k.size(pick(index)))


@emits("Iota")
def iota(e: Emitter, *, count: Dim) -> Tensor:
    e.require(dims.ge(count, 0))
    return Tensor(DType.int64, e.shape, plain(1), formula=lambda k, index: k.size(index[0]))


@emits("AsSize")
def as_size(e: Emitter, x: Tensor, *, symbol: dims.Symbol) -> Tensor:
    size = x.size
    if size is None:  # Relax takes every size for not negative, so the number comes as a difference of two.
        parts, above, below = Storage(DType.int64), e.variable(), e.variable()
        with e.kernel((parts, (2,))) as k:
            number = x.at(k, ())
            k.store(parts, 0, ex.select(ex.lt(number, 0), 0, number))
            k.store(parts, 1, ex.select(ex.lt(number, 0), ex.sub(0, number), 0))
        read = relax.call_pure_packed("vm.builtin.tensor_to_shape", e.handle(parts), ty_args=relax.ShapeType(ndim=2))
        e.bind(e.bind(read), relax.ShapeType([e.size(above), e.size(below)]))
        size = above - below
    e.agree([symbol.expr], [size])
    return of_size(symbol.expr)


def _require_sizes(e: Emitter) -> None:
    for size in e.shape:
        e.require(dims.ge(size, 0))


@emits("Reshape")
def reshape(e: Emitter, x: Tensor, *, shape: Shape) -> Tensor:
    _require_sizes(e)
    e.require(dims.eq(dims.prod(x.shape), dims.prod(shape)))
    return x.reshaped(e.shape)


@emits("Transpose")
def transpose(e: Emitter, x: Tensor, *, perm: tuple[int, ...]) -> Tensor:
    return x.viewed(e.shape, list(map(perm.index, x.order)), lambda i: [i[perm.index(a)] for a in range(x.rank)])


@emits("Expand")
def expand(e: Emitter, x: Tensor, *, shape: Shape) -> Tensor:
    _require_sizes(e)
    require_broadcast(e, x.shape, shape)
    return e.cheap(x).viewed(e.shape, plain(len(shape)), lambda index: broadcast_index(index, shape, x.shape))


@emits("Slice")
def slice_(e: Emitter, x: Tensor, *, axes: tuple[int, ...], starts: Shape, ends: Shape, steps: Shape) -> Tensor:
    firsts: list[Dim] = [0] * x.rank
    strides: list[Dim] = [1] * x.rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        e.require(1 if isinstance(step, int) else dims.ge(step, 1))
        firsts[axis], strides[axis] = slice_bounds(x.shape[axis], start, end, step)[0], step
    return x.viewed(e.shape, x.order, lambda index: [a + i * b for a, i, b in zip(firsts, index, strides, strict=True)])


def _shifted(index: Index, starts: Shape) -> Index:
    return tuple(place + start for place, start in zip(index, starts, strict=True))


@emits("Concat", fuses=True)
def concat(e: Emitter, *parts: Tensor, axis: int) -> Tensor:
    shape, storage = e.shape, Storage(parts[0].dtype)
    order = max(parts, key=lambda x: typical(x.shape[axis])).order
    for part in parts:
        e.agree([s for i, s in enumerate(shape) if i != axis], [s for i, s in enumerate(part.shape) if i != axis])
    address = layout(shape, order)
    starts: list[Dim] = [0] * len(shape)
    with e.kernel((storage, shape)) as k:
        for part in parts:
            part.write(k, storage, functools.partial(lambda s, index: address(_shifted(index, s)), tuple(starts)))
            starts[axis] += part.shape[axis]
    return stored(storage, shape, order)


@emits("Pad", fuses=True)
def pad(e: Emitter, x: Tensor, *, pads: Shape, constant_value: float = 0, mode: str = "constant") -> Tensor:
    """Only with a constant, and by fixed amounts that are not negative."""
    shape, storage, fill = e.shape, Storage(x.dtype), ex.literal(constant_value, x.dtype)
    address, (*outer, inner) = layout(shape, x.order), x.order
    with e.kernel((storage, shape)) as k:
        for index in k.rows(shape, outer, 0):
            inside = dims.prod(dims.ge(index[i], pads[i]) * dims.lt(index[i], pads[i] + x.shape[i]) for i in outer)
            for _ in k.provided(1 - inside * int(shape[inner] == x.shape[inner])):
                for place, _lane in k.vectors(shape[inner], e.processor.lanes(x.dtype)):
                    k.store(storage, address(resized(tuple(index), inner, place)), fill)
        x.write(k, storage, lambda index: address(_shifted(index, pads[: x.rank])))
    return stored(storage, shape, x.order)
