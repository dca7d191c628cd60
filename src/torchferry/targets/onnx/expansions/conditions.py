"""Conditions on sizes as comparisons and logic, and what old opsets ask of If."""

from __future__ import annotations

import functools
import operator

from torchferry.errors import Unsupported
from torchferry.graph import DType, Graph, Value, dims
from torchferry.graph.polynomial import Call, constant_of
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("Holds")
def holds(g: Lowerer, *, value: dims.Expr) -> Value:
    if constant_of(value) == 1:
        return ~g.Holds(value=1 - value)
    atom = value.atom
    if isinstance(atom, Call) and atom.is_condition:
        bound = -constant_of(atom.args[0])
        size = g.tensor(atom.args[0] + bound, DType.int64)
        return size > bound - 1 if atom.function == "nonnegative" else g.Equal(size, bound)
    factors = [factor.expr for factor in value.atoms()]
    if not atom and list(value.terms.values()) == [1] and all(dims.interval(x) == (0, 1) for x in factors):
        return functools.reduce(operator.and_, (g.Holds(value=factor) for factor in factors))
    return g.tensor(value, DType.int64).to(DType.bool)


@expands("If", below=11)
def if_of_one_shape(g: Lowerer, condition: Value, *, then_branch: Graph, else_branch: Graph) -> None:
    """Until opset 11 both branches give one shape, so a runtime takes a fixed size in either for both."""
    for a, b in zip(then_branch.outputs, else_branch.outputs, strict=True):
        if any(m != n and (isinstance(m, int) or isinstance(n, int)) for m, n in zip(a.shape, b.shape, strict=True)):
            raise Unsupported(f"At opset {g.opset} the branches of an If cannot give {a} and {b}.")
