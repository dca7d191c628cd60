"""Matrix products, norms, attention and recurrent layers."""

from __future__ import annotations

from typing import Any

from torchferry.graph.dims import Dim, broadcast_shapes
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type, Value
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("MatMul")
def matmul(a: Value, b: Value) -> Type:
    columns = b.shape[-1:] if b.rank > 1 else ()
    return Type(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns))


@shape_rule("Gemm")
def gemm(a: Value, b: Value, c: Value | None = None, *, transA: int = 0, transB: int = 0, **_: Any) -> Type:
    return Type(a.dtype, (a.shape[transA], b.shape[1 - transB]))


@shape_rule("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
def normalization(x: Value, *parameters: Value, **_: Any) -> Type:
    return Type(x.dtype, x.shape)


@shape_rule("RNN", "GRU", "LSTM")
def recurrent(x: Value, w: Value, *rest: Value | None, hidden_size: int, **_: Any) -> list[Type]:
    steps, batch, _features = x.shape
    state = Type(x.dtype, (w.shape[0], batch, hidden_size))
    return [Type(x.dtype, (steps, *state.shape)), state, state]


@shape_rule("ProjectedLSTM")
def projected_lstm(x: Value, w: Value, r: Value, *rest: Value | None, **attrs: Any) -> list[Type]:
    """Ours: an LSTM whose last input, of (directions, size, hidden_size), maps each hidden state to that size."""
    y, h, c = recurrent(x, w, **attrs)
    return [*(Type(x.dtype, (*t.shape[:-1], r.shape[-1])) for t in (y, h)), c]


@shape_rule("Pack")
def pack(x: Value, lengths: Value, *, total: Dim) -> list[Type]:
    """Ours: the `total` steps of (time, batch, ...) that lie within `lengths`, and how many each time has."""
    return [Type(x.dtype, (total, *x.shape[2:])), Type(DType.int64, x.shape[:1])]


@shape_rule("ScaledAttention")
def scaled_attention(q: Value, k: Value, v: Value, mask: Value | None = None, *, causal: bool, scale: float) -> Type:
    """Ours: PyTorch's attention. A bool mask keeps, a float mask adds, and a row with nothing kept is zero.

    With fewer key heads than query heads (axis -3), each serves a group of neighbouring queries.
    """
    batch = broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3], mask.shape[:-3] if mask else ())
    heads = broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2]) if q.shape[-3:-2] in ((), (1,)) else q.shape[-3:-2]
    return Type(q.dtype, (*batch, *heads, q.shape[-2], v.shape[-1]))


@shape_rule("Rotate", "RotaryEmbedding")
def rotate(x: Value, cos: Value, sin: Value) -> Type:
    """Rotate is ours: `x * cos + concat(-b, a) * sin`, for the halves a and b of the last axis of x."""
    return Type(x.dtype, x.shape)


@shape_rule("Attention")
def attention(q: Value, k: Value, v: Value, mask: Value | None = None, **_: Any) -> Type:
    """With four axes: batch, heads, rows and features."""
    return Type(q.dtype, (*q.shape[:-1], v.shape[-1]))
