import pytest
import torch
from harness import all_operators, check, operators
from torch import nn
from torch.nn.utils import rnn

R, T = torch.randn, torch.tensor
LAYERS = {
    "lstm": lambda **how: nn.LSTM(3, 4, **how),
    "gru": lambda **how: nn.GRU(3, 4, **how),
    "tanh": lambda **how: nn.RNN(3, 4, **how),
    "relu": lambda **how: nn.RNN(3, 4, nonlinearity="relu", **how),
    "projected": lambda **how: nn.LSTM(3, 4, proj_size=2, **how),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


def states(layer, *batch):
    count, dtype = layer.num_layers * (1 + layer.bidirectional), layer.weight_hh_l0.dtype
    h = R(count, *batch, layer.proj_size or 4, dtype=dtype)
    return (h, R(count, *batch, 4, dtype=dtype)) if isinstance(layer, nn.LSTM) else (h,)


def with_states(layer):
    return lambda x, *start: layer(x, start if len(start) == 2 else start[0])


@each_layer
@pytest.mark.parametrize(("opset", "bias"), [(9, True), (20, False)])
def test_layers_at_other_sizes(kind, opset, bias):
    layer = LAYERS[kind](num_layers=2, bidirectional=True, batch_first=True, bias=bias)
    proto = check(layer, R(2, 5, 3), R(1, 1, 3), R(4, 7, 3), opset=opset)
    assert ("Loop" in operators(proto)) == (kind == "projected")


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_given_states(kind, dtype):
    layer = LAYERS[kind](num_layers=2, bidirectional=True, dtype=dtype)
    check(with_states(layer), *((R(t, b, 3, dtype=dtype), *states(layer, b)) for t, b in [(5, 2), (1, 3)]))


@each_layer
def test_unbatched(kind):
    layer = LAYERS[kind]()
    check(with_states(layer), *((R(steps, 3), *states(layer)) for steps in (5, 2)))


@each_layer
def test_a_batch_that_the_data_leaves_empty(kind):
    layer = LAYERS[kind]()

    def model(keep, *tensors):
        return with_states(layer)(*(x[:, keep] for x in tensors))

    check(model, *((T(keep), R(5, 2, 3), *states(layer, 2)) for keep in ([True, False], [False, False], [True, True])))


@pytest.mark.parametrize("make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *n, **how: nn.RNNCell(*n, False, "relu")])
@pytest.mark.parametrize("bias", [True, False])
def test_cells(make, bias):
    cell = make(3, 4, bias=bias)
    check(lambda x: cell(x, cell(x * 2)), R(2, 3), R(1, 3), R(5, 3), opset=11)
    check(cell, R(3))


@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_packed_sequences_run_as_one_padded_layer(kind, dtype):
    layer = LAYERS[kind](bidirectional=True, dtype=dtype)

    def model(x, lengths):
        y, final = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first=True, padding_value=-2.0), final

    cases = [(3, 5, [2, 5, 4]), (3, 5, [2, 1, 2]), (2, 8, [6, 8]), (1, 1, [1])]
    proto = check(model, *((R(b, t, 3, dtype=dtype), T(lengths)) for b, t, lengths in cases), opset=13)
    assert "Compress" not in all_operators(proto.graph)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("opset", [9, 20])
def test_packed_data_may_be_changed_and_returned(kind, opset):
    layer = LAYERS[kind](num_layers=2, bidirectional=True)

    def model(x, lengths, *start):
        steps = rnn.pack_padded_sequence(x, lengths)
        y, final = with_states(layer)(rnn.PackedSequence(steps.data.tanh(), steps.batch_sizes), *start)
        return y.data, y.batch_sizes, final, rnn.pad_packed_sequence(y, total_length=9)

    cases = [(5, [4, 4, 1]), (7, [7, 2]), (3, [1, 1, 1, 1])]
    check(model, *((R(t, len(n), 3), T(n), *states(layer, len(n))) for t, n in cases), opset=opset)


def test_packed_sequence_as_an_input():
    layer = LAYERS["gru"]()
    packs = [rnn.pack_padded_sequence(R(5, len(n), 3), n)[:2] for n in ([5, 3, 2], [2, 2], [4, 1, 1, 1])]
    check(lambda *pack: rnn.pad_packed_sequence(layer(rnn.PackedSequence(*pack))[0]), *packs)


def test_fixed_lengths_give_fixed_shapes():
    layer = LAYERS["lstm"]()
    proto = check(lambda x: rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, [4, 2]))[0])[0], R(5, 2, 3))
    assert [size.dim_value for size in proto.graph.output[0].type.tensor_type.shape.dim] == [4, 2, 4]


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence(side):
    check(lambda *xs: rnn.pad_sequence(xs, side == "left", 3.0, side), (R(2, 3), R(4, 3)), (R(5, 3), R(0, 3)))
