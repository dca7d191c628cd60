"""Turn `--input` into tensors, and give each to its parameter."""

from __future__ import annotations

import inspect
import math
import re
from typing import Any, NamedTuple

import torch

from torchferry.cli import checkpoints
from torchferry.cli.request import Request
from torchferry.cli.specs import Axis, Spec
from torchferry.errors import ExportError
from torchferry.hub.part import Part
from torchferry.options import suggestion

_DEFAULT_SIZE = 2  # For a dynamic axis that was given none. At 1, broadcasting would hide mistakes.


class Example(NamedTuple):
    name: str  # Empty if it has none.
    tensor: torch.Tensor
    axes: tuple[Axis, ...] = ()


def part_from(model: Any, request: Request) -> Part:
    generator = torch.Generator().manual_seed(0)
    if request.example_files:
        return _bound(model, _real(request), ordered=all(x.suffix != ".safetensors" for x in request.example_files))
    return _bound(model, made_up(request.specs, generator))


def made_up(specs: list[Spec], generator: torch.Generator) -> list[Example]:
    shapes = [[_DEFAULT_SIZE if axis.size is None else axis.size for axis in spec.axes] for spec in specs]
    dtypes = [getattr(torch, spec.dtype or "float32") for spec in specs]
    sizes = (math.prod(n or 1 for n in shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
    if sum(sizes) > checkpoints.LARGEST_EXAMPLE:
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
        for name, tensor in checkpoints.examples(path).items()
    ]
    names = [example.name for example in found]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ExportError(f"The example files give {twice[0]!r} twice.")
    for place, spec in enumerate(request.specs):
        if known := _matching(spec.name, names):
            place = names.index(known)
        elif place >= len(found) or (spec.name and names[place]):
            raise ExportError(f"--input describes {spec.name or 'one more input'!r}, but the examples are {names}.")
        name, tensor, _ = found[place]
        sizes = [axis.size for axis in spec.axes]
        if len(sizes) != tensor.ndim or any(n not in (None, m) for n, m in zip(sizes, tensor.shape, strict=True)):
            raise ExportError(f"--input gives {spec.name!r} another shape than its example's, {list(tensor.shape)}.")
        found[place] = Example(name or spec.name, tensor.to(getattr(torch, spec.dtype or "", tensor.dtype)), spec.axes)
    return found


def _matching(name: str, known: list[str]) -> str | None:
    alike = [other for other in known if name and other.casefold() == name.casefold()]
    return name if name in alike else alike[0] if len(alike) == 1 else None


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
    matched = [_matching(example.name, parameters) for example in examples]
    if all(matched) and len(set(matched)) == len(matched):
        by_name = dict(zip(matched, examples, strict=True))
        examples = [by_name[name]._replace(name=name) for name in parameters if name in by_name]
        leading = sum(x.name == name for x, name in zip(examples, parameters[:positional], strict=False))
    else:
        leading = len(examples)
        misplaced = any(name and parameters.index(name) != place for place, name in enumerate(matched))
        if misplaced or (not ordered and len(examples) > 1):
            odd = next((x.name for x, name in zip(examples, matched, strict=True) if not name), examples[-1].name)
            raise ExportError(f"The model has no parameter {odd!r}, but {parameters}. {suggestion(odd, parameters)}")
        defaults = [*parameters, *(f"input_{place}" for place in range(len(parameters), leading))]
        examples = [
            x._replace(name=own or x.name or name) for x, own, name in zip(examples, matched, defaults, strict=False)
        ]
    axes = {
        x.name: {n: axis.name or f"{x.name}_dim{n}" for n, axis in enumerate(x.axes) if axis.name is not None}
        for x in examples
    }
    args, kwargs = tuple(x.tensor for x in examples[:leading]), {x.name: x.tensor for x in examples[leading:]}
    return Part(model, args, kwargs, [x.name for x in examples], {name: found for name, found in axes.items() if found})
