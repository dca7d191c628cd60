"""What an operator's schema says: its arguments, what it writes, and its pure counterpart."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import torch_private
from torchferry.ops import translation_of
from torchferry.ops.registry import Arguments as Arguments
from torchferry.torch_private import Overload

# These update running statistics only in training, whatever their schemas say.
# Each has the flag that turns that on, and what is written.
_STATISTICS: dict[str, tuple[int, tuple[int, ...]]] = dict.fromkeys(
    ["aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm", "aten::_native_batch_norm_legit"],
    (5, (3, 4)),
)
_STATISTICS["aten::fused_moving_avg_obs_fake_quant"] = (1, (3, 4, 5, 6))


class Operator:
    def __init__(self, overload: Overload) -> None:
        self.overload, self.name = overload, overload.name()
        self.packet = self.name.partition(".")[0]
        self.parameters = torch_private.parameters_of(overload)
        self.defaults = [p.default for p in self.parameters if not p.keyword_only]
        self.keyword_defaults = {p.name: p.default for p in self.parameters if p.keyword_only}
        self.written = [p.name if p.keyword_only else i for i, p in enumerate(self.parameters) if p.written]
        self.returns = torch_private.return_types(overload)
        self.translation = translation_of(self.name)
        self.reshapes_in_place = torch.Tag.inplace_view in overload.tags
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.is_uninitialised = "empty" in self.packet
        self.quantizes = "quantize" in self.packet or "fake_quant" in self.packet

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Every positional argument by its place, and the keyword-only ones given by their names."""
        arguments: Arguments = dict(enumerate([*args, *self.defaults[len(args) :]]))
        for name, value in kwargs.items():
            if name not in self.keyword_defaults:
                arguments[[p.name for p in self.parameters].index(name)] = value
            elif value is not None:
                arguments[name] = value
        return arguments

    def call(self, arguments: Arguments, function: Callable[..., Any] | None = None) -> Any:
        args = [arguments[place] for place in range(len(self.defaults))]
        kwargs = {
            name: arguments.get(name) for name in self.keyword_defaults if name in arguments or name == "rounding_mode"
        }
        return (function or self.overload)(*args, **kwargs)

    def side_effects(self, arguments: Arguments) -> list[int | str]:
        flag, places = _STATISTICS.get(self.name, (0, ()))
        return list(places if arguments[flag] else ()) if places else self.written

    @functools.cached_property
    def pure(self) -> Operator | None:
        """The operator that returns what this one writes: `add` for `add_` and for `add.out`."""
        namespace, name = self.packet.split("::")
        if self.written == [0]:
            name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        elif not all(isinstance(key, str) for key in self.written):
            return None
        own = [p for p in self.parameters if not (p.written and p.keyword_only)]
        return self._twin([f"{namespace}::{name}", f"{namespace}::{name}_functional"], own)

    @functools.cached_property
    def viewing(self) -> Operator | None:
        """For `permute_copy`, `permute`."""
        return (
            self._twin([self.packet.removesuffix("_copy")], self.parameters) if self.packet.endswith("_copy") else None
        )

    def _twin(self, packets: list[str], parameters: list[torch_private.Parameter]) -> Operator | None:
        positional = [p.type for p in parameters if not p.keyword_only]
        keywords = {p.name for p in parameters if p.keyword_only}
        for overload in (overload for packet in packets for overload in torch_private.overloads_named(packet)):
            other = operator_of(overload)
            same = [p.type for p in other.parameters if not p.keyword_only] == positional
            if same and not other.written and keywords <= other.keyword_defaults.keys():
                return other
        return None


@functools.cache
def operator_of(overload: Overload) -> Operator:
    return Operator(overload)


def flatten(results: Any) -> list[Any]:
    return [x for item in results for x in flatten(item)] if isinstance(results, list | tuple) else [results]


def shaped_like(results: Any, supply: Iterator[Any]) -> Any:
    if isinstance(results, list | tuple):
        return (list if isinstance(results, list) else tuple)(shaped_like(item, supply) for item in results)
    return next(supply)
