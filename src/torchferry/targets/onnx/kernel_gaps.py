"""Run an operator in a wider dtype where ONNX or ONNX Runtime lacks the one that it has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchferry.errors import Unsupported
from torchferry.graph import DType, Node, Value
from torchferry.graph.ir import Type
from torchferry.targets.onnx.schemas import schema_of

if TYPE_CHECKING:
    from torchferry.targets.onnx.lowerer import Lowerer

_FROM_SMALL_INTEGERS = (DType.int32, DType.int64, DType.float32)
# Dtypes that hold every value of the key, best first.
_WIDER = {
    DType.bool: _FROM_SMALL_INTEGERS,
    DType.uint8: _FROM_SMALL_INTEGERS,
    DType.int8: _FROM_SMALL_INTEGERS,
    DType.int16: _FROM_SMALL_INTEGERS,
    DType.uint16: _FROM_SMALL_INTEGERS,
    DType.int32: (DType.int64, DType.float64),
    DType.uint32: (DType.int64, DType.float64),
    DType.float16: (DType.float32,),
    DType.bfloat16: (DType.float32,),
}


def widened(g: Lowerer, node: Node) -> Sequence[Value] | None:
    """The node between casts, or None if it runs as it is."""
    schema = schema_of(node.op, g.opset)
    if schema is None:
        return None
    if node.subgraphs():
        if lacks := [y.dtype for y in node.outputs if y.dtype not in schema.types["V"]]:
            raise Unsupported(f"At opset {g.opset} no {node.op} can give {lacks[0]}.")
        return None
    formals = list(schema.inputs.values())
    parameters = [formals[min(i, len(formals) - 1)] for i in range(len(node.inputs))]
    lacking = {p: x.dtype for p, x in zip(parameters, node.inputs, strict=True) if x and x.dtype not in schema.types[p]}
    if node.op == "Cast" and (lacking or node.attrs["to"] not in schema.types["T2"]):
        raise Unsupported(f"Opset {g.opset} cannot cast {node.needs()[0].dtype} to {node.attrs['to']}.")
    if not lacking:
        return None
    wider = {}
    for parameter, dtype in lacking.items():
        choices = [d for d in _WIDER.get(dtype, ()) if d in schema.types[parameter]]
        if not choices:
            raise Unsupported(
                f"ONNX Runtime has no {node.op} for {dtype} at opset {g.opset}.", "Compute this in float32."
            )
        wider[parameter] = choices[0]
    inputs = tuple(x and x.to(wider.get(p, x.dtype)) for p, x in zip(parameters, node.inputs, strict=True))
    results = [schema.outputs[min(i, len(schema.outputs) - 1)][0] for i in range(len(node.outputs))]
    types = [Type(wider.get(p, y.dtype), y.shape) for p, y in zip(results, node.outputs, strict=True)]
    return [wide.to(y.dtype) for wide, y in zip(g.add(node.op, inputs, node.attrs, types), node.outputs, strict=True)]
