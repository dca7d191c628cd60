"""Elementwise operators at old opsets, and in dtypes that ONNX Runtime lacks."""

from __future__ import annotations

import math

from torchferry.graph import DType, Value
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("GreaterOrEqual", below=12)
def greater_or_equal(g: Lowerer, a: Value, b: Value) -> Value:
    return (a > b) | g.Equal(a, b) if a.dtype.is_float else ~(a < b)


@expands("LessOrEqual", below=12)
def less_or_equal(g: Lowerer, a: Value, b: Value) -> Value:
    return b >= a


@expands("Equal", below=11)
def equal_floats(g: Lowerer, a: Value, b: Value) -> Value | None:
    return ~((a < b) | (a > b) | g.IsNaN(a) | g.IsNaN(b)) if a.dtype.is_float else None


@expands("Max", "Min")
def integer_extreme(g: Lowerer, a: Value, b: Value) -> Value | None:
    if a.dtype.is_float or g.runs(g.node.op, a.dtype):
        return None
    return g.Where(a > b if g.node.op == "Max" else a < b, a, b)


@expands("Relu")
def integer_relu(g: Lowerer, x: Value) -> Value | None:
    return None if x.dtype.is_float or g.runs("Relu", x.dtype) else g.Max(x, 0)


@expands("Clip")
def clip(g: Lowerer, x: Value, *, min: float | None = None, max: float | None = None) -> Value | None:
    # A bound that is left out is the largest finite number, which would clip infinity.
    if g.runs("Clip", x.dtype) and not (x.dtype.is_float and None in (min, max)):
        return None
    x = x if min is None else g.Max(x, min)
    return x if max is None else g.Min(x, max)


@expands("Where")
def where_of_bools(g: Lowerer, condition: Value, a: Value, b: Value) -> Value | None:
    return (condition & a) | (~condition & b) if a.dtype is DType.bool else None


@expands("Mod", below=10)
def integer_mod(g: Lowerer, a: Value, b: Value, *, fmod: int = 0) -> Value | None:
    if a.dtype.is_float:
        return None
    rest = a - a / b * b
    return rest if fmod else g.Where(~g.Equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@expands("HardSwish", below=14)
def hard_swish(g: Lowerer, x: Value) -> Value:
    return x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@expands("Gelu", below=20)
def gelu(g: Lowerer, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (g.Tanh((x + g.Pow(x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5
