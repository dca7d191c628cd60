"""Conditions on sizes, as tensors."""

from __future__ import annotations

from torchferry.graph.dims import Dim
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Type
from torchferry.graph.shapes.registry import shape_rule


@shape_rule("Holds")
def holds(*, value: Dim) -> Type:
    """Ours: a Dim that is 0 or 1, as a bool scalar."""
    return Type(DType.bool, ())
