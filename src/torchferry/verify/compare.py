"""When two results count as the same."""

from __future__ import annotations

from collections.abc import Sequence

import torch

# Relative to each element, and to the output's typical magnitude.
_TOLERANCES = {
    torch.float64: (1e-6, 1e-7),
    torch.float32: (1e-3, 2e-4),
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (4e-2, 4e-2),
}
_ROUNDING_MARGIN = 4


def difference(got: torch.Tensor, want: torch.Tensor, rerounded: Sequence[torch.Tensor] = ()) -> str | None:
    """Describe how `got` differs from `want`, or return None.

    `rerounded` holds the model's own results under other rounding. What differs among those is excused.
    """
    if any(other.shape != want.shape for other in rerounded):
        return None
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {_type(got)}, but the model gives {_type(want)}"
    wrong = got != want
    if want.dtype in _TOLERANCES and wrong.any():
        wrong &= ~(_gap(got, want) <= _allowance(want, rerounded))
    for other in rerounded:
        wrong &= (other == want) if want.dtype not in _TOLERANCES else _gap(other, want).isfinite()
    if not wrong.any():
        return None
    place = tuple(int(i) for i in torch.unravel_index((_gap(got, want) * wrong).nan_to_num(0).argmax(), want.shape))
    where = f"at {list(place)} it is {got[place].item():.6g}, but the model gives {want[place].item():.6g}"
    return f"differs in {int(wrong.sum())} of {want.numel()} elements: {where}"


def drift(got: torch.Tensor, want: torch.Tensor, rerounded: Sequence[torch.Tensor]) -> str | None:
    """One tie that goes the other way excuses a whole step, but not a step in every element."""
    if got.shape != want.shape or any(other.shape != want.shape for other in rerounded):
        return None
    total, *excused = (float(_gap(x, want).nan_to_num_(0, 0).sum()) for x in (got, *rerounded))
    plain = float(_allowance(want, ()).clamp_(max=total).sum()) if want.dtype in _TOLERANCES else 0
    return "differs by more than ties explain" if total > plain + _ROUNDING_MARGIN * max(excused, default=0) else None


def is_unsteady(want: torch.Tensor, rerounded: Sequence[torch.Tensor]) -> bool:
    """Whether other rounding changes a result by more than a fiftieth of its size."""
    size = float(_gap(want, torch.zeros_like(want)).nan_to_num_(0, 0).sum())
    return any(x.shape != want.shape or float(_gap(x, want).nan_to_num_(0, 0).sum()) > size / 50 for x in rerounded)


def _gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero where both are NaN or the same infinity, and infinite where only one is."""
    dtype = torch.float32 if a.dtype in (torch.float32, torch.float16, torch.bfloat16) else torch.float64
    gap = (a.to(dtype) - b.to(dtype)).abs_().nan_to_num_(torch.inf, torch.inf)
    return gap.masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)


def _allowance(want: torch.Tensor, rerounded: Sequence[torch.Tensor]) -> torch.Tensor:
    relative, of_typical = _TOLERANCES[want.dtype]
    size = want.abs().to(torch.promote_types(want.dtype, torch.float32)).nan_to_num_(0, 0)
    # Masks hold huge numbers, which must not widen the tolerance of the rest.
    ordinary = size.masked_fill(size > min(1e8, torch.finfo(want.dtype).max / 2), 0)
    typical = float(ordinary.mean()) or (1e-2 if not size.any() else 0)
    spread = max((float(_gap(other, want).nan_to_num_(0, 0).max()) for other in rerounded), default=0)
    return size.mul_(relative).add_(of_typical * typical + _ROUNDING_MARGIN * spread)


def largest_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float(_gap(got, want).max()) if want.numel() and got.shape == want.shape else 0.0


def _type(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
