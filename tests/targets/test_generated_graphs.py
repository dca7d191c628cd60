"""Random chains of operators against eager PyTorch: in each dtype, at each opset, with sizes down to 0.

ONNX Runtime runs them with its own rewrites on, so faults in those show too.
For a long run: pytest tests/targets/test_generated_graphs.py --hypothesis-profile=long
"""

import random

import torch
import torch.nn.functional as F
from harness import check
from hypothesis import given, note, settings
from hypothesis import strategies as st

from torchferry import ExportError
from torchferry.targets.onnx import OPSETS

DTYPES = ["float32"] * 4 + [
    "float64",
    "float16",
    "bfloat16",
    "int64",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
# x is the latest tensor, y any earlier one, a and b are axes of x, k is a small number and n a small count.
MOVES = """
{x}.transpose({a}, {b}); {x}.transpose(-1, -2); {x}.movedim({a}, {b}); {x}.unsqueeze({a}); {x}.flatten({a}, {b})
{x}.unflatten({a}, (2, {x}.shape[{a}] // 2)); {x}.reshape({x}.shape[::-1]); {x}.reshape({y}.shape); {x}.flatten()
{x}.unsqueeze({a}).expand(*{x}.shape[:{a}], {n}, *{x}.shape[{a}:]); {x}.expand_as({y}); {x}.repeat_interleave(2, {a})
{x}.repeat({n}, *[1] * ({x}.ndim - 1)); {x}.flip({a}); {x}.roll({k}, {a}); {x}.select({a}, {k}); {x}[{k}:]; {x}[:{k}]
{x}[..., {k}::2]; {x}[:, :{k}]; {x}[: {y}.shape[0]]; {x}.split([1, {x}.shape[{a}] - 1], {a})[1]
{x}.diagonal(0, {a}, {b}); torch.cat([{x}, {y}], {a}); torch.stack([{x}, {x}], {a}); {x}.tril({k}); {x}.triu({k})
{x}.unfold({a}, 2, {n}); F.pad({x}, ({k}, {n})); F.pad({x}, (0, 1, {n}, {k}), value=1)
F.pad({x}, (1, {n}), 'replicate'); F.pad({x}, (1, 0), 'reflect'); F.pixel_shuffle({x}, 2)
F.interpolate({x}, scale_factor=2.0); {x}.index_select({a}, torch.tensor([0, {n}, 0]))
{x}[torch.arange({x}.shape[0]) // 2]; {x}[:, [-1, 0]]; {x}.gather({a}, ({y} > 0).long()); {x}[{y} > 0]
{x}[{x}.new_ones({x}.shape[0], dtype=torch.long).cumsum(0) % 2 > 0]
"""
CONTINUOUS = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} + {k}; {x} * {k}; {k} - {x}; -{x}; {x}.abs(); {x}.relu(); {x} ** 2
{x} + {y}.shape[0]; {x}.clamp({k}, 3); {x}.clamp(min={k}); torch.maximum({x}, {y}); torch.minimum({x}, {y})
{x} + weight({x}, 4); {x} * weight({x}, 4); {x}.sum({a}); {x}.sum({a}, keepdim=True); {x}.sum(); {x}.prod({a})
{x}.amax({a}); {x}.cumsum({a}); {x}.amin(({a}, {b}), keepdim=True); {x} @ {y}; {x} @ {y}.mT; {x}.mT @ {y}
{x} @ weight({x}, 4, 4); {x} @ weight({x}, 4); weight({x}, 2, 4) @ {x}; F.linear({x}, weight({x}, 4, 4), weight({x}, 4))
{x}.sort({a})[0]; {x}.topk({n}, {a})[0]; F.conv1d({x}.mT, weight({x}, 4, 4, {n}), padding=1)
F.conv2d({x}.movedim(-1, -3), weight({x}, 4, 4, 1, 2), weight({x}, 4))
F.conv_transpose1d({x}.mT, weight({x}, 4, 2, 2), stride={n}); F.max_pool1d({x}, 2, {n}, ceil_mode=True)
F.max_pool2d({x}, 2, {n}, 1); {x}.index_add({a}, torch.arange({x}.shape[{a}]) // 2, {x}); {x}.cumprod({a})
{x}.scatter_reduce({a}, torch.zeros_like({x}).long(), {x}, 'amax'); ({x} + 1).slice_scatter({x}[1:], 0, 1); {x}.double()
"""
# What jumps comes only after steps that do not round, so that no comparison depends on rounding.
JUMPS = """
{x}.abs().to(torch.{dtype}); {x}.float(); {x}.long(); {x}.half(); {x}.bool(); {x} > {y}; {x} >= {k}; {x} <= {y}
{x} == {y}; {x} != {k}; ~{x}; {x} & {y}; {x} | {y}; {x} ^ {y}; {x} % 3; {x} // 2; {x}.fmod(2); {x}.sign(); {x} / 2
{x}.round(); {x}.floor(); torch.where({x} > {k}, {x}, {y}); {x}.masked_fill({y} < 0, 1); {x}.any({a}); {x}.all({a})
{x}.argmax({a}); {x}.min({a})[1]; {x}.argsort(stable=True, dim={a}); {x}.nonzero(); {x}.cummax({a})[1]
{x}.count_nonzero({a}); {x} << 1; F.max_pool1d({x}, 2, {n}, return_indices=True)[1]; {x}.isinf()
torch.arange({x}.shape[{a}]) * {k} >= {k}
"""
ROUNDING = """
{x}.sigmoid(); {x}.tanh(); {x}.softmax({a}); {x}.log_softmax({a}); {x}.mean({a}); {x} / 3; F.gelu({x}); F.silu({x})
F.hardswish({x}); F.elu({x}); F.leaky_relu({x}); F.softplus({x}); {x}.logsumexp({a}); {x}.norm(dim={a}); {x}.sin()
F.layer_norm({x}, (4,), eps=1); F.rms_norm({x}, (4,), eps=1); F.avg_pool1d({x}, 2, {n}, 1, ceil_mode=True)
F.adaptive_avg_pool2d({x}[None], {n}); F.interpolate({x}, scale_factor=2.0, mode='linear'); F.instance_norm({x}, eps=1)
F.batch_norm({x}.mT, weight({x}, 4), weight({x}, 4).abs() + 1); F.scaled_dot_product_attention({x}, {y}, {y})
"""
MOVES, CONTINUOUS, JUMPS, ROUNDING = (
    text.strip().replace("\n", "; ").split("; ") for text in (MOVES, CONTINUOUS, JUMPS, ROUNDING)
)
SIZES = [(3, 5), (6, 2), (1, 4), (2, 1), (0, 3), (2, 0), (0, 0)]
# Given an empty tensor, PyTorch does not check these operators' arguments, and some of them then crash.
_UNCHECKED = ("softmax", "_norm", "attention", "conv_transpose", "mode=", "mean", "adaptive")
# Casts of NaN are undefined, and docs/limits.md lists the rest.
_FINITE_ONLY = (".to(", ".long()", "max_pool", "mode=", "attention", "log_softmax", "gelu")
_EXACT_UP_TO = 256  # Whole numbers, in bfloat16.


def weight(like, *shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 5 - 2).reshape(shape).to(like.dtype)


def drawn(shape, dtype, extreme, generator):
    """Small whole numbers. If `extreme`, a few are not finite, or near the ends of an integer type."""
    x = torch.randint(-3, 4, shape, generator=generator).to(dtype)
    if not extreme or dtype is torch.bool:
        return x
    limits = None if dtype.is_floating_point else torch.iinfo(dtype)
    rare = [limits.max, limits.min + 1, limits.max // 3] if limits else [torch.nan, torch.inf, -torch.inf]
    choice = torch.randint(24, shape, generator=generator)
    return torch.where(choice < 3, torch.tensor(rare, dtype=dtype)[choice % 3], x)


def tried(expression, names):
    """The value, or None if PyTorch raises an error, if it has no one answer, or if the value grows too large."""
    if any(name in expression for name in _UNCHECKED) and not all(x.numel() for x in names.values()):
        return None
    if any(name in expression for name in _FINITE_ONLY) and not all(x.isfinite().all() for x in names.values()):
        return None
    try:
        y = eval(expression, globals(), names)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        return None
    rounds = y.is_floating_point() and (y[y.isfinite()].abs() > _EXACT_UP_TO).any()
    return y if y.numel() < 3000 and y.ndim < 6 and not rounds else None


def generated(seed):
    """The source of a function, its inputs, and options for its export."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype, opset = getattr(torch, rng.choice(DTYPES)), rng.choice([*OPSETS, 9, 10, 11, 13])
    opset = max(opset, 13) if dtype is torch.bfloat16 else opset
    sizes = SIZES[: 4 if opset < 14 else None] if rng.random() < 0.8 else [rng.choice(SIZES)] * 2
    extreme = rng.random() < 0.3
    runs = [{"v0": drawn((*size, 4), dtype, extreme, generator)} for size in sizes]
    lines, exact, length = [], True, rng.randint(2, 8)
    for _ in range(10 * length):
        x, kind = f"v{len(lines)}", rng.choice([MOVES, MOVES, CONTINUOUS, CONTINUOUS, JUMPS, ROUNDING])
        a, b = (rng.randrange(runs[0][x].ndim or 1) for _ in "ab")
        blanks = {"y": rng.choice(list(runs[0])), "k": rng.randint(-2, 2), "n": rng.randint(1, 2)}
        expression = rng.choice(kind).format(x=x, a=a, b=b, dtype=rng.choice(DTYPES), **blanks)
        results = [tried(expression, names) for names in runs]
        # An empty input on which PyTorch fails is dropped. The others must all work.
        fails = any(
            y is None and (names["v0"].numel() or names is runs[0]) for y, names in zip(results, runs, strict=True)
        )
        narrow = any(y.dtype in (torch.float16, torch.bfloat16) for y in runs[0].values())
        if fails or len(lines) == length or (not exact and (narrow or kind is JUMPS or " > " in expression)):
            continue
        lines.append(f"    v{len(lines) + 1} = {expression}")
        runs = [names | {f"v{len(lines)}": y} for y, names in zip(results, runs, strict=True) if y is not None]
        exact &= kind is not ROUNDING
    source = "\n".join(["def function(v0):", *lines, f"    return v{len(lines)}"])
    return source, [names["v0"] for names in runs], {"opset": opset, "optimize": rng.random() < 0.7}


class OnWeight(torch.nn.Module):
    """The function of a stored tensor, so that it is folded."""

    def __init__(self, function, x):
        super().__init__()
        self.function, self.stored = function, torch.nn.Buffer(x)

    def forward(self):
        return self.function(self.stored)


@settings(max_examples=120 if settings().derandomize else settings().max_examples)
@given(st.integers(0, 2**32))
def test_generated_graph(seed):
    source, inputs, options = generated(seed)
    note(f"{source}\n{inputs[0].dtype} {[list(x.shape) for x in inputs]} {options}")
    scope = {"torch": torch, "F": F, "weight": weight}
    exec(source, scope)
    try:
        check(scope["function"], *inputs, **options)
        check(OnWeight(scope["function"], inputs[0]), (), **options)
    except ExportError as error:
        assert "fault in torchferry" not in str(error)
