"""What `--input` says, such as `x:float32[batch=2,3]`, in the many ways that people type it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from torchferry.errors import ExportError, repeated

_FORM = "Write it like x:float32[batch=2,3]."
_LONGEST, _MOST_AXES = 4096, 32
_SPELLINGS = {
    "float32": "float f32 fp32 single f4",
    "float64": "double f64 fp64",
    "float16": "half f16 fp16",
    "bfloat16": "bf16 bfloat",
    "int64": "long i64 int",
    "int32": "i32",
    "int16": "short i16",
    "int8": "i8 char",
    "uint8": "u8 ui8 byte",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "bool": "boolean bool_",
    "complex64": "cfloat c64",
    "complex128": "cdouble c128",
}
DTYPES = {word: dtype for dtype, others in _SPELLINGS.items() for word in (dtype, *others.split())}
_BRACKETED = re.compile(r"([^\[\]()]*)(?:\[([^\[\]()]*)\]|\(([^\[\]()]*)\))([^\[\]()]*)")
# Such as 1x3x224x224, Nx3xHxW and 1,3. Other names need brackets and commas, since they may hold an x.
_SIZE, _TIMES = r"(?:[0-9]+|[A-WYZbn]|[Bb]atch|-1|\?)", r"\s*[xX,*\u00d7]\s*"
_BARE_SHAPE = re.compile(rf"[0-9]+(?:{_TIMES}[0-9]+)*|{_SIZE}(?:\s*[x,\u00d7]\s*{_SIZE})+")
_AXIS = re.compile(r"(?:(?P<name>[^\W\d][^=:]*|-1|\?)\s*(?:[=:]\s*|$))?(?P<size>0|[1-9](?:_?[0-9]){0,24})?")
# A size is missing, or a size or a second axis would be taken for part of a name.
_NOT_A_NAME = re.compile(r"[=:]$|\w[\s-]+\d+$|[+*]|x\d+x\d|\b\w\s+\w\b")
_UNNAMED = ("-1", "?", "none")
QUOTES = "\"'`\u2018\u2019\u201c\u201d \t\r\n"


class Axis(NamedTuple):
    size: int | None  # None if only a name was given.
    name: str | None = None  # None if it is static, and empty if it is dynamic with no name.


class Spec(NamedTuple):
    name: str  # Empty if none was given.
    dtype: str | None
    axes: tuple[Axis, ...]


def parse(texts: Iterable[str]) -> list[Spec]:
    """Each text holds one input or several."""
    specs = []
    for text in texts:
        if len(text) > _LONGEST:
            raise ExportError(f"An --input may have {_LONGEST} characters, and one has {len(text)}.")
        # This turns full-width punctuation and no-break spaces into ASCII, as Python does to its own names.
        plain = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip(QUOTES)
        plain = re.sub(r"torch\.Size\((\[[^\])]*\])\)", r"\1", plain)
        for piece in re.split(r";|(?<=[\])])[\s,]+(?=[^\s,;\[(][^\[(,;]*[\[(])", plain.rstrip(",; ")):
            try:
                specs.append(_spec(piece.strip(QUOTES)))
            except ValueError as error:
                raise ExportError(f"Cannot read --input {text!r}: {error}. {_FORM}") from None
    if twice := repeated(spec.name for spec in specs):
        raise ExportError(f"--input gives {twice!r} twice.")
    return _tied(specs)


def domain_versions(texts: Iterable[str]) -> dict[str, int]:
    """What `--custom-opset` says."""
    versions = {}
    for text in texts:
        if not (found := re.fullmatch(r"\s*([^=:\s]+)\s*[=:]\s*([1-9][0-9]{0,8})\s*", text)):
            raise ExportError(f"Cannot read --custom-opset {text!r}. Write it like com.example=2.")
        versions[found[1]] = int(found[2])
    return versions


def dtype_named(word: str) -> str | None:
    return DTYPES.get(re.sub(r"\s|^\s*(torch|numpy|np)\s*\.", "", word.casefold()))


def _spec(text: str) -> Spec:
    if bracketed := _BRACKETED.fullmatch(text):
        before, shape, after = bracketed[1], bracketed[2] or bracketed[3] or "", bracketed[4].strip(" :,")
    elif any(bracket in text for bracket in "[]()"):
        raise ValueError("its brackets do not make one pair")
    else:
        fields = re.split(r"[:=]", text)
        place = next((n for n, field in enumerate(fields) if _BARE_SHAPE.fullmatch(field.strip())), None)
        if place is None and not dtype_named(fields[-1]):
            raise ValueError("it has no shape, and is no .npz, .npy or .safetensors file")
        before, shape, after = text, "", ""
        if place is not None:
            before, shape, after = ":".join(fields[:place]) + ":", fields[place], ":".join(fields[place + 1 :])
    name, word = _name_and_dtype(before.strip(), after.strip())
    if word and not dtype_named(word):
        raise ValueError(f"{word!r} is not a dtype, such as {', '.join(list(_SPELLINGS)[:5])}")
    return Spec(name, dtype_named(word), _axes(shape.strip()))


def _name_and_dtype(before: str, after: str) -> tuple[str, str]:
    head = before.rstrip(":= ")
    if after:
        return head, after
    if parts := re.fullmatch(r"(.*)[:=](?!\s*\d+$)(.*)", head, re.DOTALL):  # In `input:0`, all is the name.
        return parts[1].strip(), parts[2].strip()
    if dtype_named(head) and head == before:
        return "", head
    name, _, word = head.rpartition(" ")
    return (name.strip(), word) if name and (head == before or dtype_named(word)) else (head, "")


def _axes(shape: str) -> tuple[Axis, ...]:
    if _BARE_SHAPE.fullmatch(shape):
        entries = re.split(_TIMES, shape)
    elif re.fullmatch(r"[0-9\s]*", shape):
        entries = shape.split()
    else:
        entries = [entry.strip(QUOTES) for entry in shape.removesuffix(",").split(",")]
    if len(entries) > _MOST_AXES:
        raise ValueError(f"it has over {_MOST_AXES} axes")
    return tuple(map(_axis, entries))


def _axis(entry: str) -> Axis:
    found = _AXIS.fullmatch(entry)
    if not entry or not found or _NOT_A_NAME.search(entry):
        raise ValueError(f"the axis {entry!r} is not a size, a name, or name=size")
    name = found["name"] and found["name"].strip(QUOTES)
    return Axis(int(found["size"]) if found["size"] else None, "" if name and name.casefold() in _UNNAMED else name)


def _tied(specs: list[Spec]) -> list[Spec]:
    """Axes of one name are one axis. Its first spelling stands, and its size need be given only once."""
    known: dict[str, Axis] = {}
    for size, name in (axis for spec in specs for axis in spec.axes):
        if name:
            first = known.setdefault(name.casefold(), Axis(size, name))
            if first.size is None:
                known[name.casefold()] = first._replace(size=size)
            elif size not in (None, first.size):
                raise ExportError(f"--input gives the axis {name!r} as {first.size} and as {size}. Name the two apart.")
    return [spec._replace(axes=tuple(known[x.name.casefold()] if x.name else x for x in spec.axes)) for spec in specs]
