"""Find a model's weights in a checkpoint, without running any code that it holds."""

from __future__ import annotations

import os
import pickle
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import torch

from torchferry.errors import ExportError, failing_as
from torchferry.mapping import is_safetensors, read_safetensors
from torchferry.paths import expanded, regular_file

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
_MOST_INFLATION = 2**31  # Bytes by which an archive's members may be larger than the archive.
_DEEPEST = 4
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # From DataParallel and torch.compile.


def state_dict(source: Source, wanted: Collection[str], key: str | None = None) -> dict[str, Any]:
    """The dict of tensors under `key`, or else the one that has the most of the `wanted` names."""
    label = label_of(source)
    contents = source if isinstance(source, Mapping) else _contents(expanded(source))
    found = {where: _renamed(state, wanted) for where, state in _state_dicts(contents)}
    if not found:
        raise ExportError(f"There is no state dict in {label}.")
    if key is not None and key not in found:
        raise ExportError(f"There is no state dict under {key!r} in {label}, but under {list(found)[:9]}.")
    fit = {where: sum(name in wanted for name in state) for where, state in found.items() if key in (None, where)}
    most = max(fit.values())
    best = [where for where in fit if fit[where] == most]
    if len(best) > 1 and most:
        raise ExportError(f"Weights that fit stand under {best[:9]} in {label}. Pass one of those dicts.")
    return found[best[0]]


def label_of(source: Source) -> str:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ExportError(f"weights must be the path of a checkpoint or a state dict, not {type(source).__name__}.")
    return "the given state dict" if isinstance(source, Mapping) else repr(os.fspath(source))


def members(path: Path) -> list[zipfile.ZipInfo]:
    """What a zip archive holds. Empty for any other file."""
    with regular_file(path).open("rb") as file:
        if file.read(2) != b"PK":
            return []
    with failing_as(f"{str(path)!r} is cut short or damaged"), zipfile.ZipFile(path) as archive:
        found = archive.infolist()
        if sum(member.file_size for member in found) > path.stat().st_size + _MOST_INFLATION:
            raise ExportError(f"{str(path)!r} would grow by over 2 GB when it is unpacked. Save it uncompressed.")
        for member in found:
            if member.CRC and member.filename.endswith((".pkl", ".py", ".json")):
                archive.read(member)  # This compares the checksum, which PyTorch does not.
    return found


def program_kind(archive: list[zipfile.ZipInfo]) -> str | None:
    names = {member.filename.rpartition("/")[2] for member in archive}
    if "constants.pkl" in names:
        return "TorchScript"
    return "ExportedProgram" if names & {"archive_format", "serialized_exported_program.json"} else None


def unpickled(source: Path | IO[bytes], label: str, mmap: bool = False) -> Any:
    damaged = f"{label} is neither safetensors nor a file from torch.save, or it is damaged"
    with failing_as(damaged):
        try:
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise ExportError(
                    f"{label} holds a pickled {named[1]}, and loading that could run code. "
                    "Save only tensors, as with torch.save(model.state_dict(), path) or safetensors."
                ) from None
            if "weights_only" in str(error):  # PyTorch's advice is to let the file run code.
                raise ExportError(f"{damaged}.") from None
            raise


def _contents(path: Path) -> Any:
    """The tensors are mapped, so they take memory only as they are read."""
    if os.path.isdir(path) or path.suffix.lower() in (".json", ".safetensors") or is_safetensors(path):
        return read_safetensors(path)
    if kind := program_kind(archive := members(path)):
        raise ExportError(f"{str(path)!r} is a whole {kind} model and not weights. Export that model itself.")
    # PyTorch would map a compressed member as it is, and take those bytes for the weights.
    stored = {member.compress_type for member in archive} == {zipfile.ZIP_STORED}
    return unpickled(path, repr(str(path)), mmap=stored)


def _state_dicts(contents: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each dict of tensors, with the dotted keys that lead to it."""
    level: dict[int, tuple[str, Any]] = {0: ("", contents)}
    for _ in range(_DEEPEST):
        found = [(key, x) for key, x in level.values() if isinstance(x, Mapping)]
        for key, x in found:
            if all(isinstance(name, str) for name in x) and any(isinstance(y, torch.Tensor) for y in x.values()):
                yield key, x
        level = {id(y): (f"{key}.{name}".removeprefix("."), y) for key, x in found for name, y in x.items()}


def _renamed(state: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Under the model's names, if the two differ only by wrappers or by one prefix, such as Lightning's `model.`."""
    by_bare_name = {_WRAPPERS.sub("", name): name for name in wanted}
    bare = {name: _WRAPPERS.sub("", name) for name in state}
    prefix = next(iter(bare.values())).partition(".")[0] + "."
    if by_bare_name.keys().isdisjoint(bare.values()) and all(name.startswith(prefix) for name in bare.values()):
        bare = {name: short.removeprefix(prefix) for name, short in bare.items()}
    renamed = {name if name in wanted else by_bare_name.get(bare[name], name): x for name, x in state.items()}
    return renamed if len(renamed) == len(state) else dict(state)
