"""Read tensors from files without running any code in them, and put them into a model."""

from __future__ import annotations

import contextlib
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from torchferry.checkpoints import read_safetensors
from torchferry.errors import ExportError
from torchferry.hub.part import failing_as
from torchferry.weights import Weights

Tensors = dict[str, torch.Tensor]
LARGEST_EXAMPLE = 2**31  # Bytes, for all inputs together.
_DEEPEST = 4
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # From DataParallel and torch.compile.


def members(path: Path) -> dict[str, int]:
    """What a zip archive holds, with the size of each. Empty for any other file."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return {}
    try:
        with zipfile.ZipFile(path) as archive:
            return {member.filename: member.file_size for member in archive.infolist()}
    except zipfile.BadZipFile:
        raise ExportError(f"{str(path)!r} is cut short or damaged.") from None


def program_kind(path: Path) -> str | None:
    names = {name.rpartition("/")[2] for name in members(path)}
    if "constants.pkl" in names:
        return "TorchScript"
    return "ExportedProgram" if names & {"archive_format", "serialized_exported_program.json"} else None


def unpickled(source: Path | IO[bytes], label: str, mmap: bool = False) -> Any:
    with failing_as(f"Cannot read {label}"):
        try:
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise ExportError(
                    f"{label} holds a pickled {named[1]}, and loading that could run code. "
                    "Save only tensors, as with torch.save(model.state_dict(), path) or safetensors."
                ) from None
            raise ExportError(f"{label} is neither safetensors nor a file from torch.save, or it is damaged.") from None


def examples(path: Path) -> Tensors:
    """By name. Those of `numpy.save`, and of `numpy.savez` without names, are `arr_0` and so on."""
    with failing_as(f"Cannot read {str(path)!r}"):
        if max(path.stat().st_size, sum(members(path).values())) > LARGEST_EXAMPLE:
            raise ExportError(f"{str(path)!r} holds over 2 GB. An example needs only a few rows.")
        if _is_safetensors(path):
            return read_safetensors(path)
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise ExportError(f"{str(path)!r} is neither safetensors nor a file that numpy saved.")
        loaded = np.load(path, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(x, np.ndarray) for x in arrays.values()):
            raise ExportError(f"{str(path)!r} is an archive of something else than numpy's arrays.")
        return {name: torch.from_numpy(x.astype(x.dtype.newbyteorder("="), order="C")) for name, x in arrays.items()}


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{" and not zipfile.is_zipfile(path)


def _contents(path: Path) -> Any:
    """The tensors are mapped, so they take memory only as they are read."""
    if path.is_dir() or path.suffix in (".json", ".safetensors") or _is_safetensors(path):
        return read_safetensors(path)
    if kind := program_kind(path):
        raise ExportError(f"{str(path)!r} is a whole {kind} model and not weights. Give it as MODEL.")
    return unpickled(path, repr(str(path)), mmap=bool(members(path)))


def _state_dicts(contents: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each dict of tensors, with the dotted keys that lead to it."""
    level: dict[int, tuple[str, Any]] = {0: ("", contents)}
    for _ in range(_DEEPEST):
        found = [(key, x) for key, x in level.values() if isinstance(x, Mapping)]
        for key, x in found:
            if all(isinstance(name, str) for name in x) and any(isinstance(y, torch.Tensor) for y in x.values()):
                yield key, x
        level = {id(y): (f"{key}.{name}".removeprefix("."), y) for key, x in found for name, y in x.items()}


def _renamed(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Under the model's names, if the two differ only by wrappers or by one prefix, such as Lightning's `model.`."""
    by_bare_name = {_WRAPPERS.sub("", name): name for name in wanted}
    bare = {name: _WRAPPERS.sub("", name) for name in state}
    prefix = next(iter(bare.values())).partition(".")[0] + "."
    if by_bare_name.keys().isdisjoint(bare.values()) and all(name.startswith(prefix) for name in bare.values()):
        bare = {name: short.removeprefix(prefix) for name, short in bare.items()}
    renamed = {name if name in wanted else by_bare_name.get(bare[name], name): x for name, x in state.items()}
    return renamed if len(renamed) == len(state) else dict(state)


def _chosen(path: Path, key: str | None, wanted: Mapping[str, Any]) -> dict[str, Any]:
    found = {where: _renamed(state, wanted) for where, state in _state_dicts(_contents(path))}
    if not found:
        raise ExportError(f"{str(path)!r} holds no state dict.")
    if key is not None and key not in found:
        raise ExportError(f"{str(path)!r} has no state dict under {key!r}, but under {list(found)[:9]}.")
    fit = {where: len(state.keys() & wanted.keys()) for where, state in found.items() if key in (None, where)}
    best = [where for where in fit if fit[where] == max(fit.values())]
    if len(best) > 1 and fit[best[0]]:
        raise ExportError(f"{str(path)!r} has weights that fit under {best[:9]}. Choose with --weights-key.")
    return found[best[0]]


@contextlib.contextmanager
def lent(model: Any, path: Path, key: str | None) -> Iterator[list[str]]:
    """In this block the model has the checkpoint's weights. Yields what verification should add of them."""
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"--weights needs a model that is a torch.nn.Module, and this is a {type(model).__name__}.")
    wanted = model.state_dict()
    state = _chosen(path, key, wanted)
    # Scripted and quantised modules keep weights where only they can put them.
    if isinstance(model, torch.jit.ScriptModule) or any(getattr(x, "is_quantized", True) for x in wanted.values()):
        vars(state := OrderedDict(state)).update(vars(wanted))  # The versions of the modules' formats.
        with failing_as(f"The weights in {str(path)!r} do not fit the model"):
            model.load_state_dict(state)
        yield []
    else:
        with (weights := Weights(model, state)).lent():
            yield [weights.note]
