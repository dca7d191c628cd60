"""Writing at indices and masks, with or without a reduction of what lands on one place."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.indices import along, at_least_1d, cropped, merged, resized, signed, spliced, spread
from torchferry.graph.shapes.layout import slice_bounds
from torchferry.ops.elementwise import add, scaled
from torchferry.ops.indexing import Indices, Selection, is_mask, true_places
from torchferry.ops.registry import Axis, Promoted, translates

# PyTorch's names that ONNX spells otherwise.
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def scatter_elements(
    x: Value, axis: int, index: Value, updates: Value, reduce: str | None = None, include_self: bool = True
) -> Value:
    """`index` and `updates` have one shape. `reduce` is a name of PyTorch's, or None to overwrite."""
    g = x.g
    if reduce is None:
        return g.ScatterElements(x, index, updates, axis=axis)
    reduction = _REDUCTIONS.get(reduce, reduce)
    if not include_self:
        neutral = {"add": 0, "mul": 1, "max": x.dtype.lowest, "min": x.dtype.highest}[reduction]
        x = scatter_elements(x, axis, index, g.full(index.shape, neutral, x.dtype))
    if reduce == "mean":
        totals = scatter_elements(wide(x), axis, index, updates.to(x.dtype.wide), "sum")
        ones = [g.full(shape, 1, DType.int64) for shape in (x.shape, index.shape)]
        counts = scatter_elements(ones[0], axis, index, ones[1], "sum", include_self)
        if x.dtype.is_float:
            return (totals / counts.to(totals.dtype)).to(x.dtype)
        totals = totals.to(DType.int64)
        return ((totals - totals % counts) / counts).to(x.dtype)
    result = g.ScatterElements(x, index, updates, axis=axis, reduction=reduction)
    if reduction in ("max", "min") and x.dtype.is_float:  # Runtimes let a number replace a NaN.
        result = g.Where(g.IsNaN(x), x, result)
        return scatter_elements(result, axis, index, g.Where(g.IsNaN(updates), updates, -0.0), "sum")
    return result


def scatter_slices(
    x: Value, axis: int, index: Value, updates: Value, reduce: str | None = None, include_self: bool = True
) -> Value:
    """The same for whole slices of an axis: `index` is a vector, and `updates` broadcasts to those slices."""
    updates = updates.expand(*resized(x.shape, axis, index.numel))
    if axis == 0 and x.rank > 1 and reduce is None:
        return x.g.ScatterND(x, index.to(DType.int64).unsqueeze(1), updates)
    return scatter_elements(x, axis, spread(index, axis, updates.shape), updates, reduce, include_self)


@translates("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(g: Builder, x: Value, indices: Indices, values: Promoted, accumulate: bool, *_: Any) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and is_mask(given[0][1]) and (put := _put_alike(x, *given[0], values, accumulate)):
        return put
    chosen = Selection.of(x, indices)
    values = values.squeeze(*range(values.rank - len(chosen.shape)))
    target, index = chosen.flat()
    if values.numel == 1:
        values = values.reshape()
    else:
        values = merged(values.expand(*chosen.shape), chosen.axis, chosen.axis + index.rank)
    result = scatter_slices(target, chosen.axis, merged(index), values, "sum" if accumulate else None)
    return result.reshape(*chosen.x.shape).permute(*map(chosen.perm.index, range(chosen.x.rank))).reshape(*x.shape)


def _put_alike(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value | None:
    """`x[mask] = values` as a Where, if every chosen place gets the same."""
    after = x.rank - axis - mask.rank
    values = values.squeeze(*range(values.rank - (axis + 1 + after)))
    if values.rank > after:
        cut = values.rank - after - 1
        if values.shape[cut] != 1:
            return None
        values = values.reshape(*values.shape[:cut], *[1] * mask.rank, *values.shape[cut + 1 :])
    if accumulate:
        values = add(x.g, x, values)
    mask = mask.to(DType.bool).unsqueeze(*range(mask.rank, mask.rank + after))
    return x.g.shaped(x.g.Where(mask, values, x), x.shape)


@translates("put")
def put(g: Builder, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    return index_put(g, merged(x), [merged(index)], merged(source), accumulate).reshape(*x.shape)


@translates("masked_scatter")
def masked_scatter(g: Builder, x: Value, mask: Value, source: Value) -> Value:
    shape = dims.broadcast_shapes(x.shape, mask.shape)
    # A mask that is only repeated along the last axes chooses whole rows, which are much faster to write.
    mask = mask.node.needs()[0] if mask.node.op == "Expand" else mask
    sizes = (1,) * (len(shape) - mask.rank) + mask.shape
    cut = max((axis + 1 for axis, size in enumerate(sizes) if size != 1), default=0)
    places = true_places(mask.reshape(*sizes[:cut]).expand(*shape[:cut]))
    rows = cropped(merged(source), 0, places.numel * dims.prod(shape[cut:])).reshape(places.numel, *shape[cut:])
    return scatter_slices(merged(x.expand(*shape), 0, cut), 0, places, rows).reshape(*shape)


@translates("scatter", "scatter_add", "scatter_reduce")
def scatter(
    g: Builder,
    x: Value,
    axis: Axis,
    index: Value,
    source: Promoted,
    how: str | None = None,
    *,
    op: str,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if index.numel == 0:  # Its rank may be any.
        return x
    index = at_least_1d(index)
    for place, size in enumerate(index.shape if source.rank else ()):
        source = cropped(source, place, size)
    how = "sum" if op == "scatter_add" else how or reduce
    result = scatter_elements(at_least_1d(x), axis, index, source.expand(*index.shape), how, include_self)
    return result.reshape(*x.shape)


@translates("index_copy", "index_reduce")
def index_reduce(
    g: Builder, x: Value, axis: Axis, index: Value, source: Value, how: str | None = None, *, include_self: bool = True
) -> Value:
    return scatter_slices(at_least_1d(x), axis, merged(index), source, how, include_self).reshape(*x.shape)


@translates("index_add")
def index_add(g: Builder, x: Value, axis: Axis, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    return index_reduce(g, x, axis, index, scaled(source, alpha), "sum")


@translates("index_fill")
def index_fill(g: Builder, x: Value, axis: Axis, index: Value, fill: Promoted) -> Value:
    size = x.shape[axis] if x.rank else 1
    hits = scatter_slices(g.full([size], False, DType.bool), 0, signed(merged(index), size), g.tensor(True))
    return g.Where(along(hits, axis, x.rank), fill, x).reshape(*x.shape)


@translates("slice_scatter")
def slice_scatter(
    g: Builder, x: Value, source: Promoted, axis: Axis, start: Dim | None, end: Dim | None, step: Dim
) -> Value:
    first, _ = slice_bounds(x.shape[axis], 0 if start is None else start, dims.END, 1)
    if step == 1:
        return spliced(x, axis, first, source)
    return scatter_slices(x, axis, g.arange(source.shape[axis]) * step + first, source)


@translates("select_scatter")
def select_scatter(g: Builder, x: Value, source: Promoted, axis: Axis, index: Dim) -> Value:
    return scatter_slices(x, axis, signed(g.tensor([index], DType.int64), x.shape[axis]), source.unsqueeze(axis))
