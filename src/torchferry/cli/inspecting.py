"""`torchferry inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rich.filesize import decimal

from torchferry.cli.onnx_file import OnnxFile, read
from torchferry.cli.terminal import Terminal
from torchferry.errors import ExportError


def inspect(terminal: Terminal, path: Path) -> None:
    found = read(path)
    terminal.report |= described(found)
    rows = [("Producer", found.producer or "unknown"), ("IR version", found.ir_version)]
    rows += [("Opset" if name == "ai.onnx" else f"Opset of {name}", n) for name, n in found.opsets.items()]
    rows += [("Size", decimal(total_size(found))), ("Parameters", f"{found.parameters:,}")]
    rows += [("Data file", f"{x} ({'missing' if n is None else decimal(n)})") for x, n in found.data_files.items()]
    terminal.table(str(path), rows)
    terminal.table("Inputs", [(port.name, port) for port in found.inputs])
    terminal.table("Outputs", [(port.name, port) for port in found.outputs])
    terminal.table(f"Operators ({found.operators.total()} nodes)", found.operators.most_common())


def read_whole(path: Path) -> OnnxFile:
    """For a file that is going to be run."""
    found = read(path)
    if missing := [name for name, size in found.data_files.items() if size is None]:
        raise ExportError(f"{str(path)!r} keeps its weights in {missing[0]!r}, which is not beside it.")
    return found


def total_size(found: OnnxFile) -> int:
    return found.size + sum(size or 0 for size in found.data_files.values())


def described(found: OnnxFile) -> dict[str, Any]:
    return {
        "path": str(found.path),
        "size": total_size(found),
        "data_files": found.data_files,
        "producer": found.producer,
        "ir_version": found.ir_version,
        "opset": found.opsets.get("ai.onnx"),
        "opsets": found.opsets,
        "inputs": [port._asdict() for port in found.inputs],
        "outputs": [port._asdict() for port in found.outputs],
        "parameters": found.parameters,
        "nodes": found.operators.total(),
        "operators": dict(found.operators.most_common()),
    }
