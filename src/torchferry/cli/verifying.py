"""`torchferry verify`: any ONNX file against a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torchferry import trees
from torchferry.cli import examples, models
from torchferry.cli.exporting import as_data, call_of, run_once
from torchferry.cli.inspecting import total_size
from torchferry.cli.onnx_file import OnnxFile, Port
from torchferry.cli.request import Request
from torchferry.cli.specs import DTYPES, Axis, Spec
from torchferry.cli.terminal import Exit, Failure, Terminal
from torchferry.errors import ExportError, failing_as
from torchferry.hub.part import Part
from torchferry.inputs import Call, declare_axes, port_names
from torchferry.verify import Checker, Mismatch, Verification
from torchferry.verify.runtime import Session


def verify(terminal: Terminal, request: Request, file: OnnxFile, libraries: list[Path]) -> None:
    terminal.report["path"] = str(file.path)
    for port in (*file.inputs, *file.outputs):
        if port.dtype not in DTYPES or "complex" in port.dtype:
            raise ExportError(
                f"{port.name!r} in {str(file.path)!r} is of the type {port.dtype}, which cannot be compared."
            )
    with models.loaded(terminal, request) as parts, terminal.working(f"Comparing {file.path} with the model"):
        part = max(parts, key=lambda part: len({port.name for port in file.inputs} & part.axes.keys()))
        if not (part.args or part.kwargs or isinstance(part.model, torch.export.ExportedProgram)):
            request.specs = list(map(_spec_of, file.inputs))
            part = examples.part_from(part.model, request)
        try:
            found = _compared(part, file, libraries)
        except Mismatch as error:
            raise Failure(Exit.mismatch, error) from None
    terminal.report["verification"] = as_data(found)
    if not found.verified:
        raise Failure(Exit.unverified, ExportError(" ".join(found.doubts)))
    terminal.line(f"{file.path} matches the model.", "bold green")
    terminal.paragraph(found)


def _compared(part: Part, file: OnnxFile, libraries: list[Path]) -> Verification:
    model, call = call_of(part)
    names = port_names("--input", part.input_names, call.names)
    fed = _places(file.inputs, names, "inputs")
    axes = declare_axes(call, names, None, _dynamic_axes(part, call, names, dict(zip(fed, file.inputs, strict=True))))
    with failing_as(f"ONNX Runtime cannot load {str(file.path)!r}"):
        session = Session(file.path, libraries, total_size(file))
    returned = [trees.name_of(path, "output") for path, _ in trees.results(run_once(model, call))]
    outputs = port_names("--output-name", (), returned, names)
    kept = _places(file.outputs, outputs, "outputs")

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return session.run({port.name: inputs[place] for port, place in zip(file.inputs, fed, strict=True)})

    with model:
        checker = Checker(model, call, axes, [port.name for port in file.outputs], lambda: run)
        checker.compared = kept
        found = checker.verify(Call(model.function, (), kwargs).tensors for kwargs in part.more_inputs)
    for word, all_names, places in (("input", names, set(fed)), ("output", outputs, set(kept))):
        found.notes += [f"The file has no {word} {x!r}." for n, x in enumerate(all_names) if n not in places]
    found.notes += part.notes
    return found


def _places(ports: Sequence[Port], names: Sequence[str], what: str) -> list[int]:
    """Which of the model's tensors each port is: by name if all are the model's, or else in order."""
    places = {name: place for place, name in enumerate(names)}
    if all(port.name in places for port in ports) and (ports or what == "inputs"):
        return [places[port.name] for port in ports]
    if len(ports) != len(names):
        raise Mismatch(f"The file has the {what} {[port.name for port in ports]}, but the model has {list(names)}.")
    return list(range(len(names)))


def _dynamic_axes(part: Part, call: Call, names: Sequence[str], ports: dict[int, Port]) -> dict[str, dict[int, Any]]:
    """The user's, and every other that the file declares: a file must be right at all sizes that it accepts."""
    axes = dict(part.axes)
    for place, port in ports.items() if call.recorded_axes is None else ():
        sizes = enumerate((port.shape or ())[: call.tensors[place].ndim])
        declared = {n: x if isinstance(x, str) else torch.export.Dim.DYNAMIC for n, x in sizes if _fixed(x) is None}
        axes[names[place]] = declared | axes.get(names[place], {})
    return axes


def _fixed(size: int | str | None) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def _spec_of(port: Port) -> Spec:
    if port.shape is None:
        raise ExportError(f"The file does not give the shape of {port.name!r}. Describe each input with --input.")
    return Spec(port.name, port.dtype, tuple(Axis(_fixed(n)) for n in port.shape))
