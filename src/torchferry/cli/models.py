"""From the MODEL argument to a model with its example call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import io
import json
import os
import random
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchferry import checkpoints
from torchferry.cli import examples
from torchferry.cli.request import Request
from torchferry.cli.terminal import Terminal
from torchferry.errors import ExportError, failing_as, suggestion
from torchferry.hub import vision
from torchferry.hub.part import Part
from torchferry.hub.pretrained import Repository
from torchferry.paths import expanded, regular_file
from torchferry.weights import Weights, other_state, parameters_on_meta

_FORMS = "file.py:name, package.module:name, a TorchScript or .pt2 file, hf:NAME, timm:NAME or torchvision:NAME"
_LIBRARIES = {"timm": vision.timm_model, "torchvision": vision.torchvision_model}


@contextlib.contextmanager
def loaded(terminal: Terminal, request: Request) -> Iterator[list[Part]]:
    """A part has no arguments if neither the user nor the model gave an example."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)  # So that `verify` builds the model that `export` did, also where its weights are random.
    with contextlib.ExitStack() as keep:
        with terminal.working(f"Loading {request.model}"):
            parts = _parts(request, keep)
        yield parts


def _parts(request: Request, keep: contextlib.ExitStack) -> list[Part]:
    found = part = _found(request)
    dtype = request.dtype and getattr(torch, request.dtype)
    if isinstance(part, Repository):
        build = functools.partial(part.model, pretrained=request.pretrained, dtype=dtype or torch.float32)
        part = _built(lambda: Part(build()), request)
    elif dtype:
        part.cast(dtype)
    notes = []
    if request.weights:
        notes = _lend(part.module, request.weights, request.weights_key, keep)
    elif isinstance(part.module, torch.nn.Module) and any(x.is_meta for x in part.module.parameters()):
        raise ExportError("The model is on the meta device, so it has no weights. Give them with --weights.")
    if described := request.specs or request.example_files:
        part = examples.part_from(part.model, request)
    if not isinstance(found, Repository):
        return [replace(part, notes=notes)]
    if not request.cache:
        part.model.config.use_cache = False
    parts = [found.checked(part)] if described else found.parts(part.model, cache=request.cache)
    return [replace(part, notes=notes) for part in parts]


def _lend(model: Any, path: Path, key: str | None, keep: contextlib.ExitStack) -> list[str]:
    """Until `keep` ends the model has the checkpoint's weights. Returns what verification should add of them."""
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"--weights needs a model that is a torch.nn.Module, and this is a {type(model).__name__}.")
    if _loads_itself(model):
        wanted = model.state_dict()
        state = OrderedDict(checkpoints.state_dict(path, wanted, key))
        vars(state).update(vars(wanted))  # The versions of the modules' formats.
        with failing_as(f"The weights in {str(path)!r} do not fit the model"):
            model.load_state_dict(state)
        return []
    keep.enter_context((weights := Weights(model, path, key)).lent())
    return [weights.note]


def _loads_itself(module: torch.nn.Module) -> bool:
    """Scripted and quantised modules, and some others, keep weights where only they can put them."""
    return isinstance(module, torch.jit.ScriptModule) or bool(other_state(module))


def _built(build: Callable[[], Part], request: Request) -> Part:
    """Parameters that --weights will replace take no memory, unless building the model needs their values."""
    if request.weights:
        with contextlib.suppress(ExportError), parameters_on_meta(), warnings.catch_warnings(action="ignore"):
            part = build()
            if isinstance(root := part.module, torch.nn.Module) and not _loads_itself(root):
                kept = [*part.args, *root.buffers(), *(x for module in root.modules() for x in vars(module).values())]
                if not any(isinstance(x, torch.Tensor) and x.is_meta for x in kept):
                    return part
    return build()


def _found(request: Request) -> Part | Repository:
    text = request.model.strip()
    path = expanded(text)
    scheme, _, name = (part.strip() for part in text.partition(":"))
    if scheme.lower() == "hf" and name.startswith((".", "/", "~")) and not os.path.isdir(expanded(name)):
        raise ExportError(f"There is no folder {name!r}.")
    if os.path.isdir(path) or (scheme.lower() == "hf" and name):
        where = str(path) if os.path.isdir(path) else os.path.expanduser(name)
        repository = Repository(where, trust_code=request.trust_code)
        if not repository.timm_name:
            return repository
        scheme, name = "timm", repository.timm_name
    if scheme.lower() in _LIBRARIES:
        return _built(lambda: _LIBRARIES[scheme.lower()](name, pretrained=request.pretrained), request)
    source, colon, name = (part.strip() for part in text.rpartition(":"))
    if path.suffix.lower() == ".py" and os.path.isfile(path):
        raise ExportError(f"Say which name in {text!r} is the model, as in {text + ':build'!r}.")
    if os.path.exists(path) or (not colon and path.suffix.lower() in (".pt", ".pt2", ".pth")):
        return Part(_program(path, request.trust_code))
    if not source or not all(map(str.isidentifier, name.removesuffix("()").split("."))):
        hint = f" For a model on the hub, write 'hf:{text}'." if text.count("/") == 1 else ""
        raise ExportError(f"{text!r} is no file, and does not name a model. Give {_FORMS}.{hint}")
    return _from_code(source, name.removesuffix("()"), request)


def _from_code(source: str, name: str, request: Request) -> Part:
    """The name is a model, a function of tensors, or what makes a model or `(model, args)` from no arguments."""
    named = named_in(source, name)
    makes = isinstance(named, type) or (not isinstance(named, torch.nn.Module) and _needs_nothing(named))

    def build() -> Part:
        with failing_as(f"{name}() in {source!r} was called to make the model, and failed"):
            made = named() if makes else named
        model, args = made if isinstance(made, tuple) and len(made) == 2 else (made, ())
        if not callable(model) and not isinstance(model, torch.export.ExportedProgram):
            hint = " It needs no arguments, so it was called. To export it, return it from another function." * makes
            raise ExportError(
                f"{name!r} in {source!r} gives a {type(model).__name__}, and not a module or a function.{hint}"
            )
        return Part(model, args if isinstance(args, tuple) else (args,))

    return _built(build, request)


def _needs_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def named_in(source: str, name: str) -> Any:
    module = _imported(source)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ExportError(f"{source!r} has no {name!r}. {suggestion(name, dir(module))}") from None


def _imported(source: str) -> Any:
    path = expanded(source)
    is_file = path.suffix.lower() == ".py" or "/" in source
    if is_file:
        regular_file(path)
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))  # As `python` would.
    sys.dont_write_bytecode = True
    sys.argv = [source]  # A script may parse its own arguments as it is imported.
    with failing_as(f"Cannot import {source!r}"):
        if not is_file:
            return importlib.import_module(source)
        for module in map(sys.modules.get, (path.stem, "torchferry_model")):
            if getattr(module, "__file__", None) == str(path.resolve()):
                return module  # A second run would define its operators again.
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "torchferry_model"
        loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))  # It takes any extension.
        spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


def _program(path: Path, trusted: bool) -> Any:
    if (kind := checkpoints.program_kind(checkpoints.members(path))) is None:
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
