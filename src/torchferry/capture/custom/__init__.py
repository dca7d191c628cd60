"""Operators that are not ours: the user's translations, library operators, and `symbolic` methods."""

from torchferry.capture.custom.functions import symbolic_functions
from torchferry.capture.custom.settings import Custom
from torchferry.capture.custom.tracing import python_kernel
from torchferry.capture.custom.translations import aten_fallback, custom_translation

__all__ = ["Custom", "aten_fallback", "custom_translation", "python_kernel", "symbolic_functions"]
