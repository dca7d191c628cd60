"""The operators of eager int8 modules. Each gives its float result, which is then put on the output's grid."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torchferry.graph import Builder, DType, Value
from torchferry.graph.indices import merged
from torchferry.ops.convolution import convolution
from torchferry.ops.embedding import embedding_bag
from torchferry.ops.joining import flip
from torchferry.ops.matmul import linear
from torchferry.ops.quantization import Grid
from torchferry.ops.quantized_tensors import Layer, Packed, dynamic_grid
from torchferry.ops.recurrent import on_padded
from torchferry.ops.registry import Axis, Fixed, translated, translates


def _named(*names: str, fused: Sequence[str] = ("", "_relu")) -> list[str]:
    return [f"quantized::{name}{activation}" for name in names for activation in fused]


def _activated(y: Value, op: str) -> Value:
    return y.g.Relu(y) if "_relu" in op else y.g.Tanh(y) if "_tanh" in op else y


@translates(*_named("linear", fused=("", "_relu", "_tanh", "_leaky_relu")))
def static_linear(g: Builder, x: Value, packed: Packed, _scale: Any, _zero: Any, *slope: float, op: str) -> Value:
    y = linear(g, x, packed.layer().weight, packed.layer().bias)
    return translated("leaky_relu", y, *slope) if slope else _activated(y, op)


def _dynamic_product(x: Value, layer: Layer, reduce_range: bool) -> Value:
    g, weights = x.g, layer.grid
    if weights is None:
        return linear(g, x, layer.weight, layer.bias)
    grid = dynamic_grid(x, reduce_range)
    sums = g.MatMulInteger(grid.quantize(x), layer.stored.swap(), grid.zero, weights.zero)
    y = g.DequantizeLinear(sums, grid.scale * weights.scale, axis=None if weights.axis is None else x.rank - 1)
    return y + layer.bias if layer.bias else y


@translates(*_named("linear", "linear_relu", fused=("_dynamic", "_dynamic_fp16")))
def dynamic_linear(g: Builder, x: Value, packed: Packed, reduce_range: bool = False, *, op: str) -> Value:
    return _activated(_dynamic_product(x, packed.layer(), reduce_range), op)


def _convolved(x: Value, packed: Packed) -> Value:
    layer, source, count = packed.layer(), packed.source, x.rank - 2
    if layer.stored.rank > x.rank:  # One spatial axis is packed as two.
        layer = dataclasses.replace(layer, stored=layer.stored.squeeze(2))
    window = [getattr(source, name)()[-count:] for name in ("stride", "padding", "dilation", "output_padding")]
    return convolution(x.g, x, layer.weight, layer.bias, *window[:3], source.transpose(), window[3], source.groups())


_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"]


@translates(*_named(*_CONVOLUTIONS[:3]), *_named(*_CONVOLUTIONS[3:], fused=[""]))
def static_conv(g: Builder, x: Value, packed: Packed, *rest: Any, op: str) -> Value:
    return _activated(_convolved(x, packed), op) if len(rest) == 2 else NotImplemented


@translates(*_named("conv2d_add"))
def conv_add(g: Builder, x: Value, other: Value, packed: Packed, *_: Any, op: str) -> Value:
    return _activated(_convolved(x, packed) + other, op)


@translates(*_named(*_CONVOLUTIONS, fused=["_dynamic"]))
def dynamic_conv(g: Builder, x: Value, packed: Packed, reduce_range: bool) -> Value:
    """PyTorch puts the result on the input's grid."""
    grid = dynamic_grid(x, reduce_range)
    return grid.snap(_convolved(grid.snap(x), packed))


_ARITHMETIC = _named("add", "mul")


@translates(*(f"{name}.default" for name in _ARITHMETIC))
def arithmetic(g: Builder, a: Value, b: Value, *_: Any, op: str) -> Value:
    return _activated(a + b if "add" in op else a * b, op)


