"""The elementwise `prims::` operators that PyTorch's reference decompositions end in."""

from __future__ import annotations

from torchferry.graph import Builder, Dim, Value
from torchferry.ops import bessel, bits, comparison, elementwise, gamma, gaussian  # noqa: F401  (fill the table)
from torchferry.ops.registry import TRANSLATIONS, translates

_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh
    digamma div eq erf erfc exp exp2 expm1 floor fmax fmin fmod frexp gcd ge gt hypot igamma igammac isfinite le
    lgamma log log10 log1p log2 lt maximum minimum mul ne neg nextafter pow reciprocal remainder round rsqrt sign
    signbit sin sinh sqrt sub tan tanh trunc
"""
_SPECIAL = "bessel_j0 bessel_j1 erfcx ndtri spherical_bessel_j0 zeta"
_TWINS = {
    **{name: name for name in _SAME_NAME.split()},
    **{name: f"special_{name}" for name in _SPECIAL.split()},
    **{f"bessel_{name}": f"special_{name}" for name in ("i0e", "i1", "i1e")},
    "bessel_i0": "i0",
    "erf_inv": "erfinv",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "where": "where.self",
}
TRANSLATIONS.update({f"prims::{name}": TRANSLATIONS[twin] for name, twin in _TWINS.items()})


@translates("prims::iota")
def iota(g: Builder, count: Dim, *, start: Dim, step: Dim, requires_grad: bool = False) -> Value:
    return g.arange(count) * step + start
