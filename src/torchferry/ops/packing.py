"""Packed sequences. Unpacking what was just packed costs nothing, so a layer between them sees padded steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.indices import cropped
from torchferry.ops.joining import padded, stack
from torchferry.ops.registry import translates


def packed(x: Value, lengths: Value, total: Dim) -> tuple[Value, Value]:
    return x.g.Pack(x, lengths, total=total, outputs=2)


def unpacked(data: Value, batch_sizes: Value) -> tuple[Value, Value]:
    """Steps as (time, batch, ...), with any values past a sequence's end, and each sequence's length."""
    g = data.g
    if batch_sizes.node.op == "Pack" and batch_sizes is batch_sizes.node.outputs[1]:
        lengths = batch_sizes.node.needs()[1]
    else:
        places = g.arange(g.as_size(batch_sizes.select(0, 0), 1))
        lengths = g.ReduceSum((places < batch_sizes.unsqueeze(1)).to(DType.int64), axes=[0], keepdims=0)
    if data.node.op == "Pack" and data is data.node.outputs[0] and data.node.inputs[1] is lengths:
        return data.node.needs()[0], lengths
    starts = g.CumSum(batch_sizes, axis=0) - batch_sizes
    rows = g.Min(starts.unsqueeze(1) + g.arange(lengths.shape[0]), data.shape[0] - 1)
    return g.Gather(data, rows, axis=0), lengths


@translates("_pack_padded_sequence")
def pack(g: Builder, x: Value, lengths: Value, batch_first: bool) -> tuple[Value, Value]:
    x = x.swap(0, 1) if batch_first else x
    g.require(dims.ge(x.shape[1], 1))
    longest = g.as_size(lengths.select(0, 0), 1)  # PyTorch insists that they are sorted, and positive.
    x = cropped(x, 0, longest)
    return packed(x, lengths, g.as_size(g.ReduceSum(lengths, axes=[0], keepdims=0), 1))


@translates("_pad_packed_sequence")
def unpack(
    g: Builder, data: Value, batch_sizes: Value, batch_first: bool, fill: float, total_length: Dim
) -> tuple[Value, Value]:
    x, lengths = unpacked(data, batch_sizes)
    within = g.arange(x.shape[0]).unsqueeze(1) < lengths
    x = g.Where(within.unsqueeze(*range(2, x.rank)), x, fill)
    x = padded(x, 0, 0, dims.gt(total_length, 0) * (total_length - x.shape[0]), fill)
    return x.swap(0, 1) if batch_first else x, lengths


@translates("pad_sequence")
def pad_sequence(g: Builder, sequences: Sequence[Value], batch_first: bool, fill: float, side: str) -> Value:
    longest = functools.reduce(dims.maximum, (x.shape[0] for x in sequences))
    dtype, rows = sequences[0].dtype, []
    for x in sequences:
        gap = longest - x.shape[0]
        rows.append(padded(x.to(dtype), 0, gap, 0, fill) if side == "left" else padded(x.to(dtype), 0, 0, gap, fill))
    return stack(g, rows, 0 if batch_first else 1, result=dtype)
