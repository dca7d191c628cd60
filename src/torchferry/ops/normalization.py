"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import epsilon, wide
from torchferry.graph.scans import Values
from torchferry.ops.reductions import axes_except, count_of, moments, reduce
from torchferry.ops.registry import Axes, Fixed, translates


def _common(x: Value, *parameters: Value | None) -> Value:
    """A 16-bit input may come with float32 parameters. The layer then works in float32."""
    return x if all(p is None or p.dtype is x.dtype for p in parameters) else wide(x)


def _or_full(parameter: Value | None, fill: float, x: Value, shape: Sequence[Dim]) -> Value:
    return parameter.to(x.dtype) if parameter else x.g.full(shape, fill, x.dtype)


def _per_channel(x: Value, weight: Value | None, bias: Value | None) -> Value:
    spatial = range(1, x.rank - 1)
    x = x * weight.to(x.dtype).unsqueeze(*spatial) if weight else x
    return x + bias.to(x.dtype).unsqueeze(*spatial) if bias else x


def _statistics(x: Value, axes: Axes, eps: float, keepdim: bool = False) -> Values:
    """What the native operators return for the backward pass: the mean and the inverse deviation."""
    variance, mean = moments(x, axes, keepdim)
    if not dims.nonnegative(count_of(x, axes) - 1):
        mean = reduce("ReduceSum", wide(x), axes, keepdim) / dims.maximum(count_of(x, axes), 1)
    return mean, x.g.Reciprocal(x.g.Sqrt(variance + eps))


@translates("batch_norm")
def batch_norm(g: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Fixed) -> Value:
    mean, variance, training, _momentum, eps, *_ = rest
    if x.numel == 0:
        return x
    if training or not mean or not variance:
        x = wide(x)
        variance, mean = moments(x, axes_except(x, 1))
    x, channels = _common(x, weight, bias, mean, variance), x.shape[1:2]
    weight, bias = _or_full(weight, 1, x, channels), _or_full(bias, 0, x, channels)
    return g.BatchNormalization(x, weight, bias, mean.to(x.dtype), variance.to(x.dtype), epsilon=eps)


# Whether each form that lacks the argument uses the batch's statistics.
_TRAINS = {
    "_native_batch_norm_legit_no_training": False,
    "_batch_norm_no_update": False,
    "_batch_norm_with_update": True,
    "_batch_norm_with_update_functional": True,
}


@translates(*_TRAINS, "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def native_batch_norm(g: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Fixed, op: str) -> Values:
    """`rest` holds the running statistics and the training flag, where this form has them; then momentum and eps."""
    *given, momentum, eps = rest
    training = _TRAINS[op] if op in _TRAINS else given.pop()
    mean, variance = given or (None, None)
    axes, nothing = axes_except(x, 1), g.full([0], 0, x.dtype)
    results = [batch_norm(g, x, weight, bias, mean, variance, training, momentum, eps)]
    results += _statistics(x, axes, eps) if training else [nothing, nothing]
    if op.startswith("_batch_norm"):
        results.append(nothing)  # Space that cuDNN reserves.
    if op.endswith("functional"):
        seen = reversed(moments(x, axes, correction=1))
        for old, new in zip(given, seen, strict=True):
            results.append(old.to(new.dtype) * (1 - momentum) + new * momentum if training else old)
    return results


@translates("instance_norm")
def instance_norm(g: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Fixed) -> Value:
    _mean, _variance, use_input, _momentum, eps, *_ = rest
    if not use_input:
        return batch_norm(g, x, weight, bias, *rest)
    y, channels = _common(x, weight, bias).unsqueeze(*range(x.rank, 3)), x.shape[1:2]
    y = g.InstanceNormalization(y, _or_full(weight, 1, y, channels), _or_full(bias, 0, y, channels), epsilon=eps)
    return y.reshape(*x.shape)


def _grouped(x: Value, groups: int) -> Value:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups * dims.prod(x.shape[2:]))


@translates("group_norm")
def group_norm(
    g: Builder, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    """ONNX Runtime has no kernel for GroupNormalization, and few other runtimes have."""
    if groups == x.shape[1]:
        return instance_norm(g, x, weight, bias, None, None, True, 0, eps)
    y = instance_norm(g, _grouped(_common(x, weight, bias), groups), None, None, None, None, True, 0, eps)
    return _per_channel(y.reshape(*x.shape), weight, bias)


@translates("native_group_norm")
def native_group_norm(
    g: Builder, x: Value, weight: Value | None, bias: Value | None, n: Dim, c: Dim, area: Dim, groups: int, eps: float
) -> Values:
    return group_norm(g, x, groups, weight, bias, eps), *_statistics(_grouped(x, groups), (2,), eps)


@translates("layer_norm")
def layer_norm(
    g: Builder, x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    if 0 in shape:
        return x
    x = _common(x, weight, bias)
    weight, bias = _or_full(weight, 1, x, shape), bias and bias.to(x.dtype)
    return g.LayerNormalization(x, weight, bias, axis=x.rank - len(shape), epsilon=eps)


@translates("native_layer_norm")
def native_layer_norm(
    g: Builder, x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> Values:
    axes = tuple(range(x.rank - len(shape), x.rank))
    return layer_norm(g, x, shape, weight, bias, eps), *_statistics(x, axes, eps, keepdim=True)


@translates("rms_norm")
def rms_norm(g: Builder, x: Value, shape: Sequence[Dim], weight: Value | None, eps: float | None) -> Value:
    if 0 in shape:
        return x
    eps = epsilon(x.dtype.wide) if eps is None else eps
    x = x.to(DType.float64) if weight and weight.dtype is DType.float64 else _common(x, weight)
    return g.RMSNormalization(x, _or_full(weight, 1, x, shape), axis=x.rank - len(shape), epsilon=eps)
