"""What stands behind torch.SymInt, SymFloat and SymBool during capture."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from torchferry import torch_private
from torchferry.capture import sites
from torchferry.capture.conditions import CaptureBuilder, Place
from torchferry.graph import Dim, DType, Value, dims
from torchferry.graph.ranges import size_range

_MOST_DIGITS = 11  # Up to here, a power of ten times half of a float is exact.


class Number:
    """PyTorch calls these methods by name, from Python and from C++."""

    shape_env = expr = constant = None
    g: CaptureBuilder
    hint: Any

    def is_int(self) -> bool:
        return type(self) is Integer

    def is_bool(self) -> bool:
        return type(self) is Truth

    def is_float(self) -> bool:
        return type(self) is Real

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_constant(self) -> bool:
        return False

    def str(self) -> Any:
        """For the messages of PyTorch's C++."""
        return repr(self.hint)

    def wrapped(self) -> Any:
        kind: Any = torch.SymInt if self.is_int() else torch.SymBool if self.is_bool() else torch.SymFloat
        return kind(self)

    def clone(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def wrap_int(self, number: int) -> Integer:
        return Integer(self.g, number)

    def wrap_bool(self, truth: bool) -> Truth:
        return Truth(self.g, int(truth))

    def wrap_float(self, number: float) -> Real:
        ratio = Fraction(number) if math.isfinite(number) else None
        exact = (
            (ratio.numerator, ratio.denominator)
            if ratio is not None and ratio.denominator <= 2**16 and abs(ratio) < 2**24
            else None
        )
        result = Real(self.g, self.g.tensor(number, DType.float64), number, exact)
        result.nonnegative = number >= 0
        return result


def _integer(function: Any) -> Callable[..., Any]:
    return lambda self, *others: Integer(self.g, function(self.size, *(other.size for other in others)))


def _truth(function: Any) -> Callable[..., Any]:
    return lambda self, *others: Truth(self.g, function(self.size, *(other.size for other in others)))


class Integer(Number):
    def __init__(self, g: CaptureBuilder, size: Dim) -> None:
        self.g, self.size = g, size

    @property
    def hint(self) -> Any:
        return self.g.example_of(self.size)

    def is_constant(self) -> bool:
        return isinstance(self.size, int) or not self.g.top or self.g.rehearsing

    def maybe_as_int(self) -> int | None:
        return self.hint if isinstance(self.size, int) or not self.g.top else None

    def guard_int(self, file: Any = "", line: int = 0) -> int:
        value = self.g.by_cases(self.size)
        if value is None and file:
            self.g.deferred.append((self, self.g.place()))
            return self.hint
        return self.g.freeze(self.size) if value is None else value

    int_ = guard_int

    def freeze(self, place: Place) -> None:
        self.g.freeze(self.size, place=place)

    def _graph_repr(self) -> Any:
        return repr(type(self.hint)(self.g.written(self.size)))

    add, sub, mul, neg, pos = map(_integer, (operator.add, operator.sub, operator.mul, operator.neg, lambda a: a))
    mod, floordiv, int_floordiv = map(_integer, (operator.mod, dims.floordiv, dims.floordiv))
    sym_min, sym_max, abs = map(_integer, (dims.minimum, dims.maximum, lambda a: dims.maximum(a, -a)))
    floor = ceil = trunc = pos
    eq, ne, lt, le, gt, ge = map(_truth, (dims.eq, dims.ne, dims.lt, dims.le, dims.gt, dims.ge))

    def sym_sum(self, terms: list[Integer]) -> Integer:
        return Integer(self.g, sum(term.size for term in terms))

    def pow_by_natural(self, exponent: Integer) -> Number:
        if isinstance(exponent.size, int):
            return Integer(self.g, dims.prod([self.size] * exponent.size))
        return self.sym_float().float_pow(exponent.sym_float()).round()

    def lshift(self, bits: Integer) -> Integer:
        return Integer(self.g, self.size * 2 ** bits.guard_int())

    def rshift(self, bits: Integer) -> Integer:
        return Integer(self.g, self.size // 2 ** bits.guard_int())

    def bitwise_and(self, mask: Integer) -> Integer:
        bits = mask.guard_int()
        return Integer(
            self.g, self.size % (bits + 1) if bits >= 0 and bits & (bits + 1) == 0 else self.guard_int() & bits
        )

    def bitwise_or(self, other: Integer) -> Integer:
        return Integer(self.g, self.guard_int() | other.guard_int())

    def bitwise_xor(self, other: Integer) -> Integer:
        return Integer(self.g, self.guard_int() ^ other.guard_int())

    def sym_float(self) -> Real:
        return Real(self.g, self.g.tensor(self.size, DType.float64), float(self.hint), (self.size, 1))

    def int_truediv(self, other: Integer) -> Real:
        quotient = self.sym_float().float_truediv(other.sym_float())
        return Real(self.g, quotient.value, quotient.hint, (self.size, other.size))

    truediv = int_truediv


class Truth(Integer):
    """A bool, as a size that is 0 or 1."""

    @property
    def hint(self) -> Any:
        return bool(self.g.example_of(self.size))

    def guard_bool(self, file: Any = "", line: int = 0) -> bool:
        if file and self.g.autograd and torch.is_grad_enabled():
            return self.g.decide(self.size, "autograd asks it")
        return self.g.test(self.size)

    bool_ = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool

    def statically_known_true(self, *where: object) -> bool:
        return self.size == 1

    def expect_true(self, *where: object) -> bool:
        """PyTorch raises an error unless this holds."""
        if self.hint:
            self.g.require(self.size)
        return bool(self.hint) or (self.g.example.speculative and not self.is_constant())

    sym_and, sym_or, sym_not = map(_truth, (operator.mul, lambda a, b: a + b - a * b, lambda a: 1 - a))
    and_, or_, xor = sym_and, sym_or, Integer.ne
    sym_xor = xor

    def sym_ite(self, if_true: Integer, if_false: Integer) -> Integer:
        return type(if_true)(self.g, dims.select(self.size, if_true.size, if_false.size))


def _real(function: Callable[..., Any], op: str = "") -> Callable[..., Any]:
    def apply(*operands: Real) -> Real:
        g, values = operands[0].g, [x.value for x in operands]
        result = Real(g, g.emit(op, *values) if op else function(*values), function(*(x.hint for x in operands)))
        keeps_sign = function in (operator.add, operator.mul, operator.truediv, operator.pow, math.pow, min, max)
        result.nonnegative = op in ("Sqrt", "Exp", "Abs") or (keeps_sign and all(x.nonnegative for x in operands))
        result.nonnegative |= op == "Log" and operands[0].is_whole
        return result

    return apply


def _comparison(function: Callable[..., Any], op: str, negated: bool = False) -> Callable[..., Any]:
    def apply(a: Real, b: Real) -> Truth:
        if a.ratio and b.ratio and all(isinstance(x, int) and 0 < x <= 2**16 for x in (a.ratio[1], b.ratio[1])):
            left, right = Integer(a.g, a.ratio[0] * b.ratio[1]), Integer(a.g, b.ratio[0] * a.ratio[1])
            return getattr(left, function.__name__)(right)
        value = a.g.emit(op, a.value, b.value)
        return Truth(a.g, read_size(a.g, ~value if negated else value, function(a.hint, b.hint)))

    return apply


class Real(Number):
    """A float, as a float64 Value. `ratio` gives it as a fraction of sizes, where that rounds the same."""

    def __init__(self, g: CaptureBuilder, value: Value, hint: float, ratio: tuple[Dim, Dim] | None = None) -> None:
        self.g, self.value, self.hint, self.ratio = g, value, hint, ratio
        self.nonnegative = ratio is not None and all(map(dims.nonnegative, ratio))

    @staticmethod
    def apply(function: Callable[..., float], op: str, *operands: Real) -> Real:
        return _real(function, op)(*operands)

    def logarithm(self, base: int, example: float) -> Real:
        """Exact at powers of the base, as Python's is."""
        g = self.g
        quotient = g.Log(self.value) / math.log(base)
        whole = g.Round(quotient)
        result = Real(g, g.Where(g.Equal(g.Pow(base, whole), self.value), whole, quotient), example)
        result.nonnegative = self.is_whole
        return result

    @property
    def is_whole(self) -> bool:
        return self.ratio is not None and self.ratio[1] == 1

    def guard_float(self, file: Any = "", line: int = 0) -> float:
        if file and self.g.top:
            self.g.deferred.append((self, self.g.place()))
        elif self.g.top:
            self.freeze(self.g.place())
        return self.hint

    def freeze(self, place: Place) -> None:
        for size in self.ratio or ():
            self.g.freeze(size, place=place)
        if not self.ratio and not self.value.static:
            cause = f"A float that changes with the input would be frozen at {self.hint:g} here."
            self.g.depend(None, cause, "Keep it a tensor.", place=place)

    def bool_(self) -> bool:
        return bool(self.ne(self.wrap_float(0.0)).bool_())

    def _graph_repr(self) -> Any:
        if self.g.top and not sites.only_reports(self.g.top):
            self.freeze(self.g.place())
        return repr(self.hint)

    def _is_dyadic(self) -> bool:
        """Whether float arithmetic on it is free of rounding, for sizes that fit in memory."""
        return self.ratio is not None and self.ratio[1] in [2**n for n in range(17)]

    def _exactly(self, result: Real, other: Real, combine: Callable[..., tuple[Dim, Dim]]) -> Real:
        if self.ratio and other.ratio and self._is_dyadic() and other._is_dyadic():
            result.ratio = combine(*self.ratio, *other.ratio)
        return result

    def add(self, other: Real) -> Real:
        return self._exactly(_real(operator.add)(self, other), other, lambda a, b, c, d: (a * d + c * b, b * d))

    def sub(self, other: Real) -> Real:
        return self._exactly(_real(operator.sub)(self, other), other, lambda a, b, c, d: (a * d - c * b, b * d))

    def mul(self, other: Real) -> Real:
        return self._exactly(_real(operator.mul)(self, other), other, lambda a, b, c, d: (a * c, b * d))

    def float_truediv(self, other: Real) -> Real:
        return self._exactly(_real(operator.truediv)(self, other), other, lambda a, b, c, d: (a * d, b * c))

    truediv = float_truediv
    neg, pos, abs = _real(operator.neg), _real(lambda a: a), _real(operator.abs, "Abs")
    sym_float = pos
    float_pow = pow = _real(operator.pow, "Pow")
    sym_min, sym_max, sym_sqrt = _real(min, "Min"), _real(max, "Max"), _real(math.sqrt, "Sqrt")
    eq, ne = _comparison(operator.eq, "Equal"), _comparison(operator.ne, "Equal", negated=True)
    lt, le = _comparison(operator.lt, "Less"), _comparison(operator.le, "LessOrEqual")
    gt, ge = _comparison(operator.gt, "Greater"), _comparison(operator.ge, "GreaterOrEqual")

    def mod(self, other: Real) -> Real:
        rest = self.g.Mod(self.value, other.value, fmod=1)
        value = self.g.Where(rest * self.g.Sign(other.value) < 0, rest + other.value, rest)
        return Real(self.g, value, self.hint % other.hint)

    def _whole(self, value: Value, example: int) -> Integer:
        low = 0 if self.nonnegative else -math.inf
        return Integer(self.g, read_size(self.g, value.to(DType.int64), example, low))

    def floor(self) -> Integer:
        return (
            Integer(self.g, dims.floordiv(*self.ratio))
            if self.ratio
            else self._whole(self.g.Floor(self.value), math.floor(self.hint))
        )

    def ceil(self) -> Integer:
        return (
            Integer(self.g, dims.ceildiv(*self.ratio))
            if self.ratio
            else self._whole(self.g.Ceil(self.value), math.ceil(self.hint))
        )

    def trunc(self) -> Integer:
        if self.ratio and (self.ratio[1] == 1 or all(map(dims.nonnegative, self.ratio))):
            return self.floor()
        return self._whole(self.value, math.trunc(self.hint))

    def round(self, digits: int | None = None) -> Number:
        g, x = self.g, self.value
        if digits is None:
            return self._whole(g.Round(x), round(self.hint))
        if not 0 <= digits <= _MOST_DIGITS:
            return self.wrap_float(round(self.guard_float(), digits))
        # Python rounds the exact product. Its two halves give what the float product lost, which settles a tie.
        scale, spread = 10.0**digits, x * (2.0**27 + 1)
        high, scaled = spread - (spread - x), x * scale
        lost = (high * scale - scaled) + (x - high) * scale
        is_tie = g.Equal(scaled - g.Floor(scaled), 0.5)
        whole = g.Round(g.Where(is_tie, scaled + g.Sign(lost) / 2, scaled))
        return Real(g, g.Where(g.Abs(scaled) < 2.0**53, whole / scale, x), round(self.hint, digits))

    def is_integer(self) -> Truth:
        return self.eq(self.floor().sym_float())


def read_size(g: CaptureBuilder, value: Value, example: int, low: float = -math.inf) -> Dim:
    lowest, highest = size_range(value)
    size = g.as_size(value, max(low, lowest), highest)
    if isinstance(size, dims.Expr) and isinstance(size.atom, dims.Symbol):
        g.example.sizes.setdefault(size.atom, int(example) or g.example.lowest)
    return size


def symbolic_size(g: CaptureBuilder, size: Dim) -> Any:
    return size if isinstance(size, int) else Integer(g, size).wrapped()


def symbolic_number(g: CaptureBuilder, value: Value, example: Any) -> Any:
    """What Python gets for a tensor's one element."""
    if value.static:
        return example
    if isinstance(example, float):
        return Real(g, value.reshape().to(DType.float64), example).wrapped()
    size = read_size(g, value, example)
    return Truth(g, size).wrapped() if isinstance(example, bool) else symbolic_size(g, size)


SYMBOLIC: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)


def graph_form(number: Any) -> Any:
    """A symbolic number as translations see it: a Dim, or a float64 Value."""
    node = number.node
    if not node.g.top:
        return node.hint
    return node.value if isinstance(node, Real) else node.size


def is_symbolic(x: Any) -> bool:
    """Whether it is a symbolic number, or a tuple or list that holds one."""
    return isinstance(x, SYMBOLIC) or (type(x) in (tuple, list, torch.Size) and any(map(is_symbolic, x)))


def size_of(number: Any) -> Dim:
    return graph_form(number) if isinstance(number, SYMBOLIC) else int(number)


def tensor_from(data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`torch.tensor`, for nested lists that hold symbolic numbers or tensors of one element."""
    numbers = torch_private.tree_map(lambda x: x.item() if isinstance(x, torch.Tensor) else x, _listed(data))
    if dtype is None:
        flat, _ = torch_private.tree_flatten(_listed(data))
        kinds = (
            x.dtype
            if isinstance(x, torch.Tensor)
            else torch.tensor(x.node.hint if isinstance(x, SYMBOLIC) else x).dtype
            for x in flat
        )
        dtype = functools.reduce(torch.promote_types, kinds)

    def build(part: Any) -> torch.Tensor:
        return torch.stack(list(map(build, part))) if isinstance(part, list) else torch.scalar_tensor(part, dtype=dtype)

    return build(numbers)


def _listed(data: Any) -> Any:
    return list(map(_listed, data)) if isinstance(data, tuple | list) else data


def concrete(number: Any) -> Any:
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
    return kind(number)
