import pytest
import torch
from harness import check, exported, operators, run
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

pytestmark = pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")


@st.composite
def indexings(draw):
    """A function that makes (x, *index tensors) of a size, and one that turns the index tensors into a key."""
    rank = draw(st.integers(1, 4))
    kinds = draw(st.lists(st.sampled_from("::sivcrmMN"), min_size=1, max_size=rank))
    masks = [place for place, kind in enumerate(kinds) if kind in "mM"]
    # Other index tensors would have to match a mask's count.
    kinds = [":" if masks and place != masks[0] and kind in "vrmM" else kind for place, kind in enumerate(kinds)]
    rank += "M" in kinds

    def inputs(n):
        tensors = {"v": lambda: torch.randperm(n)[:2] - n, "c": lambda: torch.randperm(n)[:2, None]}
        tensors |= {"m": lambda: torch.rand(n) > 0.5, "M": lambda: torch.rand(n, n) > 0.5}
        return (torch.randn([n] * rank), *(tensors[kind]() for kind in kinds if kind in tensors))

    def key(x, tensors):
        supply, fixed = iter(tensors), {":": slice(None), "s": slice(1, None, 2), "i": -1, "N": None}
        return tuple(fixed[k] if k in fixed else torch.arange(2) if k == "r" else next(supply) for k in kinds)

    return inputs, key


@settings(max_examples=50)
@given(indexings(), st.sampled_from([9, 11, 20]))
def test_any_mix_of_indices_reads_and_writes(indexing, opset):
    inputs, key = indexing

    def model(x, *tensors):
        where, filled, doubled = key(x, tensors), x.clone(), x.clone()
        filled[where] = 7
        doubled[where] *= 2
        return x[where], filled, doubled

    check(model, inputs(3), inputs(4), inputs(2), opset=opset)