@translates(
    *(f"{name}.{overload}" for name in _ARITHMETIC for overload in ("Scalar", "Scalar2")),
    *(f"{name}.default" for name in _named("add_scalar", "mul_scalar")),
)
def with_number(g: Builder, a: float, b: float, *, op: str) -> Value:
    x: Any
    x, number = (a, b) if isinstance(a, Value) else (b, a)
    if "mul" in op:
        return _activated(x * number, op)
    step = x.node.needs()[1].scalar if x.node.op == "DequantizeLinear" else None
    return _activated(x + round(number / step) * step, op) if step else NotImplemented


@translates(*_named("cat"))
def cat(g: Builder, tensors: Sequence[Value], axis: int, *_: Any, op: str) -> Value:
    return _activated(g.Concat(*tensors, axis=axis % tensors[0].rank), op)


@translates(*_named("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"))
def batch_norm(g: Builder, x: Value, *rest: Fixed, op: str) -> Value:
    return _activated(translated("batch_norm", x, *rest[:4], False, 0.0, rest[4], False), op)


@translates("quantized::softmax")
def softmax(g: Builder, x: Value, axis: Axis, *_: Any) -> Value:
    return g.Softmax(x, axis=axis)


# Operators that are a float one: its name, and its arguments after the first, given those of the quantised one.
_FLOAT_FORMS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "celu": lambda scale, zero, alpha: ("celu", alpha),
    "clamp": lambda low, high: ("clamp", low, high),
    "elu": lambda scale, zero, *factors: ("elu", *factors),
    "group_norm": lambda groups, weight, bias, eps, *_: ("group_norm", groups, weight, bias, eps, False),
    "hardswish": lambda *_: ("hardswish",),
    "instance_norm": lambda weight, bias, eps, *_: ("instance_norm", weight, bias, None, None, True, 0.0, eps, False),
    "layer_norm": lambda shape, weight, bias, eps, *_: ("layer_norm", shape, weight, bias, eps, False),
    "leaky_relu": lambda slope, *_: ("leaky_relu", slope),
    "matmul": lambda other, *_: ("matmul", other),
    "max_pool1d": lambda *window: ("max_pool1d", *window),
    "max_pool2d": lambda *window: ("max_pool2d", *window),
    "relu6": lambda *_: ("hardtanh", 0, 6),
    "sigmoid": lambda *_: ("sigmoid",),
    "threshold": lambda *bounds: ("threshold", *bounds),
}


@translates(*_named(*_FLOAT_FORMS, fused=[""]))
def as_float(g: Builder, x: Value, *rest: Fixed, op: str) -> Value:
    name, *arguments = _FLOAT_FORMS[op.removeprefix("quantized::")](*rest)
    return translated(name, x, *arguments)


@translates("quantized::embedding_byte")
def embedding(g: Builder, packed: Packed, index: Value, pruned: bool) -> Value:
    """Only the rows that are asked for are dequantised. Their zero points are fractions."""
    layer = packed.layer()
    if pruned or layer.grid is None:
        return NotImplemented
    rows, scale, zero = (
        g.Gather(x, merged(index), axis=0) if x.rank else x for x in (layer.stored, layer.grid.scale, layer.grid.zero)
    )
    return Grid(scale, zero, rows.dtype, layer.grid.axis).dequantize(rows).reshape(*index.shape, rows.shape[1])


@translates("quantized::embedding_bag_byte")
def bags(g: Builder, packed: Packed, index: Value, offsets: Value | None, *options: Fixed) -> Value:
    """The kernel sums, whatever the mode."""
    _scale_gradient, _mode, pruned, weights, _mapping, last_offset = options
    if (rows := embedding(g, packed, merged(index), pruned)) is NotImplemented:
        return NotImplemented
    starts = offsets or g.arange(index.shape[0]) * g.tensor(index.shape[1], DType.int64)
    places, ends = g.arange(index.numel), last_offset and bool(offsets)
    return embedding_bag(g, rows, places, starts, False, 0, False, weights, ends, op="embedding_bag")[0]


