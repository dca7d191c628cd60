"""A transformers model by name or from a folder, and the parts that it is exported in."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from torchferry import trees
from torchferry.errors import ExportError, failing_as
from torchferry.hub.part import Part, library
from torchferry.hub.samples import samples


class Repository:
    def __init__(self, name: str, *, trust_code: bool) -> None:
        self.name, self._trust_code = name, trust_code
        self._transformers = transformers = library("transformers")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if Path(name).is_dir() and not Path(name, "config.json").is_file():
            raise ExportError(f"The folder {name!r} has no config.json, so it holds no transformers model.")
        with failing_as(f"Cannot load {name!r}"):
            self._settings = settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
            self._architecture = next(iter(settings.get("architectures") or ()), "AutoModel")
            # The classes whose code the repository ships, and the Auto class that loads each.
            self._shipped = {str(path).rpartition(".")[2]: auto for auto, path in settings.get("auto_map", {}).items()}
        self._untrained: list[str] = []  # Weights that the checkpoint lacks. They hold NaN, so that a use shows.

    @property
    def timm_name(self) -> str | None:
        """timm keeps its models on the same hub, with a config of its own."""
        if "architectures" in self._settings or "pretrained_cfg" not in self._settings:
            return None
        return f"{'local-dir' if Path(self.name).is_dir() else 'hf-hub'}:{self.name}"

    def model(self, *, pretrained: bool, dtype: torch.dtype) -> Any:
        transformers, name = self._transformers, str(self._architecture)
        if self._trust_code:
            name = self._shipped.get(name, name)
        elif self._shipped and self._settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ExportError(
                f"{self.name!r} needs code from its repository. Read it, then pass --trust-code to run it."
            )
        with failing_as(f"Cannot load {self.name!r}"):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=self._trust_code)
            kind: Any = getattr(transformers, name, None)
            automatic = name.startswith("AutoModel")
            if not automatic and not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
                raise ExportError(f"{self.name!r} is a {name!r}, which is not among transformers' models.")
            options = {"trust_remote_code": self._trust_code} if automatic else {}
            if not pretrained:
                return (kind.from_config(config, **options) if automatic else kind(config)).to(dtype).eval()
            model, report = kind.from_pretrained(
                self.name, config=config, dtype=dtype, output_loading_info=True, weights_only=True, **options
            )
        self._untrained = sorted(report["missing_keys"])
        for name, weight in model.state_dict().items():
            if name in self._untrained and weight.is_floating_point():
                weight.fill_(torch.nan)
        return model

    def parts(self, model: Any, *, cache: bool) -> list[Part]:
        from torchferry.hub import generation

        generates = cache and model.can_generate()
        paired = getattr(model.config, "is_encoder_decoder", False)
        how = " with a KV cache (--no-cache exports it without one)" if generates else ""
        with torch.no_grad(), failing_as(f"Cannot make an example for {self.name!r}{how}"):
            if generates and not paired:
                parts = [generation.decoder(model)]
            else:
                example, axes = samples(model, functools.cache(self._processor), main_only=model.can_generate())
                if generates:
                    parts = generation.encoder_and_decoder(model, example, axes)
                else:
                    parts = [generation.uncached(model, example, axes)]
        return list(map(self.checked, parts))

    def _processor(self, kind: str) -> Any:
        try:
            return getattr(self._transformers, kind).from_pretrained(self.name, trust_remote_code=self._trust_code)
        except (OSError, ValueError, TypeError, ImportError):  # The repository has none, or it needs another package.
            return None

    def checked(self, part: Part) -> Part:
        """Many checkpoints lack a weight that only training uses. One that reaches an output is an error."""
        if self._untrained:
            args, kwargs = trees.map_leaves(lambda _, x: x, (part.args, part.kwargs))  # A run changes its cache.
            with torch.no_grad(), failing_as("The model fails on the example"):
                outputs = trees.results(part.model(*args, **kwargs))
            if any(torch.as_tensor(output).isnan().any() for _, output in outputs):
                raise ExportError(
                    f"The checkpoint of {self.name!r} lacks weights that its model uses: {self._untrained}."
                )
        return part
