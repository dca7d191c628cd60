"""Where an opset's definitions or ONNX Runtime's kernels need another form than the plain one."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from harness import check, exported, operators, run

from torchferry import ExportError
from torchferry.targets.onnx import OPSETS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("opset", [27, 28])
def test_logsumexp_does_not_overflow(opset, dtype):
    x = torch.tensor([[1000, 999], [-1000, -torch.inf], [-torch.inf, -torch.inf], [torch.inf, 0]], dtype=dtype)
    check(lambda x: x.logsumexp(1), x, x[:, :1], x[:, :0], opset=opset)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("perm", [(1, 0, 2), (1, 2, 0)], ids=str)
def test_a_cast_between_a_transpose_and_a_product(perm, dtype, optimize):
    w = torch.randn(4, 4)
    check(lambda x: x.to(dtype).permute(perm).float() @ w, torch.randn(4, 4, 4), optimize=optimize)


@pytest.mark.parametrize("opset", [9, 13, 27, 28])
def test_fmod_of_integers_keeps_to_the_standard(opset):
    proto = check(torch.fmod, (torch.tensor([7, -7, 7, -7]), torch.tensor([3, 3, -3, -3])), opset=opset)
    assert ("Mod" in operators(proto)) == (opset == 28)


def test_a_loop_over_bfloat16_names_its_opset():
    with pytest.raises(ExportError, match="opset_version=16"):
        check(lambda x: x.cummax(0), torch.randn(3).bfloat16(), torch.randn(5).bfloat16(), opset=13)


@pytest.mark.parametrize("opset", [9, 13])
def test_a_slice_that_is_empty_though_the_input_is_not(opset):
    check(lambda x: x[:, 1:].repeat_interleave(2, 0), torch.randn(3, 5, 4), torch.randn(2, 1, 4), opset=opset)
    check(
        lambda x: x[:-2].reshape(4, x.shape[1], x[2:].shape[0]), torch.randn(5, 3, 4), torch.randn(1, 2, 4), opset=opset
    )


@pytest.mark.parametrize("size", [1, 2])
def test_pooling_of_no_channels(size):
    check(lambda x: F.adaptive_avg_pool2d(x, size), torch.randn(2, 3, 4, 4), torch.randn(3, 0, 4, 4))
    check(lambda x: F.adaptive_avg_pool2d(x, size), torch.randn(0, 4, 4))


@pytest.mark.parametrize("opset", OPSETS)
def test_each_opset_has_the_lowest_ir_version_that_holds_it(opset):
    proto = exported(torch.nn.Linear(2, 3), (torch.randn(1, 2),), opset_version=opset)
    assert proto.ir_version == onnx.helper.find_min_ir_version_for(proto.opset_import)


@pytest.mark.parametrize("opset", [9, 13])
def test_an_old_reshape_of_an_empty_input_is_right_or_fails(opset):
    def model(x):
        return x.flatten(0, 1).softmax(1).reshape(x.shape)

    proto = check(model, torch.randn(2, 3, 4), torch.randn(0, 5, 4), torch.randn(5, 0, 4), opset=opset, optimize=False)
    with pytest.raises(Exception, match="Reshape"):
        run(proto, (torch.randn(0, 0, 4),))


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_on_a_slice_that_is_empty(layer):
    rnn = layer(4, 3)
    check(lambda x: rnn(x[:, 1:]), torch.randn(2, 3, 4), torch.randn(2, 1, 4))


def test_a_norm_of_empty_channels():
    check(lambda x: F.instance_norm(x.sin()), torch.randn(2, 3, 5), torch.randn(2, 3, 0))


def test_a_norm_after_convolutions_stays_one_node():
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.Upsample(scale_factor=2), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)
    )
    proto = check(model, torch.randn(2, 3, 8, 6), torch.randn(1, 3, 5, 9))
    assert operators(proto).count("InstanceNormalization") == 2


def test_a_size_that_many_layers_have_nested():
    def model(x):
        for _ in range(80):
            x = torch.cat([x[::2], x[:3]])
        return x + torch.arange(x.shape[0])

    check(model, torch.randn(9), torch.randn(2))


def test_the_sign_of_constant_bools_is_folded():
    check(lambda x: x.isinf().sign(), torch.arange(3))
