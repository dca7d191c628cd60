"""Export PyTorch models to ONNX, at any opset: fast, verified, and never silently wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torchferry.errors import Blocker, ExportError
from torchferry.version import __version__

if TYPE_CHECKING:
    from torchferry.compiling import Compiled, to_tvm
    from torchferry.exporting import export
    from torchferry.result import Export
    from torchferry.verify import Verification
    from torchferry.weights import parameters_on_meta

__all__ = [
    "Blocker",
    "Compiled",
    "Export",
    "ExportError",
    "Verification",
    "__version__",
    "export",
    "parameters_on_meta",
    "to_tvm",
]

# These import torch, which the graph and its targets do without.
_HOMES = {
    "to_tvm": "compiling",
    "Compiled": "compiling",
    "export": "exporting",
    "Export": "result",
    "Verification": "verify",
    "parameters_on_meta": "weights",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchferry' has no attribute {name!r}")
    return getattr(importlib.import_module(f"torchferry.{_HOMES[name]}"), name)
