"""RNN, GRU and LSTM layers, on padded and on packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, DType, Value
from torchferry.ops.packing import packed, unpacked
from torchferry.ops.registry import Fixed, translated, translates

# ONNX's operator, and where each of its gates stands among PyTorch's.
_KINDS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


@translates(*(f"{kind}.input" for kind in _KINDS))
def on_padded(g: Builder, x: Value, *rest: Fixed, op: str) -> Sequence[Value]:
    *shared, batch_first = rest
    y, *final = _stack(op, x.swap(0, 1) if batch_first else x, None, *shared)
    return y.swap(0, 1) if batch_first else y, *final


@translates(*(f"{kind}.data" for kind in _KINDS))
def on_packed(g: Builder, data: Value, batch_sizes: Value, *rest: Fixed, op: str) -> Sequence[Value]:
    x, lengths = unpacked(data, batch_sizes)
    y, *final = _stack(op, x, lengths.to(DType.int32), *rest)
    return packed(y, lengths, data.shape[0])[0], *final


@translates(*(f"{kind}_cell" for kind in _KINDS))
def cell(g: Builder, x: Value, start: Value | Sequence[Value], *weights: Value | None, op: str) -> Sequence[Value]:
    """A layer over one step. PyTorch's own kernel would branch on whether the batch sizes are equal."""
    if (weights[2] is None) != (weights[3] is None):
        return NotImplemented
    states = [state.unsqueeze(0) for state in ([start] if isinstance(start, Value) else start)]
    given: list[Sequence[Value]] = [[weight] for weight in weights if weight]
    _, *finals = _layer(op.removesuffix("_cell"), x.unsqueeze(0), None, given, [*states])
    return [final.squeeze(0) for final in finals]


def _stack(
    op: str, x: Value, lengths: Value | None, start: Any, weights: Sequence[Value], *options: Any
) -> list[Value]:
    _has_biases, layers, dropout, train, bidirectional = options
    states = [start] if isinstance(start, Value) else start
    sides = 1 + bidirectional
    group = len(weights) // (layers * sides)
    finals = []
    for layer in range(layers):
        own = weights[layer * sides * group : (layer + 1) * sides * group]
        initial = [None if _is_zero(s) else s.slice(0, layer * sides, (layer + 1) * sides) for s in states]
        x = translated("dropout", x, dropout, train) if layer else x
        x, *final = _layer(op, x, lengths, [own[kind::group] for kind in range(group)], initial)
        finals.append(final)
    return [x, *(x.g.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))]


def _layer(
    op: str, x: Value, lengths: Value | None, weights: list[Sequence[Value]], initial: list[Value | None]
) -> list[Value]:
    """`weights` holds the input and hidden weights, any biases of them, and any projection, each per direction."""
    g, (name, order) = x.g, _KINDS[op]
    sides, hidden = len(weights[0]), g.fixed(weights[1][0].shape[0]) // len(order)

    def reordered(weight: Value) -> Value:
        return g.Concat(*(weight.slice(0, gate * hidden, (gate + 1) * hidden) for gate in order), axis=0).unsqueeze(0)

    projections = [g.Concat(*(p.unsqueeze(0) for p in weights.pop()), axis=0)] if len(weights) % 2 else []
    w, r, *biases = (g.Concat(*map(reordered, each_side), axis=0) for each_side in weights)
    y, *final = g.emit(
        "ProjectedLSTM" if projections else name,
        *(x, w, r, g.Concat(*biases, axis=1) if biases else None, lengths, *initial, *projections),
        hidden_size=hidden,
        direction="bidirectional" if sides == 2 else None,
        linear_before_reset=1 if op == "gru" else None,
        activations=["Relu"] * sides if op == "rnn_relu" else None,
        outputs=1 + len(initial),
    )
    return [y.swap(1, 2).reshape(*x.shape[:2], sides * y.shape[-1]) if sides == 2 else y.squeeze(1), *final]


def _is_zero(state: Value) -> bool:
    source = state.node.needs()[0] if state.node.op == "Expand" else state
    return source.known is not None and not source.known.any()
