"""The options that say which model is meant, checked before anything slow begins."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from torchferry.cli import specs
from torchferry.errors import ExportError
from torchferry.paths import expanded, regular_file

_EXAMPLE_FILES = (".npz", ".npy", ".safetensors")


@dataclass
class Request:
    model: str
    inputs: list[str] | None
    weights: Path | None
    weights_key: str | None
    dtype: str | None
    pretrained: bool
    cache: bool
    trust_code: bool

    def __post_init__(self) -> None:
        texts = [text.strip(specs.QUOTES) for text in self.inputs or ()]
        self.specs = specs.parse(text for text in texts if not text.lower().endswith(_EXAMPLE_FILES))
        self.example_files = [regular_file(expanded(text)) for text in texts if text.lower().endswith(_EXAMPLE_FILES)]
        self.pretrained = self.pretrained and not self.weights
        if self.weights and not os.path.isdir(self.weights):
            regular_file(self.weights)
        if self.weights_key is not None and not self.weights:
            raise ExportError("--weights-key needs --weights.")
        if self.dtype is not None and "float" not in (specs.dtype_named(self.dtype) or ""):
            raise ExportError(f"--dtype is {self.dtype!r}, and must be float32, float16, bfloat16 or float64.")
        self.dtype = self.dtype and specs.dtype_named(self.dtype)
