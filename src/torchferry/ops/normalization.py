"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, Value
from torchferry.ops.registry import Promoted, translates


@translates("batch_norm")
def batch_norm(
    g: Builder,
    x: Value,
    weight: Promoted | None,
    bias: Promoted | None,
    mean: Promoted,
    variance: Promoted,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if training:
        return NotImplemented
    weight, bias = weight or g.full(mean.shape, 1, x.dtype), bias or g.full(mean.shape, 0, x.dtype)
    return g.BatchNormalization(x, weight, bias, mean, variance, epsilon=eps)


@translates("layer_norm")
def layer_norm(
    g: Builder, x: Value, shape: Sequence[Dim], weight: Promoted | None, bias: Promoted | None, eps: float, *_: Any
) -> Value:
    return g.LayerNormalization(x, weight or g.full(shape, 1, x.dtype), bias, axis=x.rank - len(shape), epsilon=eps)
