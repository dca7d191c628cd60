"""Custom operators: the user's translations, torch.library, `symbolic`, torch.onnx.ops and ATen nodes."""

import ctypes

import numpy as np
import onnx
import pytest
import torch
from harness import all_operators, check, exported, operators
from torch import nn
from torch.nn import functional as F

import torchferry
from torchferry import ExportError

aten = torch.ops.aten
X, OTHER = torch.randn(2, 4), torch.randn(5, 4)
BATCH = {"dynamic_shapes": ({0: "n"},)}


def opaque(name, fake=True):
    """A Gelu that PyTorch's operators have no part in."""

    @torch.library.custom_op(f"custom_tests::{name}", mutates_args=())
    def gelu(x: torch.Tensor, gain: float = 1.0, *, shift: float = 0.0) -> torch.Tensor:
        return F.gelu(torch.from_numpy(x.numpy().copy())) * gain + shift

    if fake:
        gelu.register_fake(lambda x, gain=1.0, *, shift=0.0: torch.empty_like(x))
    return gelu


gelu, gelu_without_sizes = opaque("gelu"), opaque("gelu_without_sizes", fake=False)


def contrib_gelu(g, x):
    return g.op("com.microsoft::Gelu", x)


def sizes(port):
    return [size.dim_param or size.dim_value for size in port.type.tensor_type.shape.dim]


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


@pytest.mark.parametrize("key", [gelu, torch.ops.custom_tests.gelu, torch.ops.custom_tests.gelu.default])
@pytest.mark.parametrize("opset", [9, 20])
def test_translation_through_our_builder(key, opset):
    def translate(g, x, gain, *, shift):
        return g.Gelu(x) * gain + shift

    check(lambda x: gelu(x, 2.0, shift=0.5) + gelu(x), X, OTHER, custom_translation_table={key: translate}, opset=opset)


def test_an_override_lasts_for_one_export():
    def model(x):
        return x.clone().relu_() + 1

    table = {aten.relu.default: lambda g, x: g.op("Max", x, 0.0)}
    assert operators(check(model, X, OTHER, custom_translation_table=table)) == ["Max", "Add"]
    assert operators(check(model, X, OTHER)) == ["Relu", "Add"]


def test_not_implemented_hands_the_call_back():
    table = {
        aten.gelu: lambda g, x, approximate="none": contrib_gelu(g, x) if approximate == "none" else NotImplemented
    }
    proto = check(lambda x: F.gelu(F.gelu(x), approximate="tanh"), X, OTHER, custom_translation_table=table)
    assert [node.domain for node in proto.graph.node] == ["com.microsoft", ""]


def test_writes_go_through_an_overridden_view():
    def model(x):
        y = x + 0.5
        view = y.t()
        y.mul_(2)
        return view

    check(model, X, OTHER, custom_translation_table={aten.t: lambda g, x: g.op("Transpose", x)})


def test_custom_domain_is_verified_and_keeps_its_sizes(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3))
    options = {"custom_translation_table": {gelu: contrib_gelu}, "custom_opsets": {"com.microsoft": 1, "unused": 3}}
    result = torchferry.export(lambda x: model(gelu(x)), (X,), tmp_path / "m.onnx", **BATCH, **options)
    proto = onnx.load(tmp_path / "m.onnx")
    assert len(result.verification.inputs) > 1
    assert {(entry.domain, entry.version) for entry in proto.opset_import} == {("", 20), ("com.microsoft", 1)}
    assert [sizes(port) for port in (*proto.graph.value_info, *proto.graph.output)] == [["n", 4], ["n", 3]]


def test_sizes_that_nothing_tells_are_read_at_run_time():
    def model(x):
        y = gelu_without_sizes(x)
        return y.reshape(y.shape[0] * 2, -1)

    assert "Shape" in operators(check(model, X, OTHER, custom_translation_table={gelu_without_sizes: contrib_gelu}))


