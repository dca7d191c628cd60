"""The call: arguments, names, options and the file."""

import collections
import dataclasses
import gc
import io
import os
import subprocess
import sys
import threading

import onnx
import pytest
import torch
from harness import assert_same, check, eager, exported, operators, run
from torch import nn
from torch.export import Dim

import torchferry
from torchferry import ExportError

R = torch.randn


def net():
    return nn.Sequential(
        collections.OrderedDict(stem=nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), act=nn.ReLU())
    )


def ports(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


@dataclasses.dataclass(frozen=True)
class Batch:
    image: torch.Tensor
    extras: dict
    label: str = "text"


Scores = collections.namedtuple("Scores", "best rest")


def test_nested_inputs_and_outputs():
    def model(batch, pair, missing, *, gain, bias):
        y = batch.image * batch.extras["mask"] + pair[0] - pair[1][0]
        return {"scores": Scores(y * gain, [y + bias, None]), "batch": Batch(y, {})}

    batch = Batch(R(2, 3), {"mask": R(2, 1)})
    args, kwargs = (batch, [R(3), (R(2, 3),)], None), {"bias": R(3), "gain": 2.0}
    shapes = {"batch": [{0: "n"}, {"mask": {0: "n"}}, None], "pair": [None, ({0: "n"},)]}
    result = torchferry.export(model, args, kwargs=kwargs, dynamic_shapes=shapes)
    assert ports(result.graph.input) == {
        "batch_image": ["n", 3],
        "batch_extras_mask": ["n", 1],
        "pair_0": [3],
        "pair_1_0": ["n", 3],
        "bias": [3],
    }
    assert result.output_names == ["scores_best", "scores_rest_0", "batch_image_"]
    want = model(*args, **kwargs)
    assert_same(result(*args, **kwargs), [want["scores"].best, want["scores"].rest[0], want["batch"].image])


def test_a_last_dict_is_keywords_only_where_the_signature_says_so():
    x, y = R(2), R(2)
    assert torchferry.export(lambda a, b=None: a + b, (x, {"b": y})).input_names == ["a", "b"]
    assert torchferry.export(lambda a, table: a + table["b"], (x, {"b": y})).input_names == ["a", "table_b"]


def test_one_tensor_passed_twice_makes_two_inputs():
    x = R(3)
    check(lambda a, b: a - b * 2, (x, x), (R(3), R(3)))


def test_axis_names_reach_the_outputs():
    half = Dim("half", min=1, max=64)
    proto = exported(
        lambda x, y: (torch.cat([x, y]), x.reshape(-1, 2, 3).sum(1), x[x > 0]),
        (R(4, 3), R(1, 3)),
        dynamic_shapes=({0: 2 * half}, ["rows", None]),
        input_names=["pairs"],
        output_names=["joined"],
    )
    assert ports(proto.graph.input) == {"pairs": ["2*half", 3], "y": ["rows", 3]}
    assert ports(proto.graph.output) == {
        "joined": ["2*half + rows", 3],
        "output_1": ["half", 3],
        "output_2": ["output_2_dim0"],
    }
    assert [y.shape[0] for y in run(proto, (R(10, 3).abs(), R(2, 3)))] == [12, 5, 30]


def test_dynamic_axes_by_name():
    axes = {"x": {0: "batch", -1: "width"}, "y": [0], "out": {0: "rows"}}
    proto = exported(
        lambda a, b: a[:, :1] + b, (R(1, 3), R(1, 2)), input_names=["x", "y"], output_names=["out"], dynamic_axes=axes
    )
    assert ports(proto.graph.input) == {"x": ["batch", "width"], "y": ["y_dynamic_axes_1", 2]}
    assert ports(proto.graph.output) == {"out": ["rows", 2]}
    assert run(proto, (R(5, 7), R(5, 2)))[0].shape == (5, 2)


def test_one_label_for_two_sizes_and_a_shapes_collection():
    x, y, shapes = R(2), R(3), torch.export.ShapesCollection()
    proto = exported(lambda a, b: a.sum() + b, (x, y), dynamic_axes={"a": {0: "n"}, "b": {0: "n"}})
    assert ports(proto.graph.input) == {"a": ["n"], "b": ["n_b_0"]}
    shapes[y] = {0: Dim("m")}
    assert ports(exported(lambda a, b: a.sum() + b, (x, y), dynamic_shapes=shapes).graph.input) == {
        "a": [2],
        "b": ["m"],
    }


def test_auto_axes_become_static_only_where_they_must():
    def model(x):
        return x.sum(0) * len({*range(x.shape[1])})

    proto = check(model, R(2, 3), R(5, 3), dynamic_shapes=[[Dim.AUTO, Dim.AUTO]])
    assert ports(proto.graph.input) == {"x": ["x_dim0", 3]}
    with pytest.raises(ExportError, match="x_dim1"):
        exported(model, (R(2, 3),), dynamic_shapes=[[Dim.STATIC, Dim.DYNAMIC]])


def test_an_axis_that_the_weights_fix():
    layer = nn.Linear(3, 2)
    assert ports(exported(layer, (R(2, 3),), dynamic_shapes=[[Dim.AUTO, Dim.AUTO]]).graph.input) == {
        "input": ["input_dim0", 3]
    }


def test_a_range_settles_a_branch():
    def model(x):
        return x * 2 if x.shape[0] <= 16 else x

    assert operators(check(model, R(4), R(16), dynamic_shapes=[{0: Dim("n", max=16)}])) == ["Mul"]


@pytest.mark.parametrize(
    ("opset", "ir_version"), [(9, 4), (11, 6), (13, 7), (18, 8), (20, 9), (21, 10), (23, 11), (28, None)]
)
def test_opset_and_ir_version(opset, ir_version):
    proto = check(net().eval(), R(1, 3, 5, 5), R(2, 3, 7, 6), opset=opset)
    assert proto.ir_version == (ir_version or onnx.helper.find_min_ir_version_for(proto.opset_import))


def test_names_in_the_file():
    proto = exported(net(), (R(1, 3, 5, 5),))
    assert [node.name for node in proto.graph.node] == ["/stem/1/Conv", "/act/Relu"]
    assert [weight.name for weight in proto.graph.initializer] == ["stem.0.weight", "stem.1.bias"]


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    proto = check(model, torch.randint(50, (2, 3)), torch.randint(50, (1, 5)))
    assert [weight.name for weight in proto.graph.initializer] == ["0.weight"]


SCRIPT = """
import hashlib, io, sys, torch, torchferry
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
def model(x):
    for row in x:
        x = x + row if row.sum() > 0 else x
    return layer(x)[:, : x.shape[1] // 2 + len(x)]
file = io.BytesIO()
torchferry.export(model, torch.randn(2, 5, 8), file, dynamic_shapes=[{0: "b", 1: "s"}], verify=False)
assert not {"onnx", "onnxruntime", "torch._dynamo"} & set(sys.modules)
print(hashlib.sha256(file.getvalue()).hexdigest(), b"script" in file.getvalue())
"""


def test_the_same_bytes_on_every_run_without_paths_or_slow_imports(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    runs = [
        subprocess.Popen(
            [sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE, text=True
        )
        for seed in "12"
    ]
    first, second = (process.communicate()[0] for process in runs)
    assert first == second
    assert first.endswith("False\n")


def test_source_lines_on_request():
    (node,) = exported(lambda x: x.relu(), (R(2),), source_lines=True).graph.node
    assert node.doc_string.startswith(__file__)


def test_weights_as_inputs():
    model, x = net().eval(), R(1, 3, 5, 5)
    kept = exported(model, (x,), keep_initializers_as_inputs=True, verify=True)
    bare = exported(model, (x,), export_params=False, verify=True)
    names = [weight.name for weight in kept.graph.initializer]
    assert list(ports(kept.graph.input)) == list(ports(bare.graph.input)) == ["input", *names]
    assert (len(names), len(bare.graph.initializer)) == (6, 0)
    other = net().eval()
    other.stem[1].running_var.fill_(3)
    assert_same(run(bare, (x, *(other.state_dict()[name] for name in names))), eager(other, (x,)))


def test_without_folding_or_rules():
    model, x = net().eval(), R(1, 3, 5, 5)
    for option in ("do_constant_folding", "optimize"):
        assert operators(check(model, x, **{option: False})) == ["Conv", "BatchNormalization", "Relu"]


def test_save_at_another_opset_without_running_the_model(tmp_path):
    calls, model, x = [], nn.Sequential(nn.LayerNorm(3), nn.GELU()), R(2, 3)
    model.register_forward_hook(lambda *_: calls.append(torch.compiler.is_exporting()))
    result = torchferry.export(model, x)
    old = result.save(tmp_path / "old.onnx", opset_version=9)
    assert calls.count(True) == 1
    assert (result.opset_version, old.opset_version, len(old.verification.inputs)) == (20, 9, 2)
    assert_same(run(onnx.load(tmp_path / "old.onnx"), (x,)), eager(model, (x,)))
    assert [path.name for path in tmp_path.iterdir()] == ["old.onnx"]


def test_save_refuses_weights_that_have_changed():
    model = nn.Linear(2, 2)
    result = torchferry.export(model, R(1, 2))
    nn.init.zeros_(model.weight)
    with pytest.raises(ExportError, match="weights have changed"):
        result.save(io.BytesIO())


def test_verbose_prints_the_graph(capsys):
    torchferry.export(torch.relu, R(2), verbose=True)
    assert "Relu(input_0)" in (printed := capsys.readouterr().out)
    assert "Verified on 2 inputs" in printed


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.drop, self.frozen = net(), nn.Dropout(), nn.Identity().eval()
        self.register_buffer("calls", torch.zeros(()))
        self.gain, self.seen = nn.Parameter(torch.ones(())), []

    def forward(self, x):
        self.calls += 1
        self.gain.data.mul_(2)
        self.last = x.add_(1)
        self.seen.append(x)
        return self.drop(self.net(x)) * self.calls * self.gain


def test_the_model_and_the_example_are_left_as_they_were():
    model, x = Restless(), R(2, 3, 5, 5)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}, x.clone(), torch.get_rng_state()
    result = torchferry.export(model, x, dynamic_shapes=[{0: "n"}])
    torch.testing.assert_close((dict(model.state_dict()), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.training, model.drop.training, model.frozen.training) == (True, True, False)
    assert (model.seen, hasattr(model, "last")) == ([], False)
    assert_same(run(result.model_proto, (x,)), eager(model.eval(), (x,)))


def test_containers_get_their_items_back_in_order():
    class Shuffling(nn.Module):
        def forward(self, x):
            self.table["a"] = self.table.pop("a") + 1
            self.table["c"] = self.items.pop()
            self.marks ^= {1, 2}
            return x

    model = Shuffling()
    model.table, model.items, model.marks = {"a": 1, "b": 2}, [3], {1}
    torchferry.export(model, R(2))
    assert (list(model.table.items()), model.items, model.marks) == ([("a", 1), ("b", 2)], [3], {1})


@pytest.mark.parametrize("kind", [lambda: nn.LazyLinear(2), nn.LazyBatchNorm1d], ids=["parameters", "buffers"])
def test_a_lazy_module_is_refused_and_still_works(kind):
    model, x = nn.Sequential(kind()).eval(), R(2, 3)
    with pytest.raises(ExportError, match="Call the model once"):
        torchferry.export(model, x)
    model(x)
    check(model, x)


def test_a_function_s_modules_are_exported_in_eval_mode():
    model, x = net(), R(2, 3, 5, 5)
    proto = exported(lambda x: model(x), (x,), verify=True)
    assert model.training
    assert_same(run(proto, (x,)), eager(model.eval(), (x,)))


def flags():
    return torch.onnx.is_in_onnx_export(), torch.compiler.is_exporting()


def test_export_flags_are_set_and_restored():
    seen = []

    def model(x):
        seen.append(flags())
        raise ValueError("broken")

    with pytest.raises(ExportError, match=r"(?s)test_export.py.*raise ValueError.*broken") as failure:
        torchferry.export(model, R(2))
    assert isinstance(failure.value.__cause__, ValueError)
    assert (set(seen), flags(), torch.is_grad_enabled()) == ({(True, True)}, (False, False), True)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad])
def test_export_inside_other_grad_modes(context):
    with context():
        check(nn.Sequential(net(), nn.Flatten(), nn.Linear(36, 2)).eval(), R(1, 3, 5, 5), R(2, 3, 5, 5), verify=True)


def test_threads_take_turns_and_nesting_is_refused():
    results = {}

    def work(n):
        results[n] = torchferry.export(lambda x: x * n if x.sum() > 0 else x, R(3))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(2, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {n: result(torch.ones(3))[0][0].item() for n, result in results.items()} == {2: 2, 3: 3, 4: 4}
    with pytest.raises(ExportError, match="inside another"):
        torchferry.export(lambda x: torchferry.export(torch.relu, x), R(2))


def test_harmless_arguments_of_torch_onnx_export():
    options = {"dynamo": False, "training": torch.onnx.TrainingMode.EVAL, "report": False, "artifacts_dir": "."}
    assert operators(exported(torch.relu, (R(2),), **options, autograd_inlining=True)) == ["Relu"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 13}, "no option 'opset'.*opset_version"),
        ({"dynamic_shape": {}}, "Did you mean 'dynamic_shapes'"),
        ({"opset_version": 8}, "9 to 28"),
        ({"opset_version": "13"}, "opset_version='13'"),
        ({"training": torch.onnx.TrainingMode.TRAINING}, "training=.*eval mode"),
        ({"export_modules_as_functions": True}, "export_modules_as_functions"),
        ({"input_names": "x"}, "must be a list"),
        ({"input_names": ["a", "b", "c"]}, "3 names, but the model has 2"),
        ({"input_names": ["a"], "output_names": ["a"]}, "'a' stands twice"),
        ({"dynamic_axes": {"xx": [0]}}, "names 'xx'.*Did you mean 'x'"),
        ({"dynamic_axes": {"x": {2: "n"}}}, "no axis 2"),
        ({"dynamic_shapes": {"z": {0: "n"}}}, "names 'z'"),
        ({"dynamic_shapes": [{0: "n"}]}, "1 entries for 2"),
        ({"dynamic_shapes": [{0: "n"}, {0: "n"}]}, "'n' is 3 at axis 0 of 'y', but 2"),
        ({"dynamic_shapes": [{0: Dim("n", min=5)}, None]}, r"example size 2.*\[5, inf\]"),
        ({"dynamic_shapes": [None, None], "dynamic_axes": {"x": [0]}}, "only one"),
        ({"verify": "no"}, "True or False"),
        ({"verify_inputs": [(R(4, 3), R(3))]}, r"verify_inputs\[0\] gives 'x' as"),
        ({"verify_inputs": R(2, 3)}, "must be a list"),
        ({"dynamic_axes": {"x": [[0]]}}, "must look like"),
        ({"kwargs": {"z": 1}}, "do not fit"),
        ({"kwargs": [1]}, "must be a dict"),
        ({"f": "new folder/"}, "is a folder"),
        ({"f": "~no such user/m.onnx"}, "folder does not exist"),
        ({"f": "m.ort"}, "format of its own"),
        ({"f": "m" * 300}, "name too long"),
        ({"f": "m\0"}, "Cannot write"),
        ({"f": "no such folder/m.onnx"}, "folder does not exist"),
        ({"f": io.StringIO()}, "'wb'"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ExportError, match=message):
        torchferry.export(lambda x, y: x + y, (R(2, 3), R(3)), **options)


def test_results_own_their_memory():
    weight, x = torch.randn(70, 70), torch.randn(3)
    result = torchferry.export(lambda x: (x, weight, x > 0, x[:0], x.sum().bfloat16()), (x,))
    want = [y.clone() for y in result(x)]
    for y in result(x):
        y.zero_()
    got = result(x)
    del result
    gc.collect()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(got[:3], [x, weight, x > 0])
