"""Read what an ONNX file says of itself, whoever wrote it. The field numbers are those of onnx.proto.

The file is mapped and its weights are stepped over, so its size costs neither time nor memory.
"""

from __future__ import annotations

import math
import mmap
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from torchferry.errors import ExportError
from torchferry.paths import regular_file

_LARGEST, _DEEPEST = 2**31, 32  # Protobuf's limits: 2 GB, and 100 messages deep at three to a graph.
_MOST_FIELDS = 2_000_000  # In one message, such as the nodes of a graph.
_DTYPE_NAMES = """undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1
    float8_e8m0 uint2 int2"""
_DTYPES = dict(enumerate(_DTYPE_NAMES.split()))
_OTHER_TYPES = {4: "sequence", 5: "map", 8: "sparse_tensor", 9: "optional"}
_FIXED_WIDTHS = {1: 8, 5: 4}
Fields = defaultdict[int, list[Any]]  # Each value is an int, or the slice of the file that holds it.


class Port(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str | None] | None

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        return self.dtype if self.shape is None else f"{self.dtype}[{sizes}]"


@dataclass
class OnnxFile:
    path: Path
    size: int
    producer: str = ""
    ir_version: int = 0
    opsets: dict[str, int] = field(default_factory=dict)
    inputs: list[Port] = field(default_factory=list)  # Without those that have a stored value.
    outputs: list[Port] = field(default_factory=list)
    operators: Counter[str] = field(default_factory=Counter)  # Subgraphs and functions included.
    parameters: int = 0
    data_files: dict[str, int | None] = field(default_factory=dict)  # The size of each, or None if it is missing.


def read(path: Path) -> OnnxFile:
    found = OnnxFile(path, regular_file(path).stat().st_size)
    try:
        if found.size > _LARGEST:
            raise ValueError("it is over 2 GB, which no ONNX file can be")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:2] == b"PK" or data[:1] == b"\x80":
                raise ValueError("it looks like a file that PyTorch or numpy saved")
            _Reader(data, found).model()
    except (ValueError, TypeError, AttributeError) as error:  # The last two: a field of the wrong wire type.
        reason = error if isinstance(error, ValueError) else "it holds something else"
        raise ExportError(f"{str(path)!r} is not a valid ONNX file: {reason}.") from None
    return found


