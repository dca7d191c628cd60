"""Elementwise operators at old opsets, and where ONNX Runtime lacks them or gets them wrong."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import DType, Value
from torchferry.graph.elementary import epsilon, largest, unit_sign, wide
from torchferry.targets.onnx.lowerer import Lowerer, emulates, expands


def _neither(outcome: Value, *operands: Value) -> Value:
    """Where `outcome` is false and no operand is NaN."""
    for x in operands:
        if x.dtype.is_float and (nan := x.g.IsNaN(x)).scalar is not False:
            outcome |= nan
    return ~outcome


@emulates("GreaterOrEqual")
def greater_or_equal(g: Lowerer, a: Value, b: Value) -> Value:
    return (a > b) | g.Equal(a, b) if a.dtype.is_float and g.opset >= 11 else _neither(a < b, a, b)


@emulates("LessOrEqual")
def less_or_equal(g: Lowerer, a: Value, b: Value) -> Value:
    return b >= a


@expands("Equal", below=11)
def equal_floats(g: Lowerer, a: Value, b: Value) -> Value | None:
    return _neither((a < b) | (a > b), a, b) if a.dtype.is_float or a.dtype is DType.uint64 else None


@emulates("IsInf")
def is_infinite(g: Lowerer, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (g.Abs(x) if detect_negative and detect_positive else x if detect_positive else -x) > largest(x.dtype)


@expands("Max", "Min")
def integer_extreme(g: Lowerer, a: Value, b: Value) -> Value | None:
    if a.dtype is DType.bool:
        return a | b if g.node.op == "Max" else a & b
    if a.dtype.is_float or g.runs(g.node.op, a.dtype):
        return None
    return g.Where(a > b if g.node.op == "Max" else a < b, a, b)


@expands("Relu")
def integer_relu(g: Lowerer, x: Value) -> Value | None:
    return None if x.dtype.is_float or g.runs("Relu", x.dtype) else g.Max(x, 0)


@expands("Clip")
def clip(g: Lowerer, x: Value, *, min: float | None = None, max: float | None = None) -> Value | None:
    # A bound that is left out is the largest finite number, which would clip infinity.
    open_ended = x.dtype.is_float and None in (min, max)
    # ONNX Runtime fuses a Relu into the Clip after it, and then fails to load unless it is in float32 or float16.
    fused = x.node.op == "Relu" and x.dtype.wide is not DType.float32
    # Only opset 13 says what bounds in the wrong order do.
    crossed = g.opset < 13 and min is not None and max is not None and min > max
    if g.has_kernel and not (open_ended or fused or crossed):
        return None
    x = x if min is None else g.Max(x, min)
    return x if max is None else g.Min(x, max)


@expands("Where")
def where_without_kernel(g: Lowerer, condition: Value, a: Value, b: Value) -> Value | None:
    if a.dtype is DType.uint64:
        return g.Where(condition, a.to(DType.int64), b.to(DType.int64)).to(a.dtype)
    return (condition & a) | (~condition & b) if a.dtype is DType.bool else None


@expands("Div")
def integer_reciprocal(g: Lowerer, a: Value, b: Value) -> Value | None:
    """ONNX Runtime turns (1 / b) * c into c / b, even for integers."""
    if a.dtype.is_float or a.scalar != 1:
        return None
    return g.Where(g.Equal(g.Abs(b), a), b, 0)


@expands("Add", "Sub", "Mul", "Div")
def nearly_neutral(g: Lowerer, a: Value, b: Value) -> Value | None:
    """ONNX Runtime drops a float64 constant that is 0 or 1 once rounded to float32. This puts it out of reach."""
    op = g.node.op
    neutral = op in ("Mul", "Div")
    for x, constant in ((a, b), (b, a))[: 1 + (op in ("Add", "Mul"))]:
        number = constant.scalar if x.dtype is DType.float64 else None
        if number is not None and 0 < abs(number - neutral) <= (2**-24 if neutral else 2**-150):
            return -g.emit(op, x, -constant) if neutral else (constant if op == "Add" else -constant) - -x
    return None


@emulates("Round")
def round_to_even(g: Lowerer, x: Value) -> Value:
    size = g.Abs(wide(x))
    whole = g.Floor(size)
    odd = whole - g.Floor(whole * 0.5) * 2
    up = size - whole + odd * (epsilon(size.dtype) / 2) > 0.5
    return (whole + up.to(size.dtype)).to(x.dtype) * unit_sign(x)


@expands("Mod", below=28)
def integer_fmod(g: Lowerer, a: Value, b: Value, *, fmod: int = 0) -> Value | None:
    """From opset 13 to 27 the standard has `fmod` only for floats."""
    return a - a / b * b if fmod and not a.dtype.is_float else None


@emulates("Mod")
def mod(g: Lowerer, a: Value, b: Value, *, fmod: int = 0) -> Value | None:
    if not a.dtype.is_float:
        rest = g.Mod(a, b, fmod=1)
        return g.Where(~g.Equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    if a.dtype is DType.float64:
        return None
    # Long division, 28 bits of the quotient at a time: float64 holds their product with the divisor exactly.
    rest, divisor = g.Abs(a).to(DType.float64), g.Abs(b).to(DType.float64)
    most = largest(a.dtype) / (divisor.scalar or 2.0**-149)
    for shift in reversed(range(0, int(math.log2(most)) + 1 if most > 1 else 1, 28)):
        part = divisor * 2.0**shift
        rest -= g.Floor(rest / part) * part
    return g.Where(g.Abs(a) < g.Abs(b), g.Abs(a), rest.to(a.dtype)) * unit_sign(a)


@emulates("BitwiseNot")
def bitwise_not(g: Lowerer, x: Value) -> Value:
    return -1 - x


@emulates("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bit_by_bit(g: Lowerer, a: Value, b: Value) -> Value:
    logic = g.node.op.removeprefix("Bitwise")
    for x, mask in ((a, b), (b, a)):
        if logic == "And" and 0 <= (mask.scalar or -1) < x.dtype.highest and mask.scalar & (mask.scalar + 1) == 0:
            return x % (mask + 1)
    powers = g.tensor(1 << np.arange(8 * a.dtype.numpy.itemsize), DType.uint64)

    def bits(x: Value) -> Value:
        shifted = x.to(DType.uint64).unsqueeze(-1) / powers
        return (shifted - shifted / 2 * 2).to(DType.bool)

    # ONNX Runtime's ReduceSum is not exact for large integers; its MatMul is.
    combined = g.emit(logic, bits(a), bits(b)).to(DType.int64)
    return (combined @ powers.to(DType.int64).unsqueeze(1)).squeeze(-1).to(a.dtype)
