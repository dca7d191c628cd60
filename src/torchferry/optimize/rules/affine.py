"""Scales and shifts that fold into the weights of a product, a convolution or a norm."""

from __future__ import annotations

import itertools

import numpy as np

from torchferry.graph import DType, Node, Shape, Value
from torchferry.graph.ranges import RESHAPES
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import fits, inputs_of
from torchferry.optimize.patterns import Pattern, any_of, op, rule

_CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNormalization")
_CHANNELS_LAST = ("Gemm", "MatMul", "LayerNormalization", "RMSNormalization")
# Far from where a scaled weight could overflow, and below shifts whose purpose is to round.
_LARGEST_TERM = 2.0**20


def is_tame(g: Rewriter, y: Value, *terms: Value) -> bool:
    """Whether these may be folded into weights. In 16 bits, the result could overflow or lose too much."""
    if y.dtype not in (DType.float32, DType.float64) or not g.fold_weights:
        return False
    arrays = (g.contents(term) for term in terms)
    return all(array is not None and (np.abs(array) < _LARGEST_TERM).all() for array in arrays)


def _per_channel(term: Value, y: Value) -> Value | None:
    """A term of `y`'s shape as a scalar, or as a vector along the channels of the operator that makes `y`."""
    name, last = y.node.op, y.rank - 1
    if name not in (*_CHANNELS_FIRST, *_CHANNELS_LAST) or last < 1 or y.node.attrs.get("axis", last) != last:
        return None
    after = last - 1 if name in _CHANNELS_FIRST else 0
    channels = y.shape[-1 - after]
    if not isinstance(channels, int) or not fits(term, (*[1] * (last - after), channels, *[1] * after)):
        return None
    return term.reshape() if term.numel == 1 else term.reshape(channels)


def _bias_of(node: Node) -> Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None


def _trimmed(term: Value) -> Value:
    """Without the leading axes of 1, which broadcasting supplies."""
    return term.reshape(*itertools.dropwhile(lambda size: size == 1, term.shape))


def _gain_before(y: Value, gain: Value) -> Value | None:
    """The factor on the first input of the operator that makes `y`, if one has the effect of `gain` on `y`."""
    node, gain = y.node, _trimmed(gain)
    if node.op == "Transpose":
        perm = node.attrs["perm"]
        return gain.unsqueeze(*range(y.rank - gain.rank)).permute(*map(perm.index, range(y.rank)))
    if node.op in RESHAPES:
        return gain if gain.rank == 0 or gain.shape == inputs_of(y)[0].shape[-1:] == y.shape[-1:] else None
    is_linear = node.op == "Rotate" or (node.op == "MatMul" and not inputs_of(y)[1].static)
    return gain if is_linear and gain.rank == 0 else None


