"""Reading and writing at indices, each of which is checked first. And sorting, and running sums."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Dim, DType, dims
from torchferry.graph.indices import resized
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.expressions import Expression
from torchferry.targets.tvm.kernel import Index, Kernel, Storage, ravel
from torchferry.targets.tvm.operators.pointwise import FORMULAS
from torchferry.targets.tvm.tensors import Tensor, of_size, plain, stored

_MOST_LEVELS = 48  # No axis has 2 ** 48 elements.
_OUT_OF_RANGE = "An index is out of range"


def _place(e: Emitter, k: Kernel, index: Expression, size: Dim) -> Expression:
    """A constant may count from the end. Other indices that may have been turned around already."""
    index, limit = k.let(ex.cast(index, "int64")), k.size(size)
    if e.node.needs()[1].static:
        index = k.let(ex.select(ex.lt(index, 0), ex.add(index, limit), index))
    k.check(ex.both(ex.le(0, index), ex.lt(index, limit)), "IndexError", e.located(_OUT_OF_RANGE))
    return index


def _checked(e: Emitter, index: Tensor, size: Dim) -> Tensor:
    if index.size is not None:
        place = dims.select(dims.lt(index.size, 0), index.size + size, index.size)
        outside = 1 - dims.ge(place, 0) * dims.lt(place, size)
        e.require(1 - outside * dims.ne(dims.prod(index.shape), 0), _OUT_OF_RANGE, "IndexError")
        return of_size(place, index.shape)
    known = e.node.needs()[1].known
    if known is not None and known.size and known.min() >= 0:
        e.require(dims.lt(int(known.max()), size), _OUT_OF_RANGE, "IndexError")
        return index
    places = Storage(DType.int64)
    with e.kernel((places, index.shape), name="check") as k:
        for at in k.nest(index.shape):
            k.store(places, ravel(at, index.shape), _place(e, k, index.at(k, at), size))
    return stored(places, index.shape)


@emits("Gather", "GatherElements")
def gather(e: Emitter, x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    whole_slices = e.node.op == "Gather"
    x, index = e.cheap(x), _checked(e, index, x.shape[axis])
    count, order = 1, plain(x.rank)
    if whole_slices:
        count = index.rank
        spans = [range(a + (a > axis) * (count - 1), a + 1 + (a >= axis) * (count - 1)) for a in x.order]
        order = tuple(a for span in spans for a in span)
    else:
        _require_within(e, index, x, axis)
    if (size := index.size) is not None:
        return x.viewed(e.shape, order, lambda at: (*at[:axis], size, *at[axis + count :]))

    def formula(k: Kernel, at: Index) -> Expression:
        place = k.index(ex.cast(index.at(k, at[axis : axis + count] if whole_slices else at), "int64"))
        return x.at(k, (*at[:axis], place, *at[axis + count :]))

    return Tensor(x.dtype, e.shape, order, formula=formula, costly=True, depth=1 + max(x.depth, index.depth))


def _require_within(e: Emitter, index: Tensor, x: Tensor, axis: int | None) -> None:
    filled = dims.ne(dims.prod(index.shape), 0)
    for i, (size, limit) in enumerate(zip(index.shape, x.shape, strict=True)):
        e.require(1 if i == axis else 1 - filled * dims.gt(size, limit))


@emits("ScatterElements")
def scatter(e: Emitter, x: Tensor, index: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    _require_within(e, index, x, axis)
    _require_within(e, index, updates, None)
    op, result = reduction.title(), Storage(x.dtype)
    op = {"Add": "Or"}.get(op, op) if x.dtype is DType.bool else op
    with e.kernel((result, x.shape)) as k:
        x.write(k, result, lambda at: ravel(at, x.shape))
        for at in k.nest(index.shape):
            address = ravel(resized(at, axis, k.index(_place(e, k, index.at(k, at), x.shape[axis]))), x.shape)
            value = updates.at(k, at)
            k.store(result, address, value if op == "None" else FORMULAS[op](k, k.load(result, address), value))
    return stored(result, e.shape)


@emits("CumSum", "CumProd")
def running(e: Emitter, x: Tensor, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    """Floats add up in float64, as in PyTorch."""
    wide, adding = DType.float64 if x.dtype.is_float else x.dtype, e.node.op == "CumSum"
    result, size = Storage(x.dtype), x.shape[axis]
    with e.kernel((result, x.shape)) as k:
        for row in k.rows(x.shape, [a for a in range(x.rank) if a != axis], dims.prod(x.shape)):
            total = k.local(wide)
            k.store(total, 0, ex.literal(not adding, wide))
            for step in k.loop(size):
                at, before = resized(tuple(row), axis, size - 1 - step if reverse else step), k.load(total)
                after = k.let((ex.add if adding else ex.mul)(before, ex.cast(x.at(k, at), ex.held_as(wide))))
                k.store(total, 0, after)
                k.store(result, ravel(at, x.shape), ex.cast(before if exclusive else after, ex.held_as(x.dtype)))
    return stored(result, e.shape)


@emits("TopK")
def top_k(e: Emitter, x: Tensor, *, K: Dim, axis: int, largest: int = 1, **_: Any) -> list[Tensor]:
    """A merge sort of places, in which each merge stops after K. It goes back and forth between two scratch rows."""
    x, size, shape = e.cheap(x), x.shape[axis], e.shape
    e.require(dims.ge(K, 0) * dims.le(K, size))
    values, places, scratch = Storage(x.dtype), Storage(DType.int64), Storage(DType.int64)

    def sort(k: Kernel, row: Index) -> None:
        first, side = ravel(row, resized(x.shape, axis, 1)) * 2 * size, k.local(DType.int64)

        def element(address: Dim) -> tuple[Expression, Expression]:
            place = k.load(scratch, address)
            return x.at(k, resized(row, axis, k.index(place))), place

        def merge(source: Dim, target: Dim, run: Dim, count: Dim) -> None:
            """Of `count` places from `source` on, the first `run` are in order, and so are the others."""
            taken = k.local(DType.int64)  # How many have come from the left.
            k.store(taken, 0, k.size(0))
            for i in k.loop(dims.minimum(count, K)):
                a = k.index(k.load(taken))
                right_remains = dims.lt(run + i - a, count)
                left, right = element(source + a), element(source + (run + i - a) * right_remains)
                ahead = _above(right[0], left[0]) if largest else _above(left[0], right[0])
                from_right = ex.both(ex.ne(k.size(right_remains), 0), ex.either(ex.le(k.size(run), k.size(a)), ahead))
                k.store(scratch, target + i, ex.select(from_right, right[1], left[1]))
                k.store(taken, 0, ex.select(from_right, k.size(a), k.size(a + 1)))

        for i in k.loop(size):
            k.store(scratch, first + i, k.size(i))
        k.store(side, 0, k.size(0))
        for level in k.loop(_MOST_LEVELS):
            run, read = k.index(ex.left(1, k.size(level))), k.index(k.load(side))
            for _unsorted in k.provided(dims.lt(run, size)):
                for pair in k.loop(dims.ceildiv(size, 2 * run)):
                    start, count = first + pair * 2 * run, dims.minimum(size - pair * 2 * run, 2 * run)
                    merge(start + read * size, start + (1 - read) * size, run, count)
                k.store(side, 0, k.size(1 - read))
        for i in k.loop(K):
            found = element(first + k.index(k.load(side)) * size + i)
            for storage, item in zip((values, places), found, strict=True):
                k.store(storage, ravel(resized(row, axis, i), shape), item)

    with e.kernel((values, shape), (places, shape), (scratch, (2, *x.shape))) as k:
        for row in k.rows(x.shape, [a for a in range(x.rank) if a != axis], dims.prod(x.shape) * 16):
            sort(k, tuple(row))
    return [stored(values, shape), stored(places, shape)]


def _above(a: Expression, b: Expression) -> Expression:
    """NaN is above infinity."""
    return ex.either(ex.lt(b, a), ex.both(ex.ne(a, a), ex.eq(b, b)))
