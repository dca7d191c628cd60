"""The quantisation operators are written as they are or not at all: toolchains look for them by name."""

from __future__ import annotations

from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import Value
from torchferry.targets.onnx.lowerer import Lowerer, expands
from torchferry.targets.onnx.schemas import schema_of


@expands("QuantizeLinear", "DequantizeLinear")
def runnable(g: Lowerer, x: Value, scale: Value, zero: Value | None = None, **_: Any) -> None:
    """Widening is no way out: DequantizeLinear takes int32 only with a zero point of 0."""
    schema, integers = schema_of(g.node.op, g.opset), (zero or x).dtype
    if schema and integers not in schema.types[list(schema.inputs.values())[2]]:
        raise Unsupported(
            f"ONNX Runtime has no {g.node.op} for {integers} at opset {g.opset}.", "Quantise to int8 or uint8."
        )


@expands("Conv", "ConvTranspose", "Gemm", "MatMul", below=11)
def quantized_layer(g: Lowerer, x: Value, weight: Value, *_: Any, **attrs: Any) -> None:
    """ONNX Runtime rounds the bias of such a layer with a Round node, and then refuses its own graph."""
    if x.node.op == weight.node.op == "DequantizeLinear":
        raise Unsupported(f"ONNX Runtime cannot load a quantised {g.node.op} at opset {g.opset}.")
