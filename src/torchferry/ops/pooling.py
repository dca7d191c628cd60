"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, Value, dims
from torchferry.ops.registry import Ints, translates
from torchferry.ops.windows import batched, per_axis


def _spatial_rank(op: str) -> int:
    return int(op[op.index("pool") + 4])


def _window(count: int, kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool) -> dict[str, Any]:
    return {
        "kernel_shape": per_axis(kernel, count),
        "strides": per_axis(stride or kernel, count),
        "pads": per_axis(padding, count) * 2,
        "ceil_mode": int(ceil_mode),
    }


@translates(*(f"max_pool{n}d{suffix}" for n in "123" for suffix in ("", "_with_indices")))
def max_pool(
    g: Builder, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool, *, op: str
) -> Any:
    count = _spatial_rank(op)
    window = _window(count, kernel, stride, padding, ceil_mode)
    values, flat = batched(x, count, lambda x: g.MaxPool(x, **window, dilations=per_axis(dilation, count), outputs=2))
    # ONNX counts indices over the whole tensor, PyTorch within each channel.
    return (values, flat % dims.prod(x.shape[-count:])) if op.endswith("indices") else values


@translates("avg_pool1d", "avg_pool2d", "avg_pool3d")
def avg_pool(
    g: Builder,
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
    *,
    op: str,
) -> Value:
    if divisor or ceil_mode:
        return NotImplemented
    count = _spatial_rank(op)
    window = _window(count, kernel, stride, padding, ceil_mode)
    return batched(x, count, lambda x: g.AveragePool(x, **window, count_include_pad=int(count_include_pad)))


@translates("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_avg_pool(g: Builder, x: Value, sizes: Sequence[Dim], *, op: str) -> Value:
    count = _spatial_rank(op)
    if all(size == 1 for size in sizes):
        return batched(x, count, g.GlobalAveragePool)
    return NotImplemented
