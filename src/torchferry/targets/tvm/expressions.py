"""TVM expressions, scalar or vector, built from their nodes: TVM's own operators would fold `x * 0.0` to zero."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from tvm import tirx

from torchferry.graph import Dim, DType, dims
from torchferry.graph.polynomial import Atom, Call, terms_of

Expression: TypeAlias = Any


def held_as(dtype: DType) -> str:
    """Kernels hold a bool as a byte, and a bfloat16 as its bits."""
    return {DType.bool: "uint8", DType.bfloat16: "uint16"}.get(dtype, dtype.name)


def type_of(x: Expression) -> tuple[str, int]:
    """The element type, and the number of lanes."""
    element, _, lanes = str(x.ty.dtype).partition("x")
    return element, int(lanes or 1)


def lanes_of(x: Expression) -> int:
    return type_of(x)[1]


def element_of(x: Expression) -> str:
    return type_of(x)[0]


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def number(value: Any, element: str) -> Expression:
    if "float" in element:
        return tirx.FloatImm(element, float(value))
    if value >= 2**63:
        return tirx.Cast(element, tirx.IntImm("int64", int(value) - 2**64))
    return tirx.IntImm(element, int(value))


def literal(value: Any, dtype: DType) -> Expression:
    element = held_as(dtype)
    return number(np.asarray(value).astype(dtype.numpy).view(element).item(), element)


def spread(x: Expression, lanes: int) -> Expression:
    return x if lanes_of(x) == lanes else tirx.Broadcast(x, lanes)


def matched(*operands: Any) -> list[Expression]:
    """The operands with equally many lanes. A Python number takes the type of the last expression."""
    types = {place: type_of(x) for place, x in enumerate(operands) if not isinstance(x, int | float)}
    element, lanes = types[max(types)][0], max(count for _, count in types.values())
    given = [(x, types[place][1]) if place in types else (number(x, element), 1) for place, x in enumerate(operands)]
    return [x if count == lanes else tirx.Broadcast(x, lanes) for x, count in given]


def _matching(node: Callable[..., Expression]) -> Callable[..., Expression]:
    return lambda *operands: node(*matched(*operands))


add, sub, mul, div, rem = map(_matching, (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod))
eq, lt, le, both, either = map(_matching, (tirx.EQ, tirx.LT, tirx.LE, tirx.And, tirx.Or))
bit_and, bit_or, bit_xor = map(_matching, (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor))
left, right, select = map(_matching, (tirx.LShift, tirx.RShift, tirx.Select))


def ne(a: Any, b: Any) -> Expression:
    """True for NaN, unlike TVM's own."""
    return tirx.Not(eq(a, b))


def cast(x: Expression, element: str) -> Expression:
    return x if element_of(x) == element else tirx.Cast(vector_type(element, lanes_of(x)), x)


def reinterpret(x: Expression, element: str) -> Expression:
    return tirx.reinterpret(vector_type(element, lanes_of(x)), x)


def flag(condition: Expression, element: str = "uint8") -> Expression:
    return select(condition, 1, number(0, element))


def intrinsic(name: str, *operands: Any) -> Expression:
    args = matched(*operands)
    return tirx.call_llvm_pure_intrin(str(args[0].ty.dtype), f"llvm.{name}", *args)


def size_expression(size: Dim, of_atom: Callable[[Atom], Expression]) -> Expression:
    terms = []
    for monomial, factor in terms_of(size).items() if isinstance(size, int) else size.ordered():
        factors = [*map(of_atom, monomial), *([number(factor, "int64")] if factor != 1 or not monomial else [])]
        terms.append(functools.reduce(mul, factors))
    return functools.reduce(add, terms) if terms else number(0, "int64")


def call_expression(atom: Call, args: list[Expression]) -> Expression:
    match atom.function:
        case "floordiv":  # Sizes are worked out ahead of the tests that guard them, so none may trap.
            (a, b), divisor = args, atom.args[1]
            if isinstance(divisor, int) and divisor.bit_count() == 1 and divisor > 0:
                return right(a, divisor.bit_length() - 1)
            node = tirx.Div if all(map(dims.nonnegative, atom.args)) else tirx.FloorDiv
            return node(*matched(a, b if isinstance(divisor, int) else select(eq(b, 0), 1, b)))
        case "min" | "max":
            return functools.reduce(_matching(tirx.Min if atom.function == "min" else tirx.Max), args)
        case "nonnegative":
            return flag(le(0, args[0]), "int64")
        case "zero":
            return flag(eq(args[0], 0), "int64")
    return functools.reduce(lambda a, b: select(eq(a, 1), b, a), args)
