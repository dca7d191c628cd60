import pytest
import torch
from harness import check

R = torch.randn


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), [(1, 0, 1, 1), (2, 1, 1, 2), (3, 1, 2, 4)])
def test_convolution_backward(transposed, stride, padding, dilation, groups):
    weight = R(4, 8 // groups, 3, 2) if transposed else R(8, 4 // groups, 3, 2)
    how = [stride, 1], [padding] * 2, [dilation] * 2, transposed, [transposed * (stride - 1), 0], groups

    def model(x):
        grad = torch.convolution(x, weight, None, *how).sin()
        return torch.ops.aten.convolution_backward(grad, x, weight, [8], *how, [True, True, groups == 1])

    check(model, R(2, 4, 7, 5), R(1, 4, 8, 6), R(3, 4, 9, 4), opset=13)
