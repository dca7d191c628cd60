"""Random operators draw from the right distributions, anew at each call and on each run."""

import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from harness import check, exported, run

import torchferry

COUNT = 20000
WEIGHTS = torch.tensor([0.1, 0, 3, 1, 0.5])
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_half": lambda x: torch.rand_like(x, dtype=torch.float16),
    "rand_double": lambda x: torch.rand_like(x, dtype=torch.float64),
    "randn": lambda x: torch.randn(x.shape[0]),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_to_size": lambda x: torch.randint(x.shape[0], x.shape),
    "randint_wide": lambda x: torch.randint(2**60, x.shape) % 7,
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random_": lambda x: x.to(torch.int8).random_(),
    "random_from": lambda x: x.long().random_(-2, 2),
    "randperm": lambda x: torch.randperm(x.shape[0]).diff(),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "normal": lambda x: torch.normal(x, x * 2),
    "normal_of_numbers": lambda x: torch.normal(2.0, 3.0, x.shape),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "poisson": lambda x: torch.poisson(x * 20),
    "binomial": lambda x: torch.binomial(torch.full_like(x, 12), x),
    "gamma": lambda x: torch.distributions.Gamma(x, 2.0, validate_args=False).sample(),
    "beta": lambda x: torch.distributions.Beta(x * 9, x, validate_args=False).sample(),
    "multinomial": lambda x: torch.multinomial(WEIGHTS * x[:, None], 2, True)[:, 1],
    "multinomial_distinct": lambda x: torch.multinomial(WEIGHTS * x[:, None], 3)[:, 1],
    "dropout": lambda x: F.dropout(x, 0.3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout1d": lambda x: F.dropout1d(x[:, None].expand(-1, 2), 0.3).sum(1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True).round(decimals=4),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(WEIGHTS * x[:, None])[:, 2],
    "two_draws": lambda x: torch.rand_like(x) - torch.rand_like(x),
}


@pytest.fixture(autouse=True)
def seeded():
    onnxruntime.set_seed(12345)
    torch.manual_seed(0)


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    """A two-sample Kolmogorov-Smirnov test, at a size other than the example's."""
    x = torch.full([COUNT], 0.3)
    proto = exported(DRAWS[name], (x[:7],), dynamic_shapes=({0: "n"},), opset_version=11)
    (got,), want = run(proto, (x,)), DRAWS[name](x)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = (y.double().sort().values for y in (got, want))
    gaps = torch.searchsorted(got, want, right=True) - torch.searchsorted(want, want, right=True)
    assert gaps.abs().max() < 3.5 * math.sqrt(COUNT)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_from_constants_are_not_frozen(name):
    proto = exported(lambda: DRAWS[name](torch.full([200], 0.3)), (), opset_version=9)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    assert (session.run(None, {})[0] != session.run(None, {})[0]).any()


def test_half_precision_draws_stay_below_one():
    (got,) = run(exported(lambda: torch.rand(COUNT, dtype=torch.bfloat16), ()), ())
    assert 0.99 < got.max() < 1


def test_certain_outcomes():
    check(lambda x: (F.dropout(x, 1), F.dropout(x, 0), F.rrelu(x), torch.randperm(9).sort()[0]), torch.randn(5))


def test_a_generator_is_refused():
    with pytest.raises(torchferry.ExportError, match="generator"):
        exported(lambda x: x + torch.rand(3, generator=torch.Generator()), (torch.ones(3),))


def test_opsets_that_the_runtime_cannot_draw_at_are_refused():
    with pytest.raises(torchferry.ExportError, match="opset_version=21"):
        exported(torch.rand_like, (torch.ones(3),), opset_version=22)
