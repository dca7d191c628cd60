"""Write the user's own nodes as they were given. Standard operators are checked against the opset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import Node, Value
from torchferry.graph.foreign import Foreign
from torchferry.targets.onnx.schemas import Schema, schema_of

# AttributeProto's types, for one value and for a list.
_KINDS = {float: (1, 6), int: (2, 7), str: (3, 8), Value: (4, 9)}
_INTEGERS_AS_FLOATS = {(2, 1), (7, 6)}


def _kind(attribute: Any) -> int:
    items: Sequence[Any] = attribute if isinstance(attribute, tuple) else [attribute]
    item_type = next((kind for kind in (Value, str, float) if any(isinstance(x, kind) for x in items)), int)
    return _KINDS[item_type][isinstance(attribute, tuple)]


def foreign_schema(node: Node, opset: int) -> Schema:
    call: Foreign = node.attrs["call"]
    kinds = {name: _kind(attribute) for name, attribute in call.attributes.items()}
    if call.domain:
        return Schema({}, [("", False)], kinds, {})
    schema = schema_of(call.name, opset)
    if schema is None:
        remedy = f"Give an operator of your own a domain: 'my.domain::{call.name}'."
        raise Unsupported(f"Opset {opset} has no {call.name} operator.", remedy)
    for name, kind in kinds.items():
        wanted = schema.attributes.get(name)
        if wanted is None:
            remedy = "Pass it as an input." if name in schema.inputs else f"It takes {sorted(schema.attributes)}."
            raise Unsupported(f"{call.name} has no attribute {name!r} at opset {opset}.", remedy)
        if kind != wanted and (kind, wanted) not in _INTEGERS_AS_FLOATS and call.attributes[name] != ():
            raise Unsupported(f"{call.name} does not take {call.attributes[name]!r} as its {name}.", "Check its type.")
    if call.name == "Attention" and len(node.inputs) > 4:  # Given the past, ONNX Runtime must write the present.
        return schema._replace(outputs=[(kind, place > 2) for place, (kind, _) in enumerate(schema.outputs)])
    return schema
