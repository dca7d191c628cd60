"""Odd inputs, outputs and names: each is right at other values than the example's, or is refused by name."""

import dataclasses
import types

import numpy as np
import onnx
import pytest
import torch
from harness import assert_same, check, exported, run
from torch import nn
from torch.export import Dim

import torchferry
from torchferry import ExportError

R = torch.randn
ODD = ["a b", "a/b", "'\"", "a\nb", "名é🙂", "\x1b[2J", "[/red]", "%s{0}", "output", "const_1", "relu_1", "/Relu"]


def shapes(ports):
    return [[d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim] for port in ports]


LAYOUTS = {
    "transposed": lambda n: R(3, n).t(),
    "strided": lambda n: R(2 * n + 1, 7)[1::2, 1::2],
    "expanded": lambda n: R(1, 3).expand(n, 3),
    "overlapping": lambda n: R(n + 2).unfold(0, 3, 1),
    "negated": lambda n: R(n, 3, dtype=torch.complex64).conj().imag,
    "parameter": lambda n: nn.Parameter(R(n, 3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_examples_layout_makes_no_difference(layout):
    check(lambda x: (x, x.reshape(-1).cumsum(0), x.t() @ x), LAYOUTS[layout](2), R(5, 3), R(1, 3), verify=True)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    ("model", "examples"),
    [
        (lambda x: (x.sum(0), x * 2), [R(0, 3), R(4, 3)]),
        (lambda x: (x, x[None], x.item()), [R(()), R(())]),
        (lambda x: (y := x.relu(), y, x, x), [R(2), R(3)]),
        (lambda x, unused: x + 1, [(R(2), R(2)), (R(3), R(5))]),
        (lambda x: (torch.zeros(0, 2), torch.eye(2), None, True, 3, 2.5, len(x), x.shape), [R(2), R(3)]),
        (lambda none, x, gain, text: x * gain, [(None, R(2), 2, "a"), (None, R(3), 2, "a")]),
        (lambda: (7, torch.ones(2)), [()]),
        (torch.sin, [R(2), R(0)]),
        (lambda a, b: (a.add_(1), b, a * b), [(R(2),) * 2, (R(3), R(3))]),
    ],
)
def test_odd_signatures(model, examples, opset):
    example, *others = (x if isinstance(x, tuple) else (x,) for x in examples)
    # A tensor that is passed twice is two inputs, so the model is given two.
    check(
        lambda *args: model(*(x.clone() if torch.is_tensor(x) else x for x in args)),
        example,
        *others,
        opset=opset,
        verify=True,
    )


def test_a_weight_as_an_input_or_an_output():
    layer = nn.Linear(3, 3)
    check(lambda x: (layer(x), layer.bias, layer.bias), layer.weight, R(2, 3), verify=True)


def test_numpys_numbers_and_complex_ones_are_outputs():
    result = torchferry.export(lambda x: (x, np.arange(2)[::-1], np.float32(1.5), 2j, np.str_("a")), R(1))
    assert [y.tolist() for y in result(R(1))[1:]] == [[1, 0], 1.5, [0, 2]]


@pytest.mark.parametrize(
    ("model", "example", "cause"),
    [
        (torch.as_tensor, np.ones(2), "from_numpy"),
        (lambda x: (x, map(torch.sin, [x])), R(2), "list of its items"),
        (lambda x: (x, np.array([x, None], object)), R(2), "numpy"),
    ],
)
def test_no_input_or_output_is_lost(model, example, cause):
    with pytest.raises(ExportError, match=cause):
        torchferry.export(model, example, verify=False)


@pytest.mark.parametrize("entry", [None, Dim.DYNAMIC])
def test_an_outputs_axis_keeps_its_size_unless_it_is_named(entry):
    proto = exported(lambda x: -x, R(2), dynamic_axes={"x": {0: "n"}, "output": {0: entry}})
    assert shapes(proto.graph.output) == [["n"]]


class Slotted:
    __slots__ = ("label", "x")

    def __init__(self, x):
        self.label, self.x = "text", x


@pytest.mark.parametrize("kind", [Slotted, dataclasses.make_dataclass("Fields", ["x"], slots=True)])
def test_tensors_in_slots(kind):
    result, x = torchferry.export(lambda item: kind(item.x * 2), kind(R(2))), R(2)
    assert_same(result(kind(x)), [x * 2])


@pytest.mark.parametrize("hide", [lambda x: {x}, lambda x: types.MappingProxyType({0: x}), lambda x: {0: x}.values()])
def test_a_tensor_is_never_frozen_or_dropped_with_its_container(hide):
    with pytest.raises(ExportError, match="cannot be inputs or outputs"):
        torchferry.export(lambda x, hidden: x, (R(2), hide(R(2))))
    with pytest.raises(ExportError, match="cannot be inputs or outputs"):
        torchferry.export(lambda x: (x, hide(x + 1)), R(2))


@pytest.mark.parametrize(
    ("fixed", "other"),
    [
        ({"gain": 2.0}, {"gain": 3.0}),
        ({}, {"gain": 3.0}),
        ({"gain": None}, {"gain": 3.0}),
        ({"gain": float("nan")}, {"gain": None}),
        ({"dims": [0, 1]}, {"dims": [0]}),
        ({"dtype": torch.float32}, {"dtype": torch.float64}),
        ({"table": np.ones(2)}, {"table": np.zeros(2)}),
        ({}, {"more": 1}),
    ],
)
def test_a_call_with_other_constants_is_refused(fixed, other):
    result, x = torchferry.export(lambda x, gain=1.0, **others: -x, R(2), kwargs=fixed), R(2)
    assert_same(result(x, **fixed) + result(x), [-x, -x])
    with pytest.raises(ExportError, match=f"gives {next(iter(other))}"):
        result(x, **other)


def test_arguments_whose_names_collide():
    a, b, c = torch.tensor([1.0]), torch.tensor([10.0]), torch.tensor([100.0])
    for model, args, kwargs in [
        (lambda x_0, *x: x_0 - x[0] + 2 * x[1], (a, b, c), {}),
        (lambda *x, **named: x[0] - named["x_0"] + 2 * named[""], (a,), {"x_0": b, "": c}),
        (lambda x, /, **named: x - named["x"] + 2 * named["x_"], (a,), {"x": b, "x_": c}),
        (lambda x, x_y: x["y"] - x["y_"] + 2 * x_y, ({"y": a, "y_": b}, c), {}),
    ]:
        assert run(exported(model, args, kwargs=kwargs, verify=True), (a, b, c))[0].item() == 191


@pytest.mark.parametrize(
    "axes", [{"x": {0: Dim.DYNAMIC}, "y": {0: "x_dim0"}}, {"x": {0: "y_dim0"}, "y": {0: Dim.AUTO}}]
)
def test_a_made_up_axis_name_ties_nothing(axes):
    check(lambda x, y: torch.cat([x, y]), (R(2), R(2)), (R(3), R(5)), dynamic_shapes=axes)


def test_an_axis_that_is_told_apart_ties_nothing():
    axes = {"x": {0: "n"}, "y": {0: "n"}, "z": {0: "n_y_0"}}
    proto = exported(lambda x, y, z: torch.cat([x, y, z]), (R(1), R(2), R(2)), dynamic_axes=axes)
    assert shapes(proto.graph.input) == [["n"], ["n_y_0_"], ["n_y_0"]]


@pytest.mark.parametrize("name", ODD)
def test_names_stay_text(name, tmp_path, capsys):
    inner = nn.Linear(20, 20)
    inner.register_parameter(name, nn.Parameter(R(20)))
    model = nn.ModuleDict({name: inner})
    model.forward = lambda x: {name: model[name](x).relu() * getattr(inner, name)}
    path = tmp_path / name.replace("/", "\\")
    options = {"input_names": [name], "dynamic_axes": {name: {0: name}}, "external_data": True, "verbose": True}
    torchferry.export(model, R(2, 20), path, **options)
    proto, x = onnx.load(path, "protobuf"), R(3, 20)
    onnx.checker.check_model(proto, full_check=True)
    assert [port.name for port in (*proto.graph.input, *proto.graph.output)] == [name, f"{name}_"]
    assert shapes(proto.graph.output) == [[name, 20]]
    assert f"{name}.{name}" in [weight.name for weight in proto.graph.initializer]
    assert_same(run(proto, (x,)), [model(x)[name].detach()])
    assert "\x1b" not in capsys.readouterr().out


def test_an_error_holds_no_escape_codes():
    model = nn.Sequential()
    model.add_module("\x1b[2J", inner := nn.Identity())
    inner.forward = lambda x: torch.from_numpy(x.numpy())
    with pytest.raises(ExportError, match=r"\\x1b\[2J") as failure:
        torchferry.export(model, R(2))
    assert failure.value.blockers[0].origin.module == "\x1b[2J"


@pytest.mark.parametrize("name", ["a\0b", "\udcff"], ids=["NUL", "surrogate"])
def test_names_that_onnx_cannot_hold(name):
    for model, options in [(lambda x: {name: x}, {}), (torch.relu, {"input_names": [name]})]:
        with pytest.raises(ExportError, match="not text that ONNX can hold"):
            torchferry.export(model, R(2), verify=False, **options)


def test_labels_that_we_make_up_are_no_other_axes():
    def labels(proto):
        ports = [*proto.graph.input, *proto.graph.output]
        return [port.type.tensor_type.shape.dim[0].dim_param for port in ports]

    x = torch.randn(4)
    proto = exported(lambda x: (x[x > 0], x), (x,), dynamic_shapes=[{0: "output_0_dim0"}])
    assert labels(proto) == ["output_0_dim0", "output_0_dim0_", "output_0_dim0"]
    axes = [{0: "a"}, {0: "b"}, {0: "a + b"}]
    proto = exported(lambda a, b, c: (torch.cat([a, b]), -c), (x, -x, x + 1), dynamic_shapes=axes)
    assert labels(proto) == ["a", "b", "a + b", "a + b_", "a + b"]
