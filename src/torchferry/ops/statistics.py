"""Distances, covariance, and differences and integrals of samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.scans import Values, neighbours
from torchferry.ops.reductions import mean, reduce, vector_norm
from torchferry.ops.registry import Axis, Ints, Promoted, translates


def _distance(a: Value, b: Value, p: float) -> Value:
    gap = a - b
    if p == 0:  # Unlike a norm, this counts a NaN as NaN.
        return reduce("ReduceSum", a.g.Min(a.g.Ceil(a.g.Abs(gap)), 1), (gap.rank - 1,))
    return vector_norm(a.g, gap, p, (gap.rank - 1,))


@translates("_euclidean_dist")
def euclidean_by_matmul(g: Builder, a: Value, b: Value) -> Value:
    own, other = (reduce("ReduceSumSquare", x, (x.rank - 1,), keepdim=True) for x in (a, b))
    return g.Sqrt(g.Max((a * -2) @ b.swap() + own + other.swap(), 0))


@translates("cdist", "_cdist_forward")
def cdist(g: Builder, a: Value, b: Value, p: float, mode: int | None) -> Value:
    """For over 25 points PyTorch uses a matrix product, which needs less memory but loses digits."""

    def direct() -> Values:
        return [_distance(a.unsqueeze(-2), b.unsqueeze(-3), p)]

    def by_matmul() -> Values:
        return [euclidean_by_matmul(g, a, b)]

    many = 0 if p != 2 or mode == 2 else 1 if mode == 1 else dims.gt(dims.maximum(a.shape[-2], b.shape[-2]), 25)
    if isinstance(many, int):
        return (by_matmul if many else direct)()[0]
    return g.branch(g.tensor(many, DType.bool), g.subgraph(by_matmul), g.subgraph(direct))[0]


@translates("pdist", "_pdist_forward")
def pdist(g: Builder, x: Value, p: float) -> Value:
    size = x.shape[0]
    places = g.arange(size)
    pairs = g.shaped(g.NonZero(places.unsqueeze(1) < places), (2, size * (size - 1) // 2))
    return _distance(g.Gather(x, pairs.select(0, 0), axis=0), g.Gather(x, pairs.select(0, 1), axis=0), p)


@translates("cosine_similarity")
def cosine_similarity(g: Builder, a: Promoted, b: Promoted, axis: int, eps: float) -> Value:
    shape = dims.broadcast_shapes(a.shape, b.shape)
    axes = (axis % len(shape),) if shape else ()

    def unit(x: Value) -> Value:
        # Only the measured axis need be broadcast before the norm is taken.
        x = x.unsqueeze(*range(len(shape) - x.rank))
        x = x.expand(*(shape[i] if i in axes else size for i, size in enumerate(x.shape)))
        return x / g.Max(vector_norm(g, x, 2, axes, keepdim=True), eps)

    return reduce("ReduceSum", unit(a) * unit(b), axes)


@translates("cov")
def cov(
    g: Builder, x: Promoted, *, correction: Dim = 1, fweights: Value | None = None, aweights: Value | None = None
) -> Value:
    x = wide(x).unsqueeze(*range(2 - x.rank))
    counts, weights = (w and w.to(x.dtype) for w in (fweights, aweights))
    both = counts * weights if counts and weights else counts or weights
    total = reduce("ReduceSum", both, None) if both else g.tensor(x.shape[1], x.dtype)
    centred = x - (reduce("ReduceSum", x * both, (1,), True) / total if both else mean(g, x, (1,), True))
    lost = g.tensor(correction, x.dtype)
    if both and weights and correction != 0:
        lost = lost * reduce("ReduceSum", both * weights, None) / total
    matrix = centred @ (centred * both if both else centred).swap() / g.Max(total - lost, 0)
    return matrix.reshape() if g.decide(dims.eq(x.shape[0], 1)) else matrix


def _steps(x: Value, axis: int, count: Dim | None = None) -> Value:
    earlier, later = neighbours(x, axis, count)
    return later ^ earlier if x.dtype is DType.bool else later - earlier


@translates("diff")
def diff(
    g: Builder, x: Value, n: int, axis: Axis, before: Value | None, after: Value | None, *, result: DType
) -> Value:
    if n:
        x = g.Concat(*(part.to(result) for part in (before, x, after) if part), axis=axis)
    size = x.shape[axis]
    for order in range(1, n + 1):
        x = _steps(x, axis, dims.maximum(size - order, 0))
    return x


def _may_wrap(*operands: Any) -> bool:
    """PyTorch adds short integers before it turns them into floats, and only its own steps wrap as it does."""
    return any(isinstance(x, Value) and x.dtype.is_integer and x.dtype is not DType.int64 for x in operands)


def _slope(y: Value, axis: int, spacing: Any, edge_order: int) -> Value:
    """The slope of the parabola through each point and its neighbours; of a line, at first-order edges."""
    g, size = y.g, y.shape[axis]

    def part(x: Value, start: Dim, end: Dim = dims.END) -> Value:
        return x.slice(axis, start, end)

    g.require(dims.gt(size, edge_order))
    if isinstance(spacing, Value) and spacing.rank:
        widths = _steps(spacing.to(y.dtype), 0).unsqueeze(*range(axis), *range(axis + 1, y.rank))
        slopes, left, right = _steps(y, axis) / widths, part(widths, 0, -1), part(widths, 1)
        bend = _steps(slopes, axis) / (left + right)
        inner = part(slopes, 0, -1) + bend * left
        turns = part(bend * left, 0, 1), part(bend * right, -1)
    else:
        width = g.tensor(spacing, y.dtype)
        slopes, inner = _steps(y, axis) / width, (part(y, 2) - part(y, 0, -2)) / width / 2
        turns = _steps(part(slopes, 0, 2), axis) / 2, _steps(part(slopes, -2), axis) / 2
    first, last = part(slopes, 0, 1), part(slopes, -1)
    if edge_order == 2:
        first, last = first - turns[0], last + turns[1]
    return g.shaped(g.Concat(first, inner, last, axis=axis), y.shape)


@translates("gradient")
def gradient(
    g: Builder, y: Value, *, spacing: Any = 1, dim: Ints | None = None, edge_order: int = 1, result: DType
) -> Values:
    axes = range(y.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    spacings = spacing if isinstance(spacing, Sequence) else [spacing] * len(axes)
    if _may_wrap(y, *spacings):
        return NotImplemented
    return [_slope(y.to(result), axis % y.rank, step, edge_order) for axis, step in zip(axes, spacings, strict=True)]
