"""Elementwise operators on every special value, and over each dtype's whole range."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, eager, exported, operators, run
from hypothesis import given, settings
from hypothesis import strategies as st

import torchferry

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


EXACT_UNARY = named("abs neg sign floor ceil round trunc frac signbit isnan isinf isposinf isneginf isfinite")
EXACT_UNARY |= named("nan_to_num frexp logical_not")
UNARY = named("reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p angle deg2rad rad2deg square")
UNARY |= named("tan asin acos atan sinh cosh tanh asinh acosh atanh") | named("entr", torch.special)
EXACT_BINARY = named("eq ne lt le gt ge copysign nextafter")
BINARY = named("atan2 hypot maximum minimum fmax fmin xlogy pow heaviside") | named("xlog1py", torch.special)
ACTIVATIONS = named("relu relu6 elu selu celu silu mish softplus softsign logsigmoid hardsigmoid hardtanh", F)
ACTIVATIONS |= named("hardshrink softshrink tanhshrink leaky_relu", F) | named("sigmoid logit erf")
ACTIVATIONS |= {
    "softplus_low": lambda x: F.softplus(x, 3, 0.2),
    "celu_negative": lambda x: F.celu(x, -2.0),
    "threshold": lambda x: F.threshold(x, 0.5, -3),
    "prelu": lambda x: F.prelu(x, x.new_full([1], 0.3)),
    "relu_clamp": lambda x: x.relu().clamp(-1, 2),
    "clamp_crossed": lambda x: x.clamp(2, 1),
    "clamp_min": lambda x: x.clamp(min=-1),
    "logit_clamped": lambda x: x.logit(0.125),
    "sqrt_power": lambda x: x.float() ** 0.5,
}


def edges(dtype, spread=0):
    """Special values of either sign, and `spread` more across the whole range."""
    info = torch.finfo(dtype)
    listed = [0, info.tiny, info.eps, 0.1, 0.5, 1 - info.eps, 1, 1.5, 2, 2.5, 3, 7.3, 1 / info.eps + 1, math.inf]
    ends = math.log2(info.tiny), math.log2(info.max) - 0.01
    wide = torch.logspace(*ends, spread, 2, dtype=torch.float64)
    sizes = torch.cat([torch.tensor(listed, dtype=torch.float64), wide, torch.linspace(0.01, 30, spread)])
    return torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)


def pairs(values):
    return tuple(grid.flatten() for grid in torch.meshgrid(values, values, indexing="ij"))


def compare(functions, args, opset=20, roundings=0, floor=0):
    """Export the functions as one model. With no `roundings` allowed, the signs of zeros must match too."""
    found = {name: function(*args) for name, function in functions.items()}
    names = [name for name, y in found.items() for _ in (y if isinstance(y, tuple) else [y])]

    def model(*args):
        return [function(*args) for function in functions.values()]

    faults = []
    results = run(exported(model, args, opset_version=opset), args)
    for name, got, want in zip(names, results, eager(model, args), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        same = got == want
        if want.is_floating_point():
            info = torch.finfo(want.dtype)
            allowed = min(roundings, 2 if info.bits == 16 else roundings) * info.eps
            close = got.double().isclose(want.double(), allowed, max(floor * allowed, info.tiny))
            same = (close if roundings else same & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan())
        faults += [(name, *(x[i].item() for x in (*args, got, want))) for i in (~same).nonzero()[:3, 0]]
    assert not faults, "\n".join(map(str, faults))


def every(dtypes, opsets=(9, 20)):
    """bfloat16 needs opset 13."""
    cases = [(dtype, max(opset, 13 * (dtype is torch.bfloat16))) for dtype in dtypes for opset in opsets]
    return pytest.mark.parametrize(("dtype", "opset"), cases, ids=str)


@every(FLOATS)
def test_functions_of_one_float(dtype, opset):
    compare(EXACT_UNARY, (edges(dtype, 100),), opset)
    compare(UNARY, (edges(dtype, 100),), opset, roundings=300 if dtype is torch.float64 else 8)


@every(FLOATS)
def test_functions_of_two_floats(dtype, opset):
    a, b = pairs(edges(dtype, 3))
    compare(EXACT_BINARY, (a, b), opset)
    compare(BINARY, (a, b), opset, roundings=8)
    compare(named("logaddexp logaddexp2 isclose"), (a, b), opset, roundings=8, floor=1)


@every(FLOATS)
def test_activations(dtype, opset):
    compare(ACTIVATIONS, (edges(dtype, 50),), opset, roundings=16, floor=1)


@every(FLOATS[:2], (9, 11, 20))
def test_division_with_rounding(dtype, opset):
    functions = named("fmod remainder floor_divide") | {"trunc": lambda a, b: a.div(b, rounding_mode="trunc")}
    if (dtype, opset) == (torch.float64, 9):
        with pytest.raises(torchferry.ExportError, match="needs opset 10"):
            exported(torch.fmod, pairs(edges(dtype)), opset_version=9)
        return
    a, b = pairs(edges(dtype, 7))
    # PyTorch's vector code gives NaN where the quotient overflows.
    kept = (a / b).isfinite() | ~a.isfinite() | ~(b.abs() > 0)
    compare(functions, (a[kept], b[kept]), opset, roundings=0.1)
    compare({str(n): lambda x, n=n: (x % n, x // n) for n in (0.7, -3, 2.0**40)}, (edges(dtype, 9) / 8,), opset, 0.1)


def integers(dtype):
    info = torch.iinfo(dtype)
    listed = [0, 1, -1, 2, -2, 3, 6, -7, 12, info.bits - 1, info.bits, info.max, info.max // 3, info.min + 1]
    return torch.tensor(listed).to(dtype)


@every(INTEGERS, (9, 13, 18))
def test_integers(dtype, opset):
    a, b = pairs(integers(dtype))
    functions = named("add sub mul pow maximum minimum fmax eq le gt gcd lcm heaviside logical_xor")
    functions |= named("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift")
    compare(functions, (a, b), opset)
    dividing = named("fmod remainder floor_divide") | {"one": lambda a, b: torch.div(1, b, rounding_mode="trunc") * a}
    compare(dividing, (a[b != 0], b[b != 0]), opset)
    with_numbers = {
        "arithmetic": lambda x: (x**5, x**0, 2**x, x // 3, x % 5, x.relu().clamp(1, 5), -x, x.abs(), x.sign()),
        "bits": lambda x: (x & 7, x & 0, x & 5, x | 9, x ^ 3, ~x, x << 3, x >> 2, 1 << x),
    }
    compare(with_numbers, (integers(dtype),), opset)


@every([torch.bool])
def test_bools(dtype, opset):
    functions = named("add mul maximum minimum fmin eq ne lt ge bitwise_and bitwise_xor logical_or")
    functions["others"] = lambda a, b: (a.sign(), a.signbit(), a.where(b, ~a), a + 1, a * 0.5, a / (b + 1), a**2)
    compare(functions, pairs(torch.tensor([False, True])), opset)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([torch.add, torch.mul, torch.div, torch.maximum, torch.lt, torch.atan2, torch.xlogy, torch.pow]),
    *[st.sampled_from([*FLOATS, *INTEGERS])] * 2,
    st.sampled_from([(), (4,), (3, 1)]),
)
def test_type_promotion(function, first, second, shape):
    check(function, ((torch.rand(3, 4) * 4 + 1).to(first), (torch.rand(shape) * 3 + 1).to(second)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_numbers_are_not_rounded_to_16_bits(dtype):
    functions = {"outside": lambda x: (x * 1e-7, x / 1e6, x / 64 / 64 * 1e5), "floor": lambda x: x // 7.77}
    compare(functions, (torch.linspace(1, 2000, 300).to(dtype),))
    check(lambda x: x / x.shape[0], torch.full([3], 6e4).to(dtype), torch.full([70000], 6e4).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_limits_that_16_bits_cannot_hold(dtype):
    def model(x):
        return (
            F.threshold(x, 0.3, 2),
            F.softplus(x, 1, 0.3),
            F.hardshrink(x, 0.3),
            x > 0.3,
            x[:4].histc(4, -1, 0.3),
            x**0.5,
        )

    check(model, torch.tensor([0.3, -0.3, 0.1, 1, -math.inf]).to(dtype))


def test_float64_constants_survive_the_runtimes_optimiser():
    near = 1 + 1e-9

    def model(x):
        zero, one = x.abs(), x.exp()
        return tuple(y * 3 for y in (zero + 1e-60, zero - 1e-60, one * near, one / near, one.new_tensor(near) / one))

    compare({"nearly_neutral": model}, (torch.zeros(3, dtype=torch.float64),))


def test_the_logarithm_of_a_small_sigmoid_is_finite():
    check(lambda x: x.sigmoid().log(), torch.linspace(-80, 20, 30))


@every(FLOATS[:2])
def test_logarithms_are_exact_at_powers(dtype, opset):
    compare(named("log2"), (2 ** torch.arange(-120, 120).to(dtype),), opset)
    compare(named("log10"), (torch.tensor([10.0**k for k in range(-20, 20)], dtype=dtype),), opset)


@every(FLOATS[:2])
def test_ldexp(dtype, opset):
    x, exponent = torch.cartesian_prod(edges(dtype), torch.tensor([-2000, -140, -1, 0, 5, 140, 1030], dtype=dtype)).T
    compare(named("ldexp"), (x.contiguous(), exponent.int()), opset)


@every(FLOATS[:2], (9, 13))
def test_softmax(dtype, opset):
    def model(x):
        return x.softmax(0), x.log_softmax(1), x.log_softmax(0), x.sum().softmax(0)

    extreme = torch.tensor([[-math.inf, 0, 1000], [-math.inf] * 3, [math.nan, -1000, 1]], dtype=dtype)
    check(model, torch.randn(4, 5, dtype=dtype), extreme, torch.ones(0, 2, dtype=dtype), opset=opset)
    check(model, torch.randn(4, 5, dtype=dtype), torch.ones(2, 0, dtype=dtype), opset=opset)
    if dtype is torch.float64:
        compare({"log_softmax": lambda x: x.log_softmax(0)}, (torch.randn(50, dtype=dtype),), opset, roundings=16)


@pytest.mark.parametrize("name", ["relu6", "elu", "selu", "celu", "gelu", "mish", "softplus", "hardswish", "hardtanh"])
def test_common_activations_are_one_node(name):
    assert len(operators(check(getattr(F, name), torch.randn(2, 3) * 9))) == 1
