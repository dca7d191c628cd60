"""A captured model as an ONNX file at one opset: written, run and verified."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torchferry import files
from torchferry.errors import ExportError, WrongArgument
from torchferry.graph import Graph, Node, Value
from torchferry.ops.values import tensor_of
from torchferry.optimize.folding import byte_size
from torchferry.pipeline import Pipeline
from torchferry.targets.onnx import Interface, Program, lower, writer
from torchferry.verify import Verification
from torchferry.verify.runtime import LARGE_FILE, LONG_GRAPH, Runner, session_of


class OnnxModel:
    """The pipeline's graph, lowered. Given another graph of the same inputs, that one instead."""

    def __init__(self, pipeline: Pipeline, opset: int, graph: Graph | None = None) -> None:
        self.pipeline, options = pipeline, pipeline.options
        interface = Interface(pipeline.output_names, pipeline.output_axes, store_weights=options.export_params)
        if graph:
            interface = Interface([f"probe_{n}" for n, _ in enumerate(graph.outputs)])
        lowered, folded = lower(
            graph or pipeline.graph, opset, optimize=options.optimize, fold_weights=options.do_constant_folding
        )
        self._lowered, self._folded, self._interface = lowered, folded, interface
        self.program = Program(lowered, folded, opset, interface)
        self.large = byte_size(self.program.initializers.values()) > LARGE_FILE
        self.nodes = len(self.program.body.steps)
        self.draft: Path | None = None
        self._places: dict[Value, tuple[str, int]] = {}  # The file and offset of each weight, as last written.

    def layout(self, data_name: str = "") -> writer.Layout:
        self.pipeline.check_weights()
        lines = self.pipeline.options.source_lines
        return writer.Layout(
            self.program, source_lines=lines, data_name=data_name, aligned=self.large and not data_name
        )

    def write(self, path: Path, *, external_data: bool | None, why_inline: str = "") -> None:
        if path.suffix.lower() == ".ort":
            raise WrongArgument("ONNX Runtime takes a .ort file for a format of its own. Name it .onnx.")
        layout = self.layout()
        too_large = writer.length_of(layout.model) > writer.LARGEST_FILE
        if (too_large or external_data) and why_inline:
            reason = "is over 2 GB, so it needs" if too_large else "is asked to have"
            raise ExportError(f"The model {reason} a data file beside it, but {why_inline}.")
        if too_large or external_data:
            layout = self.layout(files.data_file(path).name)
        _write(layout, path)
        holder, parts = (files.data_file(path), layout.data) if layout.data else (path, layout.model)
        self._places = {value: (holder.name, offset) for value, offset in writer.offsets(parts).items()}

    def redirect(self, path: Path, data_name: str) -> None:
        with path.open("wb") as file:
            writer.write(self.layout(data_name).model, file)

    def runner(self, graph: Graph | None = None) -> Runner:
        if graph:
            return OnnxModel(self.pipeline, self.program.opset, graph).runner()
        if self.draft:
            return self._mapped(self.draft)
        try:
            with files.scratch() as folder:
                self.write(folder / "model.onnx", external_data=self.large)
                return self._mapped(folder / "model.onnx")
        except OSError as error:
            raise ExportError(
                f"Cannot write the model to the temporary folder, to run it: {error}. Set TMPDIR to another folder."
            ) from error

    def _mapped(self, path: Path) -> Runner:
        """Load a written model with no copy of its weights in memory.

        ONNX Runtime maps only external data, and copies a weight to transpose or widen it. So it gets a twin of a
        large model, whose external data is the written file itself, and which holds the largest copies ready made.
        """
        smallest = {"Transpose": LARGE_FILE, "Cast": 4 * LARGE_FILE}  # A bfloat16 model casts every weight.
        copies: set[Node] = set()
        for node in self._lowered.walk() if self.large else ():
            if node.op in smallest and node not in self._folded and node.outputs[0].static:
                source = node.needs()[0]
                if (source in self._places or source.node in copies) and node.outputs[0].byte_size > smallest[node.op]:
                    copies.add(node)
        if not copies and (not self.large or files.data_file(path).exists()):
            return self._loaded(path)
        program = self.program
        if copies:
            program = Program(self._lowered, self._folded | copies, program.opset, self._interface)
        twin = path.with_name("other twin" if path.name.lower().startswith("twin") else "twin")
        data_name = files.data_file(twin).name
        try:
            _write(writer.Layout(program, source_lines=False, data_name=data_name, elsewhere=self._places), twin)
            return self._loaded(twin)
        finally:
            twin.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                files.data_file(twin).unlink()

    def _loaded(self, path: Path) -> Runner:
        session = session_of(path, self.program.foreign, self.pipeline.options.custom_op_libraries, self.nodes)
        weights = {name: tensor_of(value) for name, value in self.program.weight_inputs.items()}
        return lambda inputs: session.run(dict(zip(self.pipeline.input_names, inputs, strict=True)) | weights)


def _write(layout: writer.Layout, path: Path) -> None:
    for target, parts in ((path, layout.model), (files.data_file(path), layout.data)):
        if parts:
            with target.open("wb") as file:
                writer.write(parts, file)


def save(
    pipeline: Pipeline, destination: files.Destination, opset: int, *, external_data: bool | None, verify: bool
) -> tuple[OnnxModel, Verification | None]:
    @contextlib.contextmanager
    def drafted() -> Iterator[OnnxModel]:
        model = OnnxModel(pipeline, opset)
        staging = contextlib.nullcontext() if destination is None else files.staged(destination, model.redirect)
        with staging as model.draft:
            if model.draft:
                not_a_path = "" if files.path_of(destination) else "f is not a path"
                why_inline = "external_data=False" if external_data is False else not_a_path
                model.write(model.draft, external_data=external_data, why_inline=why_inline)
            yield model
        model.draft = None

    model, found = pipeline.deliver(drafted, verify=verify)
    if found and (model.large or model.nodes > LONG_GRAPH):
        found.notes.append("The file is large, so ONNX Runtime ran it with its own graph optimisations off.")
    return model, found
