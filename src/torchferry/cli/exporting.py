"""`torchferry export` and `torchferry check`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

import torchferry
from torchferry import files, trees
from torchferry.capture.programs import borrow
from torchferry.cli import inspecting, models, onnx_file
from torchferry.cli.request import Request
from torchferry.cli.terminal import Exit, Failure, Terminal, described, in_our_words
from torchferry.errors import Blocker, ExportError
from torchferry.hub.part import Part, failing_as
from torchferry.inputs import Call, declare_axes, port_names
from torchferry.model import Model
from torchferry.targets.onnx import OPSETS
from torchferry.verify import Mismatch, Verification

_LIBRARIES = (".so", ".dylib", ".dll")


def export(
    terminal: Terminal,
    request: Request,
    output: Path,
    output_names: list[str],
    verify: bool,
    of_format: dict[str, Any],
) -> None:
    """`of_format` holds the options that only one kind of file takes, with None for those not given."""
    of_format = {name: x for name, x in of_format.items() if x is not None}
    compiled = output.suffix.lower() in _LIBRARIES
    if any(compiled != (name == "target") for name in of_format):
        raise ExportError(
            "--opset, --external-data and custom operators are only for ONNX files, and --target only for a .so file."
        )
    for library in of_format.get("custom_op_libraries", ()):
        onnx_file.regular_file(library)
    _check_opset(of_format.get("opset_version"))
    _check_destination(output, request)
    terminal.report["files"] = []
    with models.loaded(terminal, request) as parts:
        of_format |= _translations(of_format.get("custom_translation_table"))
        # An encoder and its decoder belong together, so neither is written until both have passed.
        held_back = len(parts) > 1 and not compiled
        results: list[tuple[Part, Path, Any]] = []
        for part in parts:
            path = (output.with_suffix(f".{part.role}{output.suffix}") if part.role else output).expanduser()
            options = part.options(verify) | of_format | {"output_names": None if part.role else output_names}
            with terminal.working(f"Exporting {'and verifying ' * verify}{path}"), _outcomes(part):
                exporter: Any = torchferry.to_tvm if compiled else torchferry.export
                results.append((part, path, exporter(part.model, f=None if held_back else path, **options)))
        for part, path, result in results:
            if held_back:
                with terminal.working(f"Writing {path}"), _outcomes(part):
                    result.save(path)
            if result.verification:
                result.verification.notes += part.notes
            facts = _show_library(terminal, path) if compiled else _show_onnx(terminal, path)
            terminal.line(in_our_words(result.verification or "Not verified."))
            terminal.report["files"].append(facts | {"verification": as_data(result.verification)})


def _show_library(terminal: Terminal, path: Path) -> dict[str, Any]:
    terminal.line(f"Wrote {path} ({decimal(path.stat().st_size)})", "bold green")
    return {"path": str(path), "size": path.stat().st_size}


def _show_onnx(terminal: Terminal, path: Path) -> dict[str, Any]:
    found = onnx_file.read(path)
    facts = inspecting.described(found)
    terminal.line(
        f"Wrote {path} (opset {facts['opset']}, {facts['nodes']} nodes, {decimal(facts['size'])})", "bold green"
    )
    # Of many ports, the last are left out. A cache's have dots in their names, and go last.
    for title, ports in (("Inputs", found.inputs), ("Outputs", found.outputs)):
        rows: list[tuple[str, object]] = [(port.name, port) for port in sorted(ports, key=lambda x: "." in x.name)]
        terminal.table(title, rows if len(rows) < 9 else [*rows[:7], (f"and {len(rows) - 7} more", "")])
    return facts


def check(terminal: Terminal, request: Request, opset: int | None, translations: str | None) -> None:
    """One capture is lowered to each opset in turn. A model of several parts needs what its neediest does."""
    _check_opset(opset)
    terminal.report |= {"lowest_opset": None, "blockers": []}
    with models.loaded(terminal, request) as parts:
        options: dict[str, Any] = {"opset_version": OPSETS[-1], **_translations(translations)}
        results = []
        for part in parts:
            with terminal.working("Capturing the model"), _outcomes(part):
                results.append(torchferry.export(part.model, **options, **part.options(verify=False)))
        below = None
        for lowest in OPSETS:
            with terminal.working(f"Trying opset {lowest}"):
                if (refusal := _refusal(results, lowest)) is None:
                    break
            below = refusal
        asked = None if opset is None else _refusal(results, opset)
    terminal.report |= {"lowest_opset": lowest, "needs": described(below.blockers if below else ())}
    terminal.line(f"The lowest opset is {lowest}.", "bold")
    if asked:
        raise Failure(Exit.blocked, asked)
    terminal.line(f"Nothing blocks the export at opset {opset or lowest}.")
    if below and opset is None:
        terminal.line(in_our_words(f"\n{below}"))


def _translations(where: str | None) -> dict[str, Any]:
    if where is None:
        return {}
    source, _, name = where.rpartition(":")
    if not source or not isinstance(table := models.named_in(source, name), Mapping):
        raise ExportError(f"--translations must name a dict, as in file.py:TABLE, and {where!r} does not.")
    return {"custom_translation_table": table}


def _refusal(results: list[torchferry.Export], opset: int) -> ExportError | None:
    blockers: list[Blocker] = []
    for result in results:
        try:
            result.save(None, opset_version=opset, verify=False)
        except ExportError as error:
            blockers += error.blockers
    return ExportError(blockers, opset) if blockers else None


def call_of(part: Part) -> tuple[Model, Call]:
    try:
        return borrow(part.model, part.args, part.kwargs)
    except ExportError as error:
        if (
            part.args
            or part.kwargs
            or not (callable(part.model) or isinstance(part.model, torch.export.ExportedProgram))
        ):
            raise
        raise ExportError(f"{error}\nDescribe each input, as in --input 'x:float32[batch=2,3]'.") from None


def input_names(part: Part, call: Call) -> list[str]:
    return port_names("--input", part.input_names, [trees.name_of(path, "") for path in call.paths])


@contextlib.contextmanager
def _outcomes(part: Part) -> Iterator[None]:
    """Tell a mismatch, a blocker and the user's error apart. A wrong --input is the last."""
    model, call = call_of(part)
    declare_axes(call, input_names(part, call), None, part.axes)
    try:
        yield
    except Mismatch as error:
        raise Failure(Exit.mismatch, error) from None
    except ExportError as error:
        if isinstance(error.__cause__, OSError):
            raise
        if error.__cause__ and not error.opset:  # The model raised it. If it does so by itself, nothing is blocked.
            run_once(model, call)
        raise Failure(Exit.blocked, error) from None


def run_once(model: Model, call: Call) -> Any:
    with model, failing_as("The model fails on the example"), model.run():
        return call.apply(model.function, [x.clone() for x in call.tensors])


def as_data(found: Verification | None) -> dict[str, Any] | None:
    if found is None:
        return None
    return asdict(found) | ({} if math.isfinite(found.largest_error) else {"largest_error": None})


def _check_opset(opset: int | None) -> None:
    if opset is not None and opset not in OPSETS:
        raise ExportError(f"--opset is {opset}, and must be from {OPSETS[0]} to {OPSETS[-1]}.")


def _check_destination(output: Path, request: Request) -> None:
    path = files.path_of(output)
    sources = [Path(request.model), Path(request.model.rpartition(":")[0]), request.weights, *request.example_files]
    if any(source and source.expanduser().resolve() == path for source in sources):
        raise ExportError(f"-o would overwrite {str(output)!r}, which this export reads.")
