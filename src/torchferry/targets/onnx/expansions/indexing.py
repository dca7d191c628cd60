"""Gathers and scatters at old opsets, and where ONNX Runtime's kernels fall short."""

from __future__ import annotations

from torchferry.graph import Dim, DType, Value
from torchferry.graph.indices import checked, cropped, flat_index, merged, resized, spread, wrapped
from torchferry.graph.scans import neighbours, positions, scan
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands

# The operator that each reduction applies, and the first opset whose scatters have it.
_REDUCTIONS = {"add": ("Add", 16), "mul": ("Mul", 16), "max": ("Max", 18), "min": ("Min", 18)}


@expands("SignedIndex")
def signed_index(g: Lowerer, index: Value, *, size: Dim) -> Value:
    return index if g.opset >= 11 else wrapped(index, size)


@expands("Gather", below=11)
def gather_from_end(g: Lowerer, x: Value, index: Value, *, axis: int) -> Value | None:
    if index.known is None or (index.known >= 0).all():
        return None
    index = wrapped(index, x.shape[axis])
    return None if index.known is not None and (index.known < 0).any() else g.Gather(x, index, axis=axis)


@expands("NonZero")
def nonzero_of_bools(g: Lowerer, x: Value) -> Value | None:
    return None if x.dtype in (DType.bool, DType.int64, DType.float32) else g.NonZero(x.to(DType.bool))


def _element_places(x: Value, index: Value, axis: int) -> Value:
    """The index of GatherElements or ScatterElements, as one into the flattened `x`."""
    grid = [index if i == axis else positions(index, i) for i in range(x.rank)]
    return flat_index(grid, x.shape)


def _row_places(x: Value, index: Value) -> tuple[Value, Value]:
    """The operands of GatherND or ScatterND, with the indexed axes merged."""
    depth = x.g.fixed(index.shape[-1])
    return merged(x, 0, depth), flat_index([index.select(-1, i) for i in range(depth)], x.shape[:depth])


@emulates("GatherElements")
def gather_elements(g: Lowerer, x: Value, index: Value, *, axis: int) -> Value:
    return g.Gather(merged(x), _element_places(x, index, axis) if x.rank > 1 else index, axis=0)


@emulates("GatherND")
def gather_nd(g: Lowerer, x: Value, index: Value) -> Value:
    return g.Gather(*_row_places(x, index), axis=0)


@expands("ScatterND")
def scatter_nd(g: Lowerer, x: Value, index: Value, updates: Value, *, reduction: str | None = None) -> Value | None:
    """With a reduction, ONNX Runtime's threads can race on an index that repeats."""
    if g.opset >= 11 and not reduction:
        return None
    rows, places = _row_places(x, index) if index.shape[-1] != 1 else (x, index)
    updates = merged(updates, 0, index.rank - 1)
    places = spread(merged(places), 0, updates.shape)
    return g.ScatterElements(rows, places, updates, axis=0, reduction=reduction).reshape(*x.shape)


@expands("ScatterElements")
def scatter_elements(
    g: Lowerer, x: Value, index: Value, updates: Value, *, axis: int, reduction: str | None = None
) -> Value | None:
    if not reduction:
        return None if g.opset >= 11 else g.Scatter(x, index, updates, axis=axis)
    wide = DType.int32 if x.dtype is DType.bool else x.dtype.wide
    if wide is not x.dtype:
        return g.ScatterElements(x.to(wide), index, updates.to(wide), axis=axis, reduction=reduction).to(x.dtype)
    op, since = _REDUCTIONS[reduction]
    if g.opset >= since:
        return None
    narrow = index.node.needs()[0] if index.node.op == "Expand" else index
    sizes = (1,) * (x.rank - narrow.rank) + narrow.shape
    if (
        sizes == resized((1,) * x.rank, axis, index.shape[axis])
        and resized(index.shape, axis, x.shape[axis]) == x.shape
    ):
        return _reduce_by_sorting(x, axis, checked(merged(narrow), x.shape[axis]), updates, op)
    return _reduce_by_sorting(merged(x), 0, merged(_element_places(x, index, axis)), merged(updates), op).reshape(
        *x.shape
    )


def _reduce_by_sorting(x: Value, axis: int, places: Value, updates: Value, op: str) -> Value:
    """Sort the updates by place, reduce each run of equal places in log2(n) steps, and write its last."""
    g, count, size = x.g, places.numel, x.shape[axis]
    if count == 0:
        return x
    # One more key, which sorts last: it ends the last run, and TopK is never empty.
    keys = g.Concat(places, g.tensor([-1], DType.int64), axis=0)
    order = g.TopK(keys.to(DType.float64), K=count + 1, axis=0, outputs=2)[1]
    places, following = neighbours(g.Gather(keys, order, axis=0), 0, count)

    def join(place: Value, total: Value, next_place: Value, update: Value) -> list[Value]:
        return [next_place, g.Where(g.Equal(place, next_place), g.emit(op, total, update), update)]

    updates = g.Gather(updates, cropped(order, 0, count), axis=axis)
    totals = scan(join, places.reshape(*resized((1,) * x.rank, axis, count)), updates, axis=axis)[1]
    totals = g.emit(op, g.Gather(x, places, axis=axis), totals)
    # The partial totals go to a spare slice, since no opset says which of two writes to a place wins.
    targets = g.Where(g.Equal(places, following), size, places)
    spare = g.Concat(x, g.full(resized(x.shape, axis, 1), 0, x.dtype), axis=axis)
    return g.ScatterElements(spare, spread(targets, axis, totals.shape), totals, axis=axis).slice(axis, 0, -1)
