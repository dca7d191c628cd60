"""TorchScript models: scripted, traced and loaded, alone and inside eager models."""

import enum
import io
import math
import subprocess
import sys
from typing import NamedTuple

import onnx
import pytest
import torch
from harness import all_operators, assert_same, check, eager, exported, operators, run
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn import functional

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
ROWS = [torch.randn(n, 4, generator=torch.Generator().manual_seed(n)) for n in (3, 8, 1)]


def loaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def network():
    blocks = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())
    return nn.Sequential(blocks, nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


KINDS = {
    "scripted": lambda model, args: torch.jit.script(model),
    "traced": torch.jit.trace,
    "scripted and loaded": lambda model, args: loaded(torch.jit.script(model)),
    "traced and loaded": lambda model, args: loaded(torch.jit.trace(model, args)),
    "frozen": lambda model, args: torch.jit.freeze(torch.jit.script(model)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_network_gives_the_graph_of_its_eager_twin(kind):
    model, x = network().eval(), torch.randn(2, 3, 8, 8)
    proto = check(KINDS[kind](model, x), x, torch.randn(3, 3, 11, 9), verify=True)
    assert operators(proto) == operators(check(model, x, torch.randn(3, 3, 11, 9)))


@pytest.mark.parametrize("kind", ["scripted", "traced and loaded"])
def test_names_show_module_paths(kind):
    x = torch.randn(2, 3, 8, 8)
    model = network().eval()
    protos = [exported(m, x, do_constant_folding=False) for m in (model, KINDS[kind](model, x))]
    want, got = (
        [[x.name for x in part] for part in (p.graph.node, p.graph.initializer, p.graph.input)] for p in protos
    )
    assert got == want


def test_training_mode_is_exported_as_eval_and_left():
    script, x = torch.jit.script(network()), torch.randn(2, 3, 8, 8)
    state = {name: value.clone() for name, value in script.state_dict().items()}
    protos = [exported(model, x, verify=True) for model in (script, script.forward, lambda x: script.forward(x))]
    assert all(module.training for module in script.modules())
    torch.testing.assert_close(dict(script.state_dict()), state)
    for proto in protos:
        assert_same(run(proto, x), eager(script.eval(), (x,)))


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


def pad_to(x: Tensor, multiple: int, scale: float, sizes: list[int], dtype: torch.dtype):
    sizes.append(1)
    return functional.pad(x, [0, 0, 0, -x.size(0) % multiple]).to(dtype) * (scale / 2) * sizes[0]


def test_an_eager_model_calls_scripts():
    helper = torch.jit.script(pad_to)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))

        def forward(self, x):
            sizes = [x.shape[0]]
            return helper(self.inner(x), 4, scale=3, sizes=sizes, dtype=torch.float64) * len(sizes)

    interpret = torch.ScriptFunction.__call__, torch.ScriptMethod.__call__
    proto = check(Outer().eval(), *ROWS, verify=True, do_constant_folding=False)
    assert "inner.0.weight" in [x.name for x in proto.graph.initializer]
    assert (torch.ScriptFunction.__call__, torch.ScriptMethod.__call__) == interpret


def test_two_modules_that_are_called_by_their_methods_keep_their_own_weights():
    first, second = (torch.jit.script(nn.Linear(4, 4)) for _ in range(2))
    check(lambda x: second.forward(first.forward(x)), *ROWS, do_constant_folding=False)


class Counter(nn.Module):
    history: list[int]

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.last = 0, [7], torch.zeros(1)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.total += x.sum(0)
        self.last = x * len(self.history)
        return self.last + self.total * self.calls

    @torch.jit.export
    def doubled(self, y):
        return self.forward(y) * 2


def test_state_is_seen_within_a_run_and_undone_after_it():
    script = torch.jit.script(Counter())

    def twice(x, counter=script):
        counter(x)
        counter.calls += 10
        return counter(x) + counter.last * sum(counter.history)

    for model, twin in [
        (script, Counter()),
        (script.doubled, Counter().doubled),
        (twice, lambda x: twice(x, Counter())),
    ]:
        proto = exported(model, ROWS[0], dynamic_shapes=({0: "n"},), verify=True)
        assert_same(run(proto, ROWS[1]), eager(twin, (ROWS[1],)))
        assert (script.calls, script.history, script.last.tolist(), script.total.any()) == (0, [7], [0], False)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(4)

    def forward(self, x):
        before, self.last = self.last, self.last + x.sum(0)
        return x + before


def in_a_branch(self, x):
    if x.sum() > 0:
        x = self.inner(x)
    return self.inner(x)


def in_a_loop(self, x):
    for _ in range(x.size(0)):
        x = self.inner(x) / 8
    return self.inner(x)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("forward", [in_a_branch, in_a_loop])
def test_state_that_a_script_changes_under_dynamic_control(forward, whole):
    def made(convert):
        model = type(f"Model_{forward.__name__}", (nn.Module,), {"forward": forward})()
        model.inner = convert(Remembers())
        return model

    model = made(torch.jit.script)
    proto = exported(torch.jit.script(model) if whole else model, ROWS[0].abs(), dynamic_shapes=({0: "n"},))
    for x in (ROWS[1].abs(), -ROWS[2].abs()):
        assert_same(run(proto, x), eager(made(lambda inner: inner), (x,)))


def test_what_cannot_be_exported_is_refused_on_the_side_not_taken():
    def function(x: Tensor):
        if x.sum() < 0:
            with torch.autocast("cpu"):
                x = x @ x.t()
        return x

    with pytest.raises(torchferry.ExportError, match="with autocast"):
        exported(torch.jit.script(function), ROWS[0].abs())


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.chosen = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()]), 1
        self.layers[0].register_forward_hook(halve)

    @torch.jit.ignore
    def in_python(self, x: Tensor) -> Tensor:
        return x * x.shape[0] + self.chosen

    def forward(self, x: Tensor, extra: int | list[int] = 2):
        for layer in self.layers:
            x = layer(x)
        chosen: Layer = self.layers[self.chosen]
        return self.in_python(chosen.forward(x)) * (extra if isinstance(extra, int) else extra[0])


