"""Search for sizes at which a condition holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

from torchferry.graph.dims import Dim, Expr, Symbol, value_at

Sizes = dict[Symbol, int]


def witnesses(condition: Expr, example: Sizes, allowed: Callable[[Sizes], bool]) -> Iterator[Sizes]:
    """Variations of the example that meet the condition: near ones first, then far ones."""

    def fits(change: Sizes) -> bool:
        in_range = all(symbol.low <= size <= symbol.high for symbol, size in change.items())
        return in_range and value_at(condition, example | change) == 1 and allowed(example | change)

    symbols = sorted(condition.symbols & example.keys(), key=lambda symbol: symbol.serial)
    marks = {sign * constant + step for constant in _constants(condition) for sign in (1, -1) for step in (0, 1, -1)}
    found = False
    for symbol in symbols:
        n = example[symbol]
        candidates = {*range(n - 64, n + 65), *range(1, 9), *marks, *(n * 2**k for k in range(1, 12))} - {0}
        hits = [size for size in sorted(candidates, key=lambda size: (abs(size - n), size)) if fits({symbol: size})]
        chosen = [
            *hits[:1],
            *[size for size in hits if size == 2 * n],
            *hits[1:3],
            *[size for size in hits if size <= 4 * n][-1:],
        ]
        # An empty axis is a last resort: some of ONNX Runtime's kernels do not survive one.
        for size in dict.fromkeys(chosen or [0] * fits({symbol: 0})):
            found = True
            yield example | {symbol: size}
    if not found:
        choices = ([1, 2, example[s] + 1, 2 * example[s], 8 * example[s], 0] for s in symbols)
        changes = (
            dict(zip(symbols, sizes, strict=True)) for sizes in itertools.islice(itertools.product(*choices), 1296)
        )
        yield from (example | change for change in itertools.islice(filter(fits, changes), 3))


def _constants(size: Dim) -> Iterator[int]:
    if isinstance(size, int):
        yield size
        return
    for monomial, factor in size.terms.items():
        yield from (factor, math.isqrt(abs(factor)), math.isqrt(abs(factor)) + 1)
        for atom in monomial:
            for argument in getattr(atom, "args", ()):
                yield from _constants(argument)
