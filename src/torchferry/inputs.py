"""The example call: its tensors, their names, and which of their axes are dynamic."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from torchferry import trees
from torchferry.errors import ExportError
from torchferry.graph import Dim, Shape, dims
from torchferry.graph.dims import Symbol


class RecordedAxis(NamedTuple):
    """An axis that an ExportedProgram made dynamic. Its size is `scale * root + offset`."""

    root: str  # The same for all axes that are tied together.
    name: str  # The user's name for the root, where it is known.
    low: int
    high: int | None
    scale: int
    offset: int


class Call:
    """Arguments for the model. Its tensors come in the order of the function's parameters."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None) -> None:
        signature = _signature(function)
        args, kwargs = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
        if isinstance(args[0] if args else None, list) and len(args) == 1 and not _binds(signature, args, kwargs):
            args = tuple(args[0])
        if not kwargs and args and _holds_keywords(signature, args):
            args, kwargs = args[:-1], args[-1]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ExportError(f"args and kwargs do not fit the model's signature {signature}: {error}.") from None
        names = _positional_names(signature, len(args))
        order = {name: place for place, name in enumerate(signature.parameters)}
        keywords = sorted(kwargs, key=lambda name: order.get(name, len(order)))
        self.signature, self.positional = signature, len(args)
        self.arguments: dict[str, Any] = dict(zip(names, args, strict=True)) | {k: kwargs[k] for k in keywords}
        leaves = trees.leaves(self.arguments)
        found = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.constants = {path: leaf for path, leaf in leaves if isinstance(leaf, bool | int | float | str)}
        self.paths = [path for path, _ in found]
        self.tensors = [tensor.detach() for _, tensor in found]
        self.recorded_axes: list[dict[int, RecordedAxis]] | None = None  # By tensor, if the model has its own.

    def apply(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Call the function with other tensors in place of the example's."""
        supply = iter(tensors)
        filled = trees.map_leaves(lambda _, x: next(supply) if isinstance(x, torch.Tensor) else x, self.arguments)
        items = list(filled.items())
        return function(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # A built-in, such as torch.relu.
        return inspect.signature(lambda *input, **kwargs: None)


def _binds(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _holds_keywords(signature: inspect.Signature, args: tuple[Any, ...]) -> bool:
    """Whether a last dict in `args` stands for keyword arguments, as torch.onnx.export allows."""
    last = args[-1]
    if not isinstance(last, dict) or not _binds(signature, args[:-1], last):
        return False
    return set(last) <= set(signature.parameters) or not _binds(signature, args, {})


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return [*names, *(f"{name}_{i}" for i in range(count))][:count]
        names.append(name)
    return names[:count]


def port_names(option: str, given: Sequence[str], defaults: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """The user's names first, then the defaults made unique."""
    if len(given) > len(defaults):
        raise ExportError(f"{option} has {len(given)} names, but the model has {len(defaults)}: {list(defaults)}.")
    names = list(given)
    used = {*taken, *names}
    for name in defaults[len(given) :]:
        while name in used:
            name += "_"
        used.add(name)
        names.append(name)
    return names


@dataclass
class Axes:
    """The symbolic shape of each input."""

    shapes: list[Shape]
    example: dict[Symbol, int]
    optional: set[Symbol]  # From Dim.AUTO: these become static if the model needs that.

    def fix(self, symbols: set[Symbol]) -> None:
        values = {symbol: self.example.pop(symbol) for symbol in symbols}
        self.shapes = [tuple(dims.substitute(size, values) for size in shape) for shape in self.shapes]
        self.optional -= symbols


def declare_axes(call: Call, names: Sequence[str], dynamic_shapes: Any, dynamic_axes: Mapping[str, Any]) -> Axes:
    specs = _told_apart(dict(zip(names, call.tensors, strict=True)), dynamic_axes)
    if dynamic_shapes is not None:
        by_path = _match_arguments(call, names, dynamic_shapes)
        specs = {name: by_path.get(path) for name, path in zip(names, call.paths, strict=True)}
    if call.recorded_axes is not None:
        specs = _recorded_specs(call, names, specs)
    axes = Axes([], {}, set())
    symbols: dict[str, Symbol] = {}
    for name, tensor in zip(names, call.tensors, strict=True):
        shape: list[Dim] = list(tensor.shape)
        for axis, spec in _by_axis(name, tensor, specs.get(name)).items():
            shape[axis] = _size(
                spec, f"axis {axis} of {name!r}", f"{name}_dim{axis}", tensor.shape[axis], axes, symbols
            )
        axes.shapes.append(tuple(shape))
    return axes


def _told_apart(tensors: Mapping[str, torch.Tensor], dynamic_axes: Mapping[str, Any]) -> dict[str, Any]:
    """In `dynamic_axes` a name is only a label, so one that stands for two sizes becomes two."""
    sizes: dict[str, int] = {}
    specs: dict[str, Any] = {}
    for name in filter(dynamic_axes.__contains__, tensors):
        specs[name] = _by_axis(name, tensors[name], dynamic_axes[name])
        for axis, label in specs[name].items():
            size = tensors[name].shape[axis]
            if isinstance(label, str) and sizes.setdefault(label, size) != size:
                specs[name][axis] = f"{label}_{name}_{axis}"
    return specs


def _recorded_specs(call: Call, names: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """A program keeps its dynamic axes. What the user gives can only name them."""
    recorded = dict(zip(names, call.recorded_axes or (), strict=True))
    labels: dict[str, str] = {}
    for name, tensor in zip(names, call.tensors, strict=True):
        for axis, spec in _by_axis(name, tensor, given.get(name)).items():
            label = _label(spec)
            own = recorded[name].get(axis)
            if own and label and (hasattr(spec, "root") or (own.scale, own.offset) == (1, 0)):
                labels.setdefault(own.root, label)
            elif not own and (label or _hint(spec) == "DYNAMIC"):
                raise ExportError(
                    f"The ExportedProgram holds axis {axis} of {name!r} at {tensor.shape[axis]}. "
                    "Make it dynamic in torch.export.export, or export the model itself."
                )

    def spec_of(axis: RecordedAxis, default_name: str) -> Any:
        root = SimpleNamespace(min=axis.low, max=axis.high)
        root.__name__ = labels.setdefault(axis.root, axis.name or default_name)
        return SimpleNamespace(root=root, fn=lambda size: axis.scale * size + axis.offset)

    return {name: {at: spec_of(x, f"{name}_dim{at}") for at, x in axes.items()} for name, axes in recorded.items()}


def _hint(spec: Any) -> str:
    """Which of Dim.AUTO, Dim.DYNAMIC and Dim.STATIC it is, if any."""
    return getattr(getattr(spec, "type", None), "name", "")


def _label(spec: Any) -> str:
    root = getattr(spec, "root", spec)
    return root if isinstance(root, str) else getattr(root, "__name__", "")


def _match_arguments(call: Call, names: Sequence[str], spec: Any) -> dict[trees.Path, Any]:
    """Pair each tensor with its part of `dynamic_shapes`, which mirrors the arguments."""
    if isinstance(spec, torch.export.ShapesCollection):
        return {path: spec[x] for path, x in trees.leaves(call.arguments) if isinstance(x, torch.Tensor)}
    if isinstance(spec, Mapping):
        spec = dict(spec)
        for name, parameter in call.signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL and name in spec:
                spec |= {f"{name}_{i}": part for i, part in enumerate(spec.pop(name))}
            elif parameter.kind is parameter.VAR_KEYWORD and name in spec:
                spec |= spec.pop(name)
        if not set(spec) <= set(call.arguments) and set(spec) <= set(names):
            return {path: spec.get(name) for name, path in zip(names, call.paths, strict=True)}
    found = {}

    def match(path: trees.Path, value: Any, part: Any) -> None:
        where = "dynamic_shapes" + "".join(f"[{key!r}]" for key in path)
        branch = trees.branch_of(value)
        if branch is None or part is None:
            found[path] = part
            return
        given = trees.branch_of(part)
        if given is None:
            raise ExportError(f"{where} must mirror the arguments, but it is {part!r}.")
        parts = dict(zip(given.keys, given.children, strict=True))
        if isinstance(part, list | tuple):
            if len(part) != len(branch.keys):
                raise ExportError(f"{where} has {len(part)} entries for {len(branch.keys)} values: {branch.keys}.")
            parts = dict(zip(branch.keys, part, strict=True))
        if unknown := [key for key in parts if key not in branch.keys]:
            raise ExportError(f"{where} names {unknown[0]!r}, which is not among {branch.keys}.")
        for key, child in zip(branch.keys, branch.children, strict=True):
            match((*path, key), child, parts.get(key))

    match((), call.arguments, spec)
    return found


def _by_axis(name: str, tensor: torch.Tensor, spec: Any) -> dict[int, Any]:
    if isinstance(spec, list | tuple) and len(spec) == tensor.ndim:
        return dict(enumerate(spec))
    if not isinstance(spec, Mapping | None):
        raise ExportError(
            f"Give {name!r} a dict of axes, or one entry for each of its {tensor.ndim} axes, not {spec!r}."
        )
    return {axis_index(name, axis, tensor.ndim): part for axis, part in (spec or {}).items()}


def axis_index(name: str, axis: Any, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ExportError(f"{name!r} has {rank} axes, so it has no axis {axis!r} to make dynamic.")
    return axis % rank


def _size(spec: Any, where: str, default_name: str, example: int, axes: Axes, symbols: dict[str, Symbol]) -> Dim:
    """Read one axis's entry: None, an int, a name, or any kind of torch.export.Dim."""
    hint = _hint(spec)
    if spec is None or hint == "STATIC" or (isinstance(spec, int) and spec == example):
        return example
    root = getattr(spec, "root", spec)
    name = default_name if hint else _label(spec)
    if not name:
        raise ExportError(f"{spec!r} is not a name or a Dim for {where}, whose example size is {example}.")
    symbol = symbols.setdefault(name, Symbol(name))
    low, high = getattr(root, "min", None), getattr(root, "max", None)
    symbol.low = max(symbol.low, low or 0)
    symbol.high = min(symbol.high, high if isinstance(high, int) else math.inf)
    offset, scale = (spec.fn(0), spec.fn(1) - spec.fn(0)) if root is not spec else (0, 1)
    value, left_over = divmod(example - offset, scale)
    size = symbol.expr * scale + offset
    if left_over or not symbol.low <= value <= symbol.high:
        raise ExportError(
            f"The example size {example} at {where} is not {size} with {name} in [{symbol.low}, {symbol.high}]."
        )
    if axes.example.setdefault(symbol, value) != value:
        raise ExportError(
            f"{name!r} is {value} at {where}, but {axes.example[symbol]} earlier. Name the two axes apart."
        )
    if hint == "AUTO":
        axes.optional.add(symbol)
    return size
