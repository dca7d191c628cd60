import pytest
import torch
import torch.nn.functional as F
from harness import OPSETS, check, operators
from hypothesis import assume, given, settings
from hypothesis import strategies as st

RANKS = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "linear": (1,), "bilinear": (2,), "trilinear": (3,)}
RANKS |= {"bicubic": (2,), "area": (2, 3)}
FACTORS = [0.5, 0.57, 0.6, 0.75, 1.0, 1.1, 1.25, 1.5, 1.7, 2.0, 2.1, 2.25, 3.0, 2**0.5, 7 / 3]


@st.composite
def interpolations(draw, modes):
    """The arguments of F.interpolate, and one or three input shapes."""
    mode = draw(st.sampled_from(modes))
    rank, how = draw(st.sampled_from(RANKS[mode])), {"mode": mode}
    if draw(st.booleans()):
        how["size"] = [draw(st.integers(1, 17)) for _ in range(rank)]
    else:
        how["scale_factor"] = [draw(st.sampled_from(FACTORS)) for _ in range(rank)]
    if mode.endswith(("linear", "cubic")):
        how |= {"align_corners": draw(st.booleans()), "antialias": rank == 2 and draw(st.booleans())}
    sizes = st.lists(st.integers(1 if "size" in how else 2, 12), min_size=rank, max_size=rank)
    shapes = [(draw(st.integers(1, 2)), 2, *draw(sizes)) for _ in range(draw(st.sampled_from([1, 3])))]
    if how.get("antialias"):  # In a result one pixel wide, PyTorch's kernel gives every row the first one's weights.
        assume(all(F.interpolate(torch.ones(shape), **how).shape[-1] > 1 for shape in shapes))
    return how, shapes


@settings(max_examples=150)
@given(
    interpolations(list(RANKS)), st.sampled_from([torch.float32] * 3 + [torch.float64]), st.sampled_from([*OPSETS, 10])
)
def test_interpolate(interpolation, dtype, opset):
    how, shapes = interpolation
    check(lambda x: F.interpolate(x, **how), *(torch.randn(shape, dtype=dtype) for shape in shapes), opset=opset)


@settings(max_examples=40)
@given(interpolations(["nearest", "bilinear", "bicubic"]), st.sampled_from(OPSETS))
def test_interpolate_bytes(interpolation, opset):
    how, shapes = interpolation
    inputs = [torch.randint(0, 256, shape, dtype=torch.uint8) for shape in shapes]
    check(lambda x: F.interpolate(x, **how), *inputs, opset=opset)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("height", [(), (1,), (128,)])
def test_nearest_pixels_at_any_ratio(mode, dtype, height):
    """Among these are ratios at which float32 picks another pixel than exact arithmetic, or than Resize."""
    pairs = [(2, 82), (14, 46), (26, 22), (2, 41), (2, 47), (4, 94), (6, 74), (14, 12), (28, 46), (62, 14), (3, 1)]
    inputs = [
        (torch.arange(old, dtype=dtype).reshape(1, 1, *[1] * len(height), old), torch.ones(new)) for old, new in pairs
    ]

    def model(x, like):
        return F.interpolate(x, (*height, like.shape[0]), mode=mode)

    check(model, *inputs)
    for args in inputs:
        check(model, args)


@pytest.mark.parametrize("opset", [9, 10, 11, 20])
@pytest.mark.parametrize("factor", [2, 3, 1.5])
def test_common_nearest_is_one_node(factor, opset):
    inputs = torch.randn(1, 2, 4, 5), torch.randn(2, 2, 1, 70)
    proto = check(lambda x: F.interpolate(x, scale_factor=factor), *inputs, opset=opset)
    assert operators(proto) == ["Upsample" if opset == 9 else "Resize"]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_sizes_in_a_fixed_ratio_are_one_node(mode):
    inputs = torch.randn(1, 2, 4, 5), torch.randn(2, 2, 7, 3)
    proto = check(lambda x: F.interpolate(x, (2 * x.shape[2], 4 * x.shape[3]), mode=mode), *inputs, opset=11)
    assert operators(proto) == ["Resize"]


def test_fixed_size_with_a_dynamic_batch_is_one_node():
    proto = check(lambda x: F.interpolate(x, (9, 4), mode="bilinear"), torch.randn(1, 2, 7, 5), torch.randn(3, 2, 7, 5))
    assert operators(proto) == ["Resize"]


def test_factor_that_disagrees_with_the_size():
    def model(x):
        aten = torch.ops.aten
        return aten.upsample_nearest2d(x, (7, 6), 1.3, None), aten.upsample_bilinear2d(x, (7, 6), False, 1.3, 3.0)

    check(model, torch.randn(1, 2, 4, 5), torch.randn(1, 2, 7, 3))


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"), reason="PyTorch is too old")
def test_lanczos():
    inputs = torch.randn(1, 2, 12, 5), torch.randn(1, 2, 4, 23)
    check(lambda x: F.interpolate(x, (5, 7), mode="lanczos", antialias=True), *inputs, opset=11)


@pytest.mark.parametrize("opset", [9, 16, 20])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_grid_sample(mode, rank, padding, opset):
    def inputs(batch, sizes, count):  # Eighths fall on pixel centres and on the ties between them.
        return torch.randn(batch, 2, *sizes[:rank]), torch.randint(-30, 30, (batch, *[count] * rank, rank)) / 8

    def model(x, grid):
        return [F.grid_sample(x, grid, mode, padding, corners) for corners in (False, True)]

    check(model, inputs(2, (4, 5, 3), 6), inputs(1, (1, 2, 1), 3), opset=opset)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
def test_affine_grid(rank, corners):
    inputs = [
        (torch.randn(n, rank, rank + 1), torch.ones(n, 1, *sizes[:rank]))
        for n, sizes in [(2, (3, 4, 5)), (1, (2, 7, 3))]
    ]
    check(lambda theta, x: F.affine_grid(theta, x.shape, corners), *inputs, opset=9)
    check(lambda theta: F.affine_grid(theta, (2, 1, *[1, 3, 1][:rank]), corners), inputs[0][0])
