"""What `export` returns."""

from __future__ import annotations

import functools
import io
from typing import TYPE_CHECKING, Any

import torch

from torchferry.errors import ExportError
from torchferry.files import Destination
from torchferry.options import checked_opset
from torchferry.pipeline import exclusively
from torchferry.saving import OnnxModel, save
from torchferry.targets.onnx import writer
from torchferry.targets.onnx.text import to_text
from torchferry.verify import Verification
from torchferry.verify.runtime import Runner

if TYPE_CHECKING:
    import onnx


class Export:
    """An exported model. It refers to the model's weights and holds no copy of them.

    `str()` gives the graph as text. Calling it with the model's arguments runs it in ONNX Runtime.
    """

    def __init__(self, model: OnnxModel, verification: Verification | None) -> None:
        self._model, self._pipeline, program = model, model.pipeline, model.program
        self.verification = verification
        self.opset_version = program.opset
        self.input_names = [port.name for port in program.body.inputs]
        self.output_names = [port.name for port in program.body.outputs]

    def save(
        self,
        f: Destination,
        *,
        opset_version: int | None = None,
        external_data: bool | None = None,
        verify: bool | None = None,
    ) -> Export:
        """Write the file, at another opset if one is given. The model is not captured again.

        A file at another opset is verified if the export was, unless `verify` says otherwise.
        """
        pipeline = self._pipeline
        opset = self.opset_version if opset_version is None else checked_opset(opset_version)
        same = opset == self.opset_version
        verify = pipeline.options.verify and not same if verify is None else verify
        external_data = pipeline.options.external_data if external_data is None else external_data
        with exclusively(), pipeline.model:
            model, found = save(pipeline, f, opset, external_data=external_data, verify=verify)
        return Export(model, found or (self.verification if same else None))

    @functools.cached_property
    def model_proto(self) -> onnx.ModelProto:
        """The model as the `onnx` package holds it, with a copy of the weights."""
        import onnx

        parts = self._model.layout().model
        if writer.length_of(parts) > writer.LARGEST_FILE:
            raise ExportError(
                "A ModelProto cannot hold over 2 GB. Save the model, and load it with load_external_data=False."
            )
        writer.write(parts, buffer := io.BytesIO())
        return onnx.ModelProto.FromString(buffer.getvalue())

    @property
    def graph(self) -> onnx.GraphProto:
        return self.model_proto.graph

    @functools.cached_property
    def _runner(self) -> Runner:
        return self._model.runner()

    def __call__(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        return self._runner(self._pipeline.tensors_of("The call", args, kwargs))

    def __str__(self) -> str:
        return to_text(self._model.program)

    def __repr__(self) -> str:
        state = "verified" if self.verification and self.verification.verified else "not verified"
        return f"<Export of {self.input_names} to {self.output_names} at opset {self.opset_version}, {state}>"
