"""Nodes that the user wrote. Nothing is known of what they do, so they are never folded, shared or rewritten."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

ATEN_DOMAIN = "org.pytorch.aten"


@dataclass(eq=False)
class Foreign:
    """The one attribute, `call`, of a node whose operator is "Foreign"."""

    domain: str  # Empty for a standard operator.
    name: str
    attributes: dict[str, Any]  # Numbers, strings, tuples of either, or constant Values.
    version: int = 1  # Of the domain.
    typed: set[int] = field(default_factory=set)  # Other results go only to Foreign nodes, and have a dummy type.
    placeholder: bool = False  # True if PyTorch computes zeros in its place.

    def __str__(self) -> str:
        return f"{self.domain}::{self.name}" if self.domain else self.name
