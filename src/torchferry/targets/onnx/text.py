"""A program as text for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torchferry.graph import Value
from torchferry.targets.onnx.program import Body, Port, Program

_SHOWN_ELEMENTS = 8


def to_text(program: Program) -> str:
    """Small constants stand where they are used; other initializers are listed by type."""
    shown = {name: text for name, value in program.initializers.items() if (text := _literal(value))}
    weights = [f"  weight {_name(n)}: {value}" for n, value in program.initializers.items() if n not in shown]
    head, *rest = _lines(program.body, shown)
    return "\n".join([f"opset {program.opset} {head}", *weights, *rest])


def _literal(value: Value) -> str:
    if value.known is None or value.known.size > _SHOWN_ELEMENTS:
        return ""
    return _attribute(value.known.astype(float).tolist() if value.dtype.is_float else value.known.tolist())


def _attribute(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _name(name: str) -> str:
    return name if name.isprintable() and " " not in name else repr(name)


def _ports(ports: list[Port]) -> str:
    sizes = (", ".join("?" if size is None else repr(size).strip("'") for size in p.shape) for p in ports)
    return ", ".join(
        f"{_name(p.name)}: {'list of ' * p.is_sequence}{p.dtype}[{shape}]"
        for p, shape in zip(ports, sizes, strict=True)
    )


def _lines(body: Body, shown: Mapping[str, str]) -> Iterator[str]:
    yield f"graph({_ports(body.inputs)}):"
    for step in body.steps:
        attributes = {name: value for name, (_, value) in step.attributes.items()}
        operands = [shown.get(name) or _name(name) or "_" for name in step.inputs]
        operands += [f"{name}={_attribute(v)}" for name, v in attributes.items() if not isinstance(v, Body)]
        yield f"  {', '.join(_name(name) or '_' for name in step.outputs)} = {step.op}({', '.join(operands)})"
        for name, value in attributes.items():
            if isinstance(value, Body):
                head, *rest = _lines(value, shown)
                yield f"    {name} = {head}"
                yield from (f"    {line}" for line in rest)
    yield f"  return {_ports(body.outputs)}"
