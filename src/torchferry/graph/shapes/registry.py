"""The table of shape rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
RANDOM = frozenset(["RandomNormalLike", "RandomUniformLike", "Multinomial"])


def shape_rule(*ops: str) -> Callable[[F], F]:
    """Define operators by a function of their inputs and attributes.

    It returns a Type, a list of Types for several outputs, or an input if the node would do nothing.
    """

    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
