"""Other ways to run the eager model: as another correct runtime might, or for a limited time."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from torchferry import torch_private
from torchferry.verify.ties import HAIR, across_ties

aten = torch.ops.aten
# These round the places that they sample, which moves a steep image by more than its own last place.
_ROUND_POSITIONS = re.compile("linear[123]d|bicubic2d|grid_sampler")
_MOVING = re.compile("copy|clone|cat|stack|index|gather|where|masked|(?<!soft)max|min|sort|topk|kth|pad|relu|flip")
_UNITS_OF_ROUNDING = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}


class OtherRounding(torch_private.DispatchMode):
    """Of equal elements the first is chosen, as in ONNX. With a seed, each float is also off in its last places."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        self.seed, self._generator = seed, torch.Generator().manual_seed(seed or 0)
        self._shift = -HAIR if seed and seed % 2 else HAIR
        self._product: Any = None  # The last result of `mul`. To round that is to quantise by hand.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FIRST_OF_EQUALS:
            return _FIRST_OF_EQUALS[func](*args)
        if self.seed is None:
            return func(*args, **kwargs)
        if func is aten.round.default and args[0] is self._product and _is_float(args[0]):
            return func(args[0] * (1 + self._shift))
        if (moved := across_ties(func, args, kwargs, self._shift)) is not None:
            return moved
        result = func(*args, **kwargs)
        self._product = result if func is aten.mul.Tensor else None
        first, given = first_of(result), [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        is_new = _is_float(first) and given and not any(torch_private.shares_memory(first, x) for x in given)
        if is_new and not only_moves(func):
            # PyTorch rounds 16-bit floats inside some operators too, where a runtime that widens them does not.
            if _ROUND_POSITIONS.search(func.name()) or (first.itemsize == 2 and self.seed % 2):
                wider = torch.float32 if first.itemsize == 2 else torch.float64
                first.copy_(first_of(func(*(x.to(wider) if _is_float(x) else x for x in args), **kwargs)))
            first.copy_(self.shaken(first))
        return result

    def shaken(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in _UNITS_OF_ROUNDING:
            return x
        noise = torch.randn(x.shape, generator=self._generator, device="cpu").to(x.device)
        noise *= _UNITS_OF_ROUNDING[x.dtype] * torch.finfo(x.dtype).eps
        # Whole numbers are masks, counts and indices, which every runtime gets exactly.
        return torch.where(x == x.round(), x, (x + x * noise).to(x.dtype))


class StepLimit(torch_private.DispatchMode):
    """A model's `while` may never end on a made-up input."""

    left = 50_000

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.left -= 1
        if self.left == 0:
            raise TimeoutError
        return func(*args, **kwargs or {})


class Namespaces(torch_private.DispatchMode):
    """Notes whose operators the model calls."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.names.add(func.namespace)
        return func(*args, **kwargs or {})


def only_moves(func: Any) -> bool:
    """Views, copies and choices round nothing, and noise on them would break `x == x.max()`."""
    return func.is_view or bool(_MOVING.search(func.name()))


def first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _kth_of_equals(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    lowest = _first_of_equals(x, k, dim, largest=False)
    return tuple((part.narrow(dim, -1, 1) if keepdim else part.select(dim, -1)) if x.ndim else part for part in lowest)


def _first_of_equals(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    ordered = torch.sort(x, stable=True, dim=dim, descending=largest)
    return tuple(part.narrow(dim, 0, k).contiguous() if x.ndim else part for part in ordered)


_FIRST_OF_EQUALS: dict[Any, Callable[..., Any]] = {
    aten.topk.default: _first_of_equals,
    aten.kthvalue.default: _kth_of_equals,
    aten.sort.default: lambda x, dim=-1, descending=False: aten.sort.stable(
        x, stable=True, dim=dim, descending=descending
    ),
}
