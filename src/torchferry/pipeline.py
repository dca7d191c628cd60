"""The way from a model to a verified file."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torchferry import files, torch_private
from torchferry.capture import capture
from torchferry.capture.conditions import Condition
from torchferry.errors import Blocker, ExportError
from torchferry.graph import DType, Graph, dims
from torchferry.graph.dims import Symbol
from torchferry.heap import old_objects_frozen
from torchferry.inputs import Call, axis_index, declare_axes, port_names
from torchferry.model import Model
from torchferry.ops.values import tensor_of
from torchferry.optimize import optimize
from torchferry.optimize.folding import byte_size
from torchferry.options import Options, suggestion
from torchferry.targets.onnx import Interface, Program, lower, writer
from torchferry.verify import Verification, Verifier
from torchferry.verify.runtime import LARGE_FILE, Session
from torchferry.verify.verifier import Runner

_turn = threading.Lock()
_this_thread = threading.local()


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Exports take turns, since torch's export flags are shared by all threads."""
    if getattr(_this_thread, "exporting", False):
        raise ExportError("An export cannot start inside another. Move it out of the model's forward.")
    with _turn, contextlib.ExitStack() as restore:
        _this_thread.exporting = True
        restore.callback(setattr, _this_thread, "exporting", False)
        restore.enter_context(old_objects_frozen())
        yield


class Pipeline:
    """A captured model, which can be written at any opset. Use it while `model` is entered."""

    def __init__(self, model: Model, call: Call, options: Options) -> None:
        self.model, self.call, self.options = model, call, options
        self.input_names = port_names("input_names", options.input_names, _names(call.paths, ""), options.output_names)
        self.axes = declare_axes(call, self.input_names, options.dynamic_shapes, options.dynamic_axes)
        self.extra_inputs = [
            self.tensors_of(f"verify_inputs[{n}]", args) for n, args in enumerate(options.verify_inputs)
        ]
        self.nonempty: list[Symbol] = []
        self.capture()

    def capture(self) -> None:
        options = self.options
        self.captured = capture(
            self.model, self.call, self.input_names, self.axes, overridable_weights=options.overridable_weights
        )
        graph = _failing_when_empty(self.captured.graph, self.nonempty) if self.nonempty else self.captured.graph
        names = port_names(
            "output_names", options.output_names, _names(self.captured.output_paths, "output"), self.input_names
        )
        output_axes = {
            name: {
                axis_index(name, axis, value.rank): str(getattr(label, "__name__", label))
                for axis, label in options.dynamic_axes[name].items()
            }
            for name, value in zip(names, graph.outputs, strict=True)
            if name in options.dynamic_axes
        }
        known = [*self.input_names, *names]
        if unknown := [name for name in options.dynamic_axes if name not in known]:
            raise ExportError(
                Blocker(f"dynamic_axes names {name!r}, which is not among {known}.", suggestion(str(name), known))
                for name in unknown
            )
        self.interface = Interface(names, output_axes, store_weights=options.export_params)
        self.graph = optimize(graph, fold_weights=options.do_constant_folding) if options.optimize else graph
        self._write_counts = list(map(torch_private.write_count, self.captured.weights))
        self._settled = False

    def tensors_of(self, label: str, args: Any, kwargs: Any = None) -> list[torch.Tensor]:
        """The tensors of other arguments, checked against what the export declares."""
        other = Call(self.model.function, args, kwargs)
        if other.paths != self.call.paths:
            raise ExportError(
                f"{label} has the tensors {_names(other.paths, '')}, but the example has {_names(self.call.paths, '')}."
            )
        sizes: dict[Symbol, dims.Dim] = {}
        for name, tensor, example, shape in zip(
            self.input_names, other.tensors, self.call.tensors, self.axes.shapes, strict=True
        ):
            for size, actual in zip(shape, tensor.shape, strict=False):
                sizes = (dims.solve(size - actual) or {}) | sizes
            in_range = all(symbol.low <= size <= symbol.high for symbol, size in sizes.items())  # type: ignore[operator]
            if (
                tensor.dtype != example.dtype
                or tuple(dims.substitute(size, sizes) for size in shape) != tensor.shape
                or not in_range
            ):
                raise ExportError(
                    f"{label} gives {name!r} as {tensor.dtype}{list(tensor.shape)}, "
                    f"but the export takes {example.dtype}{list(shape)}."
                )
        return other.tensors

    def program(self, opset: int, graph: Graph | None = None) -> Program:
        options = self.options
        lowered, folded = lower(
            graph or self.graph, opset, optimize=options.optimize, fold_weights=options.do_constant_folding
        )
        interface = Interface([f"probe_{n}" for n, _ in enumerate(graph.outputs)]) if graph else self.interface
        return Program(lowered, folded, opset, interface)

    def layout(self, program: Program, data_name: str = "") -> writer.Layout:
        if list(map(torch_private.write_count, self.captured.weights)) != self._write_counts:
            raise ExportError("The model's weights have changed since it was captured. Export it again.")
        return writer.Layout(program, source_lines=self.options.source_lines, data_name=data_name)

    def write(self, program: Program, path: Path, *, external_data: bool | None, why_inline: str = "") -> None:
        layout = self.layout(program)
        too_large = writer.length_of(layout.model) > writer.LARGEST_FILE
        if (too_large or external_data) and why_inline:
            reason = "is over 2 GB, so it needs" if too_large else "is asked to have"
            raise ExportError(f"The model {reason} a data file beside it, but {why_inline}.")
        if too_large or external_data:
            layout = self.layout(program, f"{path.name}.data")
        for target, parts in ((path, layout.model), (path.with_name(f"{path.name}.data"), layout.data)):
            if parts:
                with target.open("wb") as file:
                    writer.write(parts, file)

    def runner(self, program: Program, path: Path | None = None) -> Runner:
        """The program as a function of the input tensors, from its file or else from a temporary one."""
        if path is None:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                self.write(
                    program,
                    path := Path(folder, "model.onnx"),
                    external_data=byte_size(program.initializers.values()) > LARGE_FILE,
                )
                return self.runner(program, path)
        try:
            session = Session(path)
        except Exception as error:
            raise ExportError(
                f"ONNX Runtime cannot load the export: {error}\nThis is a fault in torchferry: please report it."
            ) from error
        weights = {name: tensor_of(value) for name, value in program.weight_inputs.items()}
        return lambda inputs: session.run(dict(zip(self.input_names, inputs, strict=True)) | weights)

    def save(
        self, destination: files.Destination, opset: int, *, external_data: bool | None, verify: bool
    ) -> tuple[Program, Verification | None]:
        while True:
            try:
                return self._save(destination, opset, external_data, verify)
            except _AxesChanged:
                self.capture()

    def _save(
        self, destination: files.Destination, opset: int, external_data: bool | None, verify: bool
    ) -> tuple[Program, Verification | None]:
        try:
            program = self.program(opset)
        except ExportError as error:
            certain = [c.blocker for c in self.captured.conditions if c.frozen or not c.on_input_sizes]
            raise ExportError([*error.blockers, *certain], opset) from None
        with files.staged(destination) if destination is not None else contextlib.nullcontext() as draft:
            if draft:
                why_inline = (
                    "external_data=False"
                    if external_data is False
                    else ""
                    if files.path_of(destination)
                    else "f is not a path"
                )
                self.write(program, draft, external_data=external_data, why_inline=why_inline)

            def runner_of(graph: Graph | None) -> Runner:
                return self.runner(self.program(opset, graph)) if graph else self.runner(program, draft)

            verifier = Verifier(self.model, self.call, self.axes, self.captured, self.interface.output_names, runner_of)
            if not self._settled and (unsettled := list(verifier.unsettled())):
                if empty := _only_when_empty(unsettled):
                    self.nonempty += empty
                    raise _AxesChanged
                if optional := self.axes.optional & dims.symbols_of(*(c.holds for c in unsettled if c.on_input_sizes)):
                    self.axes.fix(optional)
                    raise _AxesChanged
                raise ExportError([condition.blocker for condition in unsettled], opset)
            self._settled = True
            found = verifier.verify(self.extra_inputs) if verify else None
            for symbol in self.nonempty if found else ():
                found.notes.append(
                    f"When {symbol.name!r} is 0 the model's result has another form, and the file raises an error."
                )  # type: ignore[union-attr]
            del verifier  # Windows cannot move a file that the runtime has mapped.
        return program, found


