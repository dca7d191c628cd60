"""Loss functions. The 16-bit floats are computed in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value
from torchferry.graph.elementary import logaddexp, total, wide
from torchferry.ops.registry import translates

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Value, reduction: int, count: Value | None = None) -> Value:
    if reduction == _NONE:
        return losses
    return total(losses) / (count or losses.numel) if reduction == _MEAN else total(losses)


def _weighted(losses: Value, weight: Value | None) -> Value:
    return losses * weight.to(losses.dtype) if weight else losses


def _picked(x: Value, classes: Value, axis: int) -> Value:
    """The score of each class in `classes`, which lacks the axis of classes."""
    return x.g.GatherElements(x, classes.unsqueeze(axis), axis=axis).squeeze(axis)


def _per_class(x: Value, weight: Value | None) -> Value:
    return _weighted(x, weight and weight.reshape(weight.numel, *[1] * (x.rank - 2)))


@translates("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    g: Builder, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Dim, smoothing: float = 0
) -> Value:
    x, axis = wide(x), min(x.rank - 1, 1)
    target = target.to(DType.int64) if axis else target.to(DType.int64).reshape()
    skipped = g.Equal(target, ignored)
    classes = g.Where(skipped, 0, target)
    weights = weight and g.Gather(weight.to(x.dtype), classes, axis=0)
    scores = _weighted(_picked(x, classes, axis), weights)
    if smoothing:
        scores = scores * (1 - smoothing) + total(_per_class(x, weight), axis) * smoothing / x.shape[axis]
    return _reduced(g.Where(skipped, 0, -scores), reduction, total(_weighted((~skipped).to(x.dtype), weights)))


@translates("cross_entropy_loss")
def cross_entropy(
    g: Builder, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Dim, smoothing: float
) -> Value:
    axis = min(x.rank - 1, 1)
    x = g.LogSoftmax(wide(x), axis=axis)
    if not target.dtype.is_float:
        return nll_loss(g, x, target, weight, reduction, ignored, smoothing)
    target = target.to(x.dtype)
    if smoothing:
        target = target * (1 - smoothing) + g.tensor(smoothing, x.dtype) / x.shape[axis]
    return _reduced(-total(_per_class(x * target, weight), axis), reduction)


@translates("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def linear_cross_entropy(
    g: Builder, x: Value, matrix: Value, target: Value, bias: Value | None, weight: Value | None, ignored: Dim, *_: Any
) -> Value:
    return _linear_loss(x, matrix, bias, target, weight, _NONE, ignored, 0)


@translates("torch_nn::_linear_cross_entropy_batch_chunked")
def reduced_linear_cross_entropy(
    g: Builder, x: Value, matrix: Value, target: Value, bias: Value | None, weight: Value | None, *options: Any
) -> list[Value]:
    """The other results are gradients, which are empty unless the last three options ask for them."""
    reduction, ignored, smoothing = options[:3]
    if any(options[-3:]):
        return NotImplemented
    loss = _linear_loss(x, matrix, bias, target, weight, _MEAN if reduction == "mean" else _SUM, ignored, smoothing)
    return [loss, *(g.full(shape, 0, x.dtype) for shape in ([0, 0], [0, 0], [0]))]


def _linear_loss(x: Value, matrix: Value, bias: Value | None, *arguments: Any) -> Value:
    logits = wide(x) @ wide(matrix).swap()
    return cross_entropy(x.g, logits + wide(bias) if bias else logits, *arguments)


def _rows(x: Value) -> Value:
    return x.reshape(*(1, 1, *x.shape)[-2:])


def _hinge(x: Value) -> Value:
    """Unlike Relu, it gives zero for NaN, as PyTorch's margin losses do."""
    return x.g.Where(x > 0, x, 0)


