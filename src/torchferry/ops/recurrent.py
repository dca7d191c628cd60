"""RNN, GRU and LSTM layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Value
from torchferry.ops.registry import translates

# ONNX's operator, and where each of its gates stands among PyTorch's.
_KINDS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


@translates(*(f"{kind}.input" for kind in _KINDS))
def recurrent(
    g: Builder,
    x: Value,
    start: Any,
    weights: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    op: str,
) -> Any:
    states = [start] if isinstance(start, Value) else start
    sides, group = 1 + bidirectional, 2 + 2 * has_biases
    if (train and dropout) or len(weights) != layers * sides * group:
        return NotImplemented
    x = x.swap(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        own = weights[layer * sides * group : (layer + 1) * sides * group]
        initial = [None if _is_zero(s) else s.slice(0, layer * sides, (layer + 1) * sides) for s in states]
        x, *final = _layer(g, op, x, [own[kind::group] for kind in range(group)], initial)
        finals.append(final)
    return x.swap(0, 1) if batch_first else x, *(g.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))


def _layer(g: Builder, op: str, x: Value, weights: list[Sequence[Value]], initial: list[Value | None]) -> list[Value]:
    """`weights` holds the input and hidden weights, then their biases, each for every direction."""
    name, order = _KINDS[op]
    sides, hidden = len(weights[0]), g.fixed(weights[1][0].shape[1])

    def reordered(weight: Value) -> Value:
        return g.Concat(*(weight.slice(0, gate * hidden, (gate + 1) * hidden) for gate in order), axis=0).unsqueeze(0)

    w, r, *biases = (g.Concat(*map(reordered, each_side), axis=0) for each_side in weights)
    y, *final = g.emit(
        name,
        *(x, w, r, g.Concat(*biases, axis=1) if biases else None, None, *initial),
        hidden_size=hidden,
        direction="bidirectional" if sides == 2 else None,
        linear_before_reset=1 if op == "gru" else None,
        activations=["Relu"] * sides if op == "rnn_relu" else None,
        outputs=1 + len(initial),
    )
    return [y.swap(1, 2).reshape(*x.shape[:2], sides * hidden) if sides == 2 else y.squeeze(1), *final]


def _is_zero(state: Value) -> bool:
    source = state.node.needs()[0] if state.node.op == "Expand" else state
    return source.known is not None and not source.known.any()
