"""When two results count as the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import torch

Results: TypeAlias = Mapping[str, torch.Tensor]  # By what a message calls each, such as "output 'y'".

# Relative to each element, and to the output's typical magnitude.
_TOLERANCES = {
    torch.float64: (1e-6, 1e-7),
    torch.float32: (1e-3, 2e-4),
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (4e-2, 4e-2),
}
_ROUNDING_MARGIN = 4
_GROSS = 0.01  # The share of a result that rounding may be blamed for without further proof.
_PIECE = 2**17  # Elements compared at a time, so that no copy of a large result is made.


def first_difference(got: Results, want: Results, reruns: Iterator[Results] | None = None) -> tuple[str, str] | None:
    """The first result that differs, and how. `reruns` are as in `difference`, and are taken only as needed."""
    taken: list[Results] = []
    for label in want:
        while found := difference(got[label], want[label], [other[label] for other in taken if label in other]):
            if reruns is None or (other := next(reruns, None)) is None:
                return label, found
            taken.append(other)
    return None


def difference(got: torch.Tensor, want: torch.Tensor, reruns: Sequence[torch.Tensor] = ()) -> str | None:
    """Describe how `got` differs from `want`, or return None.

    `reruns` holds the model's own results under other rounding. What differs among those is excused.
    """
    if got.dtype == want.dtype and any(other.shape != want.shape for other in reruns):
        return None
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {_type(got)}, but the model gives {_type(want)}"
    if want.dtype in _TOLERANCES and largest_error(got, want) <= _floor(want):
        return None
    wrong = outside_tolerance(got, want)
    if not wrong.any() or (reruns and _is_excused(got, want, wrong, reruns)):
        return None
    place = tuple(int(i) for i in torch.unravel_index(_gap(got, want).masked_fill_(~wrong, -1).argmax(), want.shape))
    where = f"at {list(place)} it is {got[place].item():.6g}, but the model gives {want[place].item():.6g}"
    return f"differs in {int(wrong.sum())} of {want.numel()} elements: {where}"


def outside_tolerance(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """Element by element."""
    if want.dtype not in _TOLERANCES:
        return got != want
    return _gap(got, want) > _size(want).mul_(_TOLERANCES[want.dtype][0]).add_(_floor(want))


def _is_excused(got: torch.Tensor, want: torch.Tensor, wrong: torch.Tensor, reruns: Sequence[torch.Tensor]) -> bool:
    if want.dtype not in _TOLERANCES:
        return bool(torch.stack([other != want for other in reruns]).any(0)[wrong].all())
    gap, moves = _gap(got, want).masked_fill_(~wrong, 0), [_gap(other, want) for other in reruns]
    for move in moves:
        gap.masked_fill_(move.isinf(), 0)
        move.nan_to_num_(0, 0)
    # One tie that goes the other way excuses a whole step, but not a step in every element.
    return all(
        float(measure(gap)) <= _ROUNDING_MARGIN * max(float(measure(move)) for move in moves)
        for measure in (torch.Tensor.max, torch.Tensor.sum)
    )


def is_gross(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Whether so much differs that excusing it would leave the result as good as unchecked."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return True
    wrong = outside_tolerance(got, want)
    if want.dtype not in _TOLERANCES:
        return int(wrong.sum()) > _GROSS * want.numel()
    return float(_gap(got, want)[wrong].sum()) > _GROSS * _typical(want) * want.numel()


def largest_error(got: torch.Tensor, want: torch.Tensor) -> float:
    largest = 0.0
    for a, b in zip(_pieces(got), _pieces(want), strict=True) if got.shape == want.shape else ():
        low, high = (_wide(a) - _wide(b)).aminmax()
        largest = max(largest, max(-float(low), float(high)) if high == high else float(_gap(a, b).max()))
    return largest


def _pieces(x: torch.Tensor) -> Sequence[torch.Tensor]:
    return x.flatten().split(_PIECE) if x.numel() > _PIECE else [x] * (x.numel() > 0)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float32 if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else torch.float64)


def _gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero where both are NaN or the same infinity, and infinite where only one is."""
    gap = (_wide(a) - _wide(b)).abs_().nan_to_num_(torch.inf, torch.inf)
    return gap.masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)


def _size(x: torch.Tensor) -> torch.Tensor:
    return _wide(x).abs().nan_to_num_(0, 0)


def _typical(x: torch.Tensor) -> float:
    """The mean magnitude. Masks hold huge numbers, which must not widen the tolerance of the rest."""
    total, huge = 0.0, min(1e8, torch.finfo(x.dtype).max / 2)
    for size in map(_size, _pieces(x)):
        total += float((size if size.max() <= huge else size.masked_fill_(size > huge, 0)).sum())
    return total / max(x.numel(), 1)


def _floor(want: torch.Tensor) -> float:
    """The error that every element may have."""
    return _TOLERANCES[want.dtype][1] * (_typical(want) or (0 if _size(want).any() else 1e-2))


def _type(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