class _Reader:
    def __init__(self, data: mmap.mmap, found: OnnxFile) -> None:
        self.data, self.found = data, found

    def varint(self, at: int, end: int) -> tuple[int, int]:
        if at < end and (number := self.data[at]) < 0x80:
            return number, at + 1
        number = 0
        for place in range(at, min(at + 10, end)):
            number |= (self.data[place] & 0x7F) << 7 * (place - at)
            if self.data[place] < 0x80:
                return number - (number >> 63 << 64), place + 1
        raise ValueError("it is cut short or damaged")

    def fields(self, span: slice) -> Fields:
        found: Fields = defaultdict(list)
        at, end = span.start, span.stop
        for _ in range(_MOST_FIELDS):
            if at == end:
                return found
            key, at = self.varint(at, end)
            if key < 8 or key & 7 not in (0, 1, 2, 5):
                raise ValueError("it holds something else, or is damaged")
            number, at = (_FIXED_WIDTHS[key & 7], at) if key & 7 in _FIXED_WIDTHS else self.varint(at, end)
            if key & 7 and not 0 <= number <= end - at:
                raise ValueError("it is cut short or damaged")
            found[key >> 3].append(slice(at, at := at + number) if key & 7 else number)
        raise ValueError(f"one of its parts has over {_MOST_FIELDS:,} entries")

    def each(self, fields: Fields, *numbers: int) -> Iterator[Fields]:
        return (self.fields(span) for number in numbers for span in fields.get(number, ()))

    def text(self, fields: Fields, number: int) -> str:
        span = fields[number][-1] if fields[number] else slice(0, 0)
        return self.data[span.start : span.stop].decode(errors="replace")

    def integers(self, fields: Fields, number: int) -> list[int]:
        found = [x for x in fields[number] if isinstance(x, int)]
        for packed in (x for x in fields[number] if isinstance(x, slice)):
            at = packed.start
            while at < packed.stop and len(found) < 64:
                value, at = self.varint(at, packed.stop)
                found.append(value)
        return found[:64]

    def integer(self, fields: Fields, number: int) -> int:
        return int(fields[number][-1]) if fields[number] else 0

    def model(self) -> None:
        model, found = self.fields(slice(0, self.found.size)), self.found
        if len(model[7]) != 1 or not model[8]:
            raise ValueError("it has no opset, so it may be cut short" if len(model[7]) == 1 else "it has no graph")
        found.ir_version = self.integer(model, 1)
        found.producer = f"{self.text(model, 2)} {self.text(model, 3)}".strip()
        found.opsets = {self.text(x, 1) or "ai.onnx": self.integer(x, 2) for x in self.each(model, 8)}
        graph = self.fields(model[7][0])
        stored = self.graph(graph, 0)
        found.inputs = [port for port in map(self.port, self.each(graph, 11)) if port.name not in stored]
        found.outputs = list(map(self.port, self.each(graph, 12)))
        for function in self.each(model, 25):
            self.nodes(function[7], 0)
            self.attributes(self.each(function, 11), 0)

    def graph(self, graph: Fields, depth: int) -> set[str]:
        """Returns the names of its initializers."""
        if depth > _DEEPEST:
            raise ValueError(f"its graphs nest over {_DEEPEST} deep")
        self.nodes(graph[1], depth)
        names = set()
        for weight in self.tensors(graph, dense=[5], sparse=[15]):
            self.check_data(weight)
            self.found.parameters += math.prod(self.integers(weight, 1))
            names.add(self.text(weight, 8))
        return names

    def nodes(self, spans: list[slice], depth: int) -> None:
        for node in map(self.fields, spans):
            domain, op = self.text(node, 7), self.text(node, 4)
            if not op:
                raise ValueError("a node has no operator")
            self.found.operators[op if domain in ("", "ai.onnx") else f"{domain}::{op}"] += 1
            self.attributes(self.each(node, 5), depth)

    def attributes(self, attributes: Iterator[Fields], depth: int) -> None:
        for attribute in attributes:
            for graph in self.each(attribute, 6, 11):
                self.graph(graph, depth + 1)
            for tensor in self.tensors(attribute, dense=[5, 10], sparse=[22, 23]):
                self.check_data(tensor)

    def tensors(self, holder: Fields, dense: list[int], sparse: list[int]) -> Iterator[Fields]:
        yield from self.each(holder, *dense)
        yield from (part for tensor in self.each(holder, *sparse) for part in self.each(tensor, 1, 2))

    def check_data(self, tensor: Fields) -> None:
        if self.integer(tensor, 14) == 1:
            where = {self.text(entry, 1): self.text(entry, 2) for entry in self.each(tensor, 13)}
            name, files = where.get("location", ""), self.found.data_files
            if name not in files:
                files[name] = _data_size(self.found.path, name)
            if (size := files[name]) is not None and int(where.get("offset", 0)) + int(where.get("length", 0)) > size:
                raise ValueError(f"its data file {name!r} is cut short")

    def port(self, info: Fields) -> Port:
        name = self.text(info, 1)
        for kind in self.each(info, 2):
            for tensor in self.each(kind, 1):
                axes = (axis for shape in self.each(tensor, 2) for axis in self.each(shape, 1))
                sizes = [self.integer(x, 1) if x[1] else self.text(x, 2) or None for x in axes]
                return Port(name, _DTYPES.get(self.integer(tensor, 1), "unknown"), sizes if tensor[2] else None)
            return Port(name, next((word for number, word in _OTHER_TYPES.items() if kind[number]), "unknown"), None)
        return Port(name, "unknown", None)


def _data_size(model: Path, name: str) -> int | None:
    written = PureWindowsPath(name)  # Windows' rules find every kind of escape.
    path = Path(os.path.realpath(model.parent / name))
    # In a hub's cache the model and its data are both links into one other folder.
    folders = (model.parent.resolve(), model.resolve().parent)
    if not name or written.root or ".." in written.parts or not any(map(path.is_relative_to, folders)):
        raise ValueError(f"it asks for data from {name!r}, which is outside its folder")
    return path.stat().st_size if os.path.isfile(path) else None
