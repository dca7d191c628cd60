"""What can be proven about a value's contents before the run."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import DType, Value, dims
from torchferry.graph.ranges import counts_from_zero, value_range

# For comparisons of key and query positions: the input that is the key's, and the result for key 0.
_KEY_SIDES = {"LessOrEqual": (0, True), "GreaterOrEqual": (1, True), "Greater": (0, False), "Less": (1, False)}
_DEEPEST = 8


def inputs_of(value: Value) -> list[Value]:
    return [x for x in value.node.inputs if x]


def never_empty(*sizes: dims.Dim) -> bool:
    return all(dims.nonnegative(size - 1) for size in sizes)


def fits(value: Value, shape: dims.Shape) -> bool:
    """Whether the value broadcasts to that shape without making it larger."""
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    return value.rank <= len(shape) and all(size in (1, full) for size, full in pairs)


def keeps_a_key(mask: Value) -> bool:
    """Whether no row of an attention mask can be all False, or all minus infinity."""
    if (array := mask.g.contents(mask)) is not None:
        kept = array if mask.dtype is DType.bool else array != -math.inf
        return bool(np.atleast_1d(kept).any(-1).all())
    if mask.dtype is DType.bool:
        return _first_column_is(mask, True, _DEEPEST)
    if mask.node.op == "Where":
        condition, *sides = inputs_of(mask)
        for side, truth in zip(sides, (True, False), strict=True):
            if value_range(side)[0] > -math.inf and _first_column_is(condition, truth, _DEEPEST):
                return True
    return value_range(mask)[0] > -math.inf


def _first_column_is(mask: Value, truth: bool, depth: int) -> bool:
    """True of a causal mask: every query may look at the first key."""
    op, attrs, inputs = mask.node.op, mask.node.attrs, inputs_of(mask)
    if (array := mask.g.contents(mask, most=2**22)) is not None:
        return bool((np.atleast_1d(array)[..., :1] == truth).all())
    if not depth or not mask.rank:
        return False
    if op in ("And", "Or"):
        combine = all if (op == "And") == truth else any
        return combine(_first_column_is(x, truth, depth - 1) for x in inputs)
    if op == "Not" or _keeps_first_column(mask):
        return _first_column_is(inputs[0], truth != (op == "Not"), depth - 1)
    if op == "Trilu" and truth and not attrs["upper"] and dims.nonnegative(attrs.get("k", 0)):
        return _first_column_is(inputs[0], truth, depth - 1)
    if op in _KEY_SIDES and _KEY_SIDES[op][1] == truth and not inputs[0].dtype.is_float:
        side = _KEY_SIDES[op][0]
        key = inputs[side]
        while _keeps_first_column(key):
            key = inputs_of(key)[0]
        return counts_from_zero(key) and value_range(inputs[1 - side])[0] >= 0
    return False


def _keeps_first_column(value: Value) -> bool:
    op, attrs, last = value.node.op, value.node.attrs, value.rank - 1
    if op == "Slice":
        bounds = zip(attrs["axes"], attrs["starts"], attrs["steps"], strict=True)
        return all((start, step) == (0, 1) for axis, start, step in bounds if axis == last)
    return op == "Expand" or (op == "Unsqueeze" and last not in attrs["axes"])
