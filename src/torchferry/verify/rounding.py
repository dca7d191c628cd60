"""Run the model as another correct runtime might: ties broken ONNX's way, and other rounding."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import torch_private

aten = torch.ops.aten
_UNITS_OF_ROUNDING = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}


class OtherRounding(torch_private.DispatchMode):
    """With a seed, each computed float is off by a few units in its last place."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.topk.default:
            return _first_of_equals(*args)
        if func is aten.sort.default:
            return aten.sort.stable(args[0], stable=True, **dict(zip(("dim", "descending"), args[1:], strict=False)))
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if self.generator and isinstance(first, torch.Tensor) and first.dtype in _UNITS_OF_ROUNDING:
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            if given and not any(torch_private.shares_memory(first, x) for x in given) and not _only_moves(func):
                noise = torch.randn(first.shape, generator=self.generator).to(first.device)
                noise *= _UNITS_OF_ROUNDING[first.dtype] * torch.finfo(first.dtype).eps
                # Whole numbers are masks, counts and indices, which every runtime gets exactly.
                first.copy_(torch.where(first == first.round(), first, first + first * noise))
        return result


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


def _first_of_equals(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    ordered = torch.sort(x, stable=True, dim=dim, descending=largest)
    return tuple(part.narrow(dim, 0, k).contiguous() if x.ndim else part for part in ordered)
