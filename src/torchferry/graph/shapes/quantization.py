"""Operators between floats and integers. DequantizeLinear has no kernel, so it is never folded into a weight."""

from __future__ import annotations

from typing import Any

from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("QuantizeLinear")
def quantize(x: Value, scale: Value, zero: Value, **attrs: Any) -> Type | Value:
    """Without `axis`, the scale and the zero point are scalars."""
    if x.node.op == "DequantizeLinear" and x.node.inputs[1:] == (scale, zero) and x.node.attrs == attrs:
        return x.node.needs()[0]
    return Type(zero.dtype, x.shape)


@shape_rule("DequantizeLinear")
def dequantize(x: Value, scale: Value, zero: Value | None = None, **_: Any) -> Type:
    return Type(scale.dtype, x.shape)


@shape_rule("MatMulInteger")
def integer_product(a: Value, matrix: Value, a_zero: Value, matrix_zero: Value) -> Type:
    return Type(DType.int32, (*a.shape[:-1], matrix.shape[1]))
