"""Activation functions and softmax."""

from __future__ import annotations

import math
from typing import Any

from torchferry.graph import Builder, Value
from torchferry.graph.elementary import epsilon, wide
from torchferry.ops.elementwise import scaled
from torchferry.ops.registry import Axis, Promoted, translates

_PLAIN: dict[str, tuple[str, dict[str, Any]]] = {
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "hardswish": ("HardSwish", {}),
    "mish": ("Mish", {}),
    "relu6": ("Clip", {"min": 0, "max": 6}),
    "selu": ("Selu", {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
}


@translates(*_PLAIN)
def plain(g: Builder, x: Value, *, op: str) -> Value:
    name, attributes = _PLAIN[op]
    return g.emit(name, x, **attributes)


@translates("gelu")
def gelu(g: Builder, x: Value, *, approximate: str = "none") -> Value:
    return g.Gelu(x, approximate=approximate if approximate != "none" else None)


@translates("silu")
def silu(g: Builder, x: Value) -> Value:
    return x * g.Sigmoid(x)


@translates("glu")
def glu(g: Builder, x: Value, axis: Axis) -> Value:
    value, gate = g.Split(x, axis=axis, split=[x.shape[axis] // 2] * 2, outputs=2)
    return value * g.Sigmoid(gate)


@translates("leaky_relu")
def leaky_relu(g: Builder, x: Value, slope: float) -> Value:
    return g.LeakyRelu(x, alpha=float(slope))


@translates("prelu")
def prelu(g: Builder, x: Value, slope: Value) -> Value:
    return g.PRelu(x, slope.reshape(*[slope.numel, *[1] * (x.rank - 2)][: x.rank]))


@translates("elu")
def elu(g: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        return scaled(g.Where(x > 0, x, (g.Exp(x * input_scale) - 1) * alpha), scale)
    return g.Elu(x, alpha=float(alpha)) if scale == 1 else g.Selu(x, alpha=float(alpha), gamma=float(scale))


@translates("celu")
def celu(g: Builder, x: Value, alpha: float) -> Value:
    return g.Celu(x, alpha=float(alpha)) if alpha > 0 else elu(g, x, alpha, 1, 1 / alpha)


@translates("softplus")
def softplus(g: Builder, x: Value, beta: float, threshold: float) -> Value:
    steep = scaled(x, beta)
    smooth = g.Softplus(steep) if beta == 1 else g.Softplus(steep) / beta
    if threshold > -math.log(epsilon(x.dtype)):  # Then the two sides differ by less than a rounding.
        return smooth
    return g.Where(scaled(wide(x), beta) > threshold, x, smooth)


@translates("log_sigmoid")
def log_sigmoid(g: Builder, x: Value) -> Value:
    return -g.Softplus(-x)


@translates("threshold")
def threshold(g: Builder, x: Value, limit: Any, fill: Promoted) -> Value:
    """Unlike a comparison, this does not round the limit to 16 bits."""
    return g.Where(wide(x) <= g.tensor(limit, x.dtype.wide), fill, x)


@translates("softshrink")
def softshrink(g: Builder, x: Value, limit: float) -> Value:
    return x - g.Clip(x, min=-limit, max=limit)


@translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(g: Builder, x: Promoted, axis: Axis, *_: Any, op: str) -> Value:
    return g.emit("LogSoftmax" if "log" in op else "Softmax", x.reshape(*x.shape or [1]), axis=axis).reshape(*x.shape)
