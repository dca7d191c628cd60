"""The error function's relatives and the normal distribution, computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from torchferry.graph import Builder, DType, Value
from torchferry.graph.elementary import erfc, erfcx_of_magnitude, fitted, log1p
from torchferry.ops.registry import Promoted, translates


def _erfcx(x: Value) -> Value:
    tail = erfcx_of_magnitude(x)
    return x.g.Where(x < 0, x.g.Exp(x * x) * 2 - tail, tail)


def _log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    half_tail = erfcx_of_magnitude(t) * 0.5
    return x.g.Where(x < 0, x.g.Log(half_tail) - t * t, log1p(-half_tail * x.g.Exp(-(t * t))))


def _erfinv(x: Value, complement: Value) -> Value:
    """`complement` is 1 - x * x. With w = 3 - log(complement), erfinv(x) / (x * sqrt(w)) is smooth in log(w)."""
    from statistics import NormalDist  # Slow to import, and seldom needed.

    g, half_width = x.g, math.log(708 / 3) / 2

    def sample(t: float) -> float:
        w = 3 * math.exp((t + 1) * half_width)
        x = math.sqrt(-math.expm1(3 - w))
        return -NormalDist().inv_cdf(math.exp(3 - w) / (2 + 2 * x)) / (x * math.sqrt(2 * w))

    w = 3 - g.Log(complement)
    return x * g.Sqrt(w) * fitted(g.Log(g.Min(w, 750) / 3) / half_width - 1, np.vectorize(sample), 56)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "erfc": erfc,
    "erfinv": lambda x: _erfinv(x, (1 - x) * (1 + x)),
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
    "special_ndtri": lambda p: _erfinv(p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2),
}


@translates(*_FUNCTIONS)
def gaussian(g: Builder, x: Promoted, *, op: str) -> Value:
    return _FUNCTIONS[op](x.to(DType.float64))
