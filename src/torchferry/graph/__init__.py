"""The graph dialect: symbolic sizes, values and nodes, and the builder that makes them."""

from torchferry.graph import dims
from torchferry.graph.builder import Builder
from torchferry.graph.dims import Dim, Shape
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Graph, Node, Value

__all__ = ["Builder", "DType", "Dim", "Graph", "Node", "Shape", "Value", "dims"]
