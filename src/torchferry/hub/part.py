"""A model with its example call: what becomes one file."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry import trees
from torchferry.errors import ExportError

BATCH = "batch_size"


@dataclass
class Part:
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    input_names: list[str] = field(default_factory=list)
    axes: dict[str, dict[int, Any]] = field(default_factory=dict)  # The dynamic ones, by input name.
    more_inputs: list[dict[str, Any]] = field(default_factory=list)  # Other `kwargs` that must be verified.
    notes: list[str] = field(default_factory=list)  # To report with its verification.
    role: str = ""  # Where a model makes several files, all but the main one have a role, such as "encoder".

    def options(self, verify: bool = True) -> dict[str, Any]:
        """The arguments for `export`, after the model."""
        return {
            "args": self.args,
            "kwargs": self.kwargs,
            "input_names": self.input_names,
            "dynamic_axes": self.axes,
            "verify": verify,
            "verify_inputs": self.more_inputs if verify else None,
        }

    @property
    def module(self) -> Any:
        """The model, or the one that it is a method of."""
        return getattr(self.model, "__self__", self.model)

    def cast(self, dtype: torch.dtype) -> None:
        if not isinstance(self.module, torch.nn.Module):
            raise ExportError(f"Only a torch.nn.Module can be cast, and the model is a {type(self.module).__name__}.")
        self.module.to(dtype)

        def change(path: trees.Path, x: Any) -> Any:
            return x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x

        self.args, self.kwargs = trees.map_leaves(change, (self.args, self.kwargs))


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ExportError(
            f"This model needs {name}, which cannot be imported ({error}). Run: pip install {name}"
        ) from None
