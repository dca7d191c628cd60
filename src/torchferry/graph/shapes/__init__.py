"""The dialect, defined by one shape rule per operator.

Operators are the newest ONNX ones, with two differences. What ONNX takes as a list of sizes or
axes is always an attribute here, under ONNX's name, and may hold Dims. Axes are never negative.
"""

from torchferry.graph.shapes.registry import RANDOM, RULES
from torchferry.plugins import import_modules_of

__all__ = ["RANDOM", "RULES"]

import_modules_of(__name__)