def _step(kind: str, from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    g = from_input.g

    def gates(x: Value, count: int) -> Sequence[Value]:
        return g.Split(x, axis=x.rank - 1, split=[x.shape[-1] // count] * count, outputs=count)

    if "lstm" in kind:
        enter, forget, new, leave = gates(from_input + from_hidden, 4)
        cell = g.Sigmoid(forget) * state[1] + g.Sigmoid(enter) * g.Tanh(new)
        return [g.Sigmoid(leave) * g.Tanh(cell), cell]
    if "gru" in kind:
        (reset, update, new), hidden = gates(from_input, 3), gates(from_hidden, 3)
        new = g.Tanh(new + g.Sigmoid(reset + hidden[0]) * hidden[2])
        return [(state[0] - new) * g.Sigmoid(update + hidden[1]) + new]
    return [_activated(from_input + from_hidden, kind)]


@translates(*(f"quantized::quantized_{kind}_cell_dynamic" for kind in ("lstm", "gru", "rnn_relu", "rnn_tanh")))
def cell(g: Builder, x: Value, start: Any, inputs: Packed, hidden: Packed, *_: Any, op: str) -> list[Value]:
    state = [start] if isinstance(start, Value) else start
    products = _dynamic_product(x, inputs.layer("_ih"), True), _dynamic_product(state[0], hidden.layer("_hh"), True)
    return _step(op, *products, state)


@translates("quantized_lstm.input", "quantized_gru.input")
def recurrent(
    g: Builder, x: Value, start: Any, cells: Sequence[Packed], *options: Fixed, op: str, use_dynamic: bool = False
) -> Sequence[Value]:
    """ONNX's LSTM and GRU cannot quantise the hidden state anew at each step, so this is a Loop."""
    _has_biases, count, _dropout, _train, bidirectional, batch_first = options
    sides, kind = 1 + bidirectional, op.removeprefix("quantized_")
    layers = [
        [
            packed.layer(f"_{role}_l{n // sides}{'_reverse' * (n % sides)}", source)
            for role, source in zip(("ih", "hh"), packed.cell, strict=False)
        ]
        for n, packed in enumerate(cells)
    ]
    if layers[0][0].grid is None:
        weights = [w for a, b in layers for w in (a.weight, b.weight, a.bias, b.bias) if w]
        return on_padded(g, x, start, weights, *options, op=kind)
    x, states, finals = x.swap(0, 1) if batch_first else x, [start] if isinstance(start, Value) else start, []
    for level in range(count):
        runs = [
            _run(kind, x, [s.select(0, n) for s in states], layers[n], cells[n].cell[2], backwards=n % sides == 1)
            for n in range(level * sides, (level + 1) * sides)
        ]
        x = g.Concat(*(run[-1] for run in runs), axis=2)
        finals += [run[:-1] for run in runs]
    last = (g.Concat(*(part.unsqueeze(0) for part in column), axis=0) for column in zip(*finals, strict=True))
    return x.swap(0, 1) if batch_first else x, *last


def _run(
    kind: str, x: Value, start: Sequence[Value], layers: Sequence[Layer], reduce_range: bool, *, backwards: bool
) -> list[Value]:
    """One direction of one layer: its last state, and its outputs. All steps of the input share one grid."""
    inputs, hidden = layers

    def in_order(steps: Value) -> Value:
        return flip(x.g, steps, [0]) if backwards else steps

    from_input = in_order(_dynamic_product(x, inputs, reduce_range))

    def body(index: Value, *state: Value) -> list[Value]:
        from_hidden = _dynamic_product(state[0], hidden, reduce_range)
        new = _step(kind, x.g.Gather(from_input, index, axis=0), from_hidden, state)
        return [*new, new[0]]

    *last, outputs = x.g.loop(x.shape[0], start, body)
    return [*last, in_order(outputs)]
