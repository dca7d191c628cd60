"""The table of translations, and the conversions that a translation's annotations ask for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Value
from torchferry.ops.values import Complex, dtype_of

F = TypeVar("F", bound=Callable[..., Any])

# Annotations that convert an argument before the translation sees it.
Promoted: TypeAlias = Value  # A tensor or number, as a Value of the first result's dtype.
Compared: TypeAlias = Value  # The same, in the dtype that all such arguments promote to.
Axis: TypeAlias = int  # An axis of the first argument, never negative.
Axes: TypeAlias = tuple[int, ...]  # Several, sorted. None or an empty list means all of them.
Ints: TypeAlias = Sequence[int]
# An argument with one of these annotations is never symbolic: capture fixes its value.
_CONCRETE = frozenset(["int", "float", "bool", "Axis", "Axes", "Ints", "Sequence[float]"])
# Keyword arguments that show in a result's dtype, or not at all.
_IMMATERIAL = frozenset(["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"])

TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[F], F]:
    """Register a translation under "add" (every overload), "max.dim", "max.default" or "vision::nms".

    It gets the builder, then the operator's positional arguments with defaults filled in; it may
    leave off the last ones by taking `*_`. It gets those keyword-only arguments that it declares,
    and on request `op` (the operator's name) and `result` (the first result's DType). Tensors come
    as Values and sizes as Dims. Results are cast to PyTorch's dtypes. Return NotImplemented to use
    PyTorch's decomposition, or raise Unsupported to refuse.
    """

    def register(function: F) -> F:
        for name in names:
            if name in TRANSLATIONS:
                raise ValueError(f"{name} has two translations")
            TRANSLATIONS[name] = Translation(function, name.partition(".")[0])
        return function

    return register


def translation_of(name: str) -> Translation | None:
    """Look up an overload's full name, such as "aten::add.Tensor"."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return TRANSLATIONS.get(f"{packet}.{overload or 'default'}") or TRANSLATIONS.get(packet)


class Translation:
    def __init__(self, function: Callable[..., Any], op: str) -> None:
        self.function, self.op = function, op

    @functools.cached_property
    def kinds(self) -> dict[int | str, str]:
        """The annotation of each argument, by position or by keyword."""
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return {
            p.name if p.kind is p.KEYWORD_ONLY else place: str(p.annotation).removesuffix(" | None")
            for place, p in enumerate(parameters)
            if p.kind is not p.VAR_POSITIONAL
        }

    def wants_concrete(self, key: int | str) -> bool:
        return self.kinds.get(key) in _CONCRETE

    def __call__(
        self, g: Builder, arguments: dict[int | str, Any], reals: dict[int | str, Any], result: torch.dtype
    ) -> Any:
        """`arguments` holds every positional argument by place, and the given keywords by name.

        `reals` holds the same as PyTorch got them. They decide dtypes, and nothing else.
        """
        kinds = self.kinds
        if result.is_complex or any(isinstance(x, Complex) for x in arguments.values()):
            return NotImplemented
        args, kwargs = [], {}
        for key, argument in arguments.items():
            kind = kinds.get(key)
            if kind == "Promoted" and argument is not None:
                argument = g.tensor(argument, dtype_of(result))
            elif kind == "Compared":
                common = torch.result_type(*(reals[k] for k in kinds if kinds[k] == kind))
                argument = g.tensor(argument, dtype_of(common))
            elif kind == "Axis" and argument is not None:
                argument %= max(arguments[0].rank, 1)
            elif kind == "Axes":
                rank = arguments[0].rank
                listed = [argument] if isinstance(argument, int) else argument or range(rank)
                argument = tuple(sorted(axis % rank for axis in listed)) if rank else ()
            if isinstance(key, int):
                args.append(argument)
            elif kind:
                kwargs[key] = argument
            elif key not in _IMMATERIAL:
                raise Unsupported(f"The argument {key} of {self.op} cannot be exported.", "Leave it out.")
        if "result" in kinds:
            kwargs["result"] = dtype_of(result)
        if "op" in kinds:
            kwargs["op"] = self.op
        return self.function(g, *args, **kwargs)
