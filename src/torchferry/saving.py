"""A captured model as an ONNX file at one opset: written, run and verified."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchferry import files
from torchferry.errors import ExportError
from torchferry.graph import Graph
from torchferry.ops.values import tensor_of
from torchferry.optimize.folding import byte_size
from torchferry.pipeline import Pipeline
from torchferry.targets.onnx import Interface, Program, lower, writer
from torchferry.verify import Verification
from torchferry.verify.runtime import LARGE_FILE, Session
from torchferry.verify.verifier import Runner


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
        self.program = Program(lowered, folded, opset, interface)
        self.draft: Path | None = None

    def layout(self, data_name: str = "") -> writer.Layout:
        self.pipeline.check_weights()
        return writer.Layout(self.program, source_lines=self.pipeline.options.source_lines, data_name=data_name)

    def write(self, path: Path, *, external_data: bool | None, why_inline: str = "") -> None:
        layout = self.layout()
        too_large = writer.length_of(layout.model) > writer.LARGEST_FILE
        if (too_large or external_data) and why_inline:
            reason = "is over 2 GB, so it needs" if too_large else "is asked to have"
            raise ExportError(f"The model {reason} a data file beside it, but {why_inline}.")
        if too_large or external_data:
            layout = self.layout(f"{path.name}.data")
        for target, parts in ((path, layout.model), (path.with_name(f"{path.name}.data"), layout.data)):
            if parts:
                with target.open("wb") as file:
                    writer.write(parts, file)

    def runner(self, graph: Graph | None = None) -> Runner:
        if graph:
            return OnnxModel(self.pipeline, self.program.opset, graph).runner()
        if self.draft:
            return self._loaded(self.draft)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            self.write(path, external_data=byte_size(self.program.initializers.values()) > LARGE_FILE)
            return self._loaded(path)

    def _loaded(self, path: Path) -> Runner:
        try:
            session = Session(path)
        except Exception as error:
            raise ExportError(
                f"ONNX Runtime cannot load the export: {error}\nThis is a fault in torchferry: please report it."
            ) from error
        weights = {name: tensor_of(value) for name, value in self.program.weight_inputs.items()}
        return lambda inputs: session.run(dict(zip(self.pipeline.input_names, inputs, strict=True)) | weights)


def save(
    pipeline: Pipeline, destination: files.Destination, opset: int, *, external_data: bool | None, verify: bool
) -> tuple[OnnxModel, Verification | None]:
    @contextlib.contextmanager
    def drafted() -> Iterator[OnnxModel]:
        model = OnnxModel(pipeline, opset)
        with files.staged(destination) if destination is not None else contextlib.nullcontext() as model.draft:
            if model.draft:
                not_a_path = "" if files.path_of(destination) else "f is not a path"
                why_inline = "external_data=False" if external_data is False else not_a_path
                model.write(model.draft, external_data=external_data, why_inline=why_inline)
            yield model
        model.draft = None

    return pipeline.deliver(drafted, verify=verify)
