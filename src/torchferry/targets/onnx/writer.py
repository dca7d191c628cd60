"""Stream a program to a file, one weight at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

import numpy as np

from torchferry.graph import Value
from torchferry.graph.ir import Array
from torchferry.graph.kernels import evaluate
from torchferry.targets.onnx import wire
from torchferry.targets.onnx.program import Program
from torchferry.targets.onnx.schemas import IR_VERSIONS
from torchferry.version import __version__

LARGEST_FILE = 2**31 - 1  # Protobuf's limit.
_LARGEST_INLINE = 1024  # Shape inference reads small tensors, and never opens external data.
_PAGE, _CACHE_LINE = 2**16, 64
_BAND, _TILE = 256, 64


class Layout:
    """The bytes of a model file and of its data file, with a Value standing for each weight."""

    def __init__(self, program: Program, *, source_lines: bool, data_name: str = "") -> None:
        graph: list[bytes | Value] = [wire.graph_start(program.body, "main", source_lines)]
        self.data: list[bytes | Value] = []
        offset = 0
        for name, value in program.initializers.items():
            length = value.byte_size
            if data_name and length > _LARGEST_INLINE:
                # A runtime can map a weight that starts on a page, on Windows too.
                gap = -offset % (_PAGE if length >= 16 * _PAGE else _CACHE_LINE)
                graph.append(wire.external_initializer(name, value, data_name, offset + gap, length))
                self.data += [bytes(gap), value]
                offset += gap + length
            else:
                graph += [wire.inline_initializer(name, value, length), value]
        graph.append(wire.graph_end(program.body))
        start = wire.model_start(IR_VERSIONS[program.opset], __version__, length_of(graph))
        self.model = [start, *graph, wire.model_end(program.opset)]


def length_of(parts: list[bytes | Value]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.byte_size for part in parts)


def write(parts: list[bytes | Value], file: IO[bytes]) -> None:
    for part in parts:
        if isinstance(part, bytes):
            file.write(part)
        else:
            for piece in _contiguous_pieces(evaluate(part)):
                file.write(piece.reshape(-1).view(np.uint8).data)


def _contiguous_pieces(array: Array) -> Iterator[Array]:
    if array.flags.c_contiguous or array.ndim != 2:
        yield np.ascontiguousarray(array)
        return
    # A transposed matrix, copied in tiles that fit the cache: twenty times as fast as numpy's copy.
    for top in range(0, array.shape[0], _BAND):
        rows = array[top : top + _BAND]
        band = np.empty(rows.shape, rows.dtype)
        for left in range(0, array.shape[1], _TILE):
            band[:, left : left + _TILE] = rows[:, left : left + _TILE]
        yield band
