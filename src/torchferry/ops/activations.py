"""Activation functions and softmax."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Builder, Value
from torchferry.ops.registry import Axis, Promoted, translates


@translates("gelu")
def gelu(g: Builder, x: Value, *, approximate: str = "none") -> Value:
    return g.Gelu(x, approximate=approximate if approximate != "none" else None)


@translates("silu")
def silu(g: Builder, x: Value) -> Value:
    return x * g.Sigmoid(x)


@translates("relu6")
def relu6(g: Builder, x: Value) -> Value:
    return g.Clip(x, min=0, max=6)


@translates("leaky_relu")
def leaky_relu(g: Builder, x: Value, slope: float) -> Value:
    return g.LeakyRelu(x, alpha=slope)


@translates("hardsigmoid")
def hardsigmoid(g: Builder, x: Value) -> Value:
    return g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@translates("hardswish")
def hardswish(g: Builder, x: Value) -> Value:
    return g.HardSwish(x)


@translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(g: Builder, x: Promoted, axis: Axis, *_: Any, op: str) -> Value:
    return g.emit("LogSoftmax" if "log" in op else "Softmax", x.reshape(*x.shape or [1]), axis=axis).reshape(*x.shape)


@translates("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(g: Builder, x: Value, p: float, train: bool) -> Value:
    return NotImplemented if train and p else x
