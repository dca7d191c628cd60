"""What the linear algebra is built from: masks, loops and substitution on batches of matrices.

Every step works on whole matrices under a mask, so shapes stay the same from round to round, and
needs only operators that opset 9 has. Masks select and never multiply: unread entries may be NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchferry.graph import Dim, DType, Shape, Value, dims
from torchferry.ops import creation

_UNROLLED = 4  # Up to this many rounds are written out, so that the matrices of geometry need no Loop.


def precise(x: Value) -> Value:
    """Rounding in float64 stays far below PyTorch's own for every narrower dtype."""
    return x.to(DType.float64)


def repeat(count: Dim, step: Callable[..., Sequence[Value]], *state: Value, backward: bool = False) -> Sequence[Value]:
    """The state after `step(k, *state)` for each k below `count`."""
    g = state[0].g
    if not isinstance(count, int) or count > _UNROLLED:
        return g.loop(count, state, lambda k, *carried: step(g.Sub(count - 1, k) if backward else k, *carried))
    for k in range(count)[:: -1 if backward else 1]:
        state = tuple(step(g.tensor(k), *state))
    return state


def rows(a: Value) -> Value:
    """Each row's number, shaped to broadcast against `a`."""
    return a.g.arange(a.shape[-2]).unsqueeze(1)


def columns(a: Value) -> Value:
    return a.g.arange(a.shape[-1])


def steps(a: Value) -> Dim:
    """The length of the diagonal."""
    return dims.minimum(*a.shape[-2:])


def row(a: Value, k: Value) -> Value:
    """Row `k` of every matrix, as a matrix."""
    return a.g.Gather(a, k.unsqueeze(0), axis=a.rank - 2)


def column(a: Value, k: Value) -> Value:
    return a.g.Gather(a, k.unsqueeze(0), axis=a.rank - 1)


def along(op: str, a: Value, *axes: int, keep: bool = True) -> Value:
    return a.g.emit(op, a, axes=sorted(axis % a.rank for axis in axes), keepdims=int(keep))


def only(mask: Value, a: Value) -> Value:
    return a.g.Where(mask, a, 0)


def put(a: Value, places: Value, k: Value, new: Value) -> Value:
    """Replace row or column `k`. `places` is `rows(a)` or `columns(a)`."""
    return a.g.Where(a.g.Equal(places, k), new, a)


def pick_row(a: Value, k: Value) -> Value:
    """Like `row`, with a number for each matrix."""
    return along("ReduceSum", only(a.g.Equal(rows(a), k), a), -2) if k.rank else row(a, k)


def swap_rows(a: Value, i: Value, j: Value) -> Value:
    return put(put(a, rows(a), j, pick_row(a, i)), rows(a), i, pick_row(a, j))


def divisor(x: Value) -> Value:
    """One in place of zero."""
    return x.g.Where(x.g.Equal(x, 0), 1, x)


def eye(a: Value, m: Dim, n: Dim) -> Value:
    """An m by n identity for each matrix of `a`."""
    return creation.eye(a.g, m, n).to(a.dtype).expand(*a.shape[:-2], m, n)


def triangle(a: Value, *, upper: bool = False, strict: bool = False) -> Value:
    small, large = (rows(a), columns(a)) if upper else (columns(a), rows(a))
    return only(small < large + int(not strict), a)


def symmetric(a: Value, *, upper: bool = False) -> Value:
    """The symmetric matrix that has this triangle of `a`."""
    return a.g.Where(rows(a) < columns(a), *((a, a.swap()) if upper else (a.swap(), a)))


def diagonal(a: Value) -> Value:
    """Without a Reshape, which fails on an empty batch before opset 14."""
    sums = along("ReduceSum", only(a.g.Equal(rows(a), columns(a)), a), -2, keep=False)
    return sums.slice(-1, 0, steps(a))


def first_true(flags: Value) -> Value:
    """LAPACK's `info`: the first true place along the last axis, counted from one, or zero."""
    g, axis = flags.g, flags.rank - 1
    scores = g.Concat(g.full((*flags.shape[:-1], 1), 0.5, DType.float32), flags.to(DType.float32), axis=axis)
    return g.ArgMax(scores, axis=axis, keepdims=0)


def batched(b: Value, batch: Shape) -> Value:
    """Broadcast against another batch, since the state of a loop cannot grow."""
    return b.expand(*dims.broadcast_shapes(b.shape[:-2], batch), *b.shape[-2:])


def substitute(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solve `a @ x = b`, reading one triangle of `a`. With `unit`, its diagonal counts as ones."""
    b, known = batched(b, a.shape[:-2]), triangle(a, upper=upper, strict=True)

    def step(k: Value, x: Value) -> list[Value]:
        rest = row(b, k) - row(known, k) @ x
        return [put(x, rows(x), k, rest if unit else rest / column(row(a, k), k))]

    return repeat(a.shape[-1], step, a.g.full(b.shape, 0, b.dtype), backward=upper)[0]


def holds_vectors(a: Value, b: Value) -> bool:
    """PyTorch's rule for whether the right side of `a @ x = b` is a batch of vectors."""
    if b.rank == 1 or b.rank != a.rank - 1:
        return b.rank == 1
    return a.g.decide(dims.prod(map(dims.eq, a.shape[:-1], b.shape)))
