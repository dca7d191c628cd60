"""PyTorch's own control-flow operators, and Python's that hide a loop, as the plain Python that they mean.

These stand in for them during capture, and are converted like any other code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry.torch_private import tree_flatten, tree_unflatten

Function = Callable[..., Any]


def cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Any]) -> Any:
    carried = tuple(carried_inputs)
    while cond_fn(*carried):
        carried = tuple(body_fn(*carried))
    return carried


def scan(
    combine_fn: Function, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False, length: int | None = None
) -> tuple[Any, Any]:
    columns, layout = tree_flatten(xs)
    columns = [] if xs is None else columns
    columns = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in columns]

    def step(carry: Any, index: Any) -> Any:
        return combine_fn(carry, tree_unflatten([x[index] for x in columns], layout) if columns else None)

    # One step shows how many results there are. Nothing uses its nodes.
    results, result_layout = tree_flatten(step(init, 0)[1])
    stacks = [None if y is None else y.new_zeros(0, *y.shape) for y in results]
    carry = init
    for index in range(columns[0].shape[0] if columns else length or 0):
        carry, y = step(carry, index)
        pairs = zip(stacks, tree_flatten(y)[0], strict=True)
        stacks = [None if row is None else torch.cat([stack, row[None]]) for stack, row in pairs]  # type: ignore[list-item]
    ordered = [y.flip(0) if reverse and y is not None else y for y in stacks]
    return carry, tree_unflatten(
        [y.movedim(0, dim) if y is not None and dim < y.ndim else y for y in ordered], result_layout
    )


def map(f: Function, xs: Any, *args: Any) -> Any:
    return scan(lambda carry, x: (carry, f(x, *args)), None, xs)[1]


def gcd(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)