class _AxesChanged(Exception):
    """The model needs other ranges for its axes, and must be captured again."""


def _only_when_empty(conditions: Sequence[Condition]) -> list[Symbol]:
    """Raise to 1 the lowest size of each axis that is all that keeps one of these conditions from holding."""
    found = []
    for holds in (c.holds for c in conditions if c.holds is not None and c.on_input_sizes):
        symbols = sorted((s for s in holds.symbols if s.low == 0), key=lambda s: s.serial)
        if symbols and dims.substitute(holds, {symbol: symbol.expr + 1 for symbol in symbols}) == 1:
            found += symbols
            for symbol in symbols:
                symbol.low = 1
    return found


def _failing_when_empty(graph: Graph, symbols: Sequence[Symbol]) -> Graph:
    """Make the run fail on an empty axis, by an index out of range, where it would give a wrong answer."""
    first, *others = graph.outputs
    g = first.g
    for value, axis, size in map(g.source, symbols):
        empty = g.Equal(g.Shape(value).select(0, axis), dims.substitute(size, dict.fromkeys(symbols, 0)))
        first = g.Gather(first.unsqueeze(0), empty.to(DType.int64), axis=0)
    return Graph(graph.inputs, [first, *others], g.root)


def _names(paths: Sequence[tuple[Any, ...]], stem: str) -> list[str]:
    """A name for each tensor from where it stands, such as `batch_mask`, `logits` or `output_1`."""
    return ["_".join(map(str, path if path and isinstance(path[0], str) else (stem, *path))) or stem for path in paths]
