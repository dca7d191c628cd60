"""Tensors that are mapped from disk, and so take no memory of their own.

The safetensors library cannot open a file that is larger than memory, so this reads that format itself.
"""

from __future__ import annotations

import json
import mmap
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from torchferry.errors import ExportError
from torchferry.paths import regular_file

_DTYPES = {
    "BOOL": torch.bool,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a private mapping that is larger than its memory.
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError)
_PIECE = 2**22  # Elements.
_ALIGNMENT = 64


def is_safetensors(path: Path) -> bool:
    """Its header is JSON, after eight bytes that give the length."""
    with regular_file(path).open("rb") as file:
        return file.read(9)[8:] == b"{" and not zipfile.is_zipfile(path)


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of one file, of the shards that an index names, or of a folder that holds either."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        for found in map(_read_shard, _shards(path)):
            if twice := found.keys() & tensors.keys():
                raise ExportError(f"Two files of {str(path)!r} hold {min(twice)!r}. Name one file, or an index.")
            tensors |= found
    except OSError as error:
        raise ExportError(f"Cannot read {str(error.filename or path)!r}: {error.strerror or error}.") from error
    return tensors


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        indexes = sorted(path.glob("*.safetensors.index.json"))
        if len(indexes) > 1:
            raise ExportError(f"{str(path)!r} holds several checkpoints. Name one of {[x.name for x in indexes]}.")
        if found := _shards(indexes[0]) if indexes else sorted(path.glob("*.safetensors")):
            return found
        raise ExportError(f"{str(path)!r} holds no .safetensors file.")
    if path.suffix.lower() != ".json":
        return [path]
    try:
        with regular_file(path).open("rb") as file:
            names = sorted(map(Path, set(json.loads(file.read(_LARGEST_HEADER))["weight_map"].values())))
    except json.JSONDecodeError as error:
        raise ExportError(f"{str(path)!r} is not valid JSON: {error}.") from error
    except _MALFORMED as error:
        raise ExportError(f"{str(path)!r} is not an index of safetensors files, with a weight_map.") from error
    for name in names:
        if name.anchor or ".." in name.parts:
            raise ExportError(f"{str(path)!r} names {str(name)!r}, which is outside its folder.")
    return [path.parent / name for name in names]


def _read_shard(path: Path) -> dict[str, torch.Tensor]:
    with regular_file(path).open("rb") as file:
        try:
            length = int.from_bytes(file.read(8), "little")
            if length > _LARGEST_HEADER:
                raise ValueError
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            contents = _mapped(file)
            return {name: _entry(contents, 8 + length, name, entry) for name, entry in header.items()}
        except _MALFORMED as error:
            raise ExportError(f"{str(path)!r} is not a safetensors file, or is cut short.") from error


def _entry(contents: mmap.mmap, base: int, name: str, entry: dict[str, Any]) -> torch.Tensor:
    if entry["dtype"] not in _DTYPES:
        raise ExportError(f"The checkpoint holds {name!r} as {entry['dtype']}, which cannot be read.")
    like = torch.empty(list(entry["shape"]), dtype=_DTYPES[entry["dtype"]], device="meta")
    start, end = entry["data_offsets"]
    if start < 0 or end - start != like.nbytes:
        raise ValueError
    return _tensor(contents, base + start, like.dtype, like.shape)


def _mapped(file: IO[bytes]) -> mmap.mmap:
    """Writes stay in this process, and never reach the file."""
    if sys.platform == "linux":
        return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _tensor(contents: mmap.mmap, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    if count := shape.numel():
        return torch.frombuffer(contents, dtype=dtype, count=count, offset=offset).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def converted(tensors: list[tuple[torch.Tensor, torch.dtype]]) -> list[torch.Tensor]:
    """Each tensor in its dtype, aligned. Those that change are kept in a nameless temporary file."""
    results = [tensor for tensor, _ in tensors]
    changed = [n for n, (x, dtype) in enumerate(tensors) if x.dtype is not dtype or x.data_ptr() % x.itemsize]
    if not changed:
        return results
    offsets = []
    try:
        with tempfile.TemporaryFile() as file:
            for tensor, dtype in (tensors[n] for n in changed):
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
                offsets.append(file.tell())
                for piece in tensor.reshape(-1).split(_PIECE):
                    aligned = piece.view(torch.uint8).clone().view(piece.dtype)
                    file.write(aligned.to("cpu", dtype).view(torch.uint8).numpy().data)
            file.flush()
            contents = _mapped(file)
    except OSError as error:
        raise ExportError(
            f"Cannot convert the weights to the model's dtypes in the temporary folder: {error.strerror or error}. "
            "Set TMPDIR to another folder, or build the model in the checkpoint's dtype."
        ) from error
    for n, offset in zip(changed, offsets, strict=True):
        results[n] = _tensor(contents, offset, tensors[n][1], results[n].shape)
    return results
