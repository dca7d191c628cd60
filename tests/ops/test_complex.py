import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import check, exported, operators, run

import torchferry
from torchferry.ops.registry import COMPLEX_TRANSLATIONS, TRANSLATIONS

R = torch.randn
FUNCTIONS = """abs angle sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid sinh cosh tanh
    sin cos tan asin acos atan asinh acosh atanh conj conj_physical real imag neg isnan isinf isfinite"""


def C(*shape, dtype=torch.complex64):
    return R(*shape, dtype=dtype)


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_functions_off_and_on_the_branch_cuts(name):
    parts = [-3.0, -0.5, -0.0, 0.0, 1e-6, 0.5, 3.0]
    grid = torch.view_as_complex(torch.tensor(list(itertools.product(parts, parts))))
    check(getattr(torch, name), C(5), grid[grid != 0])


def test_extreme_magnitudes_neither_overflow_nor_vanish():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 0])
    check(lambda z: (z.abs().log(), z.sgn(), z / (z * 2), z.sqrt().abs().log(), z**0.5 == 0, (z * 1e-28).tanh()), z)


@pytest.mark.parametrize(
    "model",
    [
        lambda z, x: (z * z.conj(), z * x, x * z, z * 2j, x * (1 + 2j), z * 3, z * x.shape[0]),
        lambda z, x: (z + x, x - z, 1j - z, z + 1, torch.add(z, z, alpha=2), torch.add(x, z, alpha=2j)),
        lambda z, x: (z / z.flip(0), z / x, x / z, z / 2, 2j / z),
        lambda z, x: (z**2, z**-1, z**0, z**0.7, z**x, z**z, 2**z, x**1j),
        lambda z, x: (z @ z.mH, z.T @ z[:, 0], torch.vdot(z[0], z[-1]), torch.einsum("ij,kj,kl->il", z, z, z)),
        lambda z, x: (F.linear(z, z, z[:, 0]), F.conv1d(z[:, None], z[:1, None, :2], z[0, :1]), z.addcmul(z, z)),
        lambda z, x: (torch.cat([z, x]), torch.stack([x, z], 1), z.split([1, 3], 1), z[:, [2, 0]], z[x > 0]),
        lambda z, x: (torch.where(x > 0, z, 2), z.masked_fill(x < 0, 1j), F.pad(z, (1, 2), value=3.0), z.roll(1)),
        lambda z, x: (z.sum(0), z.mean(), z.cumsum(1), z.var(1), z.std(1), torch.linalg.vector_norm(z, dim=1)),
        lambda z, x: (z == z.conj(), z != x, z == 0, z.bool(), z.any(), z.to(torch.complex128), x.cfloat()),
        lambda z, x: (torch.ones_like(z), z.new_zeros(2), torch.full_like(z, 2 - 1j), torch.zeros(2, dtype=z.dtype)),
        lambda z, x: (torch.ones_like(z, dtype=x.dtype), z.new_zeros(2, dtype=torch.bool), z.ravel(), z.mT),
        lambda z, x: (torch.polar(x.abs(), x[0]), torch.complex(x[0], x), torch.view_as_real(z)),
    ],
)
@pytest.mark.parametrize("opset", [11, 20])
def test_operators_with_real_and_complex_operands(model, opset):
    check(model, (C(3, 4), R(3, 4)), (C(1, 4), R(1, 4)), (C(5, 4), R(5, 4)), opset=opset)


def test_complex128():
    check(lambda z: (z * z / (z + 1), z.exp(), z.abs(), z.sqrt()), C(6, dtype=torch.complex128))


def test_writes_reach_the_base_through_lazy_conjugates_and_parts():
    def model(z, x):
        z, x = z.clone(), x.clone()
        lazy = z.conj()
        z[0] = 2j
        lazy[1:].mul_(1 + 1j)
        z.real[:, 0] = 5
        lazy.imag.add_(1)
        lazy[:, ::2] = 3 - 1j
        torch.view_as_complex(x).mul_(z)
        return z, lazy, x

    check(model, (C(3, 4), R(3, 4, 2)), (C(2, 4), R(2, 4, 2)))


def test_rotary_embedding_with_a_complex_buffer_is_four_products():
    turns = C(6, 4)

    def model(q):
        return torch.view_as_real(torch.view_as_complex(q.unflatten(-1, (4, 2))) * turns[: q.shape[0]]).flatten(1)

    assert operators(check(model, R(5, 8), R(2, 8))).count("Mul") == 4


def test_complex_noise_has_independent_parts_and_unit_power():
    args = (C(4000),)
    (noise,) = run(exported(torch.randn_like, args), args)
    torch.testing.assert_close(noise.T.cov(), torch.eye(2) / 2, atol=0.08, rtol=0)


def test_an_operator_without_a_complex_form_is_refused():
    with pytest.raises(torchferry.ExportError, match="eigenvalues"):
        exported(torch.linalg.eigvals, (C(3, 3),))


def test_every_operator_that_goes_by_parts_has_a_real_translation():
    derived = (name for name, entry in COMPLEX_TRANSLATIONS.items() if entry.function is None)
    real = {name.partition(".")[0] for name in TRANSLATIONS}
    assert [name for name in derived if name.partition(".")[0] not in real] == []


def test_real_tensors_keep_their_views_under_real_and_conj():
    def model(x):
        base = torch.zeros(4)
        base.real.conj()[:2] = x
        return base

    check(model, R(2), R(2))


def test_equal_compares_both_parts():
    z = C(3)
    check(lambda a, b: a * torch.equal(a, b), (z, z.clone()), (z, z.conj_physical()))
