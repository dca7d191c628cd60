"""TorchScript modules: scripted, traced and loaded, alone and inside eager models."""

import enum
import io
import subprocess
import sys

import onnx
import pytest
import torch
from harness import assert_same, check, eager, exported, operators, run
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
