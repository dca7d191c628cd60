"""Matrix products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.ops.registry import Promoted, translates

_TYPICAL_SIZE = 256  # What a dynamic size counts as when the cost of a product is estimated.


@translates("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot", "vdot", "_int_mm")
def matmul(g: Builder, a: Promoted, b: Promoted, *_: Any) -> Value:
    return a @ b


@translates("linear")
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_float:
        return g.Gemm(x, weight, bias, transB=1)
    product = x @ (weight.swap() if weight.rank == 2 else weight)
    return product + bias.to(product.dtype) if bias else product


@translates("addmm", "addmv", "baddbmm", "addbmm", "addr")
def addmm(
    g: Builder, c: Promoted, a: Promoted, b: Promoted, *_: Any, op: str, beta: float = 1, alpha: Any = 1
) -> Value:
    """With a `beta` of zero, `c` is not read, so its NaNs do not spread."""
    # Gemm's factors are float32 attributes.
    exact = alpha == 1 or (isinstance(alpha, int | float) and a.dtype is not DType.float64)
    if op == "addmm" and a.dtype.is_float and exact and (beta in (0, 1) or a.dtype is not DType.float64):
        factors = {name: float(factor) for name, factor in {"alpha": alpha, "beta": beta or 1}.items() if factor != 1}
        return g.Gemm(a, b, c if beta else None, **factors)
    if alpha != 1 or op == "addbmm":  # The product may overflow 16 bits before it is scaled or summed.
        a, b, c = (wide(x) for x in (a, b, c))
    product = outer(g, a, b) if op == "addr" else a @ b
    if op == "addbmm":
        product = g.ReduceSum(product, axes=[0], keepdims=0)
    product = product if alpha == 1 else product * g.tensor(alpha, product.dtype)
    return product + (c if beta == 1 else c * beta) if beta else product


@translates("outer", "ger")
def outer(g: Builder, a: Promoted, b: Promoted) -> Value:
    return a.unsqueeze(1) * b


@translates("linalg_cross")
def linalg_cross(g: Builder, a: Value, b: Value, *, dim: int = -1) -> Value:
    def turned(x: Value, by: int) -> Value:
        return g.Gather(wide(x), g.tensor([(i + by) % 3 for i in range(3)]), axis=dim % x.rank)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@translates("cross")
def cross(g: Builder, a: Value, b: Value, dim: int | None) -> Value:
    if dim is None:
        dim = next(axis for axis, size in enumerate(a.shape) if g.decide(dims.eq(size, 3)))
    return linalg_cross(g, a, b, dim=dim)


@translates("linalg_multi_dot", "chain_matmul")
def multi_dot(g: Builder, factors: Sequence[Value]) -> Value:
    """Multiply in the order that takes the fewest operations."""
    edges = [factors[0].shape[0] if factors[0].rank == 2 else 1, *(x.shape[0] for x in factors[1:])]
    edges.append(factors[-1].shape[1] if factors[-1].rank == 2 else 1)
    sizes = [size if isinstance(size, int) else _TYPICAL_SIZE for size in edges]

    @functools.cache
    def best(start: int, end: int) -> tuple[int, int]:
        """The cost of the product of factors[start:end], and where to cut it."""
        cuts = range(start + 1, end)
        costs = ((best(start, k)[0] + best(k, end)[0] + sizes[start] * sizes[k] * sizes[end], k) for k in cuts)
        return min(costs, default=(0, start))

    def product(start: int, end: int) -> Value:
        cut = best(start, end)[1]
        return factors[start] if cut == start else product(start, cut) @ product(cut, end)

    return product(0, len(factors))


@translates("_grouped_mm")
def grouped_mm(
    g: Builder, a: Promoted, b: Promoted, offsets: Value | None, bias: Value | None = None, *_: Any
) -> Value:
    """One product for each group, so that an expert's weights are read only if it was given rows."""
    if bias:
        return NotImplemented
    if offsets is None:
        return a @ b
    count = g.fixed(offsets.shape[0])
    ends = [g.as_size(offsets.to(DType.int64).select(0, group), 0) for group in range(count)]

    def groups(x: Value, axis: int) -> Sequence[Value]:
        """A matrix is cut along `axis`, and has one more part: what lies past the last offset."""
        if x.rank == 3:
            # A slice of a weight stays a view until it is written.
            return [x.slice(0, group, group + 1).squeeze(0) for group in range(count)]
        sizes = [end - start for start, end in itertools.pairwise([0, *ends, x.shape[axis]])]
        return g.Split(x, axis=axis, split=sizes, outputs=count + 1)

    if a.rank == b.rank:
        pairs = list(zip(groups(a, 1), groups(b, 0), strict=True))[:count]
        return g.Concat(*((x @ y).unsqueeze(0) for x, y in pairs), axis=0)
    axis, shape = int(a.rank == 3), [a.shape[-2], b.shape[-1]]
    shape[axis] -= ends[-1]
    products = [x @ y for x, y in zip(groups(a, 0), groups(b, 1), strict=False)]
    return g.Concat(*products, g.full(shape, 0, a.dtype), axis=axis)