def test_any_standard_operator_and_typed_results():
    def translate(g, x):
        shrunk = g.op("Shrink", x, lambd=1, bias=1.0, like=x)
        return g.op("Sum", g.op("Identity", shrunk * 0.5), shrunk * 0.5)

    check(
        lambda x: F.softshrink(x, 1.0),
        X,
        OTHER,
        custom_translation_table={aten.softshrink: lambda g, x, _: translate(g, x)},
    )


def test_several_results_and_branches():
    def model(x):
        return x.topk(2) if x.sum() > 0 else (-x).topk(2)

    table = {aten.topk: lambda g, x, k: g.op("TopK", x, [k], outputs=2)}
    assert "TopK" in all_operators(check(model, X, -X, OTHER, custom_translation_table=table).graph)


@pytest.mark.parametrize(
    ("translate", "message"),
    [
        (lambda g, x: g.op("Gelu", x), "needs opset 20"),
        (lambda g, x: g.op("Fused", x), "my.domain::Fused"),
        (lambda g, x: g.op("Relu", x, slope=1), "no attribute 'slope'"),
        (lambda g, x: g.op("Elu", x, alpha="big"), "does not take 'big'"),
        (lambda g, x: g.Shrink(x), r'write g.op\("Shrink"'),
        (lambda g, x: g.op("Relu", x) * 2, "like="),
        (lambda g, x: (x, x), "gave 2 results"),
        (lambda g, x: x.swap(), r"PyTorch gives the shape \[2, 4\]"),
        (lambda g, x: 1 / 0, "raised ZeroDivisionError"),
        (lambda g, x: g.Relu(x), "Verification failed.*custom_translation_table"),
        (lambda g, x: g.op("Add", x, 1), "Check the custom nodes: Add"),
        ("Relu", "must be one function"),
    ],
)
def test_faulty_translations(translate, message):
    with pytest.raises(ExportError, match=f"(?s){message}"):
        torchferry.export(gelu, (X,), opset_version=13, custom_translation_table={gelu: translate})


def test_an_argument_is_never_dropped():
    for call in (lambda x: gelu(x, 2.0), lambda x: gelu(x, shift=1.0)):
        with pytest.raises(ExportError, match="raised TypeError"):
            exported(call, (X,), custom_translation_table={gelu: contrib_gelu})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_translation_table": {F.relu: contrib_gelu}}, "is no operator"),
        ({"custom_translation_table": [gelu]}, "must be a dict"),
        ({"custom_opsets": {"a": "1"}}, "must look like"),
        ({"custom_opsets": {"": 18}}, "opset_version="),
        ({"custom_op_libraries": ["absent.so"]}, "not a file"),
        ({"custom_op_libraries": [__file__]}, "of custom_op_libraries"),
        ({"operator_export_type": torch.onnx.OperatorExportTypes.ONNX_ATEN}, "ONNX_ATEN_FALLBACK"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ExportError, match=message):
        torchferry.export(F.relu, (X,), **options)


def test_onnxscript_is_refused():
    onnxscript = pytest.importorskip("onnxscript")
    op = onnxscript.opset18

    def plain(x):
        return op.Relu(x)

    for function in (plain, onnxscript.values.TracedOnnxFunction(op, plain), [plain]):
        with pytest.raises(ExportError, match="written with onnxscript"):
            exported(F.relu, (X,), custom_translation_table={aten.relu.default: function})


def test_verification_says_what_it_cannot_run():
    table = {gelu: lambda g, x: g.op("my.domain::Gelu", x)}
    with pytest.warns(UserWarning, match="not verified"):
        found = torchferry.export(gelu, (X,), custom_translation_table=table).verification
    assert not found.inputs
    assert str(found).startswith("Not verified.\nONNX Runtime has no kernel for my.domain::Gelu.")


