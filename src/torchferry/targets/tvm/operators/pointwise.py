"""Operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from torchferry.graph import DType, dims
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import POINTWISE, Emitter, emits
from torchferry.targets.tvm.expressions import Expression, add, div, eq, flag, le, lt, mul, ne, select, sub
from torchferry.targets.tvm.kernel import Index, Kernel
from torchferry.targets.tvm.tensors import Tensor, broadcast_index, plain

_FROM_C = ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Log")


def _is_float(x: Expression) -> bool:
    return "float" in ex.element_of(x)


def _from_c(name: str, k: Kernel, *operands: Expression) -> Expression:
    """The C library's function, one lane at a time."""
    operands = tuple(ex.matched(*operands))
    element, lanes = ex.element_of(operands[0]), ex.lanes_of(operands[0])
    lane, slots = k.lane(lanes), [k.local(DType[element], lanes) for _ in operands]
    for slot, x in zip(slots, operands, strict=True):
        k.store(slot, lane, x)
    for i in k.loop(lanes):
        args = [k.load(slot, i) for slot in slots]
        k.store(slots[0], i, tirx.call_pure_extern(element, name + "f" * (element == "float32"), *args))
    return k.load(slots[0], lane)


def _series(k: Kernel, x: Expression, coefficients: Sequence[float]) -> Expression:
    return functools.reduce(lambda total, c: k.let(add(mul(total, x), c)), reversed(coefficients))


def _exp(k: Kernel, x: Expression) -> Expression:
    """2 ** n times a series in what is left. The power comes in two halves, so that neither overflows."""
    vanishes = k.let(lt(x, -104.0))
    x = k.let(select(vanishes, 0.0, select(lt(89.0, x), 89.0, x)))
    rounder = 1.5 * 2**23  # Adding this leaves the nearest integer in the lowest bits.
    shifted = k.let(add(mul(x, math.log2(math.e)), rounder))
    n, power = k.let(sub(shifted, rounder)), k.let(sub(ex.reinterpret(shifted, "int32"), 0x4B400000))
    coarse = 355 / 512  # So short that its product with n is exact.
    rest = k.let(sub(sub(x, mul(n, coarse)), mul(n, math.log(2) - coarse)))
    y, half = _series(k, rest, [1 / math.factorial(i) for i in range(8)]), k.let(ex.right(power, 1))
    for part in (half, sub(power, half)):
        y = k.let(mul(y, ex.reinterpret(ex.left(add(part, 127), 23), "float32")))
    return k.let(select(vanishes, 0.0, y))


def _tanh(k: Kernel, x: Expression) -> Expression:
    size = k.let(ex.intrinsic("fabs", x))
    near = mul(size, _series(k, k.let(mul(x, x)), [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]))
    far = sub(1.0, div(2.0, add(_exp(k, k.let(add(size, size))), 1.0)))
    return ex.intrinsic("copysign", select(lt(size, 0.35), near, far), x)


def _erf(k: Kernel, x: Expression) -> Expression:
    """Taylor's series near 0, and Abramowitz and Stegun's 7.1.26 beyond, which is good to float32's last bit or two."""
    size, square = k.let(ex.intrinsic("fabs", x)), k.let(mul(x, x))
    terms = [(-1) ** i * 2 / (math.sqrt(math.pi) * math.factorial(i) * (2 * i + 1)) for i in range(7)]
    t = k.let(div(1.0, add(mul(size, 0.3275911), 1.0)))
    tail = mul(t, _series(k, t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]))
    far = sub(1.0, mul(tail, _exp(k, k.let(mul(square, -1.0)))))
    return ex.intrinsic("copysign", select(lt(size, 0.6), mul(size, _series(k, square, terms)), far), x)


def _in_float32(name: str, formula: Callable[..., Expression]) -> Callable[..., Expression]:
    return lambda k, x: formula(k, x) if ex.element_of(x) == "float32" else _from_c(name, k, x)


