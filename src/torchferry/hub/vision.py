"""timm's and torchvision's models, with the image size that each was trained on."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from torchferry.errors import ExportError, failing_as, suggestion
from torchferry.hub.part import BATCH, Part, library


def timm_model(name: str, *, pretrained: bool) -> Part:
    timm = library("timm")
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in name and not timm.is_model(name):
        raise ExportError(f"timm has no model {name!r}. {suggestion(name, timm.list_models())}")
    with failing_as(f"timm cannot load {name!r}"):
        model = timm.create_model(name, pretrained=pretrained)
    return _taking(model, torch.randn(2, *timm.data.resolve_model_data_config(model)["input_size"]))


def torchvision_model(name: str, *, pretrained: bool) -> Part:
    models = library("torchvision").models
    if name.lower() not in models.list_models():
        raise ExportError(f"torchvision has no model {name!r}. {suggestion(name, models.list_models())}")
    builder, weights = models.get_model_builder(name), models.get_model_weights(name).DEFAULT
    options = {"weights": weights if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # Its default is a download, even where the model's is not.
    with failing_as(f"torchvision cannot load {name!r}"):
        model = builder(**options)
    transform = weights.transforms()
    size = getattr(transform, "crop_size", None) or getattr(transform, "resize_size", None) or [320]
    image = torch.rand(3, size[0], size[-1])
    if ".detection." in builder.__module__:  # These take a list of images, and resize each.
        return Part(model, ([image],), input_names=["image"])
    if ".video." in builder.__module__:
        return _taking(model, torch.rand(2, 3, 16, *image.shape[1:]))
    return _taking(model, torch.rand(2, *image.shape))


def _taking(model: Any, images: torch.Tensor) -> Part:
    """One batch for each parameter that has no default: a model of optical flow takes two."""
    names = [name for name, p in inspect.signature(model.forward).parameters.items() if p.default is p.empty]
    kwargs = {name: images.roll(place, -1) for place, name in enumerate(names)}
    return Part(model, kwargs=kwargs, axes={name: {0: BATCH} for name in names})
