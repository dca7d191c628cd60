"""Spell a node as one opset wants it: each attribute of ours goes where that opset's schema has it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torchferry.errors import Unsupported
from torchferry.graph import DType, Node, Value, dims
from torchferry.graph.dims import Expr, Shape
from torchferry.graph.reshaping import constant_target, zeros_that_miscopy
from torchferry.targets.onnx.foreign import foreign_schema
from torchferry.targets.onnx.schemas import Schema, schema_of

if TYPE_CHECKING:
    from torchferry.targets.onnx.lowerer import Lowerer

Attributes = dict[str, Any]


class Spelling(NamedTuple):
    inputs: list[Value | None]
    attributes: Attributes
    schema: Schema


def spell(g: Lowerer, node: Node) -> Spelling:
    if node.op == "Foreign":
        return Spelling(list(node.inputs), node.attrs["call"].attributes, foreign_schema(node, g.opset))
    schema = schema_of(node.op, g.opset)
    if schema is None:
        raise Unsupported(f"Opset {g.opset} has no {node.op} operator.")
    attrs = _CHANGES[node.op](g.opset, node, **node.attrs) if node.op in _CHANGES else node.attrs
    inputs, attributes = list(node.inputs), {}
    for name, attr in attrs.items():
        if name in schema.inputs:
            place, parameter = list(schema.inputs).index(name), schema.inputs[name]
            inputs += [None] * (place + 1 - len(inputs))
            inputs[place] = g.tensor(attr, _dtype_of(parameter, node, schema))
        elif name not in schema.attributes:
            raise Unsupported(f"{node.op} takes no {name} at opset {g.opset}.")
        elif isinstance(attr, Expr) or (isinstance(attr, tuple) and dims.symbols_of(*attr)):
            raise Unsupported(f"{node.op} takes no dynamic {name} at opset {g.opset}.", "Make that axis static.")
        else:
            attributes[name] = attr
    return Spelling(inputs, attributes, schema)


def _dtype_of(parameter: str, node: Node, schema: Schema) -> DType:
    if parameter == next(iter(schema.inputs.values())):
        return node.needs()[0].dtype
    return DType.int64 if DType.int64 in schema.types[parameter] else DType.float32


def _reshape(opset: int, node: Node, shape: Shape) -> Attributes:
    if (target := constant_target(node.needs()[0], shape)) is not None:
        return {"shape": target}
    if opset >= 14:
        may_be_zero = not all(dims.nonnegative(size - 1) for size in shape)
        return {"shape": shape, "allowzero": 1} if may_be_zero else {"shape": shape}
    # As -1, one such 0 comes out right. With a second 0 the run fails, where it would give a wrong shape.
    unsafe = zeros_that_miscopy(node.needs()[0], shape)
    return {"shape": tuple(size - dims.eq(size, 0) if axis in unsafe else size for axis, size in enumerate(shape))}


def _expand(opset: int, node: Node, shape: Shape) -> Attributes:
    x = node.needs()[0]
    before = (1,) * (len(shape) - x.rank) + x.shape
    return {"shape": tuple(1 if old == new else new for old, new in zip(before, shape, strict=True))}


def _slice(opset: int, node: Node, steps: Shape, **attrs: Any) -> Attributes:
    return attrs if set(steps) == {1} else attrs | {"steps": steps}


def _pad(opset: int, node: Node, constant_value: float = 0, **attrs: Any) -> Attributes:
    if str(constant_value) in ("0", "0.0", "False"):
        return attrs
    return attrs | {"constant_value" if opset >= 11 else "value": constant_value}


def _top_k(opset: int, node: Node, K: dims.Dim, largest: int = 1, **attrs: Any) -> Attributes:
    return attrs | ({"K": (K,)} if opset >= 10 else {"k": K}) | ({} if largest else {"largest": 0})


def _pool(opset: int, node: Node, ceil_mode: int = 0, dilations: Shape = (), **attrs: Any) -> Attributes:
    return attrs | ({"ceil_mode": 1} if ceil_mode else {}) | ({"dilations": dilations} if set(dilations) - {1} else {})


def _resize(opset: int, node: Node, **attrs: Any) -> Attributes:
    if opset >= 18 and not dims.is_static(attrs.get("sizes", ())[:2]):  # Spares the nodes that read the batch size.
        return attrs | {"axes": tuple(range(2, len(attrs["sizes"]))), "sizes": attrs["sizes"][2:]}
    return {"roi": (), "scales": ()} | attrs if opset in (11, 12) else attrs


def _grid_sample(opset: int, node: Node, mode: str, **attrs: Any) -> Attributes:
    return attrs | {"mode": f"bi{mode}" if opset < 20 and mode != "nearest" else mode}


def _hard_sigmoid(opset: int, node: Node, alpha: float, beta: float) -> Attributes:
    """Where the default beta is written out, OpenCV reads any product with the result as HardSwish."""
    return {"alpha": alpha} if beta == 0.5 else {"alpha": alpha, "beta": beta}


def _roi_align(opset: int, node: Node, **attrs: Any) -> Attributes:
    return {name: attr for name, attr in attrs.items() if opset >= 16 or name != "coordinate_transformation_mode"}


# Operators whose attributes need more than a move between attribute and input.
_CHANGES: dict[str, Callable[..., Attributes]] = {
    "AveragePool": _pool,
    "Expand": _expand,
    "GridSample": _grid_sample,
    "HardSigmoid": _hard_sigmoid,
    "MaxPool": _pool,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Slice": _slice,
    "TopK": _top_k,
}
