"""Inputs at other sizes and values than the example's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

import torch

from torchferry.capture.tensor import stretched
from torchferry.graph import Dim, dims
from torchferry.graph.dims import Expr, Symbol, value_at
from torchferry.graph.witnesses import Sizes, witnesses
from torchferry.inputs import Axes

_MOST_GROWTH = 64  # A probe holds at most this many times the example's elements, or 2**22.


def inputs_at(examples: Sequence[torch.Tensor], axes: Axes, sizes: Sizes, scale: float) -> list[torch.Tensor]:
    """Stretch the example, and scale its floats.

    That keeps what models assume of their inputs: valid token ids, sorted keys, padding at the end.
    """
    probes = []
    for tensor, shape in zip(examples, axes.shapes, strict=True):
        tensor = stretched(tensor, [value_at(size, sizes) or 0 for size in shape])
        probes.append(tensor * scale if is_continuous(tensor) else tensor)
    return probes


def without_repeats(inputs: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Shake the floats that were stretched, or return None if there are none."""
    grown = [
        is_continuous(x) and any(map(operator.gt, x.shape, e.shape)) for x, e in zip(inputs, examples, strict=True)
    ]
    generator = torch.Generator().manual_seed(0)
    shaken = (
        x * (1 + torch.randn(x.shape, generator=generator, device="cpu") / 4).to(x) if grew else x
        for x, grew in zip(inputs, grown, strict=True)
    )
    return list(shaken) if any(grown) else None


def other_values(examples: Sequence[torch.Tensor]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """Inputs of the example's shapes that are likely to send a branch the other way."""
    for label, scale, shift in [
        ("negated", -1, 0),
        ("much larger", 37, 0),
        ("much smaller", 1 / 37, 0),
        ("higher", 1, 3),
        ("lower", 1, -3),
    ]:
        if any(x.is_floating_point() for x in examples):
            yield f"{label} values", [x * scale + shift if x.is_floating_point() else x for x in examples]
    for label, change in [("zero", torch.zeros_like), ("raised", lambda x: ~x if x.dtype is torch.bool else x + 1)]:
        if not all(x.is_floating_point() for x in examples):
            yield f"{label} integers", [x if x.is_floating_point() else change(x) for x in examples]


def is_continuous(tensor: torch.Tensor) -> bool:
    """False for integers, and for floats that only hold them, such as a mask."""
    return tensor.is_complex() or (tensor.is_floating_point() and not torch.equal(tensor, tensor.round()))


def _allowed(sizes: Sizes, axes: Axes) -> bool:
    def elements(sizes: Sizes) -> int:
        return sum(value_at(dims.prod(shape), sizes) or 0 for shape in axes.shapes)

    in_range = all(symbol.low <= size <= symbol.high for symbol, size in sizes.items())
    valid = in_range and all((value_at(size, sizes) or 0) >= 0 for shape in axes.shapes for size in shape)
    return valid and elements(sizes) <= max(_MOST_GROWTH * elements(axes.example), 2**22)


def sizes_to_try(axes: Axes, symbols: Sequence[Symbol], *, larger: bool) -> Iterator[Sizes]:
    """Axes can be tied to each other, or be multiples of a stride, so the first choice for these may not run."""
    example = axes.example
    changes: list[Callable[[int, int], int]] = (
        [lambda n, place: n + 1 + place % 3, lambda n, _: 2 * n]
        if larger
        else [lambda n, _: 1, lambda n, _: n // 2, lambda n, _: n - 1]
    )
    for change in changes:
        changed = {s: int(min(max(change(example[s], place), s.low, 1), s.high)) for place, s in enumerate(symbols)}
        if (sizes := example | changed) != example and _allowed(sizes, axes):
            yield sizes


def other_sides(condition: Dim, axes: Axes, *, empty: bool = False) -> Iterator[Sizes]:
    """Input sizes at which a condition is not as it is for the example. With `empty`, those that have one axis at 0."""
    opposite = 1 - condition if value_at(condition, axes.example) else condition
    if isinstance(opposite, Expr) and empty:
        emptied = (axes.example | {symbol: 0} for symbol in axes.example if symbol in opposite.symbols)
        yield from (sizes for sizes in emptied if value_at(opposite, sizes) and _allowed(sizes, axes))
    elif isinstance(opposite, Expr):
        yield from witnesses(opposite, axes.example, lambda sizes: _allowed(sizes, axes))
