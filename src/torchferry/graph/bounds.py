"""Proofs of inequalities between symbolic sizes. A failed proof means unknown, never false."""

from __future__ import annotations

import math

from torchferry.graph.polynomial import Atom, Call, Dim, Expr, Symbol, memo_of

Interval = tuple[float, float]
_PROOF_DEPTH = 6


def interval(dim: Dim) -> Interval:
    """Bounds that hold for every value of the symbols."""
    if isinstance(dim, int):
        return dim, dim
    low: float = 0
    high: float = 0
    for monomial, factor in dim.terms.items():
        term: Interval = (factor, factor)
        for atom in monomial:
            corners = [a * b if a and b else 0 for b in _atom_interval(atom) for a in term]
            term = (min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_interval(atom: Atom) -> Interval:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    assert isinstance(atom, Call)
    if atom.is_condition:
        return 0, 1
    # Nested calls share their parts, so without this the time would double with each level.
    memo, key = memo_of(atom.expr), (atom, *((s.low, s.high) for s in atom.symbols))
    if key not in memo:
        memo[key] = _call_interval(atom)
    return memo[key]


def _call_interval(atom: Call) -> Interval:
    lows, highs = zip(*map(interval, atom.args), strict=True)
    if atom.function == "floordiv":
        if isinstance(divisor := atom.args[1], int):
            low, high = (x if math.isinf(x) else x // divisor for x in (lows[0], highs[0]))
            return low, high
        return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)
    if atom.function == "broadcast":
        return (max(lows) if min(lows) > 0 else 0), max(highs)
    choose = min if atom.function == "min" else max
    return choose(lows), choose(highs)


def nonnegative(dim: Dim, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `dim >= 0` can be shown for every value of the symbols."""
    if isinstance(dim, int):
        return dim >= 0
    # Ranges only narrow, so a proof stays valid, and a failure is tried again after narrowing.
    memo, key = memo_of(dim), (dim, depth, *((s.low, s.high) for s in dim.symbols))
    if key not in memo:
        low, high = interval(dim)
        memo[key] = low >= 0 or (high >= 0 and depth > 0 and _by_cases(dim, depth - 1))
    return bool(memo[key])


def _by_cases(dim: Expr, depth: int) -> bool:
    """Remove the newest function call, by what it lies between."""
    calls = [atom for atom in dim.atoms() if isinstance(atom, Call)]
    newest = max(dim.atoms(), key=lambda atom: atom.serial)
    if isinstance(newest, Symbol) and newest.below is not None:
        factor, rest = dim.split(newest)
        if isinstance(factor, int) and factor < 0:
            return nonnegative(factor * (newest.below - 1) + rest, depth)
    if not calls:
        return _by_shifting(dim)
    atom = max(calls, key=lambda c: c.serial)
    factor, rest = dim.split(atom)

    def holds_at(value: Dim) -> bool:
        return nonnegative(dim.map(lambda a: value if a is atom else a.expr), depth)

    if atom.is_condition:
        return holds_at(0) and holds_at(1)
    linear = isinstance(factor, int) or atom not in factor.atoms()
    rising = linear and nonnegative(factor, depth)
    falling = linear and nonnegative(-factor, depth)
    if atom.function == "floordiv":
        top, divisor = atom.args
        if not isinstance(divisor, int):
            # top % divisor lies in [0, divisor); a zero divisor is an error in the model too.
            remainder = top - divisor * atom.expr
            spare = (dim - remainder, dim - (divisor - 1 - remainder))
            return nonnegative(divisor, depth) and any(interval(s)[0] >= 0 for s in spare)
        if not (rising or falling):
            return False
        worst = top - divisor + 1 if rising else top
        return nonnegative(factor * worst + divisor * rest + divisor - 1, depth)
    one_suffices = {"max": rising, "min": falling}.get(atom.function, False)
    return (any if one_suffices else all)(map(holds_at, atom.args))


def _by_shifting(dim: Expr) -> bool:
    """Count each symbol from its lowest value, which shows `a*b - a >= 0` when b >= 1."""
    if any(math.isinf(symbol.low) for symbol in dim.symbols):
        return False
    shifted = dim.map(lambda s: s.expr + int(s.low))  # type: ignore[attr-defined]
    return isinstance(shifted, Expr) and all(factor > 0 for factor in shifted.terms.values())
