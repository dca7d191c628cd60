"""Symbolic sizes as arithmetic on Shape. Each is a vector of one element, computed once."""

from __future__ import annotations

import functools
import itertools
import operator

import numpy as np

from torchferry.graph import Dim, DType, Shape, Value, dims
from torchferry.graph.nesting import nested_atoms
from torchferry.graph.polynomial import Atom, Call, Symbol
from torchferry.targets.onnx.lowerer import Lowerer, expands


@expands("Sizes")
def sizes(g: Lowerer, *, value: Dim | Shape) -> Value:
    if not isinstance(value, tuple):
        atom = value.atom if isinstance(value, dims.Expr) else None
        if isinstance(atom, Symbol) and g.source(atom).axis is None:
            return g.source(atom).value
        return _vector(g, value).squeeze(0)
    if len(value) == 1 and isinstance(value[0], dims.Expr):
        return _polynomial(g, value[0])
    parts: list[Value] = []
    for fixed, run in itertools.groupby(value, lambda size: isinstance(size, int)):
        listed = list(run)
        parts += [g.tensor(listed)] if fixed else [_vector(g, size) for size in listed]
    return g.Concat(*parts, axis=0)


def _vector(g: Lowerer, size: Dim) -> Value:
    return g.tensor([size], DType.int64)


def _polynomial(g: Lowerer, size: dims.Expr) -> Value:
    if size.atom:
        for atom in nested_atoms(size, g.atoms):
            g.learn(g.atoms, atom, _atom(g, atom))
        return g.atoms[size.atom]
    total: Value | None = None
    for monomial, factor in sorted(size.ordered(), key=lambda term: term[1] < 0):
        scale = abs(factor) if total else factor
        factors = [_vector(g, atom.expr) for atom in monomial]
        if scale != 1 or not factors:
            factors.append(_vector(g, scale))
        term = functools.reduce(operator.mul, factors)
        total = term if total is None else total + term if factor > 0 else total - term
    assert total is not None
    return total


def _atom(g: Lowerer, atom: Atom) -> Value:
    if isinstance(atom, Symbol):
        return _read(g, atom)
    assert isinstance(atom, Call)
    a, *others = (_vector(g, argument) for argument in atom.args)
    match atom.function:
        case "floordiv":
            (b,) = others
            return a / b if all(map(dims.nonnegative, atom.args)) else (a - a % b) / b
        case "min":
            return g.Min(a, *others)
        case "max":
            return g.Max(a, *others)
        case "nonnegative":
            return (a > -1).to(DType.int64)
        case "zero":
            return g.Equal(a, 0).to(DType.int64)
    return functools.reduce(lambda a, b: g.Where(g.Equal(a, 1), b, a), others, a)


def _read(g: Lowerer, symbol: Symbol) -> Value:
    value, axis, size = g.source(symbol)
    if axis is None:
        return value.unsqueeze(0)
    if value.rank == 1:
        read: Value = g.Shape(value)
    elif g.opset >= 15:
        read = g.Shape(value, start=axis, end=axis + 1)
    else:
        read = g.Gather(g.Shape(value), g.tensor([axis]), axis=0)
    scale, offset = size.split(symbol)  # type: ignore[union-attr]
    read = read if offset == 0 else read - offset
    return read if scale == 1 else read / scale


@expands("Iota")
def iota(g: Lowerer, *, count: Dim) -> Value:
    if isinstance(count, int) and (g.opset < 11 or count <= 2**15):
        return g.constant(np.arange(count))
    if g.opset >= 11:
        return g.Range(0, g.tensor(count), 1)
    return g.NonZero(g.full([count], True, DType.bool)).squeeze(0)
