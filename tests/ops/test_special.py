"""Special functions: against mpmath over their domains, and against PyTorch at their edges."""

import math

import mpmath as mp
import pytest
import torch
from harness import OLDER_TORCH, check, exported, run
from torch import special

SIZES = torch.cat(
    [torch.logspace(-30, 2, 12), torch.linspace(0.11, 31.3, 24), torch.tensor([2.99, 3.01, 24.9])]
).double()
HUGE = torch.cat([SIZES, torch.tensor([700.3, 1e4, 1e9, 1e30])])
SIGNED = torch.cat([SIZES[:-4], -SIZES[:11], -SIZES[12:] - 0.003])
TAILS = torch.cat([torch.logspace(-15, -1, 15, dtype=torch.float64), torch.linspace(0.15, 0.95, 9)])
EDGES = torch.tensor([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, math.inf, -math.inf, math.nan])


def normal_quantile(p):
    with mp.workdps(330):
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)


# Each with its definition, its arguments, and the size below which its error counts as absolute.
FUNCTIONS = {
    "erfc": (mp.erfc, SIGNED, 1e-300),
    "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), torch.cat([HUGE[:-2], -SIZES[12:24]]), 0),
    "erfinv": (mp.erfinv, torch.cat([TAILS, TAILS - 1]), 0),
    "ndtri": (normal_quantile, torch.cat([TAILS, 1 - TAILS, TAILS[:1] ** 5]), 0),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)), SIGNED, 1e-300),
    "gammaln": (lambda x: mp.log(abs(mp.gamma(x))), torch.cat([SIGNED, HUGE]), 1),
    "digamma": (mp.digamma, torch.cat([SIGNED, HUGE]), 1),
    "i0": (lambda x: mp.besseli(0, x), SIGNED, 0),
    "i1e": (lambda x: mp.besseli(1, x) / mp.exp(abs(x)), torch.cat([SIGNED, HUGE]), 0),
    "bessel_j0": (lambda x: mp.besselj(0, x), torch.cat([SIGNED, HUGE]), 0.1),
    "bessel_j1": (lambda x: mp.besselj(1, x), torch.cat([SIGNED, HUGE]), 0.1),
    "bessel_y0": (lambda x: mp.bessely(0, x), HUGE, 0.1),
    "bessel_y1": (lambda x: mp.bessely(1, x), HUGE, 0.1),
    "modified_bessel_k0": (lambda x: mp.besselk(0, x), SIZES, 0),
    "scaled_modified_bessel_k1": (lambda x: mp.besselk(1, x) * mp.exp(x), HUGE, 0),
    "airy_ai": (mp.airyai, SIGNED, 0.1),
}
OTHERS = ["i0e", "i1", "modified_bessel_i0", "modified_bessel_i1", "modified_bessel_k1", "scaled_modified_bessel_k0"]


def assert_accurate(function, definition, args, floor=0):
    (got,) = run(exported(function, args), args)
    with mp.workdps(30):
        want = [float(definition(*map(mp.mpf, row))) for row in zip(*(x.tolist() for x in args), strict=True)]
    torch.testing.assert_close(got, torch.tensor(want, dtype=torch.float64), rtol=1e-11, atol=1e-11 * floor)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(name):
    definition, x, floor = FUNCTIONS[name]
    assert_accurate(getattr(special, name), definition, (x,), floor)


@pytest.mark.parametrize("name", [*FUNCTIONS, *OTHERS, "spherical_bessel_j0"])
def test_edges(name):
    check(getattr(special, name), EDGES, torch.ones(0), opset=9)


def test_lgamma_has_poles_where_its_reflection_overflows():
    check(torch.lgamma, torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64))


def grid(*axes):
    return tuple(torch.cartesian_prod(*(torch.as_tensor(x, dtype=torch.float64) for x in axes)).T.contiguous())


def test_zeta_and_polygamma():
    assert_accurate(special.zeta, mp.zeta, grid([1.001, 2, 3.7, 12], [1e-3, 0.5, 1, 9.5, 40]))
    assert_accurate(special.zeta, mp.zeta, grid([2, 3, 6], [-0.3, -7.75, -40.2]))
    assert_accurate(lambda x: special.polygamma(3, x), lambda x: mp.psi(3, x), (SIGNED[8:],))
    check(special.zeta, grid([0.5, 1, 2, 2.5, 90, math.nan], [-2, -1.25, 0, 1, 3]), opset=9)
    check(lambda x: special.polygamma(2, x), EDGES[:8])


def test_incomplete_gamma():
    a, ratio = grid([0.01, 0.5, 1, 1.9, 3, 9.9, 10.1, 150, 3000], [1e-3, 0.5, 0.97, 1, 1.05, 2, 30, 300])
    args = a, a * ratio
    assert_accurate(torch.igamma, lambda a, x: mp.gammainc(a, 0, x, regularized=True), args, 1e-290)
    assert_accurate(torch.igammac, lambda a, x: mp.gammainc(a, x, regularized=True), args, 1e-290)
    edges = [-1, 0, 1, 5, math.inf]
    check(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), grid(edges, edges), opset=9)


@pytest.mark.parametrize("name", [name for name in dir(special) if "polynomial" in name])
def test_orthogonal_polynomials(name):
    function = getattr(special, name)
    nan = [] if OLDER_TORCH else [math.nan]  # Where torch 2.13 gives 0.
    example = grid([-3, -1, -0.3, 0, 0.6, 1, *nan], [-2, -0.5, 0, 1, 2.7, 5, 14, math.nan])
    check(lambda x, n: (function(x, n), function(x, 3)), example, grid([0.25], [1, 40]), grid([], [1]), opset=9)
