"""ExportedPrograms, and models that went through torch.compile."""

import io

import pytest
import torch
from harness import assert_same, eager, exported, operators, run
from torch import nn
from torch.export import Dim

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


FORMS = {"as exported": lambda program: program, "loaded": loaded, "decomposed": lambda x: x.run_decompositions()}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("calls", torch.zeros(1))
        self.offset = torch.ones(3)

    def forward(self, x, extras, times, *, y):
        self.calls += 1
        y.mul_(2)
        with torch.no_grad():
            z = (self.layers(x) + self.calls + self.offset + extras["bias"]) * times
        return {"flat": z.reshape(x.shape[0] * 3), "rest": (y[1:] * x.shape[0] ** 0.5, x.shape[0] // 2)}


def arguments(rows):
    return (torch.randn(rows, 3), {"bias": torch.randn(3)}, 3), {"y": torch.randn(2 * rows + 1)}


@pytest.fixture(scope="module")
def model():
    return Stateful().eval()


@pytest.fixture(scope="module")
def program(model):
    rows = Dim("rows", min=3, max=50)
    shapes = ({0: rows}, {"bias": None}, None, {0: 2 * rows + 1})
    return torch.export.export(model, *arguments(4), dynamic_shapes=shapes)


def input_shapes(proto):
    return {x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in proto.graph.input}


@pytest.mark.parametrize("form", FORMS)
def test_a_program_brings_its_example_axes_and_names(model, program, form):
    program = FORMS[form](program)
    result = torchferry.export(program, do_constant_folding=False)
    rows = "x_dim0" if form == "loaded" else "rows"
    assert input_shapes(result.model_proto) == {"x": [rows, 3], "extras_bias": [3], "y": [f"2*{rows} + 1"]}
    assert result.output_names == ["flat", "rest_0", "rest_1"]
    assert "layers.0.weight" in [x.name for x in result.graph.initializer]
    if form != "decomposed":  # PyTorch loses the paths inside a no_grad block.
        assert any("layers/0" in node.name for node in result.graph.node)
    assert len(result.verification.inputs) > 1
    assert not program.state_dict["calls"].any()
    args, kwargs = arguments(7)
    twin = Stateful().eval()
    twin.load_state_dict(model.state_dict())
    assert_same(result(*args, **kwargs), eager(lambda *args: twin(*args[:-1], y=args[-1]), (*args, kwargs["y"])))
    with pytest.raises(torchferry.ExportError, match="but the export takes"):
        result(*arguments(51)[0], **arguments(51)[1])


def test_other_args_and_names_for_the_axes(program):
    args, kwargs = arguments(9)
    proto = exported(program, (*args, kwargs["y"]), dynamic_axes={"x": {0: "batch"}}, verify=True)
    assert input_shapes(proto)["y"] == ["2*batch + 1"]


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.ones(4, 5), "takes 'x' as"),
        (0, torch.ones(4, 3).double(), "takes 'x' as"),
        (0, torch.ones(5, 3), "'rows' is 4"),
        (1, {"other": torch.ones(3)}, "not nested as"),
        (2, 4, "takes 'times' as 3, but args give 4"),
    ],
)
def test_args_that_the_program_does_not_take_are_refused(program, place, value, message):
    args, kwargs = arguments(4)
    with pytest.raises(torchferry.ExportError, match=message):
        torchferry.export(program, (*args[:place], value, *args[place + 1 :]), kwargs=kwargs, verify=False)


def test_a_static_axis_cannot_be_made_dynamic(program):
    with pytest.raises(torchferry.ExportError, match="holds axis 1 of 'x' at 3"):
        torchferry.export(program, dynamic_axes={"x": {1: "width"}})


def compare(function, form, *inputs):
    program = torch.export.export(Function(function), inputs[:1], dynamic_shapes=({0: Dim.DYNAMIC},))
    result = torchferry.export(FORMS[form](program))
    assert not result.verification.notes
    proto = result.model_proto
    for x in inputs:
        assert_same(run(proto, x), eager(function, (x,)))
    return proto


@pytest.mark.parametrize("form", FORMS)
def test_sizes_from_values_and_their_assertions(form):
    def function(x):
        count = (x > 0).sum().item()
        torch._check(count >= 0)
        torch._check(count <= x.numel())
        return torch.ones(count), x[x > 0] * 2, x.nonzero().shape[0]

    proto = compare(function, form, torch.randn(4, 3), torch.randn(1, 3), -torch.ones(5, 3))
    assert "If" not in operators(proto)


def cond(x):
    return torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a * 2, (x,))


def while_loop(x):
    return torch.while_loop(lambda i, a: a.abs().sum() < 50, lambda i, a: (i + 1, a * 2), (torch.tensor(0), x))


def mapped(x):
    return torch._higher_order_ops.map(lambda row, scale: row.cumsum(0) * scale, x, x.sum())


def scanned(x):
    return torch._higher_order_ops.scan(lambda total, row: (total + row, total * row), torch.zeros(3), x)


@pytest.mark.parametrize(("function", "op"), [(cond, "If"), (while_loop, "Loop"), (mapped, "Loop"), (scanned, "Loop")])
def test_higher_order_control_flow(function, op):
    proto = compare(function, "as exported", torch.rand(4, 3), -torch.rand(7, 3))
    assert op in operators(proto)


def test_the_module_of_a_program_inside_an_eager_model():
    x = torch.randn(4, 3)
    inner = torch.export.export(
        nn.Sequential(nn.Linear(3, 3), Function(while_loop)), (x,), dynamic_shapes=({0: Dim("n")},)
    ).module()
    outer = nn.Sequential(nn.Dropout(), inner)
    proto = exported(outer, x, dynamic_shapes=({0: "n"},), verify=True)
    assert outer.training and outer[0].training
    other = torch.randn(6, 3)
    assert_same(run(proto, other), eager(inner, (other,)))


@pytest.mark.parametrize("form", ["as exported", "loaded"])
def test_an_error_names_the_original_line_and_module(form):
    class Unexportable(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvals(x).real

    program = FORMS[form](torch.export.export(nn.Sequential(nn.Tanh(), Unexportable()), (torch.randn(4, 4),)))
    with pytest.raises(torchferry.ExportError, match=r"return torch\.linalg\.eigvals") as caught:
        torchferry.export(program)
    origin = caught.value.blockers[0].origin
    assert (origin.file, origin.module) == (__file__, "1")


def test_a_compiled_function_keeps_its_branch():
    @torch.compile(backend=never)
    def function(x):
        return x + 1 if x.sum() > 0 else x[:1]

    x = torch.rand(3, 2)
    assert_same(run(exported(function, x, verify=True), -x), [-x[:1]])


def never(graph, inputs):
    raise AssertionError("The model was compiled.")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("where", ["whole", "part", "in place", "function"])
def test_compiled_models_run_uncompiled(where):
    plain = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    x, other = torch.randn(2, 3), torch.randn(5, 3)
    want = eager(plain[0], (other,))
    options = {"backend": never, "fullgraph": True}
    model = {
        "whole": lambda: torch.compile(plain, **options),
        "part": lambda: nn.Sequential(torch.compile(plain[0], **options), plain[1]),
        "in place": lambda: plain.compile(**options) or plain,
        "function": lambda: torch.compile(lambda input: plain(input), **options),
    }[where]()
    proto = exported(model, x, dynamic_shapes={"input": {0: "n"}}, verify=True, do_constant_folding=False)
    assert_same(run(proto, other), want)
    assert {x.name.removeprefix("Sequential.") for x in proto.graph.initializer} == {"0.weight", "0.bias"}
    assert plain.training