def _negative(k: Kernel, x: Expression) -> Expression:
    return mul(x, -1.0) if _is_float(x) else sub(0, x)


def _harmless_divisor(k: Kernel, b: Expression) -> tuple[Expression, Expression]:
    """1 in place of -1, by which the lowest integer cannot be divided without a trap. And where that was done."""
    flipped = k.let(eq(b, -1) if ex.element_of(b).startswith("int") else eq(b, 0))
    return k.let(select(flipped, 1, b)), flipped


def _divide(k: Kernel, a: Expression, b: Expression) -> Expression:
    if _is_float(a):
        return div(a, b)
    divisor, flipped = _harmless_divisor(k, b)
    return select(flipped, sub(0, a), div(a, divisor))


def _modulo(k: Kernel, a: Expression, b: Expression, fmod: int = 0) -> Expression:
    rest = k.let(_from_c("fmod", k, a, b) if _is_float(a) else ex.rem(a, _harmless_divisor(k, b)[0]))
    return rest if fmod else select(ex.both(ne(rest, 0), ne(flag(lt(rest, 0)), flag(lt(b, 0)))), add(rest, b), rest)


def _power(k: Kernel, a: Expression, b: Expression) -> Expression:
    if _is_float(a):
        return _from_c("pow", k, a, b)
    a, b = ex.matched(a, b)
    dtype, lanes = DType[ex.element_of(a)], ex.lanes_of(a)
    lane, result, square = k.lane(lanes), k.local(dtype, lanes), k.local(dtype, lanes)
    k.store(result, lane, ex.literal(1, dtype))
    k.store(square, lane, a)
    for bit in k.loop(8 * dtype.numpy.itemsize):
        factor, is_set = k.load(square, lane), ne(ex.bit_and(ex.right(b, ex.cast(k.size(bit), dtype.name)), 1), 0)
        k.store(result, lane, mul(k.load(result, lane), select(is_set, factor, 1)))
        k.store(square, lane, mul(factor, factor))
    return select(ex.both(lt(b, 0), ne(_absolute(k, a), 1)), 0, k.load(result, lane))


def _absolute(k: Kernel, x: Expression) -> Expression:
    return ex.intrinsic("fabs", x) if _is_float(x) else select(lt(x, 0), sub(0, x), x)


def _rounding(name: str) -> Callable[..., Expression]:
    return lambda k, x: ex.intrinsic(name, x) if _is_float(x) else x


def _cast(k: Kernel, x: Expression, *, to: DType, source: DType) -> Expression:
    if source is DType.bfloat16:
        x = k.let(ex.reinterpret(ex.left(ex.cast(x, "uint32"), 16), "float32"))
    if to is DType.bool:
        return flag(ne(x, 0))
    if to is DType.bfloat16:
        x = k.let(ex.cast(x, "float32"))
        bits = k.let(ex.reinterpret(x, "uint32"))
        rounded = ex.right(add(add(bits, 0x7FFF), ex.bit_and(ex.right(bits, 16), 1)), 16)
        return ex.cast(select(eq(x, x), rounded, 0x7FC0), "uint16")
    if DType.float16 in (source, to):
        x = ex.cast(x, "float32")
    elif source.is_float and to.is_integer and to.numpy.itemsize < 4:  # PyTorch wraps around.
        x = ex.cast(x, "int32")
    return ex.cast(x, to.name)


def _simple(function: Callable[..., Expression]) -> Callable[..., Expression]:
    return lambda k, *operands: function(*operands)


