"""Run an ONNX file in ONNX Runtime, on torch tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchferry.graph import DType
from torchferry.ops.values import dtype_of

LARGE_FILE = 2**26  # Past this, the runtime's own rewrites would copy the weights and take seconds.


class Session:
    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # The integer kernels round biases, and on some processors overflow. That is not the file's doing.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if sum(file.stat().st_size for file in path.parent.iterdir() if file.is_file()) > LARGE_FILE:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
            # The default order widens every 16-bit weight first, and so holds them all at once.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = options.enable_mem_reuse = False
        self._wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        tensors = {name: as_real(tensor).cpu().contiguous() for name, tensor in inputs.items()}
        arrays = {
            name: (x.view(torch.int16) if x.dtype is torch.bfloat16 else x).numpy() for name, x in tensors.items()
        }
        feeds = {name: self._wrap(arrays[name], int(dtype_of(x.dtype))) for name, x in tensors.items()}
        return [_tensor(result) for result in self._session.run_with_ort_values(None, feeds)]


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _tensor(result: Any) -> torch.Tensor:
    """By bytes, since numpy has no bfloat16."""
    tensor = torch.empty(result.shape(), dtype=getattr(torch, DType(result.element_type()).name), device="cpu")
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), result.data_ptr(), tensor.nbytes)
    return tensor
