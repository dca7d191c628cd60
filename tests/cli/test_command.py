import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from command import outputs, refusal, run
from onnx import TensorProto, helper, numpy_helper

import torchferry

SOURCE = """
import torch
from torch import nn

print("importing")

def build():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU())

def with_example():
    return build(), torch.randn(5, 3)

def on_meta():
    with torch.device("meta"):
        return build()

def calibrated():
    model = build()
    model.largest = float(model[0].weight.max())
    return model

def quantised():
    return torch.ao.quantization.quantize_dynamic(build().eval(), {nn.Linear})

def broken():
    raise KeyError("no such layer")

class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.b(self.a(x))

class Extra(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.gain = 1

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def forward(self, x):
        return super().forward(x) * self.gain

def leaving(x):
    raise SystemExit(0)

def pair(x, y=None, z=None):
    return {"less": x - (y if z is None else 2 * z), "more": x + 1}

def double(x):
    return 2 * x

def by_batch(x):
    return x * x.shape[0]

def by_sign(x):
    return 2 * x if x.abs().max() < 20 else x

def scatter(x, index):
    return torch.zeros(4, 3).index_add(0, index, x)

def rounded(x):
    return x.to(torch.bfloat16)

def undefined(x):
    return x * torch.nan

def noisy(x):
    return x + torch.rand_like(x)

def stopped(x):
    raise KeyboardInterrupt

def constant():
    return torch.ones(2)

def without_inputs():
    return constant

def blocked(x):
    return torch.linalg.eig(x)[0].real

def unfaithful(x):
    return x + torch.onnx.is_in_onnx_export()
"""
X = ("--input", "x:float32[batch=2,3]")
SQUARE = ("--input", "x:[3,3]")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my model.py").write_text(SOURCE)


@pytest.fixture
def trained():
    torch.manual_seed(7)
    model = runpy.run_path("my model.py")["build"]()
    model(torch.randn(8, 3))
    return model.eval()


def assert_exports(model, *arguments):
    name = run("export", *arguments, "-o", "m.onnx", "--json").report["files"][0]["inputs"][0]["name"]
    x = torch.randn(5, 3)
    torch.testing.assert_close(*outputs("m.onnx", **{name: x}).values(), model(x))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_export_then_verify_then_inspect():
    shown = run("export", "my model.py:build", *X, "--opset", 11, "--output-name", "y", "-o", "m.onnx").out
    assert "Wrote m.onnx (opset 11" in shown and "Verified on" in shown
    assert "matches" in run("verify", "my model.py:build", *X, "m.onnx").out
    report = run("inspect", "m.onnx", "--json").report
    assert (report["opset"], report["inputs"], report["outputs"]) == (
        11,
        [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}],
        [{"name": "y", "dtype": "float32", "shape": ["batch", 4]}],
    )


def test_json_is_all_of_stdout():
    ran = run("export", "my model.py:with_example", "-o", 'it\'s "[bold]" 名.onnx', "--json")
    (file,) = ran.report["files"]
    assert file["path"] == 'it\'s "[bold]" 名.onnx' and Path(file["path"]).stat().st_size == file["size"]
    assert file["inputs"][0]["shape"] == [5, 3] and file["verification"]["inputs"][0] == "the example"
    assert "importing" in ran.err


def test_a_terminal_shows_progress(monkeypatch):
    assert "Exporting" not in run("export", "my model.py:double", *X, "-o", "[red].onnx").err
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "Exporting and verifying [red].onnx" in run("export", "my model.py:double", *X, "-o", "[red].onnx").err


def test_a_library_is_compiled_with_tvm():
    tvm = pytest.importorskip("tvm")
    assert "Verified" in run("export", "my model.py:double", *X, "-o", "m.so").out
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("./m.so"), tvm.cpu())
    assert "only for ONNX" in refusal("export", "my model.py:double", *X, "-o", "m.so", "--opset", 11)
    result = machine["main"](tvm.runtime.tensor(np.ones((5, 3), np.float32)))
    assert (result if hasattr(result, "numpy") else result[0]).numpy().tolist() == [[2, 2, 2]] * 5


