"""ONNX's messages in protobuf's wire format. The field numbers are those of onnx.proto.

The protobuf library would hold every weight in memory twice. The wire format needs only lengths
up front, so a weight's bytes can follow its header straight from where they are.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchferry.graph import Value
from torchferry.graph.kernels import evaluate
from torchferry.targets.onnx.program import Body, Port, Step

_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS, _TENSORS = range(1, 10)


def _varint(number: int) -> bytes:
    if 0 <= number < 0x80:
        return bytes([number])
    number &= 2**64 - 1
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def integer(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(int(number))


def header(field: int, length: int) -> bytes:
    """What comes before `length` bytes of a string or a message."""
    return _varint(field << 3 | 2) + _varint(length)


def nested(field: int, content: bytes) -> bytes:
    return header(field, len(content)) + content


def text(field: int, content: str) -> bytes:
    return nested(field, content.encode(errors="backslashreplace"))


def _real(field: int, number: float) -> bytes:
    with np.errstate(over="ignore"):
        return _varint(field << 3 | 5) + struct.pack("<f", np.float32(number))


def _entries(field: int, pairs: dict[str, object]) -> bytes:
    return b"".join(nested(field, text(1, key) + text(2, str(value))) for key, value in pairs.items())


def _value_info(port: Port) -> bytes:
    sizes = (b"" if s is None else integer(1, s) if isinstance(s, int) else text(2, s) for s in port.shape)
    tensor_type = integer(1, port.dtype) + nested(2, b"".join(nested(1, size) for size in sizes))
    kind = nested(1, tensor_type)
    return text(1, port.name) + nested(2, nested(4, nested(1, kind)) if port.is_sequence else kind)


def _attribute(name: str, kind: int, value: Any, source_lines: bool) -> bytes:
    if kind == _GRAPH:
        content = nested(6, graph_start(value, name, source_lines) + graph_end(value))
    else:
        field, encode = _ATTRIBUTE_FIELDS[kind]
        items: Iterable[Any] = value if kind >= _FLOATS else [value]
        content = b"".join([encode(field, item) for item in items])
    return text(1, name) + content + integer(20, kind)


def _tensor(field: int, value: Value) -> bytes:
    return nested(field, _tensor_start("", value) + nested(9, evaluate(value).tobytes()))


_ATTRIBUTE_FIELDS: dict[int, tuple[int, Any]] = {
    _FLOAT: (2, _real),
    _INT: (3, integer),
    _STRING: (4, text),
    _TENSOR: (5, _tensor),
    _FLOATS: (7, _real),
    _INTS: (8, integer),
    _STRINGS: (9, text),
    _TENSORS: (10, _tensor),
}


def _node(step: Step, source_lines: bool) -> bytes:
    parts = [text(1, name) for name in step.inputs] + [text(2, name) for name in step.outputs]
    domain, _, op = step.op.rpartition("::")
    parts += [text(3, step.name), text(4, op)]
    parts += [nested(5, _attribute(name, *typed, source_lines)) for name, typed in step.attributes.items()]
    if source_lines and step.origin.file:
        parts.append(text(6, str(step.origin)))
    return b"".join(parts) + (text(7, domain) if domain else b"")


def graph_start(body: Body, name: str, source_lines: bool) -> bytes:
    """A GraphProto's fields before its initializers."""
    return b"".join([nested(1, _node(step, source_lines)) for step in body.steps]) + text(2, name)


def graph_end(body: Body) -> bytes:
    ports = [(11, port) for port in body.inputs] + [(12, port) for port in body.outputs]
    outputs = {port.name for port in body.outputs}
    ports += [(13, port) for step in body.steps for port in step.stated if port.name not in outputs]
    return b"".join(nested(field, _value_info(port)) for field, port in ports)


def _tensor_start(name: str, value: Value) -> bytes:
    sizes = b"".join(integer(1, size) for size in value.shape)  # type: ignore[arg-type]
    return sizes + integer(2, value.dtype) + text(8, name)


def inline_initializer(name: str, value: Value, length: int, padding: int = 0) -> bytes:
    """A graph's initializer, up to the `length` bytes of data that must follow. Padding goes in its doc string."""
    start = _tensor_start(name, value) + (text(12, " " * padding) if padding else b"") + header(9, length)
    return header(5, len(start) + length) + start


def location_entry(location: str) -> bytes:
    return _entries(13, {"location": location})


def external_initializer(name: str, value: Value, location: str, offset: int, length: int) -> bytes:
    where = location_entry(location) + _entries(13, {"offset": offset, "length": length})
    return nested(5, _tensor_start(name, value) + where + integer(14, 1))


PRODUCER = text(2, "torchferry")


def model_start(ir_version: int, version: str, graph_length: int) -> bytes:
    return integer(1, ir_version) + PRODUCER + text(3, version) + header(7, graph_length)


def model_end(domains: dict[str, int]) -> bytes:
    return b"".join(nested(8, text(1, domain) + integer(2, version)) for domain, version in domains.items())
