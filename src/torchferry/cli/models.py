"""From the MODEL argument to a model with its example call."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import io
import json
import random
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchferry.cli import checkpoints, examples
from torchferry.cli.onnx_file import regular_file
from torchferry.cli.request import Request
from torchferry.errors import ExportError
from torchferry.hub import vision
from torchferry.hub.part import Part, failing_as
from torchferry.hub.pretrained import Repository
from torchferry.options import suggestion

_FORMS = "file.py:name, package.module:name, a TorchScript or .pt2 file, hf:NAME, timm:NAME or torchvision:NAME"
_LIBRARIES = {"timm": vision.timm_model, "torchvision": vision.torchvision_model}


def load(request: Request) -> list[Part]:
    """A part has no arguments if neither the user nor the model gave an example."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)  # So that `verify` builds the model that `export` did, also where its weights are random.
    found = _found(request)
    dtype = request.dtype and getattr(torch, request.dtype)
    if isinstance(found, Repository):
        model = found.model(pretrained=request.pretrained, dtype=dtype or torch.float32)
    else:
        model = found.model
    owner = getattr(model, "__self__", model)
    if request.weights:
        checkpoints.load_weights(owner, request.weights, request.weights_key)
    if dtype and isinstance(found, Part):
        if not isinstance(owner, torch.nn.Module):
            raise ExportError(f"--dtype needs a model that is a torch.nn.Module, and this is a {type(owner).__name__}.")
        owner.to(dtype)
        found.cast(dtype)
    if isinstance(found, Repository):
        if not (request.specs or request.example_files):
            return found.parts(model, cache=request.cache)
        model.config.use_cache = request.cache
        return [found.checked(examples.part_from(model, request))]
    return [examples.part_from(model, request) if request.specs or request.example_files else found]


def _found(request: Request) -> Part | Repository:
    text = request.model.strip()
    path = Path(text).expanduser()
    scheme, _, name = (part.strip() for part in text.partition(":"))
    if path.is_dir() or (scheme.lower() == "hf" and name):
        where = str(path) if path.is_dir() else str(Path(name).expanduser()) if name[0] == "~" else name
        repository = Repository(where, trust_code=request.trust_code)
        if repository.timm_name:
            return vision.timm_model(repository.timm_name, pretrained=request.pretrained)
        return repository
    if scheme.lower() in _LIBRARIES:
        return _LIBRARIES[scheme.lower()](name, pretrained=request.pretrained)
    source, colon, name = (part.strip() for part in text.rpartition(":"))
    if path.suffix == ".py" and path.is_file():
        raise ExportError(f"Say which name in {text!r} is the model, as in {text + ':build'!r}.")
    if path.exists() or (not colon and path.suffix in (".pt", ".pt2", ".pth")):
        return Part(_program(path, request.trust_code))
    if not source or not all(map(str.isidentifier, name.removesuffix("()").split("."))):
        hint = f" For a model on the hub, write 'hf:{text}'." if text.count("/") == 1 else ""
        raise ExportError(f"{text!r} is no file, and does not name a model. Give {_FORMS}.{hint}")
    return _from_code(source, name.removesuffix("()"))


def _from_code(source: str, name: str) -> Part:
    """The name is a model, a function of tensors, or what makes a model or `(model, args)` from no arguments."""
    module = _imported(source)
    try:
        model: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ExportError(f"{source!r} has no {name!r}. {suggestion(name, dir(module))}") from None
    if isinstance(model, type) or (
        callable(model) and not isinstance(model, torch.nn.Module) and _needs_nothing(model)
    ):
        with failing_as(f"{name}() in {source!r} failed"):
            model = model()
    model, args = model if isinstance(model, tuple) and len(model) == 2 else (model, ())
    if not callable(model) and not isinstance(model, torch.export.ExportedProgram):
        raise ExportError(f"{name!r} in {source!r} gives a {type(model).__name__}, and not a module or a function.")
    return Part(model, args if isinstance(args, tuple) else (args,))


def _needs_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _imported(source: str) -> Any:
    path = Path(source).expanduser()
    is_file = path.suffix == ".py"
    if is_file:
        regular_file(path)
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))  # As `python` would.
    sys.dont_write_bytecode = True
    sys.argv = [source]  # A script may parse its own arguments as it is imported.
    with failing_as(f"Cannot import {source!r}"):
        if not is_file:
            return importlib.import_module(source)
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "torchferry_model"
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _program(path: Path, trusted: bool) -> Any:
    regular_file(path)
    if (kind := checkpoints.program_kind(path)) is None:
        raise ExportError(
            f"{str(path)!r} is neither TorchScript nor a .pt2 file. If it is a checkpoint, name the model's code "
            "and give it as weights: file.py:name --weights CHECKPOINT."
        )
    with failing_as(f"Cannot load {str(path)!r}"), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        if kind == "TorchScript":
            return torch.jit.load(file, map_location="cpu")
        if not trusted:
            _refuse_pickles(path)
        return torch.export.load(file)


def _refuse_pickles(path: Path) -> None:
    """`torch.export.load` unpickles without limits, and loads compiled code."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            try:
                if name.endswith(".pt") and (content := archive.read(name)):
                    checkpoints.unpickled(io.BytesIO(content), name)
                entries = json.loads(archive.read(name))["config"].values() if name.endswith("_config.json") else ()
                safe = "/aotinductor/" not in name and not any(
                    x["use_pickle"] or "_obj_" in x["path_name"] for x in entries
                )
            except ExportError:
                safe = False
            if not safe:
                raise ExportError(
                    f"{str(path)!r} holds pickled objects or compiled code in {name!r}, which loading would run. "
                    "If you trust the file, pass --trust-code."
                )