def halve(module, inputs: tuple[Tensor], output: Tensor):
    return output / 2


def test_hooks_interfaces_unions_and_ignored_methods():
    script = torch.jit.script(Mixed())
    check(script, *ROWS, verify=True)
    check(script, (ROWS[0], [5]))


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


class Affine:
    def __init__(self, scale: float, mode: Mode):
        self.scale = scale
        self.mode = mode

    def apply(self, x: Tensor):
        return x * self.scale if self.mode == Mode.MULTIPLY else x + self.scale * self.mode.value


class WithObjects(nn.Module):
    def __init__(self):
        super().__init__()
        self.affine = Affine(3.0, Mode.MULTIPLY)

    def forward(self, x):
        return Affine(float(x.size(0)), Mode.ADD).apply(self.affine.apply(x))


def test_classes_and_enums_also_in_a_process_that_lacks_them(tmp_path):
    script = torch.jit.script(WithObjects())
    check(script, *ROWS, verify=True)
    script.save(tmp_path / "model.pt")
    program = (
        "import sys, torch, torchferry\n"
        "model = torch.jit.load(sys.argv[1])\n"
        "torchferry.export(model, torch.randn(3, 4), sys.argv[2], dynamic_shapes=({0: 'n'},))\n"
        "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt", tmp_path / "model.onnx"], check=True)
    assert_same(run(onnx.load(tmp_path / "model.onnx"), ROWS[1]), eager(script, (ROWS[1],)))


def test_a_scripted_lstm():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.lstm(x)

    proto = check(torch.jit.script(Recurrent()), torch.randn(2, 5, 4), torch.randn(3, 2, 4), verify=True)
    assert operators(proto).count("LSTM") == 2


def padded(batch, length):
    return torch.randn(batch, length, 8), torch.arange(length) > torch.arange(batch)[:, None] + 1


class Encoder(nn.Module):
    def __init__(self, nested=True):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def test_a_scripted_transformer_encoder_matches_its_ordinary_path():
    model, axes = Encoder().eval(), {0: "batch", 1: "length"}
    proto = exported(torch.jit.script(model), padded(2, 5), dynamic_shapes=(axes, axes), verify=True)
    args = padded(3, 7)
    assert_same(run(proto, args), [model(*args).detach()])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_the_fused_encoder_layer():
    with torch.no_grad():
        traced = torch.jit.trace(Encoder(nested=False).eval(), padded(2, 5))
    assert "_transformer_encoder_layer_fwd" in str(traced.inlined_graph)
    check(traced, padded(2, 5), padded(3, 7))


def test_names_and_strings_stay_text():
    odd = "a'] + 1 / 0 #\n\"{0}\\"

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({odd: nn.Tanh()})

        def forward(self, x):
            for name, layer in self.layers.items():
                x = layer(x) * len(name)
            return x

    check(torch.jit.script(Odd()), *ROWS)


class Unexportable(nn.Module):
    def forward(self, x):
        y = x + 1
        return torch.linalg.eigvals(y).real


@pytest.mark.parametrize("kind", ["scripted", "traced", "scripted and loaded"])
def test_an_error_names_the_original_line_and_module(kind):
    x = torch.randn(4, 4)
    with pytest.raises(torchferry.ExportError) as caught:
        torchferry.export(KINDS[kind](nn.Sequential(nn.Sequential(nn.Tanh(), Unexportable())), x), x)
    origin = caught.value.blockers[0].origin
    assert (origin.file, origin.module) == (__file__, "0.1")
    assert "return torch.linalg.eigvals(y).real" in str(caught.value)


def test_a_raised_exception_keeps_its_message_and_line():
    with pytest.raises(torchferry.ExportError, match=r"(?s)assert x.dim\(\) == 2.*got 1 axes"):
        torchferry.export(torch.jit.script(checks), torch.ones(3))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without MKLDNN.")
def test_mkldnn_tensors_are_refused():
    script = torch.jit.optimize_for_inference(torch.jit.script(network().eval()))
    with pytest.raises(torchferry.ExportError, match="optimize_for_inference"):
        torchferry.export(script, torch.randn(1, 3, 8, 8))


def test_a_module_without_forward_is_refused():
    class Methods(nn.Module):
        @torch.jit.export
        def encode(self, x):
            return x + 1

    with pytest.raises(torchferry.ExportError, match="Pass one of its methods"):
        torchferry.export(loaded(torch.jit.script(Methods())), ROWS[0])
