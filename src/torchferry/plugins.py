"""Packages whose modules fill a table when they are imported."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from types import ModuleType

_ADAPTERS = "torchferry.hub.adapters"


def import_modules_of(package: str) -> None:
    """So that a new family of operators or rules needs only its own file."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")


@functools.cache
def adapter_of(library: str) -> ModuleType | None:
    """The module that knows a library's objects and operators, if there is one. It has the library's name."""
    known = {module.name for module in pkgutil.iter_modules(importlib.import_module(_ADAPTERS).__path__)}
    return importlib.import_module(f"{_ADAPTERS}.{library}") if library in known else None