@translates("multi_margin_loss")
def multi_margin_loss(
    g: Builder, x: Value, target: Value, p: int, margin: Any, weight: Value | None, reduction: int
) -> Value:
    scores, classes = _rows(wide(x)), target.reshape(target.numel, 1)
    shortfall = _hinge(g.tensor(margin, scores.dtype) - g.GatherElements(scores, classes, axis=1) + scores)
    shortfall = _weighted(shortfall * shortfall if p == 2 else shortfall, weight and g.Gather(weight, classes, axis=0))
    losses = total(g.Where(g.Equal(classes, g.arange(scores.shape[1])), 0, shortfall), 1) / scores.shape[1]
    return _reduced(losses.reshape(*target.shape), reduction)


@translates("multilabel_margin_loss")
def multilabel_margin_loss(g: Builder, x: Value, target: Value, reduction: int) -> Value:
    scores, labels = _rows(wide(x)), _rows(target)
    places = g.arange(scores.shape[1])
    listed = places < g.ReduceMin(g.Where(labels < 0, places, scores.shape[1]), axes=[1], keepdims=1)
    is_label = total((g.Equal(labels.unsqueeze(2), places) & listed.unsqueeze(2)).to(scores.dtype), 1) > 0
    shortfall = _hinge(1 - g.GatherElements(scores, g.Max(labels, 0), axis=1).unsqueeze(2) + scores.unsqueeze(1))
    losses = total(g.Where(listed.unsqueeze(2) & ~is_label.unsqueeze(1), shortfall, 0), 1, 2) / scores.shape[1]
    return _reduced(losses.reshape(*x.shape[:-1]), reduction)


def _ctc_labels(targets: Value, lengths: Value, blank: int) -> Value:
    """Each row's labels with a blank before, between and after them, padded with blanks."""
    g, batch = targets.g, lengths.shape[0]
    if targets.rank == 2:
        longest, starts = targets.shape[1], g.arange(batch) * targets.shape[1]
    else:
        longest = g.as_size(g.ReduceMax(lengths, axes=[0], keepdims=0), 0)
        starts = g.CumSum(lengths, axis=0) - lengths
    states = g.arange(2 * longest + 1)
    is_label = (states % 2 > 0) & (states / 2 < lengths.unsqueeze(1))
    flat = g.Concat(g.tensor([blank]), targets.to(DType.int64).reshape(targets.numel), axis=0)
    return g.Gather(flat, g.Where(is_label, starts.unsqueeze(1) + states / 2 + 1, 0), axis=0)


@translates("ctc_loss")
def ctc_loss(
    g: Builder,
    x: Value,
    targets: Value,
    steps: Value | Sequence[Dim],
    lengths: Value | Sequence[Dim],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    """The forward algorithm: `alpha` is the log probability of reaching each label or blank."""
    scores = wide(x if x.rank == 3 else x.unsqueeze(1))
    batch = scores.shape[1]
    ends, counts = (g.tensor(sizes, DType.int64).reshape(batch) for sizes in (steps, lengths))
    labels = _ctc_labels(targets, counts, blank)
    states = g.arange(labels.shape[1])

    def earlier(rows: Value, distance: int) -> Value:
        return g.Gather(rows, g.Max(states - distance, 0), axis=1)

    may_skip = (states > 1) & ~g.Equal(labels, earlier(labels, 2))

    def step(time: Value, alpha: Value) -> list[Value]:
        moved = logaddexp(
            g.Where(states > 0, earlier(alpha, 1), -math.inf), g.Where(may_skip, earlier(alpha, 2), -math.inf)
        )
        following = logaddexp(alpha, moved) + g.GatherElements(g.Gather(scores, time, axis=0), labels, axis=1)
        return [g.Where(time < ends.unsqueeze(1), following, alpha)]

    start = g.Where(states > 0, -math.inf, g.tensor(0, scores.dtype)).expand(*labels.shape)
    (alpha,) = g.loop(scores.shape[0], [start], step)
    last_label = g.Where(counts > 0, _picked(alpha, g.Max(counts * 2 - 1, 0), 1), -math.inf)
    losses = -logaddexp(_picked(alpha, counts * 2, 1), last_label)
    losses = g.Where(g.Equal(losses, math.inf), 0, losses) if zero_infinity else losses
    losses = losses / g.Max(counts, 1).to(losses.dtype) if reduction == _MEAN else losses
    return _reduced(losses.reshape(*x.shape[1:-1]), reduction)
