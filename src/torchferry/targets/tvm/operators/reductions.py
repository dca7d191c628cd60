"""Reductions over axes and over sliding windows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry.graph import Dim, DType, Shape, dims
from torchferry.graph.windows import Window
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.expressions import Expression
from torchferry.targets.tvm.kernel import Index, Kernel, ravel, typical
from torchferry.targets.tvm.operators.pointwise import FORMULAS
from torchferry.targets.tvm.tensors import Order, Sink, Tensor, channels_last

_COMBINED_BY = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_CHAINS = 4  # Vectors that add up side by side, so that none waits for the last.


def _width(lane: Dim) -> int:
    return int(dims.interval(lane)[1]) + 1


def _fold(k: Kernel, op: str, dtype: DType, lane: Dim, terms: Iterable[Expression]) -> Expression:
    """Combine the terms that a generator yields from inside its loops, lane by lane."""
    total = k.local(dtype, _width(lane))
    start = {"Add": 0, "Mul": 1, "Max": dtype.lowest, "Min": dtype.highest}[op]
    k.store(total, lane, ex.literal(start, dtype))
    for term in terms:
        k.store(total, lane, FORMULAS[op](k, k.load(total, lane), term))
    return k.load(total, lane)


def _across_lanes(k: Kernel, op: str, dtype: DType, vector: Expression) -> Expression:
    width = ex.lanes_of(vector)
    halves = k.local(dtype, width)
    k.store(halves, k.lane(width), vector)
    while width := width // 2:
        lane = k.lane(width)
        k.store(halves, lane, FORMULAS[op](k, k.load(halves, lane), k.load(halves, width + lane)))
    return k.load(halves)


def _reduction(
    dtype: DType, shape: Shape, order: Order, effort: Dim, element: Callable[[Kernel, Index, Dim], Expression]
) -> Tensor:
    """Vectors run along an axis of the result."""

    def reduce(k: Kernel, sink: Sink) -> None:
        for index, lane in k.points(shape, order, dtype, effort=effort, unroll=_CHAINS):
            sink(index, element(k, index, lane))

    return Tensor(dtype, shape, order, loops=reduce, costly=True)


@emits(*_COMBINED_BY)
def over_axes(e: Emitter, x: Tensor, *, axes: tuple[int, ...], keepdims: int) -> Tensor:
    op, shape, dtype = _COMBINED_BY[e.node.op], e.shape, x.dtype
    kept = [axis for axis in range(x.rank) if keepdims or axis not in axes]
    order = tuple(kept.index(axis) for axis in x.order if axis in kept)
    reduced = [axis for axis in x.order if axis in axes and x.shape[axis] != 1]
    sizes, lanes = [x.shape[axis] for axis in reduced], e.processor.lanes(dtype)

    def read(k: Kernel, index: Index, places: Index) -> Expression:
        found = dict(zip(kept, index, strict=True)) | dict(zip(reduced, places, strict=True))
        return x.at(k, tuple(found.get(axis, 0) for axis in range(x.rank)))

    def element(k: Kernel, index: Index, lane: Dim) -> Expression:
        return _fold(k, op, dtype, lane, (read(k, index, places) for places in k.nest(sizes)))

    innermost = [axis for axis in x.order if x.shape[axis] != 1][-1:]
    if not reduced or innermost != reduced[-1:] or typical(sizes[-1]) < lanes:
        return _reduction(dtype, shape, order, dims.prod(sizes), element)
    *outer, length = sizes
    width = lanes * (_CHAINS if length % (lanes * _CHAINS) == 0 else 1)

    def reduce_rows(k: Kernel, sink: Sink) -> None:
        """Vectors run along a reduced axis."""
        for row in k.rows(shape, order, dims.prod(x.shape)):
            index, lane, whole = tuple(row), k.lane(width), length // width
            vectors = (read(k, index, (*at[:-1], at[-1] * width + lane)) for at in k.nest([*outer, whole]))
            total = _across_lanes(k, op, dtype, _fold(k, op, dtype, lane, vectors))
            if length % width != 0:
                rest = (read(k, index, (*at[:-1], whole * width + at[-1])) for at in k.nest([*outer, length % width]))
                total = FORMULAS[op](k, total, _fold(k, op, dtype, 0, rest))
            sink(index, total)

    return Tensor(dtype, shape, order, loops=reduce_rows, costly=True)


def _taps(k: Kernel, window: Window, index: Index, sizes: Shape) -> Iterator[tuple[Index, Index]]:
    """Loop over the taps that are not in the padding. Yields each one's index in the window, and in the image."""

    def from_axis(i: int, taps: Index, places: Index) -> Iterator[tuple[Index, Index]]:
        if i == len(sizes):
            yield taps, places
            return
        for tap in k.loop(window.kernel_shape[i]):
            place = index[2 + i] * window.strides[i] + tap * window.dilations[i] - window.pads[i]
            with k.when(ex.lt(*(ex.cast(k.size(size), "uint64") for size in (place, sizes[i])))):
                yield from from_axis(i + 1, (*taps, tap), (*places, place))

    return from_axis(0, (), ())


