"""Inputs at other sizes and values than the example's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from torchferry.graph import Dim, dims
from torchferry.graph.dims import Expr, Symbol
from torchferry.inputs import Axes

Sizes = dict[Symbol, int]
_MOST_GROWTH = 64  # A probe holds at most this many times the example's elements, or 2**22.


def value_at(size: Dim, sizes: Sizes) -> int | None:
    try:
        value = dims.substitute(size, sizes)
    except ZeroDivisionError:
        return None
    return value if isinstance(value, int) else None


def inputs_at(examples: Sequence[torch.Tensor], axes: Axes, sizes: Sizes, scale: float) -> list[torch.Tensor]:
    """Stretch the example, and scale its floats.

    That keeps what models assume of their inputs: valid token ids, sorted keys, padding at the end.
    """
    probes = []
    for tensor, shape in zip(examples, axes.shapes, strict=True):
        target = [value_at(size, sizes) or 0 for size in shape]
        if not tensor.numel():
            tensor = tensor.new_ones(target)
        for axis, (old, new) in enumerate(zip(tensor.shape, target, strict=True)):
            if old != new:
                tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) * old // max(new, 1))
        probes.append(tensor * scale if is_continuous(tensor) else tensor)
    return probes


def is_continuous(tensor: torch.Tensor) -> bool:
    """False for integers, and for floats that only hold them, such as a mask."""
    return tensor.is_complex() or (tensor.is_floating_point() and not torch.equal(tensor, tensor.round()))


def _allowed(sizes: Sizes, axes: Axes) -> bool:
    def elements(sizes: Sizes) -> int:
        return sum(value_at(dims.prod(shape), sizes) or 0 for shape in axes.shapes)

    in_range = all(symbol.low <= size <= symbol.high for symbol, size in sizes.items())
    valid = in_range and all((value_at(size, sizes) or 0) >= 0 for shape in axes.shapes for size in shape)
    return valid and elements(sizes) <= max(_MOST_GROWTH * elements(axes.example), 2**22)


def _clamped(sizes: Sizes) -> Sizes:
    return {symbol: int(min(max(size, symbol.low, 1), symbol.high)) for symbol, size in sizes.items()}


def size_trials(axes: Axes) -> Iterator[tuple[set[Symbol], list[Sizes]]]:
    """Groups of sizes to try until the model accepts one, each with the axes that it is meant to vary.

    Axes can be tied to each other, or be multiples of a stride, so the first choice may not run.
    """
    example = axes.example
    larger = [{s: n + 1 + i % 3 for i, (s, n) in enumerate(example.items())}, {s: 2 * n for s, n in example.items()}]
    smaller = [dict.fromkeys(example, 1), {s: n // 2 for s, n in example.items()}]
    for group in (larger, smaller):
        yield set(), [sizes for sizes in map(_clamped, group) if sizes != example and _allowed(sizes, axes)]
    for symbol, n in example.items():
        alone = (_clamped(example | {symbol: size}) for size in (n + 1, 2 * n, n - 1, n // 2))
        yield {symbol}, [sizes for sizes in alone if sizes != example and _allowed(sizes, axes)]


def witnesses(condition: Expr, axes: Axes) -> Iterator[Sizes]:
    """Sizes at which a condition is not as it is for the example: near ones first, and then far ones."""
    example = axes.example
    seen = value_at(condition, example)

    def differs(change: Sizes) -> bool:
        return value_at(condition, example | change) not in (seen, None) and _allowed(example | change, axes)

    symbols = sorted(condition.symbols, key=lambda symbol: symbol.serial)
    found = False
    for symbol in symbols:
        n = example[symbol]
        marks = [abs(c) + d for c in _constants(condition) for d in (0, 1, -1)]
        candidates = {*range(max(n - 64, 1), n + 65), *range(1, 9), *marks, *(n * 2**k for k in range(1, 12))}
        hits = [size for size in sorted(candidates - {0}, key=lambda size: abs(size - n)) if differs({symbol: size})]
        chosen = [
            *hits[:3],
            *[size for size in hits if size == 2 * n],
            *[size for size in hits[3:] if size <= 4 * n][-1:],
        ]
        # Only as a last resort an empty axis, which some of ONNX Runtime's kernels do not survive.
        for size in dict.fromkeys(chosen or [0] * differs({symbol: 0})):
            found = True
            yield example | {symbol: size}
    if not found:
        choices = ([1, 2, example[s] + 1, 2 * example[s], 8 * example[s]] for s in symbols)
        changes = (
            dict(zip(symbols, sizes, strict=True)) for sizes in itertools.islice(itertools.product(*choices), 625)
        )
        yield from (example | change for change in itertools.islice(filter(differs, changes), 3))


def _constants(size: Dim) -> Iterator[int]:
    if isinstance(size, int):
        yield size
        return
    for monomial, factor in size.terms.items():
        yield from (factor, math.isqrt(abs(factor)))
        for atom in monomial:
            for argument in getattr(atom, "args", ()):
                yield from _constants(argument)
