"""Models that are not plain Python: TorchScript, ExportedProgram, and what `torch.compile` returns.

Each graph is written out as a Python function, which capture then runs like any other.
"""

from torchferry.capture.programs.borrowing import borrow
from torchferry.capture.programs.source import original

__all__ = ["borrow", "original"]
