"""Stream a program to a file, one weight at a time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import IO

import numpy as np

from torchferry.graph import Value
from torchferry.graph.pieces import pieces
from torchferry.targets.onnx import wire
from torchferry.targets.onnx.program import Program
from torchferry.targets.onnx.schemas import IR_VERSIONS
from torchferry.version import __version__

LARGEST_FILE = 2**31 - 1  # Protobuf's limit.
_LARGEST_INLINE = 1024  # Shape inference reads small tensors, and never opens external data.
_PAGE, _CACHE_LINE = 2**16, 64


class Layout:
    """The bytes of a model file and of its data file, with a Value standing for each weight.

    With a `data_name` the weights go to the data file, but for those that stand `elsewhere`, by file and offset.
    With `aligned`, weights within the model file start where a runtime can map them.
    """

    def __init__(
        self,
        program: Program,
        *,
        source_lines: bool,
        data_name: str = "",
        elsewhere: Mapping[Value, tuple[str, int]] | None = None,
        aligned: bool = False,
    ) -> None:
        graph: list[bytes | Value] = [wire.graph_start(program.body, "main", source_lines)]
        self.data: list[bytes | Value] = []
        offset = 0
        for name, value in program.initializers.items():
            length = value.byte_size
            if not data_name or length <= _LARGEST_INLINE:
                graph += [wire.inline_initializer(name, value, length), value]
            elif elsewhere and value in elsewhere:
                graph.append(wire.external_initializer(name, value, *elsewhere[value], length))
            else:
                # A runtime can map a weight that starts on a page, on Windows too.
                gap = -offset % (_PAGE if length >= 16 * _PAGE else _CACHE_LINE)
                graph.append(wire.external_initializer(name, value, data_name, offset + gap, length))
                self.data += [bytes(gap), value]
                offset += gap + length
        graph.append(wire.graph_end(program.body))

        def start() -> bytes:
            return wire.model_start(IR_VERSIONS[program.opset], __version__, length_of(graph))

        # The start holds the graph's length, so padding can make it a byte longer.
        before = 0
        while aligned and before < len(start()):
            _align(graph, before := len(start()), {value: name for name, value in program.initializers.items()})
        self.model = [start(), *graph, wire.model_end(program.domains)]


def _align(parts: list[bytes | Value], offset: int, names: Mapping[Value, str]) -> None:
    """Pad the header of each large weight, so that its data starts on a cache line."""
    for place, part in enumerate(parts):
        if isinstance(part, Value) and part.byte_size > _LARGEST_INLINE:
            offset -= length_of([parts[place - 1]])
            padding = 1
            while (
                gap := -(offset + len(header := wire.inline_initializer(names[part], part, part.byte_size, padding)))
                % _CACHE_LINE
            ):
                padding += gap
            parts[place - 1] = header
            offset += len(header)
        offset += length_of([part])


def offsets(parts: list[bytes | Value]) -> dict[Value, int]:
    """Where each weight starts in the file that these parts make."""
    starts = itertools.accumulate((length_of([part]) for part in parts), initial=0)
    return {part: start for part, start in zip(parts, starts, strict=False) if isinstance(part, Value)}


def length_of(parts: list[bytes | Value]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.byte_size for part in parts)


def write(parts: list[bytes | Value], file: IO[bytes]) -> None:
    for part in parts:
        if isinstance(part, bytes):
            file.write(part)
        else:
            for piece in pieces(part):
                file.write(piece.reshape(-1).view(np.uint8).data)
