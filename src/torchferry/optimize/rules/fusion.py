"""Norms and activations that a model spells out by hand.

Only float32 is matched. In 16 bits the steps round and overflow where one operator would not, and
in float64 an attribute could not hold epsilon. A constant must be the very number of the formula.
"""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import DType, Node, Value
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import inputs_of
from torchferry.optimize.patterns import Pattern, op, rule


def _is(value: Value, number: float, x: Value) -> bool:
    return value.dtype is DType.float32 and value.scalar == float(np.float32(number)) and value.rank <= x.rank


def _is_power(value: Value, x: Value, exponent: int) -> bool:
    inputs = inputs_of(value)
    if value.node.op == "Pow":
        return inputs[0] is x and _is(inputs[1], exponent, x)
    if value.node.op != "Mul" or x not in inputs:
        return False
    other = inputs[inputs[0] is x]
    return other is x if exponent == 2 else _is_power(other, x, exponent - 1)


_ROOT_MEAN = op.Sqrt(op.Add(op.ReduceMean("square", axes="axes", keepdims=1), "epsilon"))


@rule(op.Div("x", _ROOT_MEAN), op.Mul("x", op.Reciprocal(_ROOT_MEAN)))
def find_norm(g: Rewriter, x: Value, square: Value, axes: tuple[int, ...], epsilon: Value) -> Value | None:
    if x.dtype is not DType.float32 or axes != (x.rank - 1,) or not _is_power(square, x, 2):
        return None
    width = x.shape[-1]
    if not isinstance(width, int) or width == 0 or epsilon.scalar is None or epsilon.rank > x.rank:
        return None
    name = "RMSNormalization"
    if x.node.op == "Sub":
        source, mean = inputs_of(x)
        if (mean.node.op, mean.node.inputs, mean.node.attrs) == (
            "ReduceMean",
            (source,),
            {"axes": axes, "keepdims": 1},
        ):
            name, x = "LayerNormalization", source
    return g.emit(name, x, g.full([width], 1, x.dtype), axis=x.rank - 1, epsilon=epsilon.scalar)


def _all_ones(value: Value) -> bool:
    value = inputs_of(value)[0] if value.node.op == "Expand" else value
    return value.known is not None and bool((value.known == 1).all())


@rule(
    *(
        op.Mul(Pattern(name, "x", "ones", "bias", node="norm", sole=True), "scale")
        for name in ("LayerNormalization", "RMSNormalization")
    )
)
def scale_into_norm(g: Rewriter, norm: Node, x: Value, ones: Value, bias: Value | None, scale: Value) -> Value | None:
    takes_it = not bias and scale.shape == ones.shape and scale.dtype is ones.dtype and _all_ones(ones)
    return g.emit(norm.op, x, scale, **norm.attrs) if takes_it else None


@rule(op.Add(op.LayerNormalization("x", "scale", "old", node="norm", sole=True), "bias"))
def bias_into_norm(g: Rewriter, norm: Node, x: Value, scale: Value, old: Value | None, bias: Value) -> Value | None:
    takes_it = not old and bias.shape == scale.shape and bias.dtype is scale.dtype
    return g.LayerNormalization(x, scale, bias, **norm.attrs) if takes_it else None


def _other_factor(product: Value, number: float, x: Value) -> Value | None:
    if product.node.op == "Mul":
        a, b = inputs_of(product)
        return a if _is(b, number, x) else b if _is(a, number, x) else None
    return None


def _is_erf_argument(value: Value, x: Value) -> bool:
    if value.node.op == "Div":
        return value.node.inputs[0] is x and _is(inputs_of(value)[1], math.sqrt(2), x)
    return _other_factor(value, math.sqrt(0.5), x) is x


def _is_tanh_argument(value: Value, x: Value) -> bool:
    total = _other_factor(value, math.sqrt(2 / math.pi), x)
    if not total or total.node.op != "Add" or x not in total.node.inputs:
        return False
    cube = _other_factor(inputs_of(total)[total.node.inputs[0] is x], 0.044715, x)
    return cube is not None and _is_power(cube, x, 3)


def _gelu_patterns(curve: str) -> list[Pattern]:
    """Halving last is left out: x * 2 overflows where Gelu does not."""
    gate = op.Add(Pattern(curve, "argument", node="curve"), "one")
    return [op.Mul(op.Mul("x", "half"), gate), op.Mul("x", op.Mul(gate, "half"))]


@rule(*_gelu_patterns("Erf"), *_gelu_patterns("Tanh"))
def find_gelu(g: Rewriter, curve: Node, x: Value, argument: Value, half: Value, one: Value) -> Value | None:
    if not _is(half, 0.5, x) or not _is(one, 1, x):
        return None
    if curve.op == "Erf":
        return g.Gelu(x) if _is_erf_argument(argument, x) else None
    return g.Gelu(x, approximate="tanh") if _is_tanh_argument(argument, x) else None