@pytest.mark.filterwarnings("ignore")
def test_custom_operators():
    Path("own.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('command::flip_sign', mutates_args=())\n"
        "def flip_sign(x: torch.Tensor) -> torch.Tensor: return torch.from_numpy(-x.numpy())\n"
        "def model(x): return flip_sign(x)\n"
        "TABLE = {torch.ops.command.flip_sign.default: lambda g, x: g.Neg(x)}\n"
    )
    assert "--translations" in run("check", "own.py:model", *X, code=3).err
    run("check", "own.py:model", *X, "--translations", "own.py:TABLE")
    assert_exports(torch.neg, "own.py:model", *X, "--translations", "own.py:TABLE")
    assert "must name a dict" in refusal("check", "own.py:model", *X, "--translations", "own.py:model")
    assert "cannot load" in refusal("verify", "own.py:model", *X, "m.onnx", "--custom-op-library", "own.py")
    assert "com.example=2" in refusal("export", "own.py:model", *X, "-o", "m.onnx", "--custom-opset", "com.example")
    fallback = ["--aten-fallback", "--custom-opset", "org.pytorch.aten = 3"]
    assert "Not verified" in run("export", "own.py:model", *X, "-o", "m.onnx", *fallback).out
    assert run("inspect", "m.onnx", "--json").report["opsets"]["org.pytorch.aten"] == 3


def test_a_source_file_as_windows_saves_it():
    Path("saved.PY").write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    assert_exports(lambda x: 2 * x, "saved.PY:by_sign", *X)


def test_a_module_by_its_dotted_name():
    Path("ferried").mkdir()
    Path("ferried/nets.py").write_text(SOURCE)
    assert_exports(lambda x: 2 * x, "ferried.nets:double", *X)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_exported_programs(trained):
    torch.jit.save(torch.jit.script(trained), "m.pt")
    assert_exports(trained, "m.pt", *X)
    program = torch.export.export(trained, (torch.randn(2, 3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, "m.pt2")
    assert_exports(trained, "m.pt2")
    assert_exports(trained, "m.pt2", *X)
    run("verify", "m.pt2", "m.onnx")
    assert "Give it as MODEL" in refusal("check", "my model.py:build", *X, "--weights", "m.pt")
    program.example_inputs = (Payload(),), {}
    torch.export.save(program, "m.pt2")
    assert "--trust-code" in refusal("check", "m.pt2", *X) and not Path("ran").exists()


def test_inputs_go_to_parameters_by_name_or_in_order():
    x, y = torch.randn(2, 3), torch.randn(3)
    run("export", "my model.py:pair", "-i", "Z:[3]", "-i", "X:[n,3]", "-o", "m.onnx")
    torch.testing.assert_close(outputs("m.onnx", x=x, z=y)["less"], x - 2 * y)
    run("export", "my model.py:pair", "-i", "a:[n,3], b:[3]", "-o", "m.onnx")
    torch.testing.assert_close(outputs("m.onnx", a=x, b=y)["less"], x - y)
    assert "no parameter 'xx'" in refusal("check", "my model.py:pair", "-i", "y:[3]", "-i", "xx:[3]")


@pytest.mark.parametrize("file", ["real.npz", "real.safetensors"])
def test_real_examples(file):
    tensors = {"index": torch.tensor([3, 0, 3]), "x": torch.randn(3, 3, dtype=torch.float64)}
    np.savez("real.npz", **tensors)
    safetensors.torch.save_file(tensors, "real.safetensors")
    arguments = ["my model.py:scatter", "-i", file, "-i", "x:f32[rows,3]"]
    report = run("export", *arguments, "-i", "index:[rows]", "-o", "m.onnx", "--json").report
    assert [list(port.values()) for port in report["files"][0]["inputs"]] == [
        ["x", "float32", ["rows", 3]],
        ["index", "int64", ["rows"]],
    ]
    assert "another shape" in refusal("check", *arguments, "-i", "index:[9]")
    Path(file).write_bytes(Path(file).read_bytes()[:-9])
    assert file in refusal("check", *arguments)


def test_examples_hold_no_pickles():
    np.savez("real.npz", x=np.array([Payload()]))
    assert "Cannot read" in refusal("check", "my model.py:double", "-i", "real.npz") and not Path("ran").exists()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module.{name}": x for name, x in state.items()},
        lambda state: {"epoch": 3, "optimizer": {"step": torch.tensor(1)}, "model": state},
        lambda state: {"run": {"state_dict": {f"model._orig_mod.{name}": x for name, x in state.items()}}},
    ],
)
def test_weights_from_a_state_dict(trained, wrap):
    torch.save(wrap(trained.state_dict()), "w.pth")
    assert_exports(trained, "my model.py:build", *X, "--weights", "w.pth")


