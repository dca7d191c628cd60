"""The ONNX target: lowering to an opset, and writing the file."""

from torchferry.targets.onnx.lowering import lower
from torchferry.targets.onnx.program import Interface, Program
from torchferry.targets.onnx.schemas import OPSETS

__all__ = ["OPSETS", "Interface", "Program", "lower"]
