"""Packing of sequences, and recurrent layers that have no node as loops over their steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Dim, DType, Value, dims
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("Pack")
def pack(g: Lowerer, x: Value, lengths: Value, *, total: Dim) -> tuple[Value, Value]:
    within = g.arange(x.shape[0]).unsqueeze(1) < lengths
    count = x.shape[0] * x.shape[1]
    data = g.Compress(x.reshape(count, *x.shape[2:]), within.reshape(count), axis=0)
    return data, g.ReduceSum(within.to(DType.int64), axes=[1], keepdims=0)


def _next_state(op: str, fed: Value, fed_back: Value, state: Sequence[Value], activation: str) -> list[Value]:
    """One step, given what the input and the hidden state add to each gate."""
    g = fed.g
    if op == "RNN":
        return [g.emit(activation, fed + fed_back)]

    def gates(x: Value, count: int) -> Sequence[Value]:
        return g.Split(x, axis=1, split=[state[-1].shape[1]] * count, outputs=count)

    if op == "GRU":
        (z, r, n), (z_back, r_back, n_back) = gates(fed, 3), gates(fed_back, 3)
        new = g.Tanh(n + g.Sigmoid(r + r_back) * n_back)
        return [new + g.Sigmoid(z + z_back) * (state[0] - new)]
    i, o, f, c = gates(fed + fed_back, 4)
    cell = g.Sigmoid(f) * state[1] + g.Sigmoid(i) * g.Tanh(c)
    return [g.Sigmoid(o) * g.Tanh(cell), cell]


@expands("RNN", "GRU", "LSTM", "ProjectedLSTM")
def recurrent_as_loop(
    g: Lowerer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    projection: Value | None = None,
    *,
    hidden_size: int,
    activations: Sequence[str] = ("Tanh",),
    **_: Any,
) -> list[Value] | None:
    op = g.node.op
    # ONNX Runtime lists float64 kernels, which only raise.
    if x.dtype is not DType.float64 and not projection and g.runs(op, DType.float32):
        return None
    steps, batch, _features = x.shape
    starts = [(h, r.shape[2]), (c, hidden_size)][: 1 + ("LSTM" in op)]

    def run(side: int) -> list[Value]:
        fed, feedback = x @ w.select(0, side).swap(), r.select(0, side).swap()
        biases = bias.select(0, side).reshape(2, w.shape[1]) if bias else None
        fed = fed + biases.select(0, 0) if biases else fed

        def step(index: Value, *old: Value) -> list[Value]:
            time = g.tensor(steps - 1, DType.int64) - index if side else index
            fed_back = old[0] @ feedback + biases.select(0, 1) if biases else old[0] @ feedback
            new = _next_state(op, g.Gather(fed, time, axis=0), fed_back, old, activations[0])
            new[0] = new[0] @ projection.select(0, side).swap() if projection else new[0]
            if lengths:
                live = (time < lengths.to(DType.int64)).unsqueeze(1)
                new = [g.Where(live, a, b) for a, b in zip(new, old, strict=True)]
            return [*new, new[0]]

        state = [s.select(0, side) if s else g.full([batch, size], 0, x.dtype) for s, size in starts]
        *final, y = g.loop(steps, state, step)
        y = y.slice(0, -1, -dims.END, -1) if side else y
        return [y.unsqueeze(1), *(s.unsqueeze(0) for s in final)]

    y, *finals = zip(*map(run, range(g.fixed(w.shape[0]))), strict=True)
    return [g.Concat(*y, axis=1), *(g.Concat(*sides, axis=0) for sides in finals)]