def _windowed(e: Emitter, dtype: DType, window: Window, element: Callable[[Kernel, Index, Dim], Expression]) -> Tensor:
    """Vectors run along the channels, where no lane is in the padding while another is not."""
    shape, order, lanes = e.shape, channels_last(len(e.shape)), e.processor.lanes(dtype)
    for size in shape[2:]:
        e.require(dims.ge(size, 1))

    def slide(k: Kernel, sink: Sink) -> None:
        for row in k.rows(shape, order[:-2], dims.prod([*shape, *window.kernel_shape])):
            for row[-1] in k.loop(shape[-1]):
                for row[1], lane in k.vectors(shape[1], lanes, lanes * _CHAINS):
                    sink(tuple(row), element(k, tuple(row), lane))

    return Tensor(dtype, shape, order, loops=slide, costly=True)


def _image(e: Emitter, x: Tensor) -> Tensor:
    order = channels_last(x.rank)
    return e.store(x, None if x.order == order else order)


@emits("Depthwise")
def depthwise(e: Emitter, x: Tensor, w: Tensor, **attrs: Any) -> Tensor:
    x, w, window = _image(e, x), e.cheap(w), Window(w.shape[:-1], **attrs)
    e.require(dims.eq(x.shape[1], w.shape[-1]))

    def element(k: Kernel, index: Index, lane: Dim) -> Expression:
        taps = _taps(k, window, index, x.shape[2:])
        terms = (ex.mul(x.at(k, (*index[:2], *place)), w.at(k, (*tap, index[1]))) for tap, place in taps)
        return _fold(k, "Add", x.dtype, lane, terms)

    return _windowed(e, x.dtype, window, element)


@emits("AveragePool")
def average_pool(e: Emitter, x: Tensor, *, count_include_pad: int, **attrs: Any) -> Tensor:
    x, window, sizes = _image(e, x), Window(**attrs), x.shape[2:]

    def element(k: Kernel, index: Index, lane: Dim) -> Expression:
        count: Dim = 1
        for i, size in enumerate(sizes):  # What overhangs the padding never counts.
            before, after = window.pads[i :: len(sizes)] if count_include_pad else (0, 0)
            start = index[2 + i] * window.strides[i] - window.pads[i]
            count *= dims.minimum(start + window.kernel_shape[i], size + after) - dims.maximum(start, -before)
        terms = (x.at(k, (*index[:2], *place)) for _, place in _taps(k, window, index, sizes))
        return ex.div(_fold(k, "Add", x.dtype, lane, terms), ex.cast(k.size(dims.maximum(count, 1)), x.dtype.name))

    return _windowed(e, x.dtype, window, element)


@emits("MaxPool")
def max_pool(e: Emitter, x: Tensor, **attrs: Any) -> list[Tensor]:
    """Each result has loops of its own, so one that is unused costs nothing."""
    x, window = _image(e, x), Window(**attrs)

    def largest(k: Kernel, index: Index, lane: Dim) -> Expression:
        terms = (x.at(k, (*index[:2], *place)) for _, place in _taps(k, window, index, x.shape[2:]))
        return _fold(k, "Max", x.dtype, lane, terms)

    def position(k: Kernel, index: Index, lane: Dim) -> Expression:
        """PyTorch takes the first of equal elements, and the last NaN."""
        best, found = k.local(x.dtype, _width(lane)), k.local(DType.int64, _width(lane))
        k.store(best, lane, ex.literal(x.dtype.lowest, x.dtype))
        k.store(found, lane, k.size(-1))
        for _, place in _taps(k, window, index, x.shape[2:]):
            at = (*index[:2], *place)
            value, leader, earlier = x.at(k, at), k.load(best, lane), k.load(found, lane)
            wins = k.let(ex.either(ex.lt(earlier, 0), ex.either(ex.lt(leader, value), ex.ne(value, value))))
            k.store(best, lane, ex.select(wins, value, leader))
            k.store(found, lane, ex.select(wins, k.size(ravel(at, x.shape)), earlier))
        return k.load(found, lane)

    return [_windowed(e, x.dtype, window, largest), _windowed(e, DType.int64, window, position)]
