"""Operators that work element by element."""

from __future__ import annotations

from typing import Any

from torchferry.graph.dims import Dim, broadcast_shapes
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule

UNARY = (
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("Softplus", "Mish", "Clip", "Not", "BitwiseNot"),
)
ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "PRelu", "And", "Or", "Xor"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@shape_rule(*UNARY)
def unary(x: Value, **_: Any) -> Type:
    return Type(x.dtype, x.shape)


@shape_rule(*ARITHMETIC, "Sum")
def arithmetic(a: Value, b: Value, **_: Any) -> Type:
    if a.dtype is not b.dtype:
        raise TypeError(f"operands {a} and {b} differ in dtype")
    return Type(a.dtype, a.shape if a.shape == b.shape else broadcast_shapes(a.shape, b.shape))


@shape_rule(*COMPARISONS)
def comparison(a: Value, b: Value) -> Type:
    return Type(DType.bool, arithmetic(a, b).shape)


@shape_rule("IsNaN", "IsInf")
def predicate(x: Value, **_: Any) -> Type:
    return Type(DType.bool, x.shape)


@shape_rule("Where")
def where(condition: Value, a: Value, b: Value) -> Type:
    return Type(arithmetic(a, b).dtype, broadcast_shapes(condition.shape, a.shape, b.shape))


@shape_rule("Cast")
def cast(x: Value, *, to: DType) -> Type | Value:
    return x if x.dtype is to else Type(to, x.shape)


@shape_rule("RandomNormalLike", "RandomUniformLike")
def random_like(x: Value, **_: Any) -> Type:
    return Type(x.dtype, x.shape)


@shape_rule("Multinomial")
def multinomial(logits: Value, *, sample_size: Dim, dtype: DType) -> Type:
    return Type(dtype, (logits.shape[0], sample_size))
