"""Numpy kernels that fold constants. They follow ONNX's definitions, and ONNX Runtime's results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry.graph.ir import Array, Node, Value


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _slice(x: Array, *, axes: Any, starts: Any, ends: Any, steps: Any) -> Array:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: function(x, axis=axes, keepdims=bool(keepdims))


KERNELS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to: x.astype(to.numpy),
    "Ceil": np.ceil,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Floor": np.floor,
    "Gather": lambda x, index, axis: np.take(x, index, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Iota": lambda count: np.arange(count),
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "MatMul": np.matmul,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda a, b: np.power(a, b) if a.dtype.kind == "f" else np.float_power(a, b),
    "Reciprocal": np.reciprocal,
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.sum(np.square(x, dtype=np.float64), **how))),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": lambda x, shape: x.reshape(shape),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": _slice,
    "Split": lambda x, axis, split: np.split(x, np.cumsum(split)[:-1], axis),
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Tile": lambda x, repeats: np.tile(x, repeats),
    "Transpose": lambda x, perm: x.transpose(perm),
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
