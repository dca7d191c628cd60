"""`x[key]` and `x[key] = value` with dynamic sizes.

PyTorch's own code freezes a dynamic integer in a key, and a tensor that bounds a slice. It also branches on
the sizes of an assigned value. Such subscripts are broken into operators here, and all others are left to it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchferry import torch_private
from torchferry.capture.numbers import is_symbolic, tensor_from

aten = torch.ops.aten
_GET, _SET = torch.Tensor.__getitem__, torch.Tensor.__setitem__


class Subscripts(TorchFunctionMode):
    """For a model that takes gradients, it also hides from autograd the calls made while they are off."""

    def __init__(self, *, autograd: bool) -> None:
        self.autograd = autograd

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self.autograd and not torch.is_grad_enabled():
            with torch_private.whole_operators():
                return self._call(func, args, kwargs or {})
        return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is not _GET and func is not _SET:
            return func(*args, **kwargs)
        x, key, *assigned = args
        items = key if isinstance(key, tuple) else (key,)
        sizes = [size for value in assigned if isinstance(value, torch.Tensor) for size in value.shape]
        if not any(map(_is_dynamic, [*items, *sizes])):
            return func(*args)
        items = tuple(tensor_from(item) if isinstance(item, list) and item else item for item in items)
        if not all(map(_is_plain, items)):
            return func(*args)
        view, indices = _basic_part(x, [_as_tensor(item, x) if isinstance(item, list) else item for item in items])
        if func is _GET:
            return aten.index(view, indices) if indices else view
        return _assign(view, indices, *assigned)


def _is_dynamic(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_is_dynamic, item))
    if isinstance(item, slice):
        return any(isinstance(bound, torch.Tensor) for bound in (item.start, item.stop, item.step))
    return is_symbolic(item) or (_is_number(item) and isinstance(item, torch.Tensor))


def _is_plain(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and all(type(number) in (int, torch.SymInt) for number in item)
    if isinstance(item, torch.Tensor):
        return item.ndim > 0 or _is_number(item)
    return item is None or item is ... or isinstance(item, slice) or _is_number(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)


def _is_number(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.ndim == 0 and not (_is_mask(item) or item.is_floating_point())
    return type(item) in (int, torch.SymInt)


def _number(item: Any) -> Any:
    return item.item() if isinstance(item, torch.Tensor) else item


def _as_tensor(numbers: list[Any], like: torch.Tensor) -> torch.Tensor:
    if _is_dynamic(numbers):
        return torch.cat([like.new_full((1,), number, dtype=torch.int64) for number in numbers])
    return torch.tensor(numbers, device=like.device)


def _basic_part(x: torch.Tensor, items: list[Any]) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """The view that a key's numbers, slices and Nones select, and the tensors that then index it."""
    unnamed = x.ndim - sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    axis, skipped = 0, 0
    indices: list[torch.Tensor | None] = []
    for item in items:
        if _is_number(item):
            x = x.select(axis + skipped, _number(item))
        elif isinstance(item, torch.Tensor):
            indices += [*[None] * skipped, item]
            axis, skipped = axis + skipped + (item.ndim if _is_mask(item) else 1), 0
        elif item is ...:
            skipped += unnamed
        elif item is None:
            x, skipped = x.unsqueeze(axis + skipped), skipped + 1
        else:
            bounds = map(_number, (item.start, item.stop, 1 if item.step is None else item.step))
            x, skipped = aten.slice(x, axis + skipped, *bounds), skipped + 1
    return x, indices


def _assign(view: torch.Tensor, indices: list[torch.Tensor | None], value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        value = torch.full((), value, dtype=view.dtype, device=view.device)
    given = [index for index in indices if index is not None]
    rank = view.ndim - sum(index.ndim if _is_mask(index) else 1 for index in given)
    rank += max((1 if _is_mask(index) else index.ndim for index in given), default=0)
    if value.ndim > rank:
        value = value.reshape(value.shape[value.ndim - rank :])
    if indices:
        aten.index_put_(view, indices, value)
    else:
        view.copy_(value)
