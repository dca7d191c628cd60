"""Run a model once on its example, and record it as a graph."""

from torchferry.capture.run import Capture, capture

__all__ = ["Capture", "capture"]
