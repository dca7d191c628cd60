"""Matrix products and convolutions, which share one schedule.

The right operand is packed into panels of a few vectors' width: at compile time, if it is a weight.
A tile of rows by one panel adds up in registers. The left operand is read one number at a time, so it
can have any strides, and a convolution needs no copy of its patches.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchferry.graph import Dim, DType, Shape, Value, dims
from torchferry.graph.ir import Array
from torchferry.graph.kernels import evaluate
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.expressions import Expression
from torchferry.targets.tvm.kernel import Index, Kernel, Processor, Storage, ravel, typical, unravel
from torchferry.targets.tvm.operators.pointwise import require_broadcast
from torchferry.targets.tvm.tensors import Sink, Tensor, broadcast_index, channels_last, plain

_TILES = 32  # The most tiles that use a piece of a panel while it is in the cache.
_DEEPEST = 512  # The most rows of a panel in one piece.
_WORTH_FETCHING = 64  # The fewest rows of a piece for which the next is fetched ahead.
_THIN = 2  # A dynamic number of rows that turns out this small gets a loop of its own.
_MOST_ROWS = 8  # Each row of a tile takes a general register.


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def area(self) -> int:
        return self.rows * self.width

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
        *matrices, height, width = array.shape
        packed = np.empty((*matrices, math.ceil(width / tile.width), height, tile.width), array.dtype)
        for panel in range(packed.shape[-3]):
            part = array[..., value.g.fixed(tile.start(panel, width)) :][..., : tile.width]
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


class _Product:
    """`read` takes indices into `batch`, `rows` and `depth`. `place` gives the result's index for a column of a row."""

    def __init__(
        self,
        e: Emitter,
        batch: Shape,
        rows: Shape,
        depth: Shape,
        matrix: Tensor,
        read: Callable[[Kernel, Index, Index, Index], Expression],
        place: Callable[[Index, Index, Dim], Index],
    ) -> None:
        e.require(dims.eq(dims.prod(depth), matrix.shape[-2]))
        self.batch, self.rows, self.read, self.place = batch, rows, read, place
        self.dtype, self.matrices, self.columns = matrix.dtype, matrix.shape[:-2], matrix.shape[-1]
        self.count = dims.prod(rows)
        self.tile = _tile(e.processor, self.dtype, self.count, self.columns)
        self.packed = _packed(e, matrix, e.node.needs()[1], self.tile)
        self.outer, self.inner = _pieces(depth)

    def product(self, k: Kernel, sink: Sink) -> None:
        """A thread's task is one panel, for one block of tiles."""
        tile, pieces, steps = self.tile, dims.prod(self.outer), dims.prod(self.inner)
        tiles, panels = dims.ceildiv(self.count, tile.rows), dims.ceildiv(self.columns, tile.width)
        blocks = dims.ceildiv(tiles, _TILES)
        tasks = (*self.batch, blocks, panels)
        for task in k.loop(
            dims.prod(tasks), work=dims.prod([*self.batch, self.count, self.columns, pieces, steps]) // 8
        ):
            *batch, block, panel = map(k.named, unravel(task, tasks), tasks)
            begin = k.named(block * tiles // blocks)
            owned = k.named((block + 1) * tiles // blocks - begin)
            matrix = ravel(broadcast_index(batch, self.batch, self.matrices), self.matrices)
            sums = k.local(self.dtype, tile.area * (1 if pieces == 1 else _TILES))
            for piece in k.loop(pieces):
                start = ((matrix * panels + panel) * pieces + piece) * steps * tile.width
                for t in k.loop(owned):
                    first, slot = (begin + t) * tile.rows, 0 if pieces == 1 else t * tile.area
                    registers = self._multiply(k, tuple(batch), first, piece, start, (t, owned))
                    lane = k.lane(tile.lanes)
                    vectors = [offset + lane for offset in range(0, tile.area, tile.lanes)]
                    for _ in k.provided(dims.gt(piece, 0)):
                        for at in vectors:
                            k.store(registers, at, ex.add(k.load(registers, at), k.load(sums, slot + at)))
                    for at in vectors:
                        k.store(sums, slot + at, k.load(registers, at))
                    for _ in k.provided(dims.eq(piece, pieces - 1)):
                        for row, column in self._filled(k, first):
                            whole = tile.start(panel, self.columns) + column
                            index = self.place(tuple(batch), unravel(first + row, self.rows), whole)
                            sink(index, k.load(sums, slot + row * tile.width + column))

    def _multiply(self, k: Kernel, batch: Index, first: Dim, piece: Dim, start: Dim, turn: tuple[Dim, Dim]) -> Storage:
        """The tile from row `first` on, times the piece at `start`. Past the last row, it repeats that row."""
        tile, steps, (t, owned) = self.tile, dims.prod(self.inner), turn
        lane, registers = k.lane(tile.lanes), k.local(self.dtype, tile.area)
        vectors = [offset + lane for offset in range(0, tile.area, tile.lanes)]
        for at in vectors:
            k.store(registers, at, ex.literal(0, self.dtype))
        thin = dims.le(self.count, _THIN) if tile.rows > _THIN else 0
        for height in (n for n, applies in ((_THIN, thin), (tile.rows, 1 - thin)) for _ in k.provided(applies)):
            rows = [unravel(k.named(dims.minimum(first + r, self.count - 1)), self.rows) for r in range(height)]
            for within in k.nest(self.inner):
                step, (*taps, high, low) = ravel(within, self.inner), (*unravel(piece, self.outer), *within)
                # While the tiles use one piece, each fetches its share of the next.
                if height > _THIN and typical(steps) >= _WORTH_FETCHING:
                    share = (t * steps + step) * dims.ceildiv(tile.width, owned)
                    k.prefetch(self.packed, start + steps * tile.width + share)
                right = [k.load(self.packed, start + step * tile.width + at) for at in vectors[: tile.vectors]]
                for r, row in enumerate(rows):
                    left = k.let(ex.spread(self.read(k, batch, row, (*taps, high * self.inner[-1] + low)), tile.lanes))
                    for at, factor in zip(vectors[r * tile.vectors :], right, strict=False):
                        k.store(registers, at, ex.add(ex.mul(left, factor), k.load(registers, at)))
        return registers

    def _filled(self, k: Kernel, first: Dim) -> Iterator[tuple[Dim, Dim]]:
        """The places in a tile that are part of the result."""
        tile = self.tile
        for row in k.loop(tile.rows if self.count % tile.rows == 0 else dims.minimum(self.count - first, tile.rows)):
            for column, _ in k.vectors(dims.minimum(self.columns, tile.width), tile.lanes):
                yield row, column


def _strided(e: Emitter, x: Tensor, axes: range) -> Tensor:
    return x if x.is_strided(axes) else e.store(x, x.order)


@emits("MatMul", "PackedMatMul")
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

    def read(k: Kernel, batch: Index, row: Index, depth: Index) -> Expression:
        return a.at(k, (*broadcast_index((*batch, *row), shape[:-1], a.shape[:-1]), *depth))

    def place(batch: Index, row: Index, column: Dim) -> Index:
        return (*batch, *row, column)

    loops = _Product(e, shape[:cut], shape[cut:-1], a.shape[-1:], matrix, read, place).product
    return Tensor(a.dtype, shape, plain(len(shape)), loops=loops, costly=True)


@emits("Convolve")
def convolve(e: Emitter, x: Tensor, matrix: Tensor, *, kernel_shape: Shape, strides: Shape, dilations: Shape) -> Tensor:
    x, (groups, _, columns), shape = _strided(e, x, range(1, x.rank)), matrix.shape, e.shape
    channels = x.shape[1] // groups
    e.require(dims.eq(channels * groups, x.shape[1]))
    for size in shape[2:]:
        e.require(dims.ge(size, 1))

    def read(k: Kernel, group: Index, row: Index, depth: Index) -> Expression:
        axes = zip(row[1:], strides, depth, dilations, strict=False)
        places = (at * stride + tap * dilation for at, stride, tap, dilation in axes)
        return x.at(k, (row[0], group[0] * channels + depth[-1], *places))

    def place(group: Index, row: Index, column: Dim) -> Index:
        return (row[0], group[0] * columns + column, *row[1:])

    loops = _Product(e, (groups,), (shape[0], *shape[2:]), (*kernel_shape, channels), matrix, read, place).product
    return Tensor(x.dtype, shape, channels_last(x.rank), loops=loops, costly=True)
