"""The algebra of sizes.

A `Dim` is an int or an `Expr`, and takes `+ - * // %` with Python's meaning. A condition is a Dim
that is 0 or 1, so it is proven exactly when it equals 1, `*` is "and", and `1 - c` is "not".
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torchferry.graph.bounds import interval, nonnegative
from torchferry.graph.polynomial import (
    Atom,
    Call,
    Dim,
    Expr,
    Symbol,
    call,
    constant_of,
    exact_quotient,
    from_terms,
    symbols_of,
    total,
)

__all__ = ["Dim", "Expr", "Symbol", "interval", "nonnegative", "symbols_of", "total"]

Shape: TypeAlias = tuple[Dim, ...]
END = 2**63 - 1  # As a slice bound: past the end of any axis.
_LONGEST_FORMULA = 64


def prod(factors: Iterable[Dim]) -> Dim:
    return math.prod(factors)


def is_static(sizes: Iterable[Dim]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_unwieldy(size: Dim) -> bool:
    """Whether a formula is so long that working with it further would take more than linear time."""
    if isinstance(size, int):
        return False
    return max(len(size.terms), len(size.symbols), *(2 * atom.depth for atom in size.atoms())) > _LONGEST_FORMULA


def floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b)
        return call("floordiv", a, b) if quotient is None else quotient
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floordiv(-a, -b)
    whole = from_terms({m: c // b for m, c in a.terms.items() if not m or c % b == 0})
    rest = a - whole * b
    return whole if isinstance(rest, int) else whole + _divide_rest(rest, b)


def _divide_rest(a: Expr, b: int) -> Dim:
    """Bring `a // b` to one form, so that sizes reached in different ways compare equal."""
    if a.ordered()[0][1] < 0:
        return -floordiv(b - 1 - a, b)
    common = math.gcd(b, *(factor for monomial, factor in a.terms.items() if monomial))
    if common > 1:
        return floordiv(from_terms({m: c // common for m, c in a.terms.items()}), b // common)
    for monomial, factor in a.ordered():
        inner = monomial[0] if factor == 1 and len(monomial) == 1 else None
        if isinstance(inner, Call) and inner.function == "floordiv":
            top, divisor = inner.args
            if isinstance(divisor, int):
                return floordiv(top + (a - inner.expr) * divisor, divisor * b)
    low, high = interval(a)
    return int(low // b) if high - low < b and low // b == high // b else call("floordiv", a, b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b if nonnegative(b) else -(-a // b)


def ge(a: Dim, b: Dim) -> Dim:
    gap = a - b
    if nonnegative(gap):
        return 1
    if isinstance(gap, int) or nonnegative(-gap - 1):
        return 0
    if gap.ordered()[0][1] < 0:
        return 1 - ge(-gap - 1, 0)
    common = math.gcd(*(factor for monomial, factor in gap.terms.items() if monomial))
    gap = gap // common
    if isinstance(product := gap + 1, Expr) and list(product.terms.values()) == [1] and not product.atom:
        factors = [atom.expr for atom in dict.fromkeys(product.atoms())]
        if all(map(nonnegative, factors)):
            return prod(ge(factor, 1) for factor in factors)
    return gap + 1 if interval(gap) == (-1, 0) else call("nonnegative", gap)


def gt(a: Dim, b: Dim) -> Dim:
    return ge(a, b + 1)


def le(a: Dim, b: Dim) -> Dim:
    return ge(b, a)


def lt(a: Dim, b: Dim) -> Dim:
    return ge(b, a + 1)


def eq(a: Dim, b: Dim) -> Dim:
    gap = a - b
    if isinstance(gap, int):
        return int(gap == 0)
    common = math.gcd(*(factor for monomial, factor in gap.terms.items() if monomial))
    if constant_of(gap) % common:
        return 0
    gap = gap // (common if gap.ordered()[0][1] > 0 else -common)
    if nonnegative(gap):
        return le(gap, 0)
    return ge(gap, 0) if nonnegative(-gap) else call("zero", gap)


def ne(a: Dim, b: Dim) -> Dim:
    return 1 - eq(a, b)


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return if_false + condition * (if_true - if_false)


def _ordered(*operands: Dim) -> list[Dim]:
    def key(dim: Dim) -> list[tuple[list[int], int]]:
        terms = dim.ordered() if isinstance(dim, Expr) else [((), dim)]
        return [([atom.serial for atom in monomial], factor) for monomial, factor in terms]

    return sorted(set(operands), key=key)


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", -1, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", 1, b, a)


def _extreme(function: str, sign: int, a: Dim, b: Dim) -> Dim:
    for winner, loser in ((a, b), (b, a)):
        if nonnegative(sign * (winner - loser)):
            return winner
    # max(max(p, q) + r, c) is max(p + r, c) where q + r <= c. So repeated crops do not nest.
    for nested, other in ((a, b), (b, a)):
        offset = constant_of(nested)
        inner = rest.atom if isinstance(rest := nested - offset, Expr) else None
        if isinstance(inner, Call) and inner.function == function:
            for p, q in (inner.args, inner.args[::-1]):
                if nonnegative(sign * (other - q - offset)):
                    return _extreme(function, sign, p + offset, other)
    return call(function, *_ordered(a, b))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size of two axes broadcast together, given that they can be."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if isinstance(a, int):
        return a
    first = _broadcast_parts(a)
    second = [y for y in _broadcast_parts(b) if not any(_leads(x, y) for x in first)]
    parts = [x for x in first if not any(_leads(y, x) for y in second)] + second
    return parts[0] if len(parts) == 1 else call("broadcast", *_ordered(*parts))


def _broadcast_parts(dim: Expr) -> tuple[Any, ...]:
    atom = dim.atom
    return atom.args if isinstance(atom, Call) and atom.function == "broadcast" else (dim,)


def _leads(a: Expr, b: Expr) -> bool:
    """Whether `b` is 1 whenever `a` is, which makes `a` their broadcast size."""
    if a == b or nonnegative(a - 2):
        return True
    solved = solve(a - 1) if a.symbols <= b.symbols else None
    return solved is not None and substitute(b, solved) == 1


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return tuple(functools.reduce(broadcast, sizes) for sizes in zip(*padded, strict=True))


def linear(dim: Dim) -> tuple[Symbol, int, int] | None:
    """Return (symbol, scale, offset) if `dim` is scale * symbol + offset."""
    if isinstance(dim, Expr) and len(dim.symbols) == 1:
        (symbol,) = dim.symbols
        scale, offset = dim.split(symbol)
        if isinstance(scale, int) and isinstance(offset, int):
            return symbol, scale, offset
    return None


def solve(dim: Dim) -> dict[Symbol, int] | None:
    """The only assignment that makes `dim` zero, where that is plain to see."""
    if (form := linear(dim)) and form[2] % form[1] == 0:
        return {form[0]: -form[2] // form[1]}
    return None


def clamp_index(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A slice bound as Python reads it: negative counts from the end, then it is clamped."""
    if isinstance(index, int) and abs(index) >= END // 2:
        return high if index > 0 else low
    forward, backward = minimum(index, high), maximum(index + size, low)
    return select(ge(index, 0), forward, backward)


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "nonnegative": lambda a: ge(a, 0),
    "zero": lambda a: eq(a, 0),
    "broadcast": lambda *sizes: functools.reduce(broadcast, sizes),
}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replace symbols and simplify. With a value for every symbol, the result is an int."""
    done: dict[Atom, Dim] = {}

    def of_atom(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.expr)
        if atom not in done:
            assert isinstance(atom, Call)
            done[atom] = _FUNCTIONS[atom.function](*map(of_dim, atom.args))
        return done[atom]

    def of_dim(part: Dim) -> Dim:
        return part if isinstance(part, int) else part.map(of_atom)

    return of_dim(dim)


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "nonnegative": lambda a: int(a >= 0),
    "zero": lambda a: int(a == 0),
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def value_at(dim: Dim, values: Mapping[Symbol, int]) -> int | None:
    """None if a symbol has no value, or a divisor is zero. Many times as fast as `substitute`."""
    done: dict[Atom, int] = {}

    def of_atom(atom: Any) -> int:
        if atom not in done:
            done[atom] = (
                values[atom] if isinstance(atom, Symbol) else _ON_INTEGERS[atom.function](*map(of_dim, atom.args))
            )
        return done[atom]

    def of_dim(part: Dim) -> int:
        return part if isinstance(part, int) else sum(c * math.prod(map(of_atom, m)) for m, c in part.terms.items())

    try:
        return of_dim(dim)
    except (KeyError, ZeroDivisionError):
        return None


def narrow(condition: Dim) -> None:
    """Shrink the ranges of a condition's symbols, given that the condition holds."""
    if isinstance(condition, int):
        return
    atom, *others = condition.atoms()
    if others and list(condition.terms.values()) == [1]:
        for factor in (atom, *others):
            narrow(factor.expr)
    if len(condition.symbols) != 1:
        return
    (symbol,) = condition.symbols
    test = atom.function if isinstance(atom, Call) and not others else ""
    form = linear(atom.args[0]) if isinstance(atom, Call) else None
    if form and test == "nonnegative":
        threshold = -(form[2] // form[1])
        if condition == atom.expr:
            symbol.low = max(symbol.low, threshold)
        else:
            symbol.high = min(symbol.high, threshold - 1)
    elif form and test == "zero" and condition == atom.expr:
        symbol.low = symbol.high = -form[2] // form[1]
    elif math.isfinite(symbol.low):
        for _ in range(4096):
            if symbol.low >= symbol.high or value_at(condition, {symbol: int(symbol.low)}) != 0:
                break
            symbol.low += 1
