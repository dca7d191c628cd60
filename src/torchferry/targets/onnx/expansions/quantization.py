"""The quantisation operators are written as they are or not at all: toolchains look for them by name."""

from __future__ import annotations

from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import DType, Value
from torchferry.targets.onnx.lowerer import Lowerer, expands
from torchferry.targets.onnx.schemas import OPSETS, schema_of


@expands("QuantizeLinear", "DequantizeLinear")
def runnable(g: Lowerer, x: Value, scale: Value, zero: Value | None = None, **_: Any) -> None:
    """Widening is no way out: DequantizeLinear takes int32 only with a zero point of 0."""
    op, integers = g.node.op, (zero or x).dtype

    def runs(opset: int) -> bool:
        schema = schema_of(op, opset)
        return schema is not None and integers in schema.types[list(schema.inputs.values())[2]]

    if schema_of(op, g.opset) and not runs(g.opset):
        newest = max(filter(runs, OPSETS), default=None)
        remedy = f"Pass opset_version={newest}." if newest else f"Quantise to {DType.int8} or {DType.uint8}."
        raise Unsupported(f"ONNX Runtime has no {op} for {integers} at opset {g.opset}.", remedy)


@expands("Conv", "ConvTranspose", "Gemm", "MatMul", below=11)
def quantized_layer(g: Lowerer, x: Value, weight: Value, *_: Any, **attrs: Any) -> None:
    """ONNX Runtime rounds the bias of such a layer with a Round node, and then refuses its own graph."""
    if x.node.op == weight.node.op == "DequantizeLinear":
        raise Unsupported(f"ONNX Runtime cannot load a quantised {g.node.op} at opset {g.opset}.")
