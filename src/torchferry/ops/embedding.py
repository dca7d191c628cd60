"""Embeddings, and bags of them."""

from __future__ import annotations

from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.indices import cropped, merged, progression, signed
from torchferry.graph.ir import Type
from torchferry.ops.indexing import repeated_places, true_places
from torchferry.ops.reductions import renorm
from torchferry.ops.registry import translates
from torchferry.ops.scattering import scatter_slices

_BAG_MODES = ("sum", "mean", "amax")


@translates("embedding")
def embedding(g: Builder, table: Value, index: Value, *_: Any) -> Value:
    return g.Gather(table, index, axis=0)


@translates("embedding_renorm")
def embedding_renorm(g: Builder, table: Value, index: Value, max_norm: float, power: float) -> Value:
    index = signed(merged(index), table.shape[0])
    rows = renorm(g, wide(embedding(g, table, index)), power, 0, max_norm)
    return scatter_slices(table, 0, index, rows.to(table.dtype))


@translates("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    g: Builder,
    table: Value,
    index: Value,
    offsets: Value,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    last_offset: bool,
    padding: int | None = None,
    *,
    op: str,
) -> list[Value]:
    how, count = _BAG_MODES[mode], offsets.shape[0] - last_offset
    if padding is not None and padding < 0:
        padding = g.fixed(table.shape[0]) + padding if op == "embedding_bag" else None
    index = merged(index)
    rows = wide(embedding(g, table, index))
    if weights:
        rows = rows * merged(weights).to(rows.dtype).unsqueeze(1)
    first, length = progression(offsets) or (-1, 0)
    even = first == 0 and length != 0 and index.numel % length == 0
    if padding is None and even and count in (index.numel // length, dims.ceildiv(index.numel, length)):
        reduction = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax"}[how]
        bags = g.emit(reduction, rows.reshape(index.numel // length, length, table.shape[1]), axes=[1], keepdims=0)
    else:
        # PyTorch's fast kernel leaves out the indices past a last offset. Its others add them to the last bag.
        fast = how == "sum" and padding is None and table.dtype is not DType.float64
        starts = cropped(offsets.to(DType.int64), 0, offsets.numel if fast else count)
        ends = cropped(g.Concat(starts, g.tensor([index.numel], DType.int64), axis=0), 0, starts.numel, 1)
        places = repeated_places(g, ends - starts, output_size=index.numel)
        if padding is not None:
            kept = true_places(~g.Equal(index, padding))
            rows, places = g.Gather(rows, kept, axis=0), g.Gather(places, kept, axis=0)
        zeros = g.full([starts.numel, table.shape[1]], 0, rows.dtype)
        bags = cropped(scatter_slices(zeros, 0, places, rows, how, include_self=how == "sum"), 0, count)
    problem = Unsupported(f"This uses what {op} keeps for its backward pass.", "Use only its first result.")
    ranks = (1, 1, 2 if how == "amax" else 1)
    return [bags, *g.missing(problem, [index], [Type(DType.int64, [None] * rank) for rank in ranks])]
