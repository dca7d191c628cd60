"""Translations of PyTorch's operators into the graph dialect, one file per family."""

from torchferry.ops.registry import Translation, translation_of
from torchferry.plugins import import_modules_of

__all__ = ["Translation", "translation_of"]

import_modules_of(__name__)
