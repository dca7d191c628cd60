"""Packages whose modules fill a table when they are imported."""

from __future__ import annotations

import importlib
import pkgutil
import sys


def import_modules_of(package: str) -> None:
    """So that a new family of operators or rules needs only its own file."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
