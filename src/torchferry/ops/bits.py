"""Logic, the bits and divisors of integers, and the significands and exponents of floats."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import Builder, DType, Value
from torchferry.graph.elementary import FORMATS, any_true, cases, epsilon, largest, unit_sign
from torchferry.ops.registry import Promoted, translates

_LOGIC = {
    pattern.format(op.lower()): op for op in ("And", "Or", "Xor") for pattern in ("logical_{}", "bitwise_{}", "__{}__")
}


@translates(*_LOGIC)
def logic(g: Builder, a: Promoted, b: Promoted, *, op: str) -> Value:
    return g.emit(_LOGIC[op] if a.dtype is DType.bool else f"Bitwise{_LOGIC[op]}", a, b)


@translates("logical_not", "bitwise_not")
def invert(g: Builder, x: Promoted) -> Value:
    return ~x if x.dtype is DType.bool else -1 - x


def _power_of_two(count: Value, limit: int) -> tuple[Value, Value]:
    """2 ** count where count is from 0 to below `limit`, and where it is not."""
    g, outside = count.g, (count < 0) | (count >= limit)
    powers = g.tensor(1 << np.arange(limit), count.dtype)
    return g.Gather(powers, g.Where(outside, 0, count).to(DType.int64), axis=0), outside


@translates("bitwise_left_shift", "__lshift__")
def left_shift(g: Builder, x: Promoted, count: Promoted) -> Value:
    power, outside = _power_of_two(count, 8 * x.dtype.numpy.itemsize)
    return x * g.Where(outside, 0, power)


@translates("bitwise_right_shift", "__rshift__")
def right_shift(g: Builder, x: Promoted, count: Promoted) -> Value:
    power, outside = _power_of_two(count, int(x.dtype.highest).bit_length())
    shifted = (x - x % power) / power
    return shifted if outside.scalar is False else g.Where(outside, 0 - (x < 0).to(x.dtype), shifted)


@translates("gcd")
def gcd(g: Builder, a: Promoted, b: Promoted) -> Value:
    def step(_: Value, a: Value, b: Value) -> list[Value]:
        done = g.Equal(b, 0)
        rest = a % g.Where(done, 1, b)
        return [any_true(rest.to(DType.bool)), g.Where(done, a, b), rest]

    shape = (a * b).shape
    return g.loop(None, [g.Abs(x).expand(*shape) for x in (a, b)], step, proceed=g.tensor(True))[0]


@translates("lcm")
def lcm(g: Builder, a: Promoted, b: Promoted) -> Value:
    a, b = (x.to(DType.int32) if x.dtype.numpy.itemsize < 4 else x for x in (a, b))
    divisor = gcd(g, a, b)
    return g.Abs(a / g.Where(g.Equal(divisor, 0), 1, divisor) * b)


def _times_power_of_two(x: Value, exponent: Value) -> Value:
    """In float64, and in three steps, since the power alone may be out of range."""
    g = x.g
    exponent = g.Clip(exponent, min=-2200, max=2200)
    third = g.Floor(exponent / 3)
    return x * g.Pow(2, third) * g.Pow(2, third) * g.Pow(2, exponent - third * 2)


@translates("ldexp")
def ldexp(g: Builder, x: Value, exponent: Value, *, result: DType) -> Value:
    if x.dtype.is_float and exponent.dtype.is_integer:
        return _times_power_of_two(x.to(DType.float64), exponent.to(DType.float64))
    return x.to(result) * g.Pow(2, exponent.to(result))


@translates("frexp")
def frexp(g: Builder, x: Value) -> tuple[Value, Value]:
    x = x.to(DType.float64)
    log = g.Log(g.Abs(x))
    nearest = g.Floor(log / math.log(2) + 0.5)
    exponent = nearest + (g.Abs(_times_power_of_two(x, -nearest)) >= 1).to(x.dtype)
    exponent = g.Where(g.Abs(log) < math.inf, exponent, 0)
    return _times_power_of_two(x, -exponent), exponent


@translates("nextafter")
def nextafter(g: Builder, x: Promoted, toward: Promoted) -> Value:
    """A step of between 0.6 and 1.3 spacings rounds to the neighbour."""
    dtype, (digits, lowest) = x.dtype, FORMATS[x.dtype]
    x, toward = x.to(DType.float64), toward.to(DType.float64)
    sign = unit_sign(x)
    scale = g.Where(g.Abs(x) < 1, 2.0**200, 1.0)  # So that the step itself is never subnormal.
    size = g.Abs(x) * scale
    step = g.Max(size * (0.625 * epsilon(dtype)), scale * 2.0 ** (lowest - digits + 1))
    moved = g.Where(g.IsInf(x), largest(dtype), (size + g.Sign(toward - x) * sign * step) / scale)
    still = g.Equal(x, toward) | g.IsNaN(toward)
    return cases((still, g.Abs(toward)), otherwise=moved) * g.Where(still, unit_sign(toward), sign)