def test_verification_loads_a_library():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    table = {aten.neg: lambda g, x: g.op("Add", *g.op("ai.onnx.contrib::NegPos", g.Neg(x), outputs=2))}
    result = torchferry.export(torch.neg, (X,), custom_translation_table=table, custom_op_libraries=[library], **BATCH)
    assert len(result.verification.inputs) > 1


@torch.library.custom_op("custom_tests::halves", mutates_args=())
def halves(x: torch.Tensor, gain: float) -> tuple[torch.Tensor, torch.Tensor]:
    half = x.shape[0] // 2
    return x[:half] * gain, x[half:].sin() if x.sum() > 0 else x[half:].cos()


@torch.library.custom_op("custom_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("custom_tests::by_pointer", mutates_args=())
def by_pointer(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), 32)
    return y


library = torch.library.Library("custom_tests", "FRAGMENT")
library.define("cube(Tensor x) -> Tensor")
library.impl("cube", lambda x: x * x * x, "CPU")


def test_python_implementations_are_traced():
    def model(x):
        y = torch.ops.custom_tests.cube(x)
        double_(y[:, 1:])
        return halves(y, 3.0)

    check(model, X, -X, OTHER)


@pytest.mark.parametrize("function", [gelu, by_pointer, lambda x: torch.linalg.eigvals(x[:, :2])])
def test_what_cannot_be_traced_names_the_table(function):
    with pytest.raises(ExportError, match="custom_translation_table=") as raised:
        exported(function, (X,))
    assert len(raised.value.blockers) == 1


def test_aten_nodes_on_request():
    fallback = {"operator_export_type": torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK}
    proto = exported(lambda x: gelu(x.relu(), 2.0), (X,), **fallback, **BATCH)
    assert [(node.domain, node.op_type) for node in proto.graph.node] == [("", "Relu"), ("org.pytorch.aten", "ATen")]
    assert attributes(proto.graph.node[1]) == {"operator": b"custom_tests::gelu", "overload_name": b""}
    assert (len(proto.graph.node[1].input), sizes(proto.graph.output[0])) == (3, ["n", 4])
    with pytest.warns(UserWarning, match="ATen nodes for custom_tests::gelu"):
        torchferry.export(gelu, (X,), **fallback)


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.where(x.numpy() > 0, x.numpy(), x.numpy() * slope) + 1), x.argmax(1)

    @staticmethod
    def symbolic(g, x, slope):
        one = g.op("Constant", value_t=torch.tensor(1.0))
        y = g.op("Add", g.op("LeakyRelu", x, alpha_f=slope), one).setType(x.type())
        return y, g.op("onnx::ArgMax", x, axis_i=x.type().dim() - 1, keepdims_i=False)


leaky = Leaky.apply


def test_symbolic_of_a_function():
    before = vars(Leaky)["forward"]
    proto = check(lambda x: leaky(x * 2, 0.25), X, OTHER, opset=11)
    assert {"LeakyRelu", "ArgMax"} <= set(operators(proto))
    assert vars(Leaky)["forward"] is before
    assert torchferry.export(lambda x: leaky(x, 0.25), (X,), **BATCH).verification.inputs


