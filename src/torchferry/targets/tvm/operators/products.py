"""Matrix products and convolutions, which share one schedule.

The right operand is packed into panels of a few vectors' width: at compile time, if it is a weight.
A tile of rows by one panel adds up in registers. The left operand is read one number at a time, so it
can have any strides, and a convolution needs no copy of its patches.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchferry.graph import Dim, DType, Shape, Value, dims
from torchferry.graph.ir import Array
from torchferry.graph.kernels import evaluate
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.kernel import Index, Kernel, Processor, Storage, ravel, typical, unravel
from torchferry.targets.tvm.operators.pointwise import require_broadcast
from torchferry.targets.tvm.tensors import Order, Sink, Tensor, broadcast_index, channels_last, plain

_TILES = 32  # The most tiles that use a piece of a panel while it is in the cache.
_DEEPEST = 512  # The most rows of a panel in one piece.
_MOST_ROWS = 8  # Each row of a tile takes a general register.


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def start(self, panel: Dim, columns: Dim) -> Dim:
        """The last panel overlaps the one before it."""
        if columns % self.width == 0:
            return panel * self.width
        return dims.minimum(panel * self.width, dims.maximum(columns - self.width, 0))


def _tile(processor: Processor, dtype: DType, rows: Dim, columns: Dim) -> Tile:
    """The one that takes the fewest cycles, at two loads and two multiplications in each."""
    lanes = processor.lanes(dtype)
    if isinstance(columns, int):
        lanes = min(lanes, 1 << max(columns - 1, 0).bit_length())

    def cycles(tile: Tile) -> float:
        count = math.ceil(rows / tile.rows) if isinstance(rows, int) else 1 / tile.rows
        products, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        return (
            count * math.ceil(typical(columns) / tile.width) * (max(products, loads, 8) + loads / 4 + tile.vectors / 2)
        )

    tiles = itertools.starmap(Tile, itertools.product(range(1, _MOST_ROWS + 1), range(1, 6), [lanes]))
    return min((t for t in tiles if (t.rows + 1) * t.vectors < processor.registers), key=cycles)


def _packed(e: Emitter, matrix: Tensor, value: Value, tile: Tile) -> Storage:
    """[..., depth, column] as [..., panel, depth, column]. A lone panel that is too wide repeats its last column."""
    *batch, depth, columns = matrix.shape
    panels = dims.ceildiv(columns, tile.width)

    def arrange() -> Array:
        array = evaluate(value)
        packed = np.empty((*array.shape[:-2], panels, array.shape[-2], tile.width), array.dtype)  # type: ignore[arg-type]
        for panel in range(packed.shape[-3]):
            part = array[..., tile.start(panel, columns) :][..., : tile.width]  # type: ignore[misc]
            packed[..., panel, :, : part.shape[-1]] = part
            packed[..., panel, :, part.shape[-1] :] = part[..., -1:]
        return packed

    def source(index: Index) -> Index:
        column = tile.start(index[-3], columns) + index[-1]
        return (
            *index[:-3],
            index[-2],
            column if dims.ge(columns, tile.width) == 1 else dims.minimum(column, columns - 1),
        )

    if value.static:
        return e.constant((value, tile.width), matrix.dtype, arrange)
    shape = (*batch, panels, depth, tile.width)
    return e.storage(matrix.viewed(shape, plain(len(shape)), source))


def _pieces(depth: Shape) -> tuple[Shape, Shape]:
    """The summed axes, the last one split in two, as those that count pieces and those within a piece."""
    *taps, last = depth
    inner = last
    if isinstance(last, int) and last > _DEEPEST:
        inner = next((n for n in range(_DEEPEST, _DEEPEST // 8, -1) if last % n == 0), last)
    axes = (*taps, last // inner if inner != last else 1, inner)
    cut = next((i for i in range(len(axes)) if typical(dims.prod(axes[i:])) <= _DEEPEST * 1.5), len(axes) - 1)
    return axes[:cut], axes[cut:]


def _product(
    e: Emitter,
    order: Order,
    batch: Shape,
    rows: Shape,
    depth: Shape,
    read: Callable[[Kernel, Index, Index, Index], Any],
    matrix: Tensor,
    place: Callable[[Index, Index, Dim], Index],
) -> Tensor:
    """`read` takes indices into `batch`, `rows` and `depth`. `place` gives the result's index for a column of a row."""
    dtype, columns, count = matrix.dtype, matrix.shape[-1], dims.prod(rows)
    e.require(dims.eq(dims.prod(depth), matrix.shape[-2]))
    tile = _tile(e.processor, dtype, count, columns)
    packed, (outer, inner) = _packed(e, matrix, e.node.needs()[1], tile), _pieces(depth)
    pieces, steps, panels = dims.prod(outer), dims.prod(inner), dims.ceildiv(columns, tile.width)
    tiles = dims.ceildiv(count, tile.rows)
    blocks, area = dims.ceildiv(tiles, _TILES), tile.rows * tile.width

    def accumulate(
        k: Kernel, sums: Storage, slot: Dim, at: Index, first: Dim, piece: Dim, start: Dim, ahead: Any
    ) -> None:
        lane, registers = k.lane(tile.lanes), k.local(dtype, area)
        vectors = [offset + lane for offset in range(0, area, tile.lanes)]
        indices = [unravel(k.index(k.size(dims.minimum(first + r, count - 1))), rows) for r in range(tile.rows)]
        for vector in vectors:
            k.store(registers, vector, ex.literal(0, dtype))
        for within in k.nest(inner):
            step, (*taps, high, low) = ravel(within, inner), (*unravel(piece, outer), *within)
            if ahead:
                k.prefetch(packed, start + steps * tile.width + ahead(step))
            right = [k.load(packed, start + step * tile.width + vector) for vector in vectors[: tile.vectors]]
            for r, row in enumerate(indices):
                left = k.let(ex.spread(read(k, at, row, (*taps, high * inner[-1] + low)), tile.lanes))
                for vector, factor in zip(vectors[r * tile.vectors :], right, strict=False):
                    k.store(registers, vector, ex.add(ex.mul(left, factor), k.load(registers, vector)))
        for _ in k.provided(dims.gt(piece, 0)):
            for vector in vectors:
                k.store(registers, vector, ex.add(k.load(registers, vector), k.load(sums, slot + vector)))
        for vector in vectors:
            k.store(sums, slot + vector, k.load(registers, vector))

    def product(k: Kernel, sink: Sink) -> None:
        tasks = (*batch, blocks, panels)
        for task in k.loop(dims.prod(tasks), work=dims.prod([*batch, count, columns, *depth]) // 8):
            *others, block, panel = (
                i if i == 0 else k.index(k.size(i), n) for i, n in zip(unravel(task, tasks), tasks, strict=True)
            )
            at, sums = tuple(others), k.local(dtype, area * (1 if pieces == 1 else _TILES))
            begin = k.index(k.size(block * tiles // blocks)) if blocks != 1 else 0
            owned = k.index(k.size((block + 1) * tiles // blocks - begin)) if blocks != 1 else tiles
            own = ravel(broadcast_index(at, batch, matrix.shape[:-2]), matrix.shape[:-2]) * panels + panel
            for piece in k.loop(pieces):
                for t in k.loop(owned):
                    first, slot = (begin + t) * tile.rows, 0 if pieces == 1 else t * area
                    # While the tiles use one piece, they fetch the next from memory, each an equal share.
                    stride = dims.ceildiv(tile.width, owned)
                    ahead = (
                        (lambda step, t=t, stride=stride: (t * steps + step) * stride) if typical(steps) >= 64 else None
                    )
                    accumulate(k, sums, slot, at, first, piece, (own * pieces + piece) * steps * tile.width, ahead)
                    for _ in k.provided(dims.eq(piece, pieces - 1)):
                        for r in k.loop(
                            tile.rows if count % tile.rows == 0 else dims.minimum(count - first, tile.rows)
                        ):
                            for column, _lane in k.vectors(dims.minimum(columns, tile.width), tile.lanes):
                                index = place(at, unravel(first + r, rows), tile.start(panel, columns) + column)
                                sink(index, k.load(sums, slot + r * tile.width + column))

    return Tensor(dtype, e.shape, order, loops=product, cost=1)


def _strided(e: Emitter, x: Tensor, axes: range) -> Tensor:
    return x if x.is_strided(axes) else e.store(x, x.order)


@emits("MatMul")
def matmul(e: Emitter, a: Tensor, b: Tensor) -> Tensor:
    """Both have at least two axes. The axes on which `b` is broadcast count as more rows."""
    a, shape = _strided(e, a, range(a.rank - 1, a.rank)), e.shape
    for x in (a, b):
        require_broadcast(e, x.shape[:-2], shape[:-2])
    cut = len(shape) - 2
    for size in reversed((1,) * (len(shape) - b.rank) + b.shape[:-2]):
        if size != 1:
            break
        cut -= 1
    matrix = b.reshaped((*b.shape[: max(b.rank - len(shape) + cut, 0)], *b.shape[-2:]))

    def read(k: Kernel, batch: Index, row: Index, depth: Index) -> Any:
        return a.at(k, (*broadcast_index((*batch, *row), shape[:-1], a.shape[:-1]), *depth))

    def place(batch: Index, row: Index, column: Dim) -> Index:
        return (*batch, *row, column)

    return _product(e, plain(len(shape)), shape[:cut], shape[cut:-1], a.shape[-1:], read, matrix, place)


@emits("Convolve")
def convolve(e: Emitter, x: Tensor, matrix: Tensor, *, kernel_shape: Shape, strides: Shape, dilations: Shape) -> Tensor:
    x, (groups, _, columns), shape = _strided(e, x, range(1, x.rank)), matrix.shape, e.shape
    channels = x.shape[1] // groups
    e.require(dims.eq(channels * groups, x.shape[1]))
    for size in shape[2:]:
        e.require(dims.ge(size, 1))

    def read(k: Kernel, group: Index, row: Index, depth: Index) -> Any:
        axes = zip(row[1:], strides, depth, dilations, strict=False)
        places = (at * stride + tap * dilation for at, stride, tap, dilation in axes)
        return x.at(k, (row[0], group[0] * channels + depth[-1], *places))

    def place(group: Index, row: Index, column: Dim) -> Index:
        return (row[0], group[0] * columns + column, *row[1:])

    rows, depth = (shape[0], *shape[2:]), (*kernel_shape, channels)
    return _product(e, channels_last(x.rank), (groups,), rows, depth, read, matrix, place)
