"""What convolution and pooling share: per-axis arguments, and inputs without a batch axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchferry.graph import Value, dims
from torchferry.ops.registry import Ints


def per_axis(values: Ints | int, count: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def batched(x: Value, count: int, apply: Callable[[Value], Any]) -> Any:
    """Apply a function of (batch, channel, `count` more axes) to a tensor that may lack the batch."""
    for size in x.shape[-count:]:
        x.g.require(dims.ge(size, 1))
    if x.rank == count + 2:
        return apply(x)
    results = apply(x.unsqueeze(0))
    return results.squeeze(0) if isinstance(results, Value) else [y.squeeze(0) for y in results]