class Plugin(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return x @ weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def symbolic(g, x, weight):
        return g.op("vendor::Product", x, weight, sizes_i=[1, 2], gains_f=(1, 2), mode_s="fast", table_t=torch.eye(2))


def test_attribute_suffixes_and_sizes_from_forward():
    weight = torch.randn(4, 3)
    proto = exported(lambda x: Plugin.apply(x, weight), (X,), custom_opsets={"vendor": 4}, **BATCH)
    found = attributes(proto.graph.node[0])
    assert onnx.numpy_helper.to_array(found.pop("table")).tolist() == [[1, 0], [0, 1]]
    assert found == {"sizes": [1, 2], "gains": [1.0, 2.0], "mode": b"fast"}
    assert (proto.opset_import[1].version, sizes(proto.graph.output[0])) == (4, ["n", 3])


@pytest.mark.parametrize("translation", [None, lambda g, x, weight: x @ weight])
def test_the_table_overrides_symbolic(translation):
    proto = check(lambda x: Plugin.apply(x, OTHER.T), X, OTHER, custom_translation_table={Plugin: translation})
    assert operators(proto) == ["MatMul"]


def test_function_that_writes_in_place():
    class Clamp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.clamp_(min=0)

        @staticmethod
        def symbolic(g, x):
            return g.op("Relu", x)

    def model(x):
        y = x * x.abs()
        Clamp.apply(y)
        return y

    check(model, X.abs(), X, OTHER)


def test_attribute_without_a_suffix():
    class Careless(Leaky):
        symbolic = staticmethod(lambda g, x, slope: g.op("LeakyRelu", x, alpha=slope))

    with pytest.raises(ExportError, match=r"Careless.symbolic raised.*needs a suffix"):
        exported(lambda x: Careless.apply(x, 0.1), (X,))
    assert "forward" not in vars(Careless)


def test_onnx_ops_symbolic():
    def model(x):
        if not torch.onnx.is_in_onnx_export():
            return F.gelu(x), *x.topk(2)
        y = torch.onnx.ops.symbolic("com.microsoft::Gelu", [x], dtype=x.dtype, shape=x.shape, version=1)
        types = {"dtypes": [x.dtype, torch.int64], "shapes": [[x.shape[0], 2]] * 2}
        return y, *torch.onnx.ops.symbolic_multi_out("TopK", [x, torch.tensor([2])], {"axis": 1}, **types)

    assert operators(check(model, X, OTHER)) == ["Gelu", "TopK"]
    assert not torchferry.export(model, (X,), **BATCH).verification.notes
    with pytest.raises(ExportError, match="custom_opsets gives 2"):
        exported(model, (X,), custom_opsets={"com.microsoft": 2})


def test_the_zeros_of_symbolic_are_neither_stored_nor_compared():
    def model(x):
        given = {"ints": [1, 2], "floats": [0.5], "texts": ["a"], "flag": True, "gain": 2.0, "text": "b"}
        return x + torch.onnx.ops.symbolic("a::B", [X, None, X], given, dtype=X.dtype, shape=[4], version=3)

    node = exported(model, (X,)).graph.node[0]
    assert attributes(node) == {"ints": [1, 2], "floats": [0.5], "texts": [b"a"], "flag": 1, "gain": 2, "text": b"b"}
    assert node.input[1] == ""
    result = torchferry.export(lambda x: torch.onnx.ops.symbolic("Relu", [x], dtype=x.dtype, shape=x.shape), (X,))
    assert "PyTorch gives zeros" in str(result.verification)


@pytest.mark.parametrize("opset", [13, 23])
@pytest.mark.parametrize("options", [{}, {"interleaved": True, "rotary_embedding_dim": 4}])
def test_rotary_embedding(opset, options):
    cos, sin = torch.randn(2, 9, options.get("rotary_embedding_dim", 8) // 2)

    def model(x, positions):
        return torch.onnx.ops.rotary_embedding(x, cos, sin, positions, **options)

    inputs = [(torch.randn(n, 3, length, 8), torch.randint(9, (n, length))) for n, length in [(2, 5), (4, 7)]]
    assert (operators(check(model, *inputs, opset=opset)) == ["RotaryEmbedding"]) == (opset == 23)


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("past", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"softcap": 2.0, "scale": 0.3}, {"qk_matmul_output_mode": 3}]
)
def test_attention(opset, past, options):
    def model(q, k, v):
        return torch.onnx.ops.attention(q, k, v, None, *([v, k] if past else []), **options)

    inputs = [(torch.randn(n, 4, rows, 8), *torch.randn(2, n, 2, rows, 8)) for n, rows in [(2, 5), (3, 7)]]
    check(model, *inputs, opset=opset)
    first = check(lambda *qkv: model(*qkv)[0], *inputs, opset=opset)
    assert options or (operators(first) == ["Attention"]) == (opset == 23)
