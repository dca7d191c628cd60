"""Read tensors from files without running any code in them, and put them into a model."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch

from torchferry.errors import ExportError
from torchferry.hub.part import failing_as

Tensors = dict[str, torch.Tensor]
LARGEST_EXAMPLE = 2**31  # Bytes, for all inputs together.
_DEEPEST, _MOST_NAMED = 4, 12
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
            return safetensors.torch.load_file(path)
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
    if path.is_dir():
        if not (shards := sorted(path.glob("*.safetensors"))):
            raise ExportError(f"The folder {str(path)!r} has no .safetensors files.")
        parts = [_contents(shard) for shard in shards]
        if sum(map(len, parts)) > len(whole := {name: x for part in parts for name, x in part.items()}):
            raise ExportError(f"The files in {str(path)!r} are not shards of one checkpoint. Name one of them.")
        return whole
    if _is_safetensors(path):
        with failing_as(f"{str(path)!r} is cut short or damaged"):
            return safetensors.torch.load_file(path)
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
        raise ExportError(f"{str(path)!r} has no state dict under {key!r}, but under {_listed(list(found))}.")
    fit = {where: len(state.keys() & wanted.keys()) for where, state in found.items() if key in (None, where)}
    best = [where for where in fit if fit[where] == max(fit.values())]
    if len(best) > 1 and fit[best[0]]:
        raise ExportError(f"{str(path)!r} has weights that fit under {_listed(best)}. Choose with --weights-key.")
    return found[best[0]]


def load_weights(model: Any, path: Path, key: str | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"--weights needs a model that is a torch.nn.Module, and this is a {type(model).__name__}.")
    wanted = model.state_dict(keep_vars=True)
    state = _chosen(path, key, wanted)
    # safetensors stores one name of a tied weight.
    by_identity = {id(wanted[name]): x for name, x in state.items() if name in wanted}
    state |= {name: by_identity[id(x)] for name, x in wanted.items() if name not in state and id(x) in by_identity}
    problems = {
        "Missing": [name for name in wanted if name not in state and not name.endswith("num_batches_tracked")],
        "Unexpected": [name for name in state if name not in wanted],
        "Of another shape": [
            f"{name} is {list(state[name].shape)}, and the model's is {list(x.shape)}"
            for name, x in wanted.items()
            if all(type(y) in (torch.Tensor, torch.nn.Parameter) for y in (x, state.get(name)))
            and state[name].shape != x.shape
        ],
    }
    if lines := [f"  {label}: {_listed(names)}." for label, names in problems.items() if names]:
        raise ExportError("\n".join([f"The weights in {str(path)!r} do not fit the model.", *lines]))
    with failing_as(f"Cannot load the weights in {str(path)!r}"):
        model.load_state_dict(state, strict=False, assign=any(getattr(x, "is_meta", False) for x in wanted.values()))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more
