"""Turn `--input` into tensors, and give each to its parameter."""

from __future__ import annotations

import inspect
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry import checkpoints
from torchferry.cli.request import Request
from torchferry.cli.specs import Axis, Spec
from torchferry.errors import ExportError, failing_as, repeated, suggestion
from torchferry.hub.part import Part
from torchferry.mapping import is_safetensors, read_safetensors

_LARGEST = 2**31  # Bytes, for all inputs together.
_DEFAULT_SIZE = 2  # For a dynamic axis that was given none. At 1, broadcasting would hide mistakes.


class Example(NamedTuple):
    name: str  # Empty if it has none.
    tensor: torch.Tensor
    axes: tuple[Axis, ...] = ()


def part_from(model: Any, request: Request) -> Part:
    if request.example_files:
        return _bound(model, _real(request), ordered=all(x.suffix != ".safetensors" for x in request.example_files))
    return _bound(model, _made_up(request.specs, request.dtype or "float32"))


def _made_up(specs: list[Spec], default_dtype: str) -> list[Example]:
    generator = torch.Generator().manual_seed(0)
    shapes = [[_DEFAULT_SIZE if axis.size is None else axis.size for axis in spec.axes] for spec in specs]
    dtypes = [getattr(torch, spec.dtype or default_dtype) for spec in specs]
    sizes = (math.prod(n or 1 for n in shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
    if sum(sizes) > _LARGEST:
        raise ExportError("The example inputs would take over 2 GB. Name the large axes, and give them small sizes.")
    return [
        Example(spec.name, _values(spec.name, shape, dtype, generator), spec.axes)
        for spec, shape, dtype in zip(specs, shapes, dtypes, strict=True)
    ]


def _values(name: str, shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=generator)
    # Only 0 and 1 are valid as any index, token or mask. Bytes are pixels.
    values = torch.randint(256 if dtype is torch.uint8 else 2, shape, generator=generator, dtype=torch.uint8)
    if "mask" in name.lower() and values.ndim and values.shape[-1] > 1:
        values[..., 0], values[..., -1] = 1, 0  # Whichever of the two means "hidden", no row is all hidden.
    return values.to(dtype)


def _real(request: Request) -> list[Example]:
    """Tensors from files. A spec then only names their axes, and may cast them."""
    found = [
        Example("" if re.fullmatch(r"arr_\d+", name) else name, tensor)
        for path in request.example_files
        for name, tensor in _read(path).items()
    ]
    names = [example.name for example in found]
    if twice := repeated(names):
        raise ExportError(f"The example files give {twice!r} twice.")
    place_of = _finder(names)
    for place, spec in enumerate(request.specs):
        if (known := place_of(spec.name)) is not None:
            place = known
        elif place >= len(found) or (spec.name and names[place]):
            raise ExportError(f"--input describes {spec.name or 'one more input'!r}, but the examples are {names}.")
        name, tensor, _ = found[place]
        sizes = [axis.size for axis in spec.axes]
        if len(sizes) != tensor.ndim or any(n not in (None, m) for n, m in zip(sizes, tensor.shape, strict=True)):
            raise ExportError(f"--input gives {spec.name!r} another shape than its example's, {list(tensor.shape)}.")
        found[place] = Example(name or spec.name, tensor.to(getattr(torch, spec.dtype or "", tensor.dtype)), spec.axes)
    return found


def _read(path: Path) -> dict[str, torch.Tensor]:
    """By name. Those of `numpy.save`, and of `numpy.savez` without names, are `arr_0` and so on."""
    if max(path.stat().st_size, sum(member.file_size for member in checkpoints.members(path))) > _LARGEST:
        raise ExportError(f"{str(path)!r} holds over 2 GB. An example needs only a few rows.")
    if is_safetensors(path):
        return read_safetensors(path)
    with failing_as(f"Cannot read {str(path)!r}"), path.open("rb") as file:
        if not file.peek(6).startswith((b"PK", b"\x93NUMPY")):
            raise ExportError(f"{str(path)!r} is neither safetensors nor a file that numpy saved.")
        loaded = np.load(file, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(x, np.ndarray) for x in arrays.values()):
            raise ExportError(f"{str(path)!r} is an archive of something else than numpy's arrays.")
        return {name: torch.from_numpy(x.astype(x.dtype.newbyteorder("="), order="C")) for name, x in arrays.items()}


def _finder(names: list[str]) -> Callable[[str], int | None]:
    """Where a name stands among these. Capitals count only if that leaves a choice."""
    exact = {name: place for place, name in enumerate(names) if name}
    counts = Counter(map(str.casefold, exact))
    loose = {name.casefold(): place for name, place in exact.items() if counts[name.casefold()] == 1}
    return lambda name: exact.get(name, loose.get(name.casefold()))


def _parameters(model: Any) -> tuple[list[str], int]:
    """Their names, and how many of them may be passed by position."""
    if isinstance(model, torch.export.ExportedProgram):
        args, kwargs = model.call_spec.in_spec.children()
        return [*map(str, model.graph_signature.user_inputs[: args.num_leaves]), *kwargs.context], args.num_leaves
    function = getattr(model, "forward", model)
    if schema := getattr(function, "schema", None):
        names = [argument.name for argument in schema.arguments if argument.name != "self"]
        return names, len(names)
    try:
        found = [
            p
            for p in inspect.signature(function).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
    except (ValueError, TypeError):
        return [], 0
    return [p.name for p in found], sum(p.kind is not p.KEYWORD_ONLY for p in found)


def _bound(model: Any, examples: list[Example], ordered: bool = True) -> Part:
    """By name if every name is a parameter's. Otherwise in order, and the names are only those of the file."""
    parameters, positional = _parameters(model)
    places = list(map(_finder(parameters), (x.name for x in examples)))
    if None not in places and len(set(places)) == len(places):
        by_place = dict(zip(places, examples, strict=True))
        examples = [by_place[n]._replace(name=name) for n, name in enumerate(parameters) if n in by_place]
        leading = sum(x.name == name for x, name in zip(examples, parameters[:positional], strict=False))
    else:
        leading = len(examples)
        if any(place not in (None, n) for n, place in enumerate(places)) or (not ordered and leading > 1):
            odd = next((x.name for x, place in zip(examples, places, strict=True) if place is None), examples[-1].name)
            raise ExportError(f"The model has no parameter {odd!r}, but {parameters}. {suggestion(odd, parameters)}")
        defaults = [*parameters, *(f"input_{n}" for n in range(len(parameters), leading))]
        examples = [
            x._replace(name=x.name if x.name and place is None else default)
            for x, place, default in zip(examples, places, defaults, strict=False)
        ]
    axes = {
        x.name: {n: axis.name or torch.export.Dim.DYNAMIC for n, axis in enumerate(x.axes) if axis.name is not None}
        for x in examples
    }
    args, kwargs = tuple(x.tensor for x in examples[:leading]), {x.name: x.tensor for x in examples[leading:]}
    return Part(model, args, kwargs, [x.name for x in examples], {name: found for name, found in axes.items() if found})
