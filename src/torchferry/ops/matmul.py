"""Matrix products."""

from __future__ import annotations

from torchferry.graph import Builder, Value
from torchferry.ops.registry import Promoted, translates


@translates("matmul", "mm", "bmm", "mv", "dot")
def matmul(g: Builder, a: Promoted, b: Promoted) -> Value:
    return a @ b


@translates("linear")
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_float:
        return g.Gemm(x, weight, bias, transB=1)
    product = x @ (weight.swap() if weight.rank == 2 else weight)
    return product + bias if bias else product


@translates("addmm", "addmv", "baddbmm")
def addmm(g: Builder, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if a.rank == b.rank == 2 and a.dtype.is_float and alpha == beta == 1:
        return g.Gemm(a, b, c)
    product = a @ b * alpha
    return product + c * beta if beta else product
