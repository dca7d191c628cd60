"""Numpy kernels that fold constants. They follow ONNX's definitions, and ONNX Runtime's results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Array, Node, Value


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _slice(x: Array, *, axes: Any, starts: Any, ends: Any, steps: Any) -> Array:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _wide(x: Array) -> Array:
    """Sums of 16-bit floats are taken in float32."""
    return x.astype(DType.of(x.dtype).wide.numpy, copy=False)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: function(_wide(x), axis=axes, keepdims=bool(keepdims))


def _gemm(
    a: Array, b: Array, c: Any = None, *, transA: int = 0, transB: int = 0, alpha: float = 1, beta: float = 1
) -> Any:
    product = alpha * (_wide(a.T if transA else a) @ _wide(b.T if transB else b))
    return product if c is None else product + beta * c


def _running_sum(x: Array, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Array:
    rows = np.moveaxis(_wide(x), axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(np.cumsum(rows, 0)[:: -1 if reverse else 1], 0, axis)


def _softmax(x: Array, *, axis: int) -> Any:
    powers = np.exp(_wide(x) - _wide(x).max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def _clip(x: Array, min: float | None = None, max: float | None = None) -> Array:
    x = x if min is None else np.maximum(x, np.asarray(min).astype(x.dtype))
    return x if max is None else np.minimum(x, np.asarray(max).astype(x.dtype))


def _quantize(x: Array, scale: Array, zero: Array, *, axis: int | None = None) -> Array:
    """By the reciprocal, so that a weight at a rounding tie gets the integer that PyTorch gives it."""
    shape = [-1 if i == axis else 1 for i in range(x.ndim)]
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x * (1 / scale).reshape(shape)) + zero.reshape(shape), limits.min, limits.max)


def _pad(x: Array, *, pads: Any, mode: Any = "constant", constant_value: float = 0) -> Array:
    ends = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    fill = {"constant_values": np.asarray(constant_value).astype(x.dtype)} if mode == "constant" else {}
    padded: Array = np.pad(x, np.maximum(ends, 0), mode, **fill)
    return padded[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in ends)]


def _along(index: Array, axis: int) -> tuple[Any, ...]:
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[axis] = index
    return tuple(places)


def _columns(index: Array) -> tuple[Any, ...]:
    return tuple(np.moveaxis(index, -1, 0))


def _scatter(x: Array, places: tuple[Any, ...], updates: Array, reduction: str = "none") -> Array:
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        getattr(np, {"mul": "multiply", "max": "maximum", "min": "minimum"}.get(reduction, reduction)).at(
            result, places, updates
        )
    return result


# Kernels that raise IndexError for an index out of range.
INDEXED: dict[str, Callable[..., Any]] = {
    "Gather": lambda x, index, axis: np.take(x, index, axis),
    "GatherElements": lambda x, index, axis: x[_along(index, axis)],
    "GatherND": lambda x, index: x[_columns(index)],
    "ScatterElements": lambda x, index, updates, axis, **how: _scatter(x, _along(index, axis), updates, **how),
    "ScatterND": lambda x, index, updates, **how: _scatter(x, _columns(index), updates, **how),
}
KERNELS: dict[str, Callable[..., Any]] = INDEXED | {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Add": np.add,
    "And": np.logical_and,
    "Asin": np.arcsin,
    "Atan": np.arctan,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cast": lambda x, to: x.astype(to.numpy),
    "Ceil": np.ceil,
    "Clip": _clip,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Cos": np.cos,
    "CumSum": _running_sum,
    "Div": _divide,
    "Equal": np.equal,
    "Erf": lambda x: np.vectorize(math.erf, otypes=[float])(x.astype(float)),
    "Exp": np.exp,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Floor": np.floor,
    "Gemm": _gemm,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Iota": lambda count: np.arange(count),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        np.isinf(x) & np.where(x < 0, detect_negative, detect_positive)
    ),
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "MatMul": lambda a, b: _wide(a) @ _wide(b),
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": _pad,
    "Pow": lambda a, b: np.power(a, b) if a.dtype.kind == "f" else np.float_power(a, b),
    "QuantizeLinear": _quantize,
    "Reciprocal": np.reciprocal,
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.sum(np.square(x, dtype=np.float64), **how))),
    "ReduceMax": _reduction(lambda x, **how: np.max(x, initial=DType.of(x.dtype).lowest, **how)),
    "ReduceMean": _reduction(
        lambda x, axis, keepdims: np.sum(x, axis, keepdims=keepdims) / math.prod(x.shape[i] for i in axis)
    ),
    "ReduceMin": _reduction(lambda x, **how: np.min(x, initial=DType.of(x.dtype).highest, **how)),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "ReduceSumSquare": _reduction(lambda x, **how: np.sum(np.square(x), **how)),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": lambda x, shape: x.reshape(shape),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": lambda x: x if x.dtype.kind == "b" else np.sign(x),
    "SignedIndex": lambda index, size: np.where((index < 0) & (index >= -size), index + size, index),
    "Sin": np.sin,
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": lambda x: np.logaddexp(_wide(x), 0),
    "Split": lambda x, axis, split: np.split(x, np.cumsum(split)[:-1], axis),
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Sub": np.subtract,
    "Tan": np.tan,
    "Tanh": np.tanh,
    "Tile": lambda x, repeats: np.tile(x, repeats),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Trilu": lambda x, upper, k=0: (np.triu if upper else np.tril)(x, k),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, axes),
    "Where": np.where,
    "Xor": np.logical_xor,
}


def run_kernel(node: Node, arrays: Sequence[Any]) -> list[Array]:
    with np.errstate(all="ignore"):
        results = KERNELS[node.op](*arrays, **node.attrs)
    listed = results if isinstance(results, list) else [results]
    return [np.asarray(a, value.dtype.numpy) for a, value in zip(listed, node.outputs, strict=True)]


def evaluate(value: Value) -> Array:
    """Compute a static value now. Weights are read in place, and views of them stay views."""
    done: dict[Value, Array] = {}
    pending = [value]
    while pending:
        node = pending[-1].node
        if missing := [x for x in node.needs() if x not in done]:
            pending += missing
            continue
        top = pending.pop()
        if top.known is not None:
            done[top] = top.known
        elif node.op == "Weight":
            done[top] = node.attrs["weight"].read()
        elif top not in done:
            arrays = run_kernel(node, [done[x] for x in node.inputs if x])
            done.update(zip(node.outputs, arrays, strict=True))
    return done[value]
