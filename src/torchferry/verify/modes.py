"""Other ways to run the eager model: as another correct runtime might, or for a limited time."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import torch_private
from torchferry.verify.ties import Ties

aten = torch.ops.aten
# These round the places that they sample, which moves a steep image by more than its own last place.
_ROUND_POSITIONS = ("linear1d", "linear2d", "linear3d", "bicubic2d", "grid_sampler")
_UNITS_OF_ROUNDING = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}


class OtherRounding(torch_private.DispatchMode):
    """With a seed, each computed float is off by a few units in its last place."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.ties = Ties(-1 if seed and seed % 2 else 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.topk.default:
            return _first_of_equals(*args)
        if func is aten.sort.default:
            return aten.sort.stable(args[0], stable=True, **dict(zip(("dim", "descending"), args[1:], strict=False)))
        if func is aten.kthvalue.default:
            return _kth_of_equals(*args)
        if self.generator and any(word in func.name() for word in _ROUND_POSITIONS) and args[0].is_floating_point():
            wide = torch_private.tree_map(lambda x: x.double() if _is_float(x) else x, args)
            return func(*wide, **kwargs).to(args[0].dtype)
        if self.generator and (moved := self.ties(func, args, kwargs)) is not None:
            return moved
        result = func(*args, **kwargs)
        self.ties.product = result if func is aten.mul.Tensor else None
        first = result[0] if isinstance(result, tuple) else result
        if self.generator and isinstance(first, torch.Tensor) and first.dtype in _UNITS_OF_ROUNDING:
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            if given and not any(torch_private.shares_memory(first, x) for x in given) and not _only_moves(func):
                noise = torch.randn(first.shape, generator=self.generator, device="cpu").to(first.device)
                noise *= _UNITS_OF_ROUNDING[first.dtype] * torch.finfo(first.dtype).eps
                # Whole numbers are masks, counts and indices, which every runtime gets exactly.
                first.copy_(torch.where(first == first.round(), first, first + first * noise))
        return result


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


def _only_moves(func: Any) -> bool:
    """Copies and choices round nothing, and noise on them would break `x == x.max()`."""
    words = (
        "copy",
        "clone",
        "cat",
        "stack",
        "index",
        "gather",
        "where",
        "masked",
        "max",
        "min",
        "sort",
        "pad",
        "relu",
        "flip",
    )
    return any(word in func.name() for word in words) and "softmax" not in func.name()


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _kth_of_equals(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    lowest = _first_of_equals(x, k, dim, largest=False)
    return tuple((part.narrow(dim, -1, 1) if keepdim else part.select(dim, -1)) if x.ndim else part for part in lowest)


def _first_of_equals(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    ordered = torch.sort(x, stable=True, dim=dim, descending=largest)
    return tuple(part.narrow(dim, 0, k).contiguous() if x.ndim else part for part in ordered)
