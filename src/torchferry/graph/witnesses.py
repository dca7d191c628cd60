"""Search for sizes at which a condition holds."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator

from torchferry.graph.dims import Dim, Expr, Symbol, value_at
from torchferry.graph.nesting import nested_atoms
from torchferry.graph.polynomial import Call

_FARTHEST = 2**24
Sizes = dict[Symbol, int]


def witnesses(condition: Expr, example: Sizes, allowed: Callable[[Sizes], bool]) -> Iterator[Sizes]:
    """Variations of the example that meet the condition: near ones first, then far ones."""

    def fits(change: Sizes) -> bool:
        in_range = all(symbol.low <= size <= symbol.high for symbol, size in change.items())
        return in_range and value_at(condition, example | change) == 1 and allowed(example | change)

    symbols = sorted(condition.symbols & example.keys(), key=lambda symbol: symbol.serial)
    found = False
    for symbol in symbols:
        n, marks = example[symbol], _turning_points(condition, symbol, example)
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


def _turning_points(size: Expr, symbol: Symbol, example: Sizes) -> Iterator[int]:
    """The values of a symbol around which a comparison inside `size` changes its answer, found by halving."""
    low = int(max(symbol.low, -_FARTHEST))
    comparisons = [atom for atom in nested_atoms(size) if isinstance(atom, Call) and atom.is_condition]
    for gap, bound in itertools.product([atom.args[0] for atom in comparisons if symbol in atom.symbols], (0, 1)):

        def above(value: int, gap: Dim = gap, bound: int = bound) -> bool:
            return (value_at(gap, example | {symbol: value}) or 0) >= bound

        rising = above(_FARTHEST)
        turn = low + bisect.bisect(range(low, _FARTHEST), False, key=lambda v: above(v) == rising)
        yield from (turn - 1, turn) if turn < _FARTHEST else ()
