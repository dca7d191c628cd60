import pytest
import torch
from harness import OLDER_TORCH, check, exported, operators

import torchferry

READS = {
    "as_strided": lambda x: x.as_strided((x.shape[0], 2, 2), (x.shape[1], 1, 0)),
    "as_strided of a view": lambda x: x.t().as_strided((2, 2), (1, 2)),
    "as_strided_copy": lambda x: torch.as_strided_copy(x.t(), (2, 2), (1, 2), 1),
    "as_strided_scatter": lambda x: x.as_strided_scatter(x[:2, :2], (2, 2), (1, 3), 1),
    "unfold": lambda x: (x.unfold(1, 2, 1), x.unfold(0, 2, 2), x.unfold(1, 1, 3)),
    "a dynamic window": lambda x: x.unfold(1, x.shape[1] - 1, 1),
    "triangle indices": lambda x: torch.triu_indices(x.shape[0], 9, -1),
    "diagonal": lambda x: [x.diagonal(offset) for offset in (0, 1, -2, 4)],
    "diag": lambda x: (x.diag(1), x[0].diag(-1), x.diagflat(), x.diag_embed(2, 2, 0), x.trace()),
    "triangles": lambda x: (x.tril(-1), x.triu(x.shape[0] - 2), (x > 0).tril(), x.to(torch.int8).triu()),
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", READS)
def test_reads(name, opset):
    check(READS[name], torch.randn(3, 4), torch.randn(5, 2), torch.randn(2, 7), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.diagonal(1),
        lambda x: x.unfold(1, 2, 2),
        lambda x: x.unfold(1, 1, 2),
        lambda x: x.as_strided((2, 2), (1, 3), 1),
        lambda x: x.as_strided((2, 2), (2, 1), 1),
    ],
)
def test_a_write_through_the_view_reaches_its_base(view, opset):
    def model(x):
        x = x.clone()
        view(x).mul_(3)
        return x

    check(model, torch.randn(3, 4), torch.randn(5, 3), opset=opset)


def test_windows_that_tile_an_axis_need_no_gather():
    assert "Gather" not in operators(check(lambda x: x.unfold(1, 2, 2).unfold(2, 3, 3), torch.randn(2, 4, 7)))


def test_scattering_by_the_strides_of_a_view_is_refused():
    with pytest.raises(torchferry.ExportError, match="as_strided_scatter"):
        exported(lambda x: x.t().as_strided_scatter(x[0, :2], (2,), (1,)), (torch.randn(3, 4),))


def test_fill_diagonal():
    check(lambda x: x.clone().fill_diagonal_(2), torch.randn(3, 4), torch.randn(5, 3))
    check(lambda x: x.clone().fill_diagonal_(2), torch.randn(2, 2, 2), torch.randn(3, 3, 3))
    check(lambda x: x.clone().fill_diagonal_(2, wrap=True), torch.randn(7, 2))
    with pytest.raises(torchferry.ExportError, match="no ONNX form" if OLDER_TORCH else "dynamic size"):
        check(lambda x: x.clone().fill_diagonal_(2, wrap=True), torch.randn(3, 3), torch.randn(4, 4))