SELECTED = {
    "rows": lambda x, keep: x[keep],
    "columns": lambda x, keep: x.transpose(0, 1)[:, keep],
    "elements": lambda x, keep: x[x > 0],
    "masked_select": lambda x, keep: x.masked_select(keep[:, None]),
    "nonzero": lambda x, keep: (x * keep[:, None]).nonzero(),
    "where": lambda x, keep: x[torch.where(x * keep[:, None] > 0)],
    "nonzero_static": lambda x, keep: keep.nonzero_static(size=3, fill_value=-2),
    "split an axis": lambda x, keep: (y := x[keep]).reshape(y.shape[0], 2, 2),
    "move the empty axis": lambda x, keep: (y := x[keep]).reshape(2, y.shape[0], 2),
    "two empty axes": lambda x, keep: ((y := x[keep][:, 0])[:, None] * y).reshape(1, y.shape[0], y.shape[0]),
    "merge": lambda x, keep: (y := x[keep]).t().reshape(y.shape[0] * 2, 2),
    "drop an axis of 1": lambda x, keep: ((y := x[keep])[None, :, None] + y).reshape(y.shape[0], y.shape[0], 2, 2),
    "flatten": lambda x, keep: x[keep].t().flatten(),
    "with an input's size": lambda x, keep: (x[keep][:, None] + x).transpose(0, 1).flatten(0, 1),
    "join": lambda x, keep: (torch.cat([x[keep], x]), torch.cat([x[keep]] * 2, 1), torch.stack([x[keep]] * 2)),
    "expand": lambda x, keep: (x[keep][:, None].expand(-1, 3, -1), x[:1].expand(x[keep].shape[0], -1)),
    "slice": lambda x, keep: (x[keep][1:], x[keep][:2], x[keep][::2], x[keep][:, -1], x[keep][-1:]),
    "reorder": lambda x, keep: (x[keep].flip(0, 1), x[keep].roll(1, 0), x[keep].repeat(2, 2), x[keep].tril()),
    "split": lambda x, keep: (*x[keep].split([1, 3], 1), *x[keep].tensor_split(2), *x[keep].unbind(1)),
    "pad": lambda x, keep: torch.nn.functional.pad(x[keep], (1, -1, 2, 0), value=3),
    "gather": lambda x, keep: x[keep].gather(1, (x[keep] > 0).long()),
    "index twice": lambda x, keep: (y := x[keep])[y[:, 0] > 0],
    "diagonal": lambda x, keep: (x[keep].diagonal(1), x[keep][:, 0].diag_embed(), x[keep].unfold(1, 2, 1)),
    "assign": lambda x, keep: x.index_put((keep,), x[keep] * 2),
    "accumulate": lambda x, keep: x.index_add(0, keep.nonzero()[:, 0] // 2, x[keep]),
    "scatter": lambda x, keep: x[keep].scatter_add(1, (x[keep] > 0).long(), x[keep]),
    "masked_scatter": lambda x, keep: x.masked_scatter(keep[:, None].expand_as(x), -x),
    "repeat_interleave": lambda x, keep: (x.repeat_interleave(keep * 2, 0), x[keep].repeat_interleave(2, 0)),
}


@pytest.mark.parametrize("opset", [9, 11, 13, 20])
@pytest.mark.parametrize("name", SELECTED)
def test_sizes_from_data_flow_on_even_when_zero(name, opset):
    keeps = [[1, 0, 1], [0, 0, 0, 0], [1] * 5, [0], [1]]
    cases = [(torch.randn(len(keep), 4), torch.tensor(keep).bool()) for keep in keeps]
    check(SELECTED[name], *cases, (-torch.rand(3, 4), cases[0][1]), opset=opset)


def test_an_example_that_selects_nothing_still_exports_the_selection():
    check(lambda x: x[x[:, 0] > 0].reshape(-1, 2) * 2, -torch.rand(3, 4), torch.rand(5, 4), opset=11)


def test_a_stored_mask_gives_a_fixed_size():
    keep = torch.tensor([True, False, True])
    assert operators(check(lambda x: x[:, keep], torch.randn(2, 3))) in (["Gather"], ["Slice"])


def test_counting_indices_need_no_gather():
    def model(mask):
        batch, length = mask.shape
        return mask[torch.arange(batch)[:, None, None, None], (torch.arange(length) + 0)[None, None, None, :]]

    proto = check(model, torch.rand(2, 3) > 0.5, torch.rand(4, 5) > 0.5)
    assert not {"Gather", "GatherND", "Range"} & set(operators(proto))
    check(lambda x: x[torch.arange(1, 3), torch.arange(3)[:, None] * 2], torch.randn(3, 5), torch.randn(4, 6))


def test_old_opsets_never_see_a_negative_index():
    proto = check(lambda x: (x[-1], x[:, torch.tensor([-1, 0, -3])]), torch.randn(2, 3), opset=9)
    assert all((numpy_helper.to_array(constant) >= 0).all() for constant in proto.graph.initializer)
    assert "Where" in operators(check(lambda x, i: x[i], (torch.randn(3), torch.tensor([-1])), opset=9))
    assert "Where" not in operators(check(lambda x: x[x.argmax(1)], torch.randn(3, 3), opset=9))


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, i: x[i, i, 0],
        lambda x, i: x[:, i * 0, i],
        lambda x, i: x[0].gather(1, i[None]),
        lambda x, i: x.index_put((i * 0, i), x[0, 0]),
        lambda x, i: x[0].scatter_add(1, i[None], x[0]),
    ],
)
def test_an_index_out_of_range_fails(model, opset):
    x = torch.randn(3, 3, 3)
    proto = exported(model, (x, torch.tensor([2])), opset_version=opset)
    with pytest.raises((Fail, InvalidArgument, RuntimeError)):
        run(proto, (x, torch.tensor([3])))


@pytest.mark.parametrize("opset", [9, 20])
def test_other_reads(opset):
    def model(x, i):
        classes = torch.nn.functional.one_hot(i.abs())
        rows = x.repeat_interleave(i[0].abs(), 0), x.repeat_interleave(i[0, :1].abs(), 1)
        return x.take(i), x.take_along_dim(i * 3, 1), x[(x[:, 0] > 0).byte()], x[i[0, 0]], classes, *rows

    first, second = torch.tensor([[-1, 2], [0, 1]]), torch.tensor([[2, 0, -3], [1, 1, 0], [0, -1, 4]])
    check(model, (torch.randn(2, 2), first), (torch.randn(3, 3), second), opset=opset)
