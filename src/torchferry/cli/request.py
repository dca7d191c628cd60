"""The options that say which model is meant, checked before anything slow begins."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from torchferry.cli import specs
from torchferry.cli.onnx_file import regular_file
from torchferry.errors import ExportError

_EXAMPLE_FILES = (".npz", ".npy", ".safetensors")


class Request(NamedTuple):
    model: str
    specs: list[specs.Spec]
    example_files: list[Path]
    weights: Path | None
    weights_key: str | None
    dtype: str | None
    pretrained: bool
    cache: bool
    trust_code: bool

    @staticmethod
    def of(
        model: str,
        inputs: list[str] | None,
        weights: Path | None,
        weights_key: str | None,
        dtype: str | None,
        pretrained: bool,
        cache: bool,
        trust_code: bool,
    ) -> Request:
        named = [text for text in inputs or () if text.lower().endswith(_EXAMPLE_FILES)]
        parsed = specs.parse(text for text in inputs or () if text not in named)
        files, weights = [Path(text).expanduser() for text in named], weights and weights.expanduser()
        for path in [*files, *([weights] if weights and not weights.is_dir() else [])]:
            regular_file(path)
        if weights_key is not None and not weights:
            raise ExportError("--weights-key needs --weights.")
        if dtype is not None and "float" not in (specs.dtype_named(dtype) or ""):
            raise ExportError(f"--dtype is {dtype!r}, and must be float32, float16, bfloat16 or float64.")
        dtype = dtype and specs.dtype_named(dtype)
        return Request(model, parsed, files, weights, weights_key, dtype, pretrained and not weights, cache, trust_code)