def scaled(g: Rewriter, y: Value, gain: Value, depth: int = 6) -> Value | None:
    """`y * gain` at no cost, from other weights in the operator that makes `y`."""
    node = y.node
    if not depth or y.static or not g.has_one_user(y):
        return None
    x, *others = inputs_of(y) or [y]
    if node.op == "Add":
        x, term = (others[0], x) if x.static else (x, others[0])
        takes_it = g.foldable(term) and x.shape == y.shape and term.rank <= 1
        inner = scaled(g, x, gain, depth - 1) if takes_it else None
        return inner and inner + term * _trimmed(gain)
    if (before := _gain_before(y, gain)) is not None:
        inner = scaled(g, x, before, depth - 1)
        return inner and g.emit(node.op, inner, *others, **node.attrs)
    if (vector := _per_channel(gain, y)) is None:
        return None
    w, bias = others[0], _bias_of(node)
    if not g.foldable(bias) or not (g.owns(w) or ("Norm" in node.op and g.foldable(w))):
        return None
    if node.op == "MatMul" and min(x.rank, w.rank) < 2:
        return None
    factor = vector
    if vector.rank and (node.op == "Conv" or node.attrs.get("transB")):
        factor = vector.unsqueeze(*range(1, w.rank))
    elif vector.rank and node.op == "ConvTranspose":
        groups, (sources, per_group) = node.attrs["group"], w.shape[:2]
        factor = vector.reshape(groups, 1, per_group).expand(groups, sources // groups, per_group)
        factor = factor.reshape(sources, per_group, *[1] * (w.rank - 2))
    return g.emit(node.op, x, w * factor, bias and bias * vector, *node.inputs[3:], **node.attrs)


def _shifted(g: Rewriter, y: Value, shift: Value) -> Value | None:
    """`y + shift` at no cost, from another bias in the operator that makes `y`."""
    node = y.node
    if node.op in ("MatMul", "RMSNormalization") or "beta" in node.attrs or not g.has_one_user(y):
        return None
    bias = _bias_of(node)
    if (vector := _per_channel(shift, y)) is None or not g.foldable(bias):
        return None
    channels = y.shape[1 if node.op in _CHANNELS_FIRST else -1]
    bias = vector + bias if bias else vector.expand(channels)
    return g.emit(node.op, *node.inputs[:2], bias, *node.inputs[3:], **node.attrs)


@rule(*any_of(["Mul", "Div"], "y", "gain", node="node"))
def scale_into_weights(g: Rewriter, node: Node, y: Value, gain: Value) -> Value | None:
    if y.static or not gain.static or not fits(gain, y.shape) or not is_tame(g, y, gain):
        return None
    gain = 1 / gain if node.op == "Div" else gain
    return scaled(g, y, gain) if node.op == "Mul" or is_tame(g, y, gain) else None


@rule(
    *(
        Pattern(root, Pattern(name, node="inner"), "shift", node="node")
        for root in ("Add", "Sub")
        for name in (*_CHANNELS_FIRST, "Gemm", "LayerNormalization")
    )
)
def shift_into_bias(g: Rewriter, node: Node, inner: Node, shift: Value) -> Value | None:
    y = inner.outputs[0]
    return _shifted(g, y, -shift if node.op == "Sub" else shift) if is_tame(g, y, shift) else None


@rule(
    *(
        Pattern(name, op.Mul("x", "gain", sole=True), "w", "b", node="node")
        for name in ("MatMul", "Gemm", "Conv", "ConvTranspose")
    )
)
def input_scale_into_weights(g: Rewriter, node: Node, x: Value, gain: Value, w: Value, b: Value | None) -> Value | None:
    if gain.rank == 0 and is_tame(g, x, gain) and g.owns(w):
        return g.emit(node.op, x, w * gain, b, **node.attrs)
    return None


@rule(op.BatchNormalization("y", "scale", "shift", "mean", "variance", epsilon="epsilon"))
def batch_norm_into_weights(
    g: Rewriter, y: Value, scale: Value, shift: Value, mean: Value, variance: Value, epsilon: float
) -> Value | None:
    if not all(g.foldable(x) and x.dtype is y.dtype for x in (scale, shift, mean, variance)):
        return None
    gain = scale / g.Sqrt(variance + epsilon)
    gain, centre, shift = (x.unsqueeze(*range(1, y.rank - 1)) for x in (gain, -mean, shift))
    if not is_tame(g, y, gain, centre, shift):
        return None
    if (centred := _shifted(g, y, centre)) and (normed := scaled(g, centred, gain)):
        return _shifted(g, normed, shift)
    normed = scaled(g, y, gain) if y.rank == 2 else None
    return normed and normed + (shift + centre * gain)


@rule(op.Add(op.Reshape("y", shape="shape", sole=True), "bias"))
def bias_before_reshape(g: Rewriter, y: Value, bias: Value, shape: Shape) -> Value | None:
    """The bias may then join the product's, and the reshape the next one."""
    if not bias.static or not any(x.node.op in ("MatMul", "Gemm") for x in [y, *inputs_of(y)]):
        return None
    return (y + bias).reshape(*shape) if bias.rank == 1 and bias.shape == y.shape[-1:] == shape[-1:] else None


@rule(op.Add(op.Add(op.MatMul(node="product"), "bias", sole=True), "shift"))
def shift_into_added_bias(g: Rewriter, product: Node, bias: Value, shift: Value) -> Value | None:
    (y,) = product.outputs
    return y + (shift + bias) if bias.rank == shift.rank == 1 and is_tame(g, y, bias, shift) else None
