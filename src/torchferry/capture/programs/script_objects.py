"""TorchScript's objects and types, seen from Python."""

from __future__ import annotations

import contextlib
import enum
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torchferry.capture.control.functions import symbolic_form
from torchferry.capture.control.objects import Lasting
from torchferry.capture.programs import scalars, torch_private

_CLASSES: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "BoolType": bool | torch.SymBool,
    "IntType": int | torch.SymInt,
    "FloatType": float | torch.SymFloat,
    "ComplexType": complex,
    "NumberType": int | float | complex | torch.SymInt | torch.SymFloat,
    "StringType": str,
    "NoneType": type(None),
    "DeviceObjType": torch.device,
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
    "AnyListType": list,
    "AnyTupleType": tuple,
    "AnyType": object,
}


class Record:
    """An instance of a TorchScript class or enum. Its attributes are its `vars`."""

    __slots__ = ("__dict__", "kind")
    __module__ = "__torch__"  # It is the model's state, so branches must watch it as they watch the model's classes.

    def __init__(self, kind: str, attributes: Any = ()) -> None:
        self.kind = kind
        self.__dict__ = dict(attributes)


class Mirror(Record, Lasting):
    """A module's attributes. Unlike the module, it can hold symbolic numbers, and lists that change in place."""

    __slots__ = ("module", "path")
    __module__ = Record.__module__
    module: Any
    path: str

    def __getitem__(self, key: int | str) -> Mirror:
        """An entry of a ModuleList or a ModuleDict."""
        return vars(self)[key] if isinstance(key, str) else [x for x in vars(self).values() if type(x) is Mirror][key]


def attributes(module: Any) -> dict[str, Any]:
    """A module's own attributes. Its lists, dicts and objects come as copies."""

    def read(name: str, kind: Any) -> Any:
        try:
            return module.getattr(name)
        except RuntimeError:
            graph = torch_private.new_graph()
            owner = graph.addInput().setType(torch_private.type_of(module))
            return _without_class(graph, _field(graph, owner, "prim::GetAttr", name, kind), module)

    types = torch_private.attribute_types(torch_private.type_of(module))
    return {name: read(name, kind) for name, kind in types.items()}


def constant(node: Any) -> Any:
    if node.hasAttribute("value") and node.kindOf("value") == "t":
        return node.t("value")
    try:
        return node.output().toIValue()
    except RuntimeError:
        graph = torch_private.new_graph()
        return _without_class(graph, graph.insertNode(graph.createClone(node, lambda value: value)).output())


def _field(graph: Any, owner: Any, op: str, name: str, kind: Any) -> Any:
    node = graph.insertNode(graph.create(op, [owner]))
    return node.s_("name", name).output().setType(kind)


def _without_class(graph: Any, value: Any, *args: Any) -> Any:
    """Read a value whose class may be only in a loaded file, by running a graph that returns its parts."""
    with contextlib.suppress(RuntimeError):
        return _returned(graph, value, args)
    kind = value.type()
    match kind.kind():
        case "OptionalType":
            return _without_class(graph, _field(graph, value, "prim::unchecked_cast", "", kind.getElementType()), *args)
        case "EnumType":
            parts = {"name": torch.StringType.get(), "value": torch.AnyType.get()}
            fields = {name: _field(graph, value, f"prim::Enum{name.title()}", "", x) for name, x in parts.items()}
            return Record(kind.annotation_str, {name: _returned(graph, x, args) for name, x in fields.items()})
    foreign = _Foreign(kind.annotation_str)
    seen: dict[str, Any] = {}

    def read(name: str, part: Any) -> Any:
        if name not in seen:
            seen[name] = _without_class(graph, _field(graph, value, "prim::GetAttr", name, part), *args)
        return seen[name]

    foreign.read = read
    return foreign


def _returned(graph: Any, value: Any, args: tuple[Any, ...]) -> Any:
    graph.registerOutput(value)
    try:
        return torch_private.interpret(graph, *args)
    finally:
        graph.eraseOutput(0)


class _Foreign(Record):
    """An object whose class Python lacks. The names of its attributes show only as they are read."""

    __slots__ = ("read",)
    __module__ = Record.__module__
    read: Callable[[str, Any], Any]

    def __len__(self, *key: Any) -> Any:
        scalars.refuse(f"attribute of type {self.kind}, loaded without its class,")

    __getitem__ = __iter__ = __contains__ = __len__


def attribute(owner: Any, name: str, kind: Any) -> Any:
    if isinstance(owner, _Foreign) and name not in vars(owner):
        return owner.read(name, kind)
    return vars(owner)[name]


def differs(a: Any, b: Any) -> bool:
    """Whether an attribute that is now `a` needs `b` put back, and can take it."""
    if a is b or isinstance(b, torch_private.ScriptObject | Record):
        return False
    if type(a) is not type(b) or isinstance(a, torch.Tensor | enum.Enum):
        return True
    if isinstance(a, list | tuple):
        return len(a) != len(b) or any(map(differs, a, b))
    if isinstance(a, dict):
        return differs(list(a.items()), list(b.items()))
    return differs(vars(a), vars(b)) if hasattr(a, "__dict__") else bool(a != b)


def has_type(value: Any, kind: Any) -> bool:
    """TorchScript's `isinstance`."""
    name, parts = kind.kind(), kind.containedTypes()
    if name in ("OptionalType", "UnionType"):
        return (value is None and name == "OptionalType") or any(has_type(value, part) for part in parts)
    if name in ("ClassType", "EnumType"):
        own = value.kind if isinstance(value, Record) else type(value).__name__
        return own.rpartition(".")[2] == kind.annotation_str.rpartition(".")[2]
    if name not in _CLASSES:
        scalars.refuse(f"isinstance for {kind}")
    if not isinstance(value, _CLASSES[name]) or (name == "IntType" and isinstance(value, bool)):
        return False
    if name == "TupleType":
        return len(value) == len(parts) and all(map(has_type, value, parts))
    groups = (value.keys(), value.values()) if name == "DictType" else [value] * (name == "ListType")
    if groups and not value:
        scalars.refuse("isinstance for an empty list or dict")  # It goes by the declared type, which Python lacks.
    return all(has_type(x, part) for group, part in zip(groups, parts, strict=False) for x in group)


def converted(value: Any, kind: Any, size: int | None = None) -> Any:
    """An argument as TorchScript takes it from Python: with its own lists, and numbers of the declared type."""
    parts = kind.containedTypes()
    match kind.kind():
        case "OptionalType" if value is not None:
            return converted(value, parts[0], size)
        case "ListType":
            items = [value] * size if size and not isinstance(value, list | tuple) else value
            return [converted(x, parts[0]) for x in items]
        case "TupleType":
            items = [converted(x, part) for x, part in zip(value, parts, strict=True)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        case "DictType":
            return {key: converted(x, parts[1]) for key, x in value.items()}
        case "IntType" if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return scalars.code_of(value)
        case "DeviceObjType":
            return torch.device(value)
    number = {"IntType": int, "FloatType": float, "BoolType": bool}.get(kind.kind())
    return symbolic_form(number)(value) if number else value


def signature_of(function: Any) -> inspect.Signature:
    """That of a ScriptFunction, or of a ScriptMethod without its `self`."""
    parameters = [
        inspect.Parameter(
            a.name if a.name.isidentifier() else f"input_{place}",
            inspect.Parameter.KEYWORD_ONLY if a.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=a.default_value if a.has_default_value() else inspect.Parameter.empty,
            annotation=a,
        )
        for place, a in enumerate(function.schema.arguments[hasattr(function, "owner") :])
    ]
    return inspect.Signature(parameters)