FORMULAS: dict[str, Callable[..., Expression]] = {
    **{op: functools.partial(_from_c, op.lower()) for op in _FROM_C},
    **dict.fromkeys(["And", "BitwiseAnd"], _simple(ex.bit_and)),
    **dict.fromkeys(["Or", "BitwiseOr"], _simple(ex.bit_or)),
    **dict.fromkeys(["Xor", "BitwiseXor"], _simple(ex.bit_xor)),
    "Abs": _absolute,
    "Add": _simple(add),
    "BitCast": lambda k, x, to: ex.reinterpret(x, ex.held_as(to)),
    "Cast": _cast,
    "Ceil": _rounding("ceil"),
    "Div": _divide,
    "Equal": lambda k, a, b: flag(eq(a, b)),
    "Erf": _in_float32("erf", _erf),
    "Exp": _in_float32("exp", _exp),
    "Floor": _rounding("floor"),
    "Greater": lambda k, a, b: flag(lt(b, a)),
    "GreaterOrEqual": lambda k, a, b: flag(le(b, a)),
    "IsNaN": lambda k, x: flag(ne(x, x)),
    "Less": lambda k, a, b: flag(lt(a, b)),
    "LessOrEqual": lambda k, a, b: flag(le(a, b)),
    "Max": lambda k, a, b: select(eq(b, b), select(lt(a, b), b, a), b),
    "Min": lambda k, a, b: select(eq(b, b), select(lt(b, a), b, a), b),
    "Mod": _modulo,
    "Mul": _simple(mul),
    "Neg": _negative,
    "Not": lambda k, x: ex.bit_xor(x, 1),
    "Pow": _power,
    "Round": _rounding("roundeven"),
    "Sqrt": lambda k, x: ex.intrinsic("sqrt", x),
    "Sub": _simple(sub),
    "Tanh": _in_float32("tanh", _tanh),
    "Where": lambda k, condition, a, b: select(ne(condition, 0), a, b),
}
POINTWISE.update(FORMULAS)


@emits(*FORMULAS, fuses=True)
def pointwise(e: Emitter, *operands: Tensor, **attrs: Any) -> Tensor:
    op, shape = e.node.op, e.shape
    if op == "Cast":
        attrs["source"] = operands[0].dtype
    if op in ("Div", "Mod") and not operands[1].dtype.is_float:
        operands = (operands[0], _nonzero(e, operands[1]))
    anchor = None
    for x in operands:
        require_broadcast(e, x.shape, shape)
        if x.shape != shape:
            e.cheap(x)
        elif x.pending and anchor not in (None, x.pending):
            e.store(x.pending)
        else:
            anchor = x.pending or anchor
    # Other layouts than the plain one come from convolutions, which do best if they are kept.
    orders = [x.order for x in operands if x.shape == shape and x.order != plain(x.rank)]
    order = anchor.order if anchor else orders[0] if orders else plain(len(shape))

    def formula(k: Kernel, index: Index) -> Expression:
        return FORMULAS[op](k, *(x.at(k, broadcast_index(index, shape, x.shape)) for x in operands), **attrs)

    depth = 1 + max(x.depth for x in operands)
    return Tensor(e.node.outputs[0].dtype, shape, order, formula=formula, anchor=anchor, costly=True, depth=depth)


def require_broadcast(e: Emitter, own: Sequence[dims.Dim], shape: Sequence[dims.Dim]) -> None:
    for size, whole in zip(reversed(own), reversed(shape), strict=False):
        e.require(1 - dims.ne(size, whole) * dims.ne(size, 1))


def _nonzero(e: Emitter, divisor: Tensor) -> Tensor:
    message, value = "An integer is divided by zero", e.node.needs()[1]
    if value.known is not None and value.known.all():
        return divisor
    if divisor.size is not None:
        e.require(1 - dims.eq(divisor.size, 0) * dims.ne(dims.prod(e.shape), 0), message, "RuntimeError")
        return divisor
    divisor = e.cheap(divisor)
    with e.kernel(name="check") as k:
        for _ in k.provided(dims.ne(dims.prod(e.shape), 0)):
            for index in k.nest(divisor.shape):
                k.check(ne(divisor.at(k, index), 0), "RuntimeError", e.located(message))
    return divisor
