"""Integer polynomials over atoms: the normal form of a symbolic size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

_serials = itertools.count()


class Atom:
    """A factor that polynomials treat as opaque. Equal atoms are the same object."""

    symbols: frozenset[Symbol]
    is_condition = False  # Then it is 0 or 1, and so its own square.
    depth = 0  # How deeply calls nest in it.

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.expr = Expr({(self,): 1})


class Symbol(Atom):
    """An unknown integer between `low` and `high`. Only the user's axes have a `name`."""

    def __init__(self, name: str = "", low: float = 0, high: float = math.inf) -> None:
        self.symbols = frozenset([self])
        super().__init__()
        self.name, self.low, self.high = name, low, high
        self.is_condition = (low, high) == (0, 1)
        self.below: Dim | None = None  # For a loop's index, the count that it stays under.
        # Caches of expressions whose newest symbol this is, so that they die with it.
        self.memo: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return self.name or "?"


class Call(Atom):
    """A function that is no polynomial, applied to dimensions. `dims` lists the functions."""

    def __init__(self, function: str, args: tuple[Dim, ...]) -> None:
        self.symbols = symbols_of(*args)
        super().__init__()
        self.function, self.args = function, args
        self.depth = 1 + max(atom.depth for arg in args if isinstance(arg, Expr) for atom in arg.atoms())
        self.is_condition = function in ("nonnegative", "zero")

    def __repr__(self) -> str:
        if self.function == "floordiv":
            parts = (f"({a})" if " " in str(a) or "*" in str(a) else str(a) for a in self.args)
            return f"({'//'.join(parts)})"
        if self.is_condition:
            terms = terms_of(self.args[0])
            left = from_terms({m: c for m, c in terms.items() if m and c > 0})
            right = left - self.args[0]
            if left == 0:
                return f"({right - constant_of(right)} <= {-constant_of(right)})"
            return f"({left} {'==' if self.function == 'zero' else '>='} {right})"
        return f"{self.function}({', '.join(map(str, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expr:
    """A polynomial that is not a constant. `==` compares forms; `dims.eq` compares values."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.symbols: frozenset[Symbol] = frozenset().union(*(a.symbols for m in terms for a in m))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value before run time")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 1:
            return self
        terms: Terms = {}
        for (a, x), (b, y) in itertools.product(self.terms.items(), terms_of(other).items()):
            new = tuple(atom for atom in b if not (atom.is_condition and atom in a))
            monomial = tuple(sorted(a + new, key=_serial)) if a and new else a or new
            terms[monomial] = terms.get(monomial, 0) + x * y
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        from torchferry.graph.dims import floordiv

        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        from torchferry.graph.dims import floordiv

        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial in self.terms for atom in monomial)

    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms in an order that is the same on every run, the constant last."""
        return sorted(self.terms.items(), key=lambda t: (-len(t[0]), [a.serial for a in t[0]]))

    def map(self, replace: Callable[[Atom], Dim]) -> Dim:
        return total(math.prod(map(replace, monomial), start=factor) for monomial, factor in self.terms.items())

    def split(self, atom: Atom) -> tuple[Dim, Dim]:
        """Return (a, b) such that this expression is a * atom + b, and b lacks the atom."""
        with_it = {without(m, atom): c for m, c in self.terms.items() if atom in m}
        rest = {m: c for m, c in self.terms.items() if atom not in m}
        return from_terms(with_it), from_terms(rest)

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.ordered(), key=lambda term: term[1] < 0):
            scale = [abs(factor)] if abs(factor) != 1 or not monomial else []
            text += (" - " if factor < 0 else " + ") + "*".join(map(str, [*scale, *monomial]))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Dim: TypeAlias = int | Expr


def _serial(atom: Atom) -> int:
    return atom.serial


def without(monomial: Monomial, atom: Atom) -> Monomial:
    place = monomial.index(atom)
    return monomial[:place] + monomial[place + 1 :]


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def constant_of(dim: Dim) -> int:
    return terms_of(dim).get((), 0)


def from_terms(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def total(parts: Iterable[Dim]) -> Dim:
    """Like `sum`, in time linear in the parts."""
    terms: Terms = {}
    for part in parts:
        for monomial, factor in terms_of(part).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def symbols_of(*dims: object) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def memo_of(*dims: Dim) -> dict[Any, Any]:
    return max(symbols_of(*dims), key=_serial).memo


def call(function: str, *args: Dim) -> Expr:
    memo, key = memo_of(*args), (function, args)
    if key not in memo:
        memo[key] = Call(function, args)
    return memo[key].expr


def exact_quotient(a: Dim, b: Expr) -> Dim | None:
    """Long division. Returns None unless `b` divides `a` as a polynomial."""
    lead, lead_factor = b.ordered()[0]
    quotient: Dim = 0
    while a != 0:
        if isinstance(a, int):
            return None
        monomial, factor = a.ordered()[0]
        for atom in lead:
            if atom not in monomial:
                return None
            monomial = without(monomial, atom)
        if factor % lead_factor:
            return None
        term = from_terms({monomial: factor // lead_factor})
        quotient, a = quotient + term, a - term * b
    return quotient
