"""The table of translations, and the conversions that a translation's annotations ask for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Value
from torchferry.ops.values import Complex, dtype_of
from torchferry.plugins import adapter_of

F = TypeVar("F", bound=Callable[..., Any])
Arguments: TypeAlias = dict[int | str, Any]

# Annotations that convert an argument before the translation sees it.
Promoted: TypeAlias = Value  # A tensor or number, as a Value of the first result's dtype.
Compared: TypeAlias = Value  # The same, in the dtype that all such arguments promote to.
Axis: TypeAlias = int  # An axis of the first argument, never negative.
Axes: TypeAlias = tuple[int, ...]  # Several, sorted. None or an empty list means all of them.
Ints: TypeAlias = Sequence[int]
Fixed: TypeAlias = Any  # Anything, with plain numbers only. On `*rest`, it holds for each of them.
# An argument with one of these annotations is never symbolic: capture fixes its value.
_CONCRETE = frozenset(["int", "float", "bool", "Axis", "Axes", "Ints", "Fixed", "Sequence[float]"])
# Keyword arguments that show in a result's dtype, or not at all.
_IMMATERIAL = frozenset(["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"])

_COMPLEX_TYPES = frozenset([Complex, complex])

TRANSLATIONS: dict[str, Translation] = {}
COMPLEX_TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[F], F]:
    """Register a translation under "add" (every overload), "max.dim", "max.default" or "vision::nms".

    It gets the builder, then the operator's positional arguments with defaults filled in; it may
    leave off the last ones by taking `*_`. It gets those keyword-only arguments that it declares,
    and on request `op` (the operator's name) and `result` (the first result's DType). Tensors come
    as Values and sizes as Dims. Results are cast to PyTorch's dtypes. Return NotImplemented to use
    PyTorch's decomposition, or raise Unsupported to refuse.
    """
    return functools.partial(_register, TRANSLATIONS, names)


def translates_complex(*names: str) -> Callable[[F], F]:
    """Register the translation of calls that have a complex tensor or number among arguments or results.

    Complex tensors come as Complex, and an argument annotated Complex is made one, in the result's
    precision. `result` is the dtype of the parts; on request, `complex_result` says if there are two.
    """
    return functools.partial(_register, COMPLEX_TRANSLATIONS, names)


def _register(table: dict[str, Translation], names: Sequence[str], function: F) -> F:
    for name in names:
        if name in table:
            raise ValueError(f"{name} has two translations")
        table[name] = Translation(function, name.partition(".")[0])
    return function


def translation_of(name: str) -> Translation | None:
    """Look up an overload's full name, such as "aten::add.Tensor"."""
    adapter_of(name.partition("::")[0])  # It registers the translations of that library's own operators.
    packet, _, overload = name.removeprefix("aten::").partition(".")
    real, complex_ = (
        table.get(f"{packet}.{overload or 'default'}") or table.get(packet)
        for table in (TRANSLATIONS, COMPLEX_TRANSLATIONS)
    )
    if complex_ is None:
        return real
    return Translation(real.function if real else None, packet, complex_)


def translated(op: str, x: Value, *others: Any) -> Any:
    """Use another operator's real translation, given all its positional arguments, for a result in x's dtype."""
    translation = translation_of(op)
    arguments: Arguments = dict(enumerate((x, *others)))
    results = translation.apply(x.g, arguments, {}, getattr(torch, x.dtype.name)) if translation else NotImplemented
    if results is NotImplemented:
        raise Unsupported(
            f"This needs {op}, which has no ONNX form here.", "Give it one with custom_translation_table=."
        )
    return results


def _holds_complex(arguments: Collection[Any]) -> bool:
    kinds = set(map(type, arguments))
    if not kinds.isdisjoint(_COMPLEX_TYPES):
        return True
    return list in kinds and any(Complex in map(type, x) for x in arguments if type(x) is list)


class Translation:
    """An operator's function for real numbers, and the translation that takes over for complex ones."""

    def __init__(self, function: Callable[..., Any] | None, op: str, complex_: Translation | None = None) -> None:
        self.function, self.op, self.complex = function, op, complex_

    @functools.cached_property
    def kinds(self) -> dict[int | str, str]:
        """The annotation of each argument, by position or by keyword. That of the remaining positions is under "*"."""
        if self.function is None:
            return self.complex.kinds if self.complex else {}
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        kinds: dict[int | str, str] = {}
        for place, p in enumerate(parameters):
            key = p.name if p.kind is p.KEYWORD_ONLY else "*" if p.kind is p.VAR_POSITIONAL else place
            kinds[key] = str(p.annotation).removesuffix(" | None")
        return kinds

    def wants_concrete(self, key: int | str) -> bool:
        return self.kinds.get(key, self.kinds.get("*")) in _CONCRETE

    def __call__(self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype) -> Any:
        """`arguments` holds every positional argument by place, and the given keywords by name.

        `reals` holds the same as PyTorch got them. They decide dtypes, and nothing else.
        """
        if not (result.is_complex or _holds_complex(arguments.values())):
            return self.apply(g, arguments, reals, result)
        return self.complex.apply_complex(g, arguments, reals, result, self) if self.complex else NotImplemented

    def apply_complex(
        self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype, real: Translation
    ) -> Any:
        """Translate a complex call. A subclass may build on `real`, the operator's real translation."""
        kinds, dtype = self.kinds, dtype_of(result)
        lifted: Arguments = {
            key: Complex.of(g, x, dtype) for key, x in arguments.items() if kinds.get(key) == "Complex"
        }
        if "complex_result" in kinds:
            lifted["complex_result"] = result.is_complex
        return self.apply(g, arguments | lifted, reals, result)

    def apply(self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype) -> Any:
        if self.function is None:
            return NotImplemented
        kinds = self.kinds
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
