"""Look inside code that is not made to be exported: to export it, or only to learn its results' sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private
from torchferry.capture.custom.building import Shapes
from torchferry.capture.deferred import settle_deferred
from torchferry.capture.numbers import SYMBOLIC, concrete
from torchferry.capture.operators import Operator
from torchferry.graph import Value, dims
from torchferry.graph.ir import serials
from torchferry.ops.values import parts

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder


def python_kernel(recorder: Recorder, operator: Operator) -> Callable[..., Any] | None:
    """A library operator's Python implementation. It gives NotImplemented if it did work that went unrecorded."""
    g = recorder.g

    def traced(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in torch_private.tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
        kernel = torch_private.python_kernel(operator.overload, tensors[0].device.type if tensors else "cpu")
        before, pointers = dict(g.conditions), recorder.pointers_taken
        with contextlib.suppress(Exception):  # The real call worked, so it is our tensors that it cannot take.
            results = kernel(*args, **kwargs) if kernel else NotImplemented
            settle_deferred(recorder.g)
            escaped = any(c.holds is None for key, c in g.conditions.items() if key not in before)
            if not escaped and recorder.pointers_taken == pointers:
                return torch_private.tree_map(lambda x: concrete(x) if isinstance(x, SYMBOLIC) else x, results)
        g.conditions, g.deferred = before, []
        return NotImplemented

    return None if operator.packet.startswith("aten::") else traced


class _Unconverted:
    def fork(self, holds: Any) -> str:
        return "only its sizes are wanted"

    def frozen(self, stack: Any, value: int = 0) -> None:
        pass


@contextlib.contextmanager
def _trial(recorder: Recorder) -> Iterator[None]:
    """Nothing that happens inside blocks the export or changes the next run. Nothing uses its nodes."""
    g = recorder.g
    saved = g.conditions, g.probed, g.converter, g.origin, g.deferred, recorder.custom
    g.conditions, g.probed, g.converter, g.deferred, recorder.custom = dict(saved[0]), {}, _Unconverted(), [], None
    try:
        with recorder:
            yield
    finally:
        g.conditions, g.probed, g.converter, g.origin, g.deferred, recorder.custom = saved


def traced_shapes(recorder: Recorder, *functions: Callable[[], Any]) -> Shapes | None:
    """The result sizes of the first function that can be recorded without relying on the example."""
    g, start, count = recorder.g, next(serials), len(recorder.g.conditions)
    readable = set(g.sources)
    for function in functions:
        with _trial(recorder), contextlib.suppress(Exception):
            results = torch_private.tree_flatten(function())[0]
            settle_deferred(recorder.g)
            held = [recorder.slot_of(x).read() for x in results if x is not None]
            if len(g.conditions) == count and not _guessed([part for x in held for part in parts(x)], start):
                return [[size if dims.symbols_of(size) <= readable else None for size in x.shape] for x in held]
    return None


def _guessed(values: Sequence[Value], start: int) -> bool:
    """Whether an operator with no translation, whose sizes are a guess, came after `start` on the way here."""
    pending, seen = [value.node for value in values], set()
    while pending:
        node = pending.pop()
        if node.serial > start and node not in seen:
            seen.add(node)
            pending += (value.node for value in node.needs())
    return any(node.op == "Missing" for node in seen)
