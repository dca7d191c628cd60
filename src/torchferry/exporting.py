"""`export`, the counterpart of `torch.onnx.export`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torchferry import files
from torchferry.checkpoints import Source
from torchferry.errors import printable
from torchferry.options import checked_options
from torchferry.pipeline import captured
from torchferry.result import Export
from torchferry.saving import save

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export(
    model: Callable[..., Any] | ExportedProgram,
    args: Any = (),
    f: files.Destination = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    do_constant_folding: bool = True,
    optimize: bool = True,
    external_data: bool | None = None,
    verbose: bool | None = None,
    verify: bool = True,
    verify_inputs: Sequence[Any] | None = None,
    source_lines: bool = False,
    weights: Source | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any] | None] | None = None,
    custom_opsets: Mapping[str, int] | None = None,
    custom_op_libraries: Sequence[str | os.PathLike[str]] | None = None,
    operator_export_type: Any = None,
    **others: Any,
) -> Export:
    """Export a module or a function to ONNX. The result is right for every input that it declares.

    Args:
        model: A module or a function, also a scripted, traced or compiled one, or an ExportedProgram.
            It is exported as in eval mode, and left as it was.
        args: Example arguments: a tuple, or one value. They may nest tuples, lists, dicts and dataclasses.
            An ExportedProgram brings its own, and its dynamic shapes.
        f: A path or a binary file object. With None, nothing is written.
        kwargs: Example keyword arguments.
        input_names: Names for the input tensors, in order.
        output_names: Names for the outputs, in order.
        opset_version: From 9 to 28. The default is 20.
        dynamic_shapes: Mirrors the arguments; for each tensor, `{axis: name or torch.export.Dim}`.
        dynamic_axes: The same by input or output name: `{"x": {0: "batch"}}`.
        export_params: If False, the weights are inputs of the file and are not stored.
        keep_initializers_as_inputs: Store the weights, and also let a caller override them.
        do_constant_folding: Compute on weights now, such as folding BatchNorm into Conv.
        optimize: Apply the rewrite rules.
        external_data: Put the weights in `<f>.data`. By default only past 2 GB.
        verbose: Print the graph, and what verification found.
        verify: Compare the file, run in ONNX Runtime, with the model at several sizes.
        verify_inputs: More arguments to verify on, each given like `args`.
        source_lines: Put the file and line of the user's code in each node's doc string.
        weights: Safetensors (a file, an index or a folder), a file from torch.save or a state dict, to export in
            place of the model's own weights. They are mapped, not loaded, and the model may be on the meta device.
        custom_translation_table: Translations for this export, by operator; see docs/custom-operators.md.
        custom_opsets: The version of each custom domain. The default is 1.
        custom_op_libraries: Shared libraries with ONNX Runtime kernels for custom operators, for verification.
        operator_export_type: With ONNX_ATEN_FALLBACK, an operator with no ONNX form becomes an ATen node.
        **others: The rest of `torch.onnx.export`'s arguments; see docs/migrating.md.

    Raises:
        ExportError: With every blocker, its line and its remedy. An existing file stays as it was.
    """
    options = checked_options(locals(), **others)
    files.path_of(f)
    with captured(model, args, kwargs, weights, options) as pipeline:
        result = Export(*save(pipeline, f, options.opset_version, external_data=external_data, verify=options.verify))
    if verbose:
        print(printable(f"{result}\n{result.verification or 'Not verified.'}"))
    return result
