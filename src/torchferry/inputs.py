"""The example call: its tensors, their names, and which of their axes are dynamic."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry import trees
from torchferry.errors import Blocker, WrongArgument, is_text, suggestion
from torchferry.graph import Dim, Shape, dims
from torchferry.graph.dims import Symbol

_PLAIN = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, slice, range)


class DynamicAxis(NamedTuple):
    """A dynamic axis, as the user or an ExportedProgram declares it. Its size is `scale * root + offset`."""

    root: Hashable  # The same for all axes that are tied together.
    name: str  # The user's name for the root, where it is known.
    low: int = 0
    high: int | None = None
    scale: int = 1
    offset: int = 0
    optional: bool = False  # From Dim.AUTO.


Declared = dict[tuple[str, int], DynamicAxis]  # By input name and axis.


class Call:
    """Arguments for the model. Its tensors come in the order of the function's parameters."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(kwargs, Mapping | None):
            raise WrongArgument(f"kwargs must be a dict, not {type(kwargs).__name__}.")
        signature = _signature(function)
        args, kwargs = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
        if isinstance(args[0] if args else None, list) and len(args) == 1 and not _binds(signature, args, kwargs):
            args = tuple(args[0])
        if not kwargs and args and _holds_keywords(signature, args):
            args, kwargs = args[:-1], args[-1]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise WrongArgument(f"args and kwargs do not fit the model's signature {signature}: {error}.") from None
        taken = set(kwargs)
        names = [_fresh(name, taken) for name in _positional_names(signature, len(args))]
        order = {name: place for place, name in enumerate(signature.parameters)}
        keywords = sorted(kwargs, key=lambda name: order.get(name, len(order)))
        self.function, self.signature, self.positional = function, signature, len(args)
        self.arguments: dict[str, Any] = dict(zip(names, args, strict=True)) | {k: kwargs[k] for k in keywords}
        leaves = trees.leaves(self.arguments)
        found = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not found and any(isinstance(leaf, np.ndarray) for _, leaf in leaves):
            raise WrongArgument("Only tensors are inputs, and numpy arrays are fixed. Pass torch.from_numpy(array).")
        self.paths = [path for path, _ in found]
        self.names = [trees.name_of(path, "") for path in self.paths]
        self.tensors = [tensor.detach() for _, tensor in found]
        self.recorded_axes: list[dict[int, DynamicAxis]] | None = None  # By tensor, if the model has its own.

    def apply(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Call the function with other tensors in place of the example's."""
        supply = iter(tensors)
        filled = trees.map_leaves(lambda _, x: next(supply) if isinstance(x, torch.Tensor) else x, self.arguments)
        items = list(filled.items())
        return function(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    def like(self, label: str, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
        """Another call, which may differ only in its tensors. What it leaves out is as in this one."""
        other = Call(self.function, args, kwargs)
        if other.paths != self.paths:
            raise WrongArgument(f"{label} has the tensors {other.names}, but the example has {self.names}.")
        fixed = {name: p.default for name, p in self.signature.parameters.items() if p.default is not p.empty}
        fixed |= self.arguments
        for name, value in other.arguments.items():
            if name not in fixed:
                raise WrongArgument(f"{label} gives {name}, which the example did not.")
            given, own = _constants(name, value), _constants(name, fixed[name])
            for path in own | given:
                if (a := given.get(path)) != (b := own.get(path)) and repr(a) != repr(b):  # NaN equals nothing.
                    where = trees.name_of(path, "")
                    raise WrongArgument(f"{label} gives {where} as {a!r}, but the export fixed it at {b!r}.")
        return other


def _constants(name: str, argument: Any) -> dict[trees.Path, Any]:
    """The values in it that can be compared."""
    leaves = (
        (path, x) for path, x in trees.leaves(argument, (name,)) if isinstance(x, (*_PLAIN, np.ndarray, np.generic))
    )
    return {path: x.tolist() if isinstance(x, np.ndarray | np.generic) else x for path, x in leaves}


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
        raise WrongArgument(f"{option} has {len(given)} names, but the model has {len(defaults)}: {list(defaults)}.")
    used = {*taken, *given}
    names = [*given, *(_fresh(name or "input", used) for name in defaults[len(given) :])]
    if odd := [name for name in names if not is_text(name)]:
        raise WrongArgument(f"{odd[0]!r} is not text that ONNX can hold. Give another name in {option}.")
    return names


def _fresh(name: str, used: set[str]) -> str:
    while name in used:
        name += "_"
    used.add(name)
    return name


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
    tensors = dict(zip(names, call.tensors, strict=True))
    specs = dynamic_axes
    if dynamic_shapes is not None:
        specs = dict(zip(names, map(_match_arguments(call, names, dynamic_shapes).get, call.paths), strict=True))
    declared: Declared = {}
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        for axis, spec in _by_axis(name, tensor, specs.get(name)).items():
            size = tensor.shape[axis]
            if dynamic_shapes is None and isinstance(spec, str) and sizes.setdefault(spec, size) != size:
                # In `dynamic_axes` a name is only a label, so one that stands for two sizes becomes two.
                declared[name, axis] = DynamicAxis((name, axis), f"{spec}_{name}_{axis}")
            elif entry := _entry(spec, name, axis, size):
                declared[name, axis] = entry
    if call.recorded_axes is not None:
        declared = _renamed(dict(zip(names, call.recorded_axes, strict=True)), declared, tensors)
    return _symbolic(tensors, declared)


def _entry(spec: Any, name: str, axis: int, example: int) -> DynamicAxis | None:
    """Read None, an int, a name, or any kind of torch.export.Dim. A root that the user named is that name."""
    hint = getattr(getattr(spec, "type", None), "name", "")  # Of Dim.AUTO, Dim.DYNAMIC and Dim.STATIC.
    if spec is None or hint == "STATIC" or (isinstance(spec, int) and spec == example):
        return None
    root = getattr(spec, "root", spec)
    label = _label(root)
    if not label and not hint:
        raise WrongArgument(f"{spec!r} is not a name or a Dim for axis {axis} of {name!r}, whose size is {example}.")
    low, high = getattr(root, "min", None) or 0, getattr(root, "max", None)
    offset, scale = (spec.fn(0), spec.fn(1) - spec.fn(0)) if root is not spec else (0, 1)
    return DynamicAxis(label or (name, axis), label, low, high, scale, offset, hint == "AUTO")


def _renamed(
    recorded: Mapping[str, Mapping[int, DynamicAxis]], given: Declared, tensors: Mapping[str, torch.Tensor]
) -> Declared:
    """A program keeps its dynamic axes. What the user gives can only name them."""
    labels: dict[Hashable, str] = {}
    for (name, axis), entry in given.items():
        own = recorded[name].get(axis)
        if not own and not entry.optional:
            raise WrongArgument(
                f"The ExportedProgram holds axis {axis} of {name!r} at {tensors[name].shape[axis]}. "
                "Make it dynamic in torch.export.export, or export the model itself."
            )
        # A plain name for a size such as `2 * n` is no name for its root.
        if own and entry.name and ((entry.scale, entry.offset) != (1, 0) or (own.scale, own.offset) == (1, 0)):
            labels.setdefault(own.root, entry.name)
    return {
        (name, axis): own._replace(root=labels.get(own.root, (own.root,)), name=labels.get(own.root, own.name))
        for name, axes in recorded.items()
        for axis, own in axes.items()
    }


def _symbolic(tensors: Mapping[str, torch.Tensor], declared: Declared) -> Axes:
    """One symbol for each root. A name that we make up never ties an axis to one of the user's."""
    axes = Axes([], {}, set())
    shapes: dict[str, list[Dim]] = {name: list(tensor.shape) for name, tensor in tensors.items()}
    used = {x.name for x in declared.values() if x.root == x.name}
    symbols: dict[Hashable, Symbol] = {}
    for (name, axis), x in declared.items():
        if x.root not in symbols:
            symbols[x.root] = Symbol(x.name if x.root == x.name else _fresh(x.name or f"{name}_dim{axis}", used))
        symbol, example, where = symbols[x.root], tensors[name].shape[axis], f"axis {axis} of {name!r}"
        symbol.low = max(symbol.low, x.low)
        symbol.high = min(symbol.high, x.high if isinstance(x.high, int) else math.inf)
        shapes[name][axis] = size = symbol.expr * x.scale + x.offset
        value, left_over = divmod(example - x.offset, x.scale)
        if left_over or not symbol.low <= value <= symbol.high:
            raise WrongArgument(
                f"The example size {example} at {where} is not {size} "
                f"with {symbol.name} in [{symbol.low}, {symbol.high}]."
            )
        if axes.example.setdefault(symbol, value) != value:
            raise WrongArgument(
                f"{symbol.name!r} is {value} at {where}, but {axes.example[symbol]} earlier. Name the two axes apart."
            )
        if x.optional:
            axes.optional.add(symbol)
    axes.shapes = list(map(tuple, shapes.values()))
    return axes


def label_outputs(
    dynamic_axes: Mapping[str, Mapping[int, Any]], input_names: Sequence[str], ranks: Mapping[str, int]
) -> dict[str, dict[int, str]]:
    """The names that `dynamic_axes` gives to the axes of outputs. `ranks` has every output."""
    known = [*input_names, *ranks]
    if unknown := sorted(dynamic_axes.keys() - set(known), key=str):
        raise WrongArgument(
            Blocker(f"dynamic_axes names {name!r}, which is not among {known}.", suggestion(str(name), known))
            for name in unknown
        )
    return {
        name: {_axis(name, axis, rank): _label(spec) for axis, spec in dynamic_axes[name].items() if _label(spec)}
        for name, rank in ranks.items()
        if name in dynamic_axes
    }


def _label(spec: Any) -> str:
    return spec if isinstance(spec, str) else getattr(spec, "__name__", "")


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
            raise WrongArgument(f"{where} must mirror the arguments, but it is {part!r}.")
        parts = dict(zip(given.keys, given.children, strict=True))
        if isinstance(part, list | tuple):
            if len(part) != len(branch.keys):
                raise WrongArgument(f"{where} has {len(part)} entries for {len(branch.keys)} values: {branch.keys}.")
            parts = dict(zip(branch.keys, part, strict=True))
        if unknown := parts.keys() - set(branch.keys):
            raise WrongArgument(f"{where} names {min(unknown, key=str)!r}, which is not among {branch.keys}.")
        for key, child in zip(branch.keys, branch.children, strict=True):
            match((*path, key), child, parts.get(key))

    match((), call.arguments, spec)
    return found


def _by_axis(name: str, tensor: torch.Tensor, spec: Any) -> dict[int, Any]:
    if isinstance(spec, list | tuple) and len(spec) == tensor.ndim:
        return dict(enumerate(spec))
    if not isinstance(spec, Mapping | None):
        raise WrongArgument(
            f"Give {name!r} a dict of axes, or one entry for each of its {tensor.ndim} axes, not {spec!r}."
        )
    return {_axis(name, axis, tensor.ndim): part for axis, part in (spec or {}).items()}


def _axis(name: str, axis: Any, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise WrongArgument(f"{name!r} has {rank} axes, so it has no axis {axis!r} to make dynamic.")
    return axis % rank