@pytest.mark.parametrize("name", ["build", "on_meta", "calibrated"])
def test_weights_from_safetensors(trained, name):
    safetensors.torch.save_file(trained.state_dict(), "w.safetensors")
    assert_exports(trained, f"my model.py:{name}", *X, "--weights", "w.safetensors")
    run("verify", "my model.py:build", *X, "m.onnx", code=1)
    assert "both ran on the weights" in run("verify", "my model.py:build", *X, "m.onnx", "-w", "w.safetensors").out


@pytest.mark.filterwarnings("ignore")
def test_weights_of_a_quantised_model(trained):
    model = torch.ao.quantization.quantize_dynamic(trained, {torch.nn.Linear})
    torch.save(model.state_dict(), "w.pt")
    assert_exports(model, "my model.py:quantised", *X, "-w", "w.pt")


def test_extra_state_is_loaded_or_refused():
    kind = runpy.run_path("my model.py")["Extra"]
    (model := kind()).gain = 5
    torch.save(model.state_dict(), "w.pt")
    assert_exports(model, "my model.py:Extra", *X, "-w", "w.pt")
    with pytest.raises(torchferry.ExportError, match=r"_extra_state.*load_state_dict"):
        torchferry.export(kind(), torch.ones(3), weights="w.pt")


def test_a_model_is_cast():
    report = run("export", "my model.py:with_example", "--dtype", "fp16", "-o", "m.onnx", "--json").report
    assert report["files"][0]["outputs"][0]["dtype"] == "float16"


