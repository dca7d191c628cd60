"""What convolution and pooling share: per-axis arguments, and inputs without a batch axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchferry.graph import Dim, Value, dims
from torchferry.graph.windows import Window

Sizes = Sequence[Dim]


def per_axis(values: Sizes | Dim, count: int) -> list[Dim]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * count if len(listed) == 1 else listed


def window_of(count: int, kernel: Sizes, stride: Sizes, padding: Sizes | int, dilation: Sizes | int = 1) -> Window:
    strides, pads = per_axis(stride or kernel, count), per_axis(padding, count) * 2
    return Window(per_axis(kernel, count), strides, pads, per_axis(dilation, count))


def require_filled(x: Value, count: int) -> Value:
    """Note that PyTorch raises an error if one of the last `count` axes is empty."""
    for size in x.shape[-count:]:
        x.g.require(dims.ge(size, 1))
    return x


def batched(x: Value, count: int, apply: Callable[[Value], Any]) -> Any:
    """Apply a function of (batch, channel, `count` more axes) to a tensor that may lack the batch."""
    if require_filled(x, count).rank == count + 2:
        return apply(x)
    results = apply(x.unsqueeze(0))
    return results.squeeze(0) if isinstance(results, Value) else [y.squeeze(0) for y in results]
