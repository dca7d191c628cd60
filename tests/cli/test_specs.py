import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchferry import ExportError
from torchferry.cli.specs import DTYPES, Axis, Spec, parse

BATCH_OF_THREE = (Axis(2, "batch"), Axis(3))


@pytest.mark.parametrize(
    "text",
    [
        "x:float32[batch=2,3]",
        " x : Float32 [ batch = 2 , 3 , ] ",
        "x:torch.float32[batch=2, 3]",
        "x:np.float32(batch=2, 3)",
        "x=FP32[batch:2,3]",
        "x f32[batch=2,3]",
        "x:[batch=2,3]:float",
        "x[batch=2,3] float 32",
        "'x:float32[batch=2,3]'",
        "\u201cx:float32[batch=2,\u00a03]\u201d",
        "x\uff1afloat32\uff3bbatch\uff1d\uff12\uff0c3\uff3d",
        "x:float32['batch'=2,3];",
    ],
)
def test_spellings_make_no_difference(text):
    assert parse([text]) == [Spec("x", "float32", BATCH_OF_THREE)]


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("x:[batch=2,3]", Spec("x", None, BATCH_OF_THREE)),
        ("x[batch=2,3]", Spec("x", None, BATCH_OF_THREE)),
        ("half[batch=2,3]", Spec("", "float16", BATCH_OF_THREE)),
        ("half:[batch=2,3]", Spec("half", None, BATCH_OF_THREE)),
        ("x:1x3X8", Spec("x", None, (Axis(1), Axis(3), Axis(8)))),
        ("x:Nx3xHxW", Spec("x", None, (Axis(None, "N"), Axis(3), Axis(None, "H"), Axis(None, "W")))),
        ("x:[-1x3]", Spec("x", None, (Axis(None, ""), Axis(3)))),
        ("x:[idx2]", Spec("x", None, (Axis(None, "idx2"),))),
        ("my input:torch.Size([1, 3])", Spec("my input", None, (Axis(1), Axis(3)))),
        ("x:u8:1,3", Spec("x", "uint8", (Axis(1), Axis(3)))),
        ("x:1x3:long", Spec("x", "int64", (Axis(1), Axis(3)))),
        ("[1 3]", Spec("", None, (Axis(1), Axis(3)))),
        ("x:[-1,None,?=4,n]", Spec("x", None, (Axis(None, ""), Axis(None, ""), Axis(4, ""), Axis(None, "n")))),
        ("x:[0,16_000]", Spec("x", None, (Axis(0), Axis(16000)))),
        ("scale:double", Spec("scale", "float64", ())),
        ("scale:bool[]", Spec("scale", "bool", ())),
        ("input:0:i32[1]", Spec("input:0", "int32", (Axis(1),))),
        ("input:0[1]", Spec("input:0", None, (Axis(1),))),
        ("past.0.key:bf16[批=1]", Spec("past.0.key", "bfloat16", (Axis(1, "批"),))),
    ],
)
def test_other_forms(text, spec):
    assert parse([text]) == [spec]


@pytest.mark.parametrize("between", [",", ", ", " ", ";", " ; "])
def test_one_text_may_hold_several_inputs_and_names_tie_their_axes(between):
    assert parse([f"x:f32[batch,3]{between}y:i64[BATCH=2]"]) == [
        Spec("x", "float32", BATCH_OF_THREE),
        Spec("y", "int64", (Axis(2, "batch"),)),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x:flaot32[2]", "'flaot32' is not a dtype"),
        ("x:float32[2,3", "brackets"),
        ("x:float32[[2]]", "brackets"),
        ("x", "no shape"),
        ("", "no shape"),
        ("x:[2,,3]", "the axis ''"),
        ("x:[2.5]", "the axis '2.5'"),
        ("x:[1__0]", "the axis '1__0'"),
        ("x:[1,000]", "the axis '000'"),
        ("x:[N C H W]", "the axis 'N C H W'"),
        ("x:[2*n]", "the axis '2.n'"),
        ("x:[n-1]", "the axis 'n-1'"),
        ("x:[n+m]", "the axis 'n.m'"),
        ("x:[rowsx3x8]", "the axis 'rowsx3x8'"),
        ("x:[-2]", "the axis '-2'"),
        ("x:[batch=]", "the axis 'batch='"),
        ("x:[batch 2]", "the axis 'batch 2'"),
        ("x:[batch=2 3]", "the axis 'batch=2 3'"),
        ("x:[n=2] y:[N=3]", "as 2 and as 3"),
        ("x:[2];x:[3]", "'x' twice"),
        (f"x:[{'1,' * 33}]", "over 32 axes"),
        pytest.param("[" * 10**6, "4096 characters", id="long"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises(ExportError, match=cause):
        parse([text])


names = st.from_regex(r"[a-zé名_][a-z0-9_.]{0,8}", fullmatch=True).filter(lambda name: name != "none")
axes = st.lists(st.builds(Axis, st.integers(0, 10**6), st.none() | names), max_size=5, unique_by=lambda axis: axis.name)


@given(names, st.sampled_from(sorted(DTYPES)), axes, st.data())
def test_a_spec_survives_any_spacing_and_case(name, word, axes, data):
    case = data.draw(st.sampled_from([str.lower, str.upper, str.title]))
    tokens = [name, ":", case(word), "["]
    for axis in axes:
        tokens += [*([axis.name, "="] if axis.name else []), str(axis.size), ","]
    text = "".join(token + data.draw(st.text(" \t", max_size=2)) for token in [*tokens, "]"])
    assert parse([text]) == [Spec(name, DTYPES[word], tuple(axes))]


@settings(max_examples=500)
@given(st.text("xNf032:=[](),; -?_²٣\n'") | st.text())
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(ExportError):
        for spec in parse([text]):
            assert spec.dtype in (None, *DTYPES)
            assert all(axis.name is not None or axis.size >= 0 for axis in spec.axes)