def test_options_as_people_type_them(trained, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.save({"Ema": trained.state_dict()}, "w.pt")
    np.save("x.npy", np.ones((2, 3), np.float32))
    options = ["--weights=~/w.pt", "--weights_key", "Ema", "--OPSET", " 11", "-i", " '~/x.npy' ", "-i", "(N, 3)"]
    assert_exports(trained, " ~/my model.py : build() ", *options)
    report = run("Export", "my model.py:build", "-i", "2X3", "--dtype", "Half", "-o", "~/h.ONNX", "--json").report
    assert report["files"][0]["inputs"][0]["dtype"] == "float16" and Path("h.ONNX").exists()


def test_no_inputs_at_all():
    run("export", "my model.py:without_inputs", "-o", "m.onnx")
    assert outputs("m.onnx")["output"].tolist() == [1, 1]
    run("verify", "my model.py:without_inputs", "m.onnx")


def test_an_axis_without_a_name_is_tied_to_no_other():
    report = run("export", "my model.py:pair", "-i", "x:[?,1]", "-i", "y:[x_dim0]", "-o", "m.onnx", "--json").report
    assert [port["shape"] for port in report["files"][0]["inputs"]] == [["x_dim0_", 1], ["x_dim0"]]


def test_names_stay_on_their_line():
    name = "[b]\n\x1b\u202e"
    shown = run("export", "my model.py:double", *X, "--output-name", name, "-o", name).out
    assert shown.count("[b]\\n\\x1b\\u202e") == 2 and list(outputs(name, x=torch.ones(1, 3))) == [name]


def test_ctrl_c_is_reported_and_leaves_nothing():
    assert (
        run("export", "my model.py:stopped", *X, "-o", "m.onnx", "--json", code=130).report["status"] == "interrupted"
    )
    assert os.listdir() == ["my model.py"]


def test_a_tied_weight_is_stored_once():
    model = runpy.run_path("my model.py")["Tied"]()
    model.a.weight.data += 1
    safetensors.torch.save_model(model, "w.safetensors")
    assert_exports(model, "my model.py:Tied", *X, "-w", "w.safetensors")


def test_two_sets_of_weights_need_a_choice(trained):
    torch.save({"model": {k: x * 2 for k, x in trained.state_dict().items()}, "ema": trained.state_dict()}, "w.pt")
    assert "'model', 'ema'" in refusal("check", "my model.py:build", *X, "-w", "w.pt")
    assert_exports(trained, "my model.py:build", *X, "-w", "w.pt", "--weights-key", "ema")


def test_weights_that_do_not_fit_are_named(trained):
    state = trained.state_dict() | {"head.weight": torch.ones(1), "1.bias": torch.ones(9)}
    del state["0.bias"]
    torch.save(state, "w.pt")
    message = refusal("check", "my model.py:build", *X, "-w", "w.pt")
    assert all(part in message for part in ("Missing", "0.bias", "not in the model: head.weight", "1.bias is [9]"))


def test_checkpoints_never_run_code(trained):
    for zipped in (True, False):
        torch.save({"model": trained.state_dict(), "hook": Payload()}, "w.pt", _use_new_zipfile_serialization=zipped)
        assert "could run code" in refusal("check", "my model.py:build", *X, "-w", "w.pt")
        assert "--weights" in refusal("check", "w.pt", *X)
    assert not Path("ran").exists()


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_damaged_weights(trained, save):
    save(trained.state_dict(), "w")
    whole = Path("w").read_bytes()
    for content in (whole[:-30], whole.replace(b"0.bias", b"0.b\xffas"), bytes(2048), b"<html>Not found</html>"):
        Path("w").write_bytes(content)
        assert re.search("'w' is .*(damaged|cut short)", refusal("check", "my model.py:build", *X, "-w", "w"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py:build", *X], "does not exist"),
        (["my model.py", *X], "Say which name"),
        (["my model.py:biuld", *X], "Did you mean 'build'"),
        (["my model.py:broken", *X], 'raise KeyError("no such layer")'),
        (["my model.py:nn", *X], "not a module or a function"),
        (["no.such.package:build", *X], "No module named"),
        (["owner/name"], "hf:owner/name"),
        (["hf:./nowhere"], "no folder"),
        (["my model.py:build"], "--input"),
        (["my model.py:on_meta", *X], "--weights"),
        (["my model.py:build", *X, "-i", "y:[1]"], "do not fit"),
        (["my model.py:build", "-i", "x:[2,9]"], "cannot be multiplied"),
        (["my model.py:build", "-i", "x:[99999999,99999999]"], "over 2 GB"),
        (["my model.py:build", *X, "--opset", 8], "from 9 to 28"),
        (["my model.py:build", *X, "--dtype", "int8"], "--dtype"),
        (["my model.py:build", *X, "-o", "no/m.onnx"], "folder does not exist"),
        (["my model.py:build", *X, "-o", "my model.py"], "would overwrite"),
        (["my model.py:build", *X, "-o", "out/"], "is a folder"),
        (["my model.py:build", "-i", "photo.png"], ".npz"),
        (["my model.py:build", *X, "-w", "~nobody here/w.pt"], "does not exist"),
        (["my model.py:double", *X, "--output-name", "x"], "twice in --input and --output-name"),
        (["my model.py:double", *X, "--output-name=a", "--output-name=b"], "--output-name has 2 names"),
        (["my model.py:leaving", *X], "sys.exit(0)"),
        (["my model.py:constant"], "return it from another function"),
        (["m" * 5000], "is no file"),
    ],
)
def test_a_users_error_is_a_short_message(arguments, cause):
    assert cause in refusal("export", "-o", "m.onnx", *arguments)
    assert os.listdir() == ["my model.py"]


def test_an_export_that_differs_or_is_blocked_writes_nothing():
    assert run("export", "my model.py:unfaithful", *X, "-o", "m.onnx", "--json", code=1).report["status"] == "mismatch"
    assert "linalg.eig(x)" in run("export", "my model.py:blocked", *SQUARE, "-o", "m.onnx", code=3).err
    assert os.listdir() == ["my model.py"]


def test_check_gives_the_lowest_opset_and_the_blockers():
    assert run("check", "my model.py:build", *X, "--json").report["lowest_opset"] == 9
    assert run("check", "my model.py:noisy", *X, "--json").report["lowest_opset"] == 9  # The newest opsets refuse it.
    arguments = ["my model.py:rounded", *X]
    lowest = run("check", *arguments, "--json").report["lowest_opset"]
    blocker, *_ = run("check", *arguments, "--opset", lowest - 1, "--json", code=3).report["blockers"]
    assert f"--opset {lowest}" in blocker["remedy"] and "bfloat16" in SOURCE.splitlines()[blocker["line"] - 1]
    report = run("check", "my model.py:blocked", *SQUARE, "--json", code=3).report
    assert report["lowest_opset"] is None and report["blockers"][0]["function"] == "blocked"
    assert os.listdir() == ["my model.py"]
    run("export", *arguments, "--opset", lowest, "-o", "m.onnx")


def foreign(op, operand, shape=("N", 3), names=("data", "result")):
    """A file that torchferry did not write."""
    source, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names)
    weight = numpy_helper.from_array(np.array(operand, np.float32), "w")
    graph = helper.make_graph([helper.make_node(op, [names[0], "w"], [names[1]])], "g", [source], [result], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    Path("theirs.onnx").write_bytes(model.SerializeToString())
    return "theirs.onnx"


def test_verify_checks_a_foreign_file_and_says_where_it_differs():
    Path("dangling").symlink_to("nowhere")
    report = run("verify", "my model.py:double", foreign("Mul", 2), "--json").report
    assert report["verification"]["largest_error"] == 0 and "N=3" in report["verification"]["inputs"]
    message = run("verify", "my model.py:double", *X, foreign("Mul", [2, 2.1, 2]), code=1).err
    assert "output 'result' differs in 2 of 6 elements: at [" in message and ", 1] it is" in message


def test_a_comparison_that_shows_nothing_is_no_match():
    arguments = ["my model.py:undefined", *X, "--json"]
    ran = run("export", *arguments, "-o", "m.onnx")
    assert not ran.report["files"][0]["verification"]["verified"] and "Warning" not in ran.err
    assert (
        run("verify", "my model.py:undefined", foreign("Mul", np.nan), "--json", code=5).report["status"]
        == "unverified"
    )


def test_verify_finds_what_a_trace_froze():
    file = foreign("Mul", 2)
    assert "N=3" in run("verify", "my model.py:by_batch", "-i", "x:[2,3]", file, code=1).err
    assert "much larger values" in run("verify", "my model.py:by_sign", *X, file, code=1).err
    static = foreign("Mul", 2, shape=(2, 3))
    run("verify", "my model.py:by_batch", "-i", "x:[2,3]", static)
    assert "batch=3" in run("verify", "my model.py:double", *X, static, code=1).err


def test_verify_pairs_inputs_and_outputs_by_name():
    arguments = ["verify", "my model.py:pair", *X, "-i", "y:[3]"]
    notes = run(*arguments, foreign("Add", 1, names=("x", "more")), "--json").report["verification"]["notes"]
    assert notes == ["The file has no input 'y'.", "The file has no output 'less'."]
    assert "The file has the inputs ['data']" in run(*arguments, foreign("Add", 1), code=1).err
    assert "cannot load" in refusal("verify", "my model.py:double", *X, foreign("NoSuchOperator", 1))
