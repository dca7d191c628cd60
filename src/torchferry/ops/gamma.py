"""The gamma function's relatives, computed in float64."""

from __future__ import annotations

import math

import numpy as np

from torchferry.graph import Builder, DType, Value
from torchferry.graph.elementary import cases, expm1, log1p, polynomial, total
from torchferry.ops.registry import Promoted, translates

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_SHIFT = 10  # From here on, the asymptotic series in those numbers are as accurate as float64.


def _steps(x: Value) -> Value:
    """x, x + 1, ... up to the shift, along a new last axis."""
    return x.unsqueeze(-1) + np.arange(_SHIFT)


def _stirling_rest(x: Value) -> Value:
    return polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / x


def _log_gamma_of_positive(x: Value) -> Value:
    g, z = x.g, x + _SHIFT
    stirling = (z - 0.5) * (g.Log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_rest(z)
    return stirling - total(g.Log(_steps(x)), -1)


def _angle(x: Value) -> Value:
    """Pi times the distance from the nearest integer."""
    return (x - x.g.Round(x)) * math.pi


@translates("lgamma")
def lgamma(g: Builder, x: Promoted) -> Value:
    x = x.to(DType.float64)
    direct = _log_gamma_of_positive(g.Where(x < 0, 1 - x, x))
    reflected = math.log(math.pi) - g.Log(g.Abs(g.Sin(_angle(x)))) - direct
    root = g.Equal(x, 1) | g.Equal(x, 2)
    pole = g.IsInf(x) | ((x < 0) & g.Equal(_angle(x), 0))
    return cases((pole, math.inf), (root, 0), (x < 0, reflected), otherwise=direct)


@translates("digamma")
def digamma(g: Builder, x: Promoted) -> Value:
    x = x.to(DType.float64)
    positive = g.Where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())])
    direct = g.Log(z) - 0.5 / z - series - total(g.Reciprocal(_steps(positive)), -1)
    angle = _angle(x)
    reflected = g.Where(g.Equal(angle, 0), math.nan, direct - math.pi / g.Tan(angle))
    return cases((x < 0, reflected), (g.Equal(x, 0), -1 / x), otherwise=direct)


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """By the Euler-Maclaurin formula."""
    g, z = s.g, q + _SHIFT
    power = g.Pow(z, -s)
    result = total(g.Pow(_steps(q), -s.unsqueeze(-1)), -1) + g.Pow(z, 1 - s) / (s - 1) + power * 0.5
    term = power * s / z
    for n, b in _BERNOULLI.items():
        result += term * (b / math.factorial(n))
        term = term * ((s + (n - 1)) / z) * ((s + n) / z)
    return result


@translates("special_zeta")
def zeta(g: Builder, s: Promoted, q: Promoted) -> Value:
    s, q = s.to(DType.float64), q.to(DType.float64)
    above = g.Where(q > 0, q, q - g.Floor(q))
    direct = _zeta_of_positive(s, above)
    # The terms below zero are the difference of two more sums. Pow is NaN unless s is whole.
    below = g.Pow(-1, s) * (_zeta_of_positive(s, g.Ceil(q) - q) - _zeta_of_positive(s, 1 - q))
    pole = g.Equal(s, 1) | g.Equal(above, 0)
    return cases((s < 1, math.nan), (pole, math.inf), (q < 0, direct + below), otherwise=direct)


@translates("polygamma")
def polygamma(g: Builder, n: int, x: Promoted) -> Value:
    if n == 0:
        return digamma(g, x)
    return zeta(g, g.tensor(n + 1), x) * g.Exp(g.tensor(math.lgamma(n + 1))) * (-1) ** (n + 1)


def _log_density(a: Value, x: Value) -> Value:
    """The logarithm of x ** a * exp(-x) / gamma(a). For large a, its large terms are cancelled beforehand."""
    g, gap = a.g, (x - a) / a
    log_ratio = g.Where(gap < -0.5, g.Log(x / a), log1p(gap))
    large = a * (log_ratio - gap) + g.Log(a / (2 * math.pi)) * 0.5 - _stirling_rest(a)
    return g.Where(a > _SHIFT, large, a * g.Log(x) - x - _log_gamma_of_positive(a))


def _tail_integral(a: Value, x: Value, side: Value) -> Value:
    """The tail below (side -1) or above x over the density at x, by quadrature in u = log(t / x)."""
    g, decay = a.g, 40  # The integrand is followed until it has fallen to exp(-decay).
    nodes, weights = np.polynomial.legendre.leggauss(48)
    reach = decay / x + g.Sqrt(2 * decay / x)
    reach = g.Min(g.Where(side > 0, log1p(reach), reach), decay / g.Abs(x - a))
    u = (reach * side).unsqueeze(-1) * ((nodes + 1) / 2)
    exponent = (a - x).unsqueeze(-1) * u - x.unsqueeze(-1) * (expm1(u) - u)
    return total(g.Exp(exponent) * (weights / 2), -1) * reach


@translates("igamma", "igammac")
def incomplete_gamma(g: Builder, a: Promoted, x: Promoted, *, op: str) -> Value:
    a, x = a.to(DType.float64), x.to(DType.float64)
    series = g.tensor(1.0)
    for k in range(24, 0, -1):
        series = series * x / (a + k) + 1
    upper = (x > a) & (x > 2)
    tail = g.Exp(_log_density(a, x)) * g.Where(x > 2, _tail_integral(a, x, g.Where(upper, 1.0, -1.0)), series / a)
    tail = cases((g.IsInf(a) | g.IsInf(x), 0), (g.Equal(a, 0), (~upper).to(a.dtype)), otherwise=tail)
    undefined = ~(g.Min(a, x) >= 0) | ~(g.Max(a, x) > 0) | (g.IsInf(a) & g.IsInf(x))
    complement = g.Where(upper, 1 - tail, tail) if op == "igamma" else g.Where(upper, tail, 1 - tail)
    return g.Where(undefined, math.nan, complement)
