"""Random operators. They draw anew on each run of the file, from the runtime's own generator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import FORMATS, any_true, epsilon, log1p, wide
from torchferry.ops.elementwise import scaled
from torchferry.ops.registry import Promoted, translates

Like: TypeAlias = Value | Sequence[Dim]  # A shape, or a tensor of that shape.


def _template(g: Builder, like: Like, dtype: DType) -> Value:
    """A float32 or float64 tensor of the wanted shape."""
    if not isinstance(like, Value):
        return g.full(like, 0, dtype.wide)
    return like if like.dtype is dtype.wide and not like.static else g.full(like.shape, 0, dtype.wide)


def _uniform(g: Builder, like: Like, dtype: DType = DType.float32) -> Value:
    """From 0 to below 1."""
    return g.RandomUniformLike(_template(g, like, dtype))


def _normal(g: Builder, like: Like, dtype: DType) -> Value:
    return g.RandomNormalLike(_template(g, like, dtype))


def _exponential(u: Value) -> Value:
    """Never zero or infinite, since it often divides."""
    return -u.g.Log(u.g.Clip(u, min=epsilon(u.dtype) ** 2, max=1 - epsilon(u.dtype) / 2))


def _moved(x: Value, scale: Any, offset: Any) -> Value:
    return scaled(x, scale) if offset == 0 else scaled(x, scale) + x.g.tensor(offset, x.dtype)


def _refuse_generator(generator: Any) -> None:
    if generator is not None:
        raise Unsupported("A torch.Generator cannot be exported.", "Leave it out.")


@translates("rand", "rand_like", "uniform")
def uniform(g: Builder, like: Like, low: float = 0, high: float = 1, *, result: DType) -> Value:
    u = _uniform(g, like, result)
    if result is not u.dtype:  # Rounding to nearest could reach 1.
        u = g.Floor(u * 2 ** FORMATS[result][0]) / 2 ** FORMATS[result][0]
    if (low, high) == (0, 1):
        return u
    drawn = _moved(u, high - low, low).to(result)
    return g.Where(drawn < high, drawn, low)


@translates("randn", "randn_like", "normal_functional")
def randn(g: Builder, like: Like, mean: Any = 0, deviation: Any = 1, *, result: DType) -> Value:
    return _moved(_normal(g, like, result), deviation, mean)


@translates("normal")
def normal(g: Builder, mean: Any, deviation: Any, shape: Sequence[Dim] | None = None, *, result: DType) -> Value:
    if shape is None:
        shape = dims.broadcast_shapes(*(x.shape for x in (mean, deviation) if isinstance(x, Value)))
    return randn(g, shape, mean, deviation, result=result)


def _integers(g: Builder, like: Like, *bounds: Any) -> Value:
    low, high = (0, *bounds)[-2:]
    span = high - low
    if isinstance(span, int) and span > 2**40:  # More values than one float64 draw covers evenly.
        if span > 2**63:
            raise Unsupported("Random integers from more than 2**63 values cannot be exported.", "Narrow the range.")
        bits = _integers(g, like, 2**31) * 2**32 + _integers(g, like, 2**32)
        return (bits if span == 2**63 else bits % span) + low
    return _moved(scaled(_uniform(g, like, DType.float64), span).to(DType.int64), 1, low)


@translates("randint")
def randint(g: Builder, *arguments: Any) -> Value:
    return _integers(g, arguments[-1], *arguments[:-1])


@translates("randint_like", "random")
def randint_like(g: Builder, x: Value, *bounds: Any) -> Value:
    end = 2 ** FORMATS[x.dtype][0] + 1 if x.dtype.is_float else int(x.dtype.highest) + 1
    listed = [g.as_size(b.to(DType.int64)) if isinstance(b, Value) else b for b in bounds or [None]]
    return _integers(g, x, *(end if bound is None else bound for bound in listed))


@translates("randperm")
def randperm(g: Builder, count: Dim) -> Value:
    return g.TopK(_uniform(g, [count], DType.float64), K=count, axis=0, outputs=2)[1]


@translates("bernoulli")
def bernoulli(g: Builder, x: Value, p: Any = None) -> Value:
    return _uniform(g, x) < g.tensor(x if p is None else p, DType.float32)


# Each turns uniform draws into those of a distribution with the given parameters.
_QUANTILES: dict[str, Callable[..., Value]] = {
    "cauchy": lambda u, median, sigma: _moved(u.g.Tan((u - 0.5) * math.pi), sigma, median),
    "exponential": lambda u, rate, _: _exponential(u) / rate,
    "geometric": lambda u, p, _: u.g.Ceil(_exponential(u) / -math.log1p(-p)),
}


@translates(*_QUANTILES)
def by_quantile(g: Builder, x: Value, first: float, second: float | None = None, *, op: str) -> Value:
    return _QUANTILES[op](_uniform(g, x, x.dtype if x.dtype.is_float else DType.float64), first, second)


@translates("multinomial")
def multinomial(g: Builder, weights: Value, count: Dim, replacement: bool) -> Value:
    if replacement or count == 1:
        rows = g.Log(wide(weights)).to(DType.float32).reshape(dims.prod(weights.shape[:-1]), weights.shape[-1])
        return g.Multinomial(rows, sample_size=count, dtype=DType.int64).reshape(*weights.shape[:-1], count)
    # Each class rings after an exponential time at its own rate, and the first to ring are drawn.
    speed = wide(weights) / _exponential(_uniform(g, weights, weights.dtype))
    return g.TopK(speed, K=count, axis=weights.rank - 1, outputs=2)[1]


def _arrivals(time: Value, wait: Callable[[Value], Value]) -> Value:
    """How many waits, each made from an exponential draw, fit in the time. It takes a round for each."""
    g = time.g

    def step(_: Value, count: Value, left: Value) -> list[Value]:
        left -= wait(_exponential(_uniform(g, left, left.dtype)))
        return [any_true((left >= 0) & (left < math.inf)), count + (left >= 0).to(count.dtype), left]

    return g.loop(None, [g.full(time.shape, 0, DType.int64), time.to(DType.float64)], step, proceed=g.tensor(True))[0]


@translates("poisson")
def poisson(g: Builder, rate: Value, generator: Any) -> Value:
    _refuse_generator(generator)
    return _arrivals(rate, lambda draw: draw)


@translates("binomial")
def binomial(g: Builder, trials: Value, p: Value, generator: Any) -> Value:
    _refuse_generator(generator)
    rate = g.Abs(log1p(-g.Clip(p.to(DType.float64), min=0, max=1)))
    return _arrivals(trials.expand(*dims.broadcast_shapes(trials.shape, p.shape)), lambda e: g.Floor(e / rate) + 1)


@translates("_standard_gamma", "_sample_dirichlet")
def standard_gamma(g: Builder, x: Value, generator: Any, *, op: str) -> Value:
    """Marsaglia and Tsang's rejection method. A parameter below 1 is raised by 1, and the draw scaled down."""
    _refuse_generator(generator)
    alpha = x.to(DType.float64)
    d = g.Where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def step(_: Value, drawn: Value) -> list[Value]:
        z, u = _normal(g, x, d.dtype), _uniform(g, x, d.dtype)
        v = g.Pow(z / g.Sqrt(d * 9) + 1, 3)
        rejected = (v < 0) | (g.Log(u) > z * z * 0.5 + d * (1 - v + g.Log(v)))
        drawn = g.Where((drawn < 0) & ~rejected, d * v, drawn)
        return [any_true(drawn < 0), drawn]

    (drawn,) = g.loop(None, [g.full(x.shape, -1, d.dtype)], step, proceed=g.tensor(True))
    drawn = g.Where(alpha < 1, drawn * g.Pow(1 - _uniform(g, x, d.dtype), 1 / alpha), drawn)
    tiny = 2.0 ** FORMATS[x.dtype][1]
    if op == "_standard_gamma":
        return g.Max(drawn, tiny)
    drawn = g.Max(drawn, 2.0**-1022)
    return g.Clip(drawn / g.ReduceSum(drawn, axes=[x.rank - 1], keepdims=1), min=tiny, max=1 - epsilon(x.dtype) / 2)


@translates("native_dropout")
def native_dropout(g: Builder, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, g.full(x.shape, True, DType.bool)
    kept = _uniform(g, x) >= p
    return x * scaled(kept.to(x.dtype), 1 / (1 - p) if p < 1 else 0), kept


@translates("dropout")
def dropout(g: Builder, x: Value, p: float, train: bool) -> Value:
    return native_dropout(g, x, p, train)[0] if p else x


@translates("rrelu")
def rrelu(g: Builder, x: Promoted, low: float, high: float, train: bool, generator: Any) -> Value:
    if not train:
        return g.LeakyRelu(x, alpha=(low + high) / 2)
    _refuse_generator(generator)
    return g.Where(x > 0, x, x * uniform(g, x, low, high, result=x.dtype).to(x.dtype))
