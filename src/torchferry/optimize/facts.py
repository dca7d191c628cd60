"""What can be proven about a value's contents before the run."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable

import numpy as np

from torchferry.graph import DType, Value, dims
from torchferry.optimize.engine import Rewriter

Interval = tuple[float, float]
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_MOVES = (*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": min,
    "Max": max,
}
# For comparisons of key and query positions: the input that is the key's, and the result for key 0.
_KEY_SIDES = {"LessOrEqual": (0, True), "GreaterOrEqual": (1, True), "Greater": (0, False), "Less": (1, False)}
_LONGEST_AXIS = 2**56  # More than any memory holds.
_DEEPEST = 24


def inputs_of(value: Value) -> list[Value]:
    return [x for x in value.node.inputs if x]


def never_empty(*sizes: dims.Dim) -> bool:
    return all(dims.nonnegative(size - 1) for size in sizes)


def fits(value: Value, shape: dims.Shape) -> bool:
    """Whether the value broadcasts to that shape without making it larger."""
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    return value.rank <= len(shape) and all(size in (1, full) for size, full in pairs)


def value_range(g: Rewriter, value: Value, depth: int = _DEEPEST) -> Interval:
    """Bounds on every element that is not NaN."""
    if value not in g.ranges:
        dtype, found = value.dtype, depth and _range(g, value, depth - 1)
        if found and dtype.is_float:
            with np.errstate(all="ignore"):
                found = tuple(np.array(found, float).astype(dtype.numpy).astype(float))
        within = found and dtype.lowest <= found[0] <= found[1] <= dtype.highest
        g.ranges[value] = found if within else (dtype.lowest, dtype.highest)  # type: ignore[assignment]
    return g.ranges[value]


def _range(g: Rewriter, value: Value, depth: int) -> Interval | None:
    op, inputs = value.node.op, inputs_of(value)
    if (array := g.contents(value)) is not None:
        array = array.astype(float) if value.dtype.is_float else array
        return (array.min().item(), array.max().item()) if array.size else None
    if op == "Shape":
        return 0, _LONGEST_AXIS
    if _counts_from_zero(value):
        return 0, min(dims.interval(value.numel)[1], _LONGEST_AXIS) - 1
    if op == "Sizes" and isinstance(size := value.node.attrs["value"], dims.Expr):
        low, high = dims.interval(size)
        return low, min(high, _LONGEST_AXIS) if all(symbol.name for symbol in size.symbols) else high
    if op in _MOVES:
        return value_range(g, inputs[0], depth)
    if op == "Cast" and value.dtype is not DType.bool and (value.dtype.is_float or not inputs[0].dtype.is_float):
        return value_range(g, inputs[0], depth)
    if op in ("Where", "Concat"):
        lows, highs = zip(*(value_range(g, x, depth) for x in inputs[op == "Where" :]), strict=True)
        return min(lows), max(highs)
    if op in _ARITHMETIC:
        corners = list(
            itertools.starmap(_ARITHMETIC[op], itertools.product(*(value_range(g, x, depth) for x in inputs)))
        )
        return None if any(map(math.isnan, corners)) else (min(corners), max(corners))
    return None


def _counts_from_zero(value: Value) -> bool:
    """An Iota, before or after lowering."""
    if value.node.op == "Range" and value.dtype is DType.int64:
        return [x.scalar for x in inputs_of(value)[::2]] == [0, 1]
    return value.node.op == "Iota"


def keeps_a_key(g: Rewriter, mask: Value) -> bool:
    """Whether no row of an attention mask can be all False, or all minus infinity."""
    if (array := g.contents(mask)) is not None:
        kept = array if mask.dtype is DType.bool else array != -math.inf
        return bool(np.atleast_1d(kept).any(-1).all())
    if mask.dtype is DType.bool:
        return _first_column_is(g, mask, True, _DEEPEST // 3)
    if mask.node.op == "Where":
        condition, *sides = inputs_of(mask)
        for side, truth in zip(sides, (True, False), strict=True):
            if value_range(g, side)[0] > -math.inf and _first_column_is(g, condition, truth, _DEEPEST // 3):
                return True
    return value_range(g, mask)[0] > -math.inf


def _first_column_is(g: Rewriter, mask: Value, truth: bool, depth: int) -> bool:
    """True of a causal mask: every query may look at the first key."""
    op, attrs, inputs = mask.node.op, mask.node.attrs, inputs_of(mask)
    if (array := g.contents(mask, most=2**22)) is not None:
        return bool((np.atleast_1d(array)[..., :1] == truth).all())
    if not depth or not mask.rank:
        return False
    if op in ("And", "Or"):
        combine = all if (op == "And") == truth else any
        return combine(_first_column_is(g, x, truth, depth - 1) for x in inputs)
    if op == "Not" or _keeps_first_column(mask):
        return _first_column_is(g, inputs[0], truth != (op == "Not"), depth - 1)
    if op == "Trilu" and truth and not attrs["upper"] and dims.nonnegative(attrs.get("k", 0)):
        return _first_column_is(g, inputs[0], truth, depth - 1)
    if op in _KEY_SIDES and _KEY_SIDES[op][1] == truth and not inputs[0].dtype.is_float:
        side = _KEY_SIDES[op][0]
        key = inputs[side]
        while _keeps_first_column(key):
            key = inputs_of(key)[0]
        return _counts_from_zero(key) and value_range(g, inputs[1 - side])[0] >= 0
    return False


def _keeps_first_column(value: Value) -> bool:
    op, attrs, last = value.node.op, value.node.attrs, value.rank - 1
    if op == "Slice":
        bounds = zip(attrs["axes"], attrs["starts"], attrs["steps"], strict=True)
        return all((start, step) == (0, 1) for axis, start, step in bounds if axis == last)
    return op == "Expand" or (op == "Unsqueeze" and last not in attrs["axes"])
