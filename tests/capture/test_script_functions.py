"""TorchScript's language: containers, numbers and control flow."""

import io
import math
from typing import NamedTuple

import pytest
import torch
from harness import all_operators, check, operators
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.nn import functional

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
ROWS = [torch.randn(n, 4, generator=torch.Generator().manual_seed(n)) for n in (3, 8, 1)]


def loaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Pair(NamedTuple):
    total: Tensor
    rows: int


def containers(x: Tensor, scale: float = 2, bias: Tensor | None = None):
    parts = {"left": x[:, :2], "right": x[:, 2:]}
    parts["sum"] = parts["left"] + parts["right"]
    a, b = x.chunk(2, 1)
    items = [a, b]
    items += list(parts.values())
    items.insert(0, items.pop() * scale)
    del items[1]
    assert isinstance(items, list) and not isinstance(bias, tuple)
    if bias is not None:
        items[0] = items[0] + bias
    return Pair(torch.cat(items[::-1], 1), len(x)), {"keys": len(parts)}


def size_arithmetic(x: Tensor):
    n, width = x.size()
    half = max(n // 2, 1)
    sizes = list(x.shape)
    sizes[-1] = -1
    scale = float(n) ** 0.5 + math.sqrt(n) + min(n, 2.5) + n / width + math.ceil(n / 2) + (-n) % 3 + abs(2 - n)
    return x[:half].reshape(half * width) * scale, x.view(sizes), torch.tensor([n, 2]), torch.zeros(int(n * 1.5))


def values_as_numbers(x: Tensor):
    count = int((x > 0).sum())
    return x.flatten()[:count] * float(x.max()), torch.tensor(x.min().item() * 2.0), int(bool(x.sum() > 0))


def unlike_python(x: Tensor):
    large, (whole, rest) = x.size(0) > 2, divmod(x.size(0), 2)
    return x * (1.0 // 0.1) + "aXa".count("a") + 2**-1, int(large is True), whole - rest


def dtypes_and_devices(x: Tensor):
    y = torch.ones(x.size(0), 1, dtype=x.dtype, device=x.device).to(torch.float64)
    if x.dtype == torch.float32 and x.device.type == "cpu" and x.is_contiguous():
        y = y + x.to(y.dtype)
    return y, x.t().contiguous().long(), torch.tensor([0.1], dtype=torch.float64), torch.as_tensor(x)


def checks(x: Tensor):
    assert x.dim() == 2, f"got {x.dim()} axes"
    if x.size(0) < 1:
        raise ValueError(f"{x.size(0)} rows")
    if x.shape != (x + 1).shape:
        raise ValueError("never")
    return x.relu()


def writes(x: Tensor):
    y = x.clone()
    y[:, 0] = 1.0
    y[:, 1:3].mul_(2)
    y[y < 0] = 0.5
    with torch.no_grad():
        y += 1
    return y


def forks(x: Tensor):
    return torch.jit.wait(torch.jit.fork(checks, x)) + 1


def static_loops(x: Tensor):
    rows = []
    for i in range(6, 0, -2):
        if i == 4:
            continue
        rows.append(x * i)
    k = 0
    while True:
        k += 1
        if k > 2:
            break
    for row in rows:
        x = x + row * k
    return x


def resizes(x: Tensor):
    return functional.interpolate(x[None, None], size=[x.size(0) * 2, 8], mode="bilinear", align_corners=False)


@pytest.mark.parametrize("load", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        containers,
        size_arithmetic,
        values_as_numbers,
        unlike_python,
        dtypes_and_devices,
        checks,
        writes,
        forks,
        static_loops,
        resizes,
    ],
)
def test_straight_code_needs_no_control_flow(function, load):
    script = torch.jit.script(function)
    extra = (1.5, None) * (function is containers)  # A saved function loses its defaults.
    proto = check(loaded(script) if load else script, *((x, *extra) for x in ROWS), verify=True)
    assert not [op for op in all_operators(proto.graph) if op in ("If", "Loop") or "Sequence" in op]


def test_ports_are_named_as_in_the_script():
    result = torchferry.export(torch.jit.script(containers), ROWS[0], kwargs={"bias": torch.ones(2), "scale": 3})
    assert result.input_names == ["x", "bias"]
    assert result.output_names == ["output_0_total", "output_0_rows", "output_1_keys"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("load", [False, True])
def test_a_trace_keeps_its_size_arithmetic(load):
    def function(x):
        n = x.size(0)
        return x.view(n * x.size(1) // 2, 2)[: 2 * n - 1] * 0.5 / n, torch.arange(n + 1), x.new_zeros(n % 3 + 1)

    traced = torch.jit.trace(function, ROWS[0])
    check(loaded(traced) if load else traced, *ROWS, verify=True)


def branches(x: Tensor):
    if x.size(0) > 4 and bool(x.sum() > -100):
        return x[:4] * 2
    return x - 1 if x.mean() > 0 else x + 1


def nested_returns(x: Tensor):
    if x.size(0) > 2:
        if x.size(0) > 5:
            return x * 2
        x = x + 1
    return x.sin()


def for_rows(x: Tensor):
    state, states = torch.zeros(4), []
    for row in x:
        state = torch.tanh(state + row)
        states.append(state)
    return torch.stack(states)


def until_large(x: Tensor):
    steps = 0
    while x.abs().sum() < 100:
        x = x * 2
        steps += 1
    return x, steps


def breaks(x: Tensor):
    total = torch.zeros(4)
    for i in range(x.size(0)):
        if i == 1:
            continue
        if i > 5:
            break
        total = total + x[i]
    return total


def returns_from_a_loop(x: Tensor):
    for i in range(x.size(0)):
        if x[i].sum() > 1:
            return x[i] * 2
    return x[0]


def pieces(x: Tensor):
    kept: list[Tensor] = []
    for piece in x.split(2):
        if piece.sum() > -1:
            kept += [piece * 2]
    kept.append(x)
    return torch.cat(kept)


def decodes(x: Tensor):
    tokens = [0]
    while len(tokens) < 6 and tokens[-1] != 3:
        tokens.append(int(x[len(tokens) % x.size(0)].argmax()))
    return torch.tensor(tokens), max(tokens)


def nested_loops(x: Tensor):
    y = x.clone()
    for i, row in enumerate(x.unbind(0)):
        for j in range(i, -1, -2):
            y[j] += row * float(j)
    return y


@pytest.mark.parametrize("load", [False, True])
@pytest.mark.parametrize(
    "function",
    [branches, nested_returns, for_rows, until_large, breaks, returns_from_a_loop, pieces, decodes, nested_loops],
)
def test_control_flow(function, load):
    script = torch.jit.script(function)
    proto = check(loaded(script) if load else script, *ROWS, ROWS[0].abs(), -ROWS[1].abs(), verify=True)
    assert {"If", "Loop"} & set(operators(proto))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        st.sampled_from(["n", "n", "3", "-2", "1.5"]),
        lambda inner: st.builds(
            str.format,
            st.sampled_from(
                [
                    *(f"({{}} {symbol} {{}})" for symbol in "+-*"),
                    *("({} // 2)", "({} % 3)", "({} / 4)", "min({}, {})", "max({}, {})", "abs({})", "int({})"),
                    *("float({})", "round({})", "math.floor({})", "int({} < {})"),
                ]
            ),
            inner,
            inner,
        ),
        max_leaves=6,
    )
)
def test_scalar_operators_mean_what_they_mean_in_torchscript(expression):
    text = f"def f(x):\n    n = x.size(0)\n    return x * {expression.replace('math.', 'torch.')}\n"
    check(torch.jit.CompilationUnit(text).f, *ROWS)


def test_a_raised_exception_keeps_its_message_and_line():
    with pytest.raises(torchferry.ExportError, match=r"(?s)assert x.dim\(\) == 2.*got 1 axes"):
        torchferry.export(torch.jit.script(checks), torch.ones(3))
