"""Run an ONNX file in ONNX Runtime, on torch tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack

from torchferry.errors import ExportError
from torchferry.graph import DType
from torchferry.graph.foreign import ATEN_DOMAIN, Foreign
from torchferry.ops.values import dtype_of
from torchferry.torch_private import tree_map

Tensors: TypeAlias = Sequence[torch.Tensor]
Runner: TypeAlias = Callable[[Tensors], list[torch.Tensor]]  # A file or a compiled program, as a function.
LARGE_FILE = 2**26  # Past this, the runtime's own rewrites would copy the weights and take seconds.
LONG_GRAPH = 2**14  # Nodes. Those rewrites take more than linear time.


class NoKernel(ExportError):
    """The file may be right, but it has an operator that this runtime cannot run."""


class Session:
    def __init__(
        self, path: Path, libraries: Sequence[str | os.PathLike[str]] = (), size: int | None = None, nodes: int = 0
    ) -> None:
        """`libraries` hold kernels for custom operators. `size` is that of the files; by default, of the folder."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # The integer kernels round biases, and on some processors overflow. That is not the file's doing.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if size is None:
            size = sum(file.stat().st_size for file in path.parent.iterdir() if file.is_file())
        if size > LARGE_FILE or nodes > LONG_GRAPH:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
            # The default order widens every 16-bit weight first, and so holds them all at once.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = options.enable_mem_reuse = False
        for library in map(os.path.abspath, libraries):
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                raise ExportError(f"ONNX Runtime cannot load {library}, of custom_op_libraries: {error}") from error
        self._wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        binding = self._session.io_binding()  # A plain run takes time quadratic in the number of inputs.
        tensors = [as_real(x).cpu().contiguous() for x in inputs.values()]
        arrays = [(x.view(torch.int16) if x.dtype is torch.bfloat16 else x).numpy() for x in tensors]
        for name, x, array in zip(inputs, tensors, arrays, strict=True):
            binding.bind_ortvalue_input(name, self._wrap(array, int(dtype_of(x.dtype))))
        for port in self._session.get_outputs():
            binding.bind_output(port.name)
        self._session.run_with_iobinding(binding)
        if any(port.type.startswith("seq") for port in self._session.get_outputs()):
            return tree_map(torch.from_numpy, binding.copy_outputs_to_cpu())
        return list(map(_tensor, binding.get_outputs()))


def session_of(
    path: Path, foreign: Sequence[Foreign], libraries: Sequence[str | os.PathLike[str]], nodes: int
) -> Session:
    """Load an export of ours. `foreign` are the nodes that the user wrote."""
    if aten := sorted({call.attributes.get("operator", "") for call in foreign if call.domain == ATEN_DOMAIN}):
        raise NoKernel(f"ONNX Runtime cannot run the ATen nodes for {', '.join(aten)}.")
    try:
        return Session(path, libraries, nodes=nodes)
    except ExportError:
        raise
    except Exception as error:
        named = sorted({str(call) for call in foreign if f"{call.name}(" in str(error)})
        if named and ("not a registered function/op" in str(error) or "NOT_IMPLEMENTED" in str(error)):
            advice = "Pass a library that has one in custom_op_libraries=."
            raise NoKernel(f"ONNX Runtime has no kernel for {', '.join(named)}. {advice}") from error
        names = ", ".join(sorted(set(map(str, foreign))))
        blame = f"Check the custom nodes: {names}." if foreign else "This is a fault in torchferry: please report it."
        raise ExportError(f"ONNX Runtime cannot load the export: {error}\n{blame}") from error


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _tensor(result: Any) -> torch.Tensor:
    """The runtime's own memory. DLPack has bfloat16, which numpy lacks, but gives bools as bytes."""
    dtype = getattr(torch, DType(result.element_type()).name)
    return (
        torch.empty(result.shape(), dtype=dtype, device="cpu")
        if 0 in result.shape()
        else from_dlpack(result).view(dtype)
    )
