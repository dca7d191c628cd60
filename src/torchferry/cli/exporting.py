"""`torchferry export` and `torchferry check`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

import torchferry
from torchferry import files
from torchferry.capture.programs import borrow
from torchferry.cli import inspecting, models, onnx_file
from torchferry.cli.request import Request
from torchferry.cli.terminal import Exit, Failure, Terminal, described
from torchferry.errors import Blocker, ExportError, WrongArgument, failing_as
from torchferry.hub.part import Part
from torchferry.inputs import Call
from torchferry.model import Model
from torchferry.options import checked_options
from torchferry.paths import expanded, regular_file
from torchferry.pipeline import Pipeline, captured, exclusively
from torchferry.saving import save
from torchferry.targets.onnx import OPSETS
from torchferry.verify import Mismatch, Verification

_LIBRARIES = (".so", ".dylib", ".dll", ".tar")


def export(
    terminal: Terminal,
    request: Request,
    destination: str,
    output_names: list[str],
    verify: bool,
    translations: str | None,
    of_format: dict[str, Any],
) -> None:
    """`of_format` holds the options that only one kind of file takes, with None for those not given."""
    of_format = {name: x for name, x in of_format.items() if x is not None}
    output = expanded(destination)
    compiled = output.suffix.lower() in _LIBRARIES
    if any(compiled != (name == "target") for name in of_format):
        raise ExportError(
            "--opset, --external-data and custom domains are only for ONNX files, and --target only for a .so file."
        )
    libraries = list(map(regular_file, of_format.get("custom_op_libraries", ())))
    checked_options(of_format)
    if str(files.path_of(destination)) in map(os.path.realpath, [*_sources(request, translations), *libraries]):
        raise ExportError(f"-o would overwrite {destination!r}, which this export reads.")
    exporter: Any = torchferry.to_tvm if compiled else torchferry.export
    terminal.report["files"], written = [], {}
    # An encoder and its decoder belong together, so neither is put in place until both have passed.
    with models.loaded(terminal, request) as parts, contextlib.ExitStack() as held:
        warnings.filterwarnings("ignore", "The export was not verified")  # The report says so.
        of_format["custom_translation_table"] = _translations(translations)
        for part in parts:
            path = output.with_suffix(f".{part.role}{output.suffix}") if part.role else output
            options = part.options(verify) | of_format | {"output_names": None if part.role else output_names}
            with terminal.working(f"Exporting {'and verifying ' * verify}{path}"), _outcomes(part):
                written[path] = found = exporter(part.model, f=files.Together(path, held), **options).verification
            if found:
                found.notes += part.notes
    for path, found in written.items():
        facts = _show_library(terminal, path) if compiled else _show_onnx(terminal, path)
        terminal.paragraph(found or "Not verified.")
        terminal.report["files"].append(facts | {"verification": as_data(found)})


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
    """One capture is lowered to each opset that its blockers name. A model of several parts needs what each does."""
    captured_at = checked_options({"opset_version": opset}).opset_version
    terminal.report |= {"lowest_opset": None, "blockers": []}
    with models.loaded(terminal, request) as parts:
        given = {"opset_version": opset, "custom_translation_table": _translations(translations)}
        pipelines = []
        for part in parts:
            options = checked_options(part.options(verify=False) | given)
            capturing = captured(part.model, part.args, part.kwargs, None, options)
            with terminal.working("Capturing the model"), _outcomes(part), capturing as pipeline:
                pipelines.append(pipeline)

        @functools.cache
        def refusal(opset: int) -> ExportError | None:
            with terminal.working(f"Trying opset {opset}"):
                blockers = [blocker for pipeline in pipelines for blocker in _blockers(pipeline, opset)]
            return ExportError(blockers, opset) if blockers else None

        lowest = OPSETS[0]
        while found := refusal(lowest):
            needed = [blocker.opset for blocker in found.blockers]
            usual = None if all(needed) else refusal(captured_at)
            if usual or lowest == OPSETS[-1]:
                raise Failure(Exit.blocked, usual or found)
            lowest = max(lowest + 1, *needed)
        below = refusal(lowest - 1) if lowest > OPSETS[0] else None
        asked = refusal(opset or lowest)
    terminal.report |= {"lowest_opset": lowest, "needs": described(below.blockers if below else ())}
    terminal.line(f"The lowest opset is {lowest}.", "bold")
    if asked:
        raise Failure(Exit.blocked, asked)
    terminal.line(f"Nothing blocks the export at opset {opset or lowest}.")
    if below and opset is None:
        terminal.paragraph(f"\n{below}")


def _blockers(pipeline: Pipeline, opset: int) -> Sequence[Blocker]:
    try:
        with exclusively(), pipeline.model:
            save(pipeline, None, opset, external_data=None, verify=False)
    except ExportError as error:
        if isinstance(error.__cause__, OSError):
            raise
        return error.blockers
    return ()


def _translations(where: str | None) -> Mapping[Any, Any] | None:
    if where is None:
        return None
    source, _, name = where.rpartition(":")
    if not source or not isinstance(table := models.named_in(source, name), Mapping):
        raise ExportError(f"--translations must name a dict, as in file.py:TABLE, and {where!r} does not.")
    return table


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


@contextlib.contextmanager
def _outcomes(part: Part) -> Iterator[None]:
    """Tell a mismatch, a blocker and the user's error apart."""
    try:
        yield
    except Mismatch as error:
        raise Failure(Exit.mismatch, error) from None
    except ExportError as error:
        model, call = call_of(part)  # An example that does not fit is the user's error.
        if isinstance(error, WrongArgument) or isinstance(error.__cause__, OSError):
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
    largest = found.largest_error if math.isfinite(found.largest_error) else None
    return asdict(found) | {"largest_error": largest, "verified": found.verified}


def _sources(request: Request, translations: str | None) -> Iterator[Path]:
    """The files that the command may read."""
    code = [text.rpartition(":")[0] for text in (request.model, translations or "")]
    for source in map(expanded, filter(None, [request.model.removeprefix("hf:"), *code, request.weights])):
        yield source
        for pattern in ("*.safetensors", "*.json", "*.bin") if os.path.isdir(source) else ():
            yield from source.glob(pattern)
    yield from request.example_files
