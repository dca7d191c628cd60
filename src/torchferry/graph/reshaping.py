"""What a change of shape amounts to."""

from __future__ import annotations

import itertools

from torchferry.graph import dims
from torchferry.graph.dims import Expr, Shape
from torchferry.graph.ir import Value


def constant_target(x: Value, shape: Shape) -> Shape | None:
    """A Reshape target without symbols, using 0 and -1, if one is right for every size."""
    target = [0 if isinstance(s, Expr) and x.shape[i : i + 1] == (s,) else s for i, s in enumerate(shape)]
    unknown = [i for i, size in enumerate(target) if isinstance(size, Expr)]
    if len(unknown) == 1 and dims.nonnegative(dims.prod(shape[: unknown[0]] + shape[unknown[0] + 1 :]) - 1):
        target[unknown[0]] = -1
    zeros_copy = all(x.shape[i : i + 1] == (0,) for i, size in enumerate(shape) if size == 0)
    return tuple(target) if zeros_copy and dims.is_static(target) else None


def zeros_that_miscopy(x: Value, shape: Shape) -> list[int]:
    """The axes of a Reshape target that may be 0 when that axis of `x` is not. Such a 0 copies the size in `x`."""
    before, filled = (*x.shape, *[1] * len(shape)), dims.minimum(dims.prod(shape), 1)
    return [
        axis
        for axis, (old, size) in enumerate(zip(before, shape, strict=False))
        if not dims.nonnegative(size - 1) and old not in (0, filled) and (size == 0 or old % size != 0)
    ]


def axis_groups(before: Shape, after: Shape) -> list[tuple[range, range]] | None:
    """The shortest runs of axes that a reshape turns into each other. A lone axis of 1 pairs with no axis."""
    if 0 in before:
        return None
    groups, i, j = [], 0, 0
    while i < len(before) or j < len(after):
        lengths = itertools.product(range(1, len(before) - i + 1), range(1, len(after) - j + 1))
        for m, n in itertools.chain([(1, 1), (1, 0), (0, 1)], lengths):
            old, new = before[i : i + m], after[j : j + n]
            if (len(old), len(new)) == (m, n) and dims.prod(old) == dims.prod(new):
                break
        else:
            return None
        groups.append((range(i, i + m), range(j, j + n)))
        i, j = i + m, j + n
    return groups


def added_axes(before: Shape, after: Shape) -> list[int] | None:
    """The axes of 1 that `after` has more than `before`, if they differ in nothing else."""
    added: list[int] = []
    for axis, size in enumerate(after):
        place = axis - len(added)
        if before[place : place + 1] != (size,):
            if size != 1:
                return None
            added.append(axis)
    return added if len(before) + len(added) == len(after) else None
