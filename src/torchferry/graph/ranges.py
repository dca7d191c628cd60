"""Bounds on a tensor's elements, from the way that it is made."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from torchferry.graph import dims
from torchferry.graph.bounds import Interval
from torchferry.graph.dims import Dim, Symbol
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Value

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
# Each element of their result is one of their first input.
_MOVES = (
    *(*RESHAPES, "Flatten", "Identity", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("Gather", "GatherElements", "GatherND", "Compress", "TopK"),
)
_SUMS = ("CumSum", "ReduceSum")
# Their extremes lie at those of their operands.
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": min,
    "Max": max,
}
_MOST_ELEMENTS = 2**48  # More than any memory holds.


def value_range(value: Value) -> Interval:
    """Bounds on every element that is not NaN. Each value is looked at once in the life of its builder."""
    ranges, pending = value.g.ranges, [value]
    while pending:
        top = pending.pop()
        if top in ranges:
            continue
        if found := _own_range(top):
            ranges[top] = _within_dtype(found, top.dtype)
        elif missing := [x for x in _bounding_inputs(top) if x not in ranges]:
            pending += [top, *missing]
        else:
            ranges[top] = _within_dtype(_combined(top, [ranges[x] for x in _bounding_inputs(top)]), top.dtype)
    return ranges[value]


def is_nonnegative(value: Value) -> bool:
    return value_range(value)[0] >= 0


def size_range(value: Value) -> Interval:
    """The range of a symbol that stands for an integer tensor's element. A bound that says nothing is infinite."""
    low, high = value_range(value)
    farthest = min(value.dtype.highest, _MOST_ELEMENTS // 2)
    return low if low > -farthest else -math.inf, high if high < farthest else math.inf


def counts_from_zero(value: Value) -> bool:
    """An Iota, before or after lowering."""
    if value.node.op == "Range" and value.dtype is DType.int64:
        return [x.scalar for x in value.node.needs()[::2]] == [0, 1]
    return value.node.op == "Iota"


def _within_dtype(found: Interval | None, dtype: DType) -> Interval:
    """Floats round. Integers that may wrap around can be anything."""
    if found and dtype.is_float:
        with np.errstate(all="ignore"):
            found = tuple(np.array(found, float).astype(dtype.numpy).astype(float).tolist())
    return found if found and dtype.lowest <= found[0] <= found[1] <= dtype.highest else (dtype.lowest, dtype.highest)


def _longest(*counts: Dim) -> float:
    return min(max((dims.interval(count)[1] for count in counts), default=0), _MOST_ELEMENTS)


def _own_range(value: Value) -> Interval | None:
    """Bounds that need none on the inputs: those of stored values, of sizes and of positions."""
    node = value.node
    if (array := value.g.contents(value, most=2**16 if value.dtype.is_float else 2**24)) is not None:
        array = array.astype(float) if value.dtype.is_float else array
        return (array.min().item(), array.max().item()) if array.size else (0, 0)
    if node.op == "Shape":
        return 0, _MOST_ELEMENTS
    if node.op == "Sizes":
        sizes = node.attrs["value"]
        return _hull([_range_of_size(size) for size in (sizes if value.rank else [sizes])])
    if counts_from_zero(value):
        count = _longest(value.numel)
    elif node.op == "NonZero":
        count = _longest(*node.needs()[0].shape)
    elif node.op in ("ArgMax", "ArgMin") or (node.op == "TopK" and value is not node.outputs[0]):
        count = _longest(node.needs()[0].shape[node.attrs["axis"]])
    else:
        return None
    return 0, max(count - 1, 0)


def _range_of_size(size: Dim) -> Interval:
    """A size is a Python integer in the model, so it does not wrap around."""
    axes = {s: Symbol("", s.low, _longest(s.expr)).expr for s in dims.symbols_of(size) if s.name}
    low, high = dims.interval(dims.substitute(size, axes))
    return max(low, 0 if dims.nonnegative(size) else DType.int64.lowest), min(high, DType.int64.highest)


def _bounding_inputs(value: Value) -> list[Value]:
    op, inputs = value.node.op, [x for x in value.node.inputs if x]
    if op == "Cast":
        keeps_order = value.dtype is not DType.bool and (value.dtype.is_float or not inputs[0].dtype.is_float)
        return inputs if keeps_order else []
    if op in _MOVES or (op in _SUMS and value.dtype.is_integer):
        return inputs[:1]
    if op in (*_ARITHMETIC, "Where", "Concat") or (op in ("Div", "Mod") and value.dtype.is_integer):
        return inputs[op == "Where" :]
    return []


def _combined(value: Value, ranges: Sequence[Interval]) -> Interval | None:
    node = value.node
    if not ranges:
        return None
    if node.op in _ARITHMETIC:
        corners = list(itertools.starmap(_ARITHMETIC[node.op], itertools.product(*ranges)))
        return None if any(map(math.isnan, corners)) else (min(corners), max(corners))
    if node.op in _SUMS:
        (low, high), count = _hull([*ranges, (0, 0)]), _longest(node.needs()[0].numel)
        return low * count, high * count
    if node.op in ("Div", "Mod"):
        (low, high), (least, most) = ranges
        if node.op == "Div":
            return (0, high // max(least, 1)) if min(low, least) >= 0 else None
        return (0, most - 1) if least >= 0 and (low >= 0 or not node.attrs.get("fmod")) else None
    return _hull(ranges)


def _hull(ranges: Sequence[Interval]) -> Interval:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)
