"""Compare step by step, so that no rounding error is handed on and magnified.

The graph is made to return its inner values. The model then runs, and goes on from those in place of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchferry import torch_private, trees
from torchferry.errors import Origin
from torchferry.graph import Graph, Value, dims
from torchferry.graph.witnesses import Sizes
from torchferry.optimize import Rewriter
from torchferry.verify import compare
from torchferry.verify.modes import OtherRounding, first_of, only_moves
from torchferry.verify.runtime import Runner, Tensors, as_real
from torchferry.verify.ties import HAIR, across_ties

# Each of these bounds the results of modules, and again the other values.
_MOST_BYTES = 2**28
_MOST_VALUES = 4096
_NEAREST = 4  # How many of the graph's values a result of the model is compared with in full.


class ModuleCall(NamedTuple):
    origin: Origin
    number: int  # How many calls of this module came before.
    total: int  # How many there are.

    def __str__(self) -> str:
        name = f"module {self.origin.module!r}" if self.origin.module else "the model's own forward"
        return f"{name} (call {self.number + 1})" if self.total > 1 else name


def module_calls(outputs: Sequence[tuple[Origin, Value]], graph: Graph) -> dict[ModuleCall, Value]:
    """The value that each call gives in `graph`, which is the captured one or was rewritten from that."""
    passes, g = [], graph.outputs[0].g
    while isinstance(g, Rewriter):
        passes.append(g.copies)
        g = next(iter(g.copies)).g
    totals, numbers = Counter(origin.module for origin, _ in outputs), Counter[str]()
    nodes, calls = set(graph.nodes), {}
    for origin, value in outputs:
        for copies in reversed(passes):
            value = copies.get(value, value)
        if value.node in nodes and not value.static:
            calls[ModuleCall(origin, numbers[origin.module], totals[origin.module])] = value
        numbers[origin.module] += 1
    return calls


def rounded_values(graph: Graph) -> list[Value]:
    """Floats, and narrow integers, which are the steps of quantised values. Others must come out exactly."""
    used = dict.fromkeys(x for node in graph.nodes for x in node.inputs if x and not x.static)
    return [x for x in used if x.dtype.is_float or x.dtype.numpy.itemsize <= 2]


class Steps:
    """What a graph computed on one input."""

    def __init__(self, outputs: list[Any], modules: dict[ModuleCall, torch.Tensor], values: Iterable[Any]) -> None:
        self.outputs, self.modules = outputs, modules
        self._values: defaultdict[tuple[torch.dtype, int], list[torch.Tensor]] = defaultdict(list)
        for x in values:
            if isinstance(x, torch.Tensor):
                self._values[x.dtype, x.numel()].append(x)
        self._weights = torch.arange(max((count for _, count in self._values), default=0), device="cpu").sin()
        self._marks = {key: torch.stack(list(map(self._mark, found))) for key, found in self._values.items()}

    def _mark(self, x: torch.Tensor) -> torch.Tensor:
        """A number that is close for tensors that are close."""
        return (x.flatten() * self._weights[: x.numel()]).nan_to_num_(0, 0, 0).sum(dtype=torch.float64)

    def nearest(self, x: torch.Tensor) -> list[torch.Tensor]:
        """A value is found by its contents, since an operator of the model may be many nodes, or part of one."""
        if (key := (x.dtype, x.numel())) not in self._marks:
            return []
        places = (self._marks[key] - self._mark(x)).abs().argsort()[:_NEAREST].tolist()
        candidates = (self._values[key][place].reshape(x.shape) for place in places)
        return sorted(candidates, key=lambda candidate: compare.largest_error(candidate, x))


class Stepper:
    """A graph built with more outputs. If all would be too many: evenly spaced calls, and the smallest other values."""

    def __init__(
        self,
        graph: Graph,
        calls: Mapping[ModuleCall, Value],
        others: Iterable[Value],
        sizes: Sizes,
        runner_of: Callable[[Graph], Runner],
    ) -> None:
        def share(value: Value) -> float:
            size = (dims.value_at(value.numel, sizes) or 0) * value.dtype.numpy.itemsize
            return max(size / _MOST_BYTES, 1 / _MOST_VALUES)

        self._outputs = graph.outputs
        self._calls = dict(list(calls.items())[:: 1 + int(sum(map(share, calls.values())))])
        self._values, room = dict.fromkeys([*graph.outputs, *self._calls.values()]), 1.0
        for value in sorted(others, key=share):
            if value not in self._values and (room := room - share(value)) >= 0:
                self._values[value] = None
        self._run = runner_of(Graph(graph.inputs, list(self._values), graph.outputs[0].g.root))

    def run(self, inputs: Tensors) -> Steps:
        found = dict(zip(self._values, self._run(inputs), strict=True))
        modules = {call: found[value] for call, value in self._calls.items()}
        return Steps([found[value] for value in self._outputs], modules, found.values())


class Following(OtherRounding):
    """An operator's result becomes the graph's nearest value, if that is within tolerance of it.

    With `leaving` as a hook, the result of each `forced` call is noted, and becomes the graph's whatever it is.
    """

    def __init__(self, steps: Steps, forced: Iterable[ModuleCall], seed: int | None = None) -> None:
        super().__init__(seed)
        self.noted: dict[ModuleCall, torch.Tensor] = {}
        self._steps, self._calls = steps, Counter[str]()
        self._forced = {(call.origin.module, call.number): call for call in forced}
        self._made: set[int] = set()  # The memory that this run made. Nothing else may be written to.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = super().__torch_dispatch__(func, types, args, kwargs)
        parts = [x for x in (result if isinstance(result, tuple) else [result]) if _memory(x)]
        fresh = set(map(_memory, parts)) - set(map(_memory, torch_private.tree_flatten((args, kwargs))[0]))
        self._made |= fresh
        if only_moves(func) and not any(x.is_quantized for x in parts):
            return result
        moved = (first_of(across_ties(func, args, kwargs, shift)) for shift in (HAIR, -HAIR))
        matched = [self._follow(x, moved if x is first_of(result) else ()) for x in parts if _memory(x) in self._made]
        if self.seed is not None and fresh and parts[0].is_floating_point() and not matched[0]:
            # The operator itself may magnify rounding, as the inverse of a nearly singular matrix does.
            shaken = [self.shaken(x) if _memory(x) in self._made else x for x in args]
            return super().__torch_dispatch__(func, types, tuple(shaken), kwargs)
        return result

    def _follow(self, x: torch.Tensor, moved: Iterable[torch.Tensor | None]) -> bool:
        """Each element must be near that of `x`, or of the same result with its ties `moved`."""
        own = as_real(x).cpu().contiguous()
        candidates = self._steps.nearest(own)
        found = candidates[0] if candidates else None
        if found is not None and compare.difference(found, own):
            variants = [as_real(other).cpu().contiguous() for other in moved if other is not None]
            found = next((y for y in candidates if variants and _is_among(y, [own, *variants])), None)
        if found is not None:
            _overwrite(x, found)
        return found is not None

    def leaving(self, path: str, output: Any) -> None:
        if (first := trees.first_tensor(output)) is None:
            return
        self._calls[path] += 1
        if call := self._forced.get((path, self._calls[path] - 1)):
            with torch_private.without_modes():
                own, theirs = as_real(first).cpu(), self._steps.modules[call]
                alike = (own.dtype, own.shape) == (theirs.dtype, theirs.shape)
                self.noted[call] = theirs if alike and torch.equal(own, theirs) else own.clone()
                if alike and _memory(first) in self._made:
                    _overwrite(first, theirs)

    def paired(self) -> set[ModuleCall]:
        """The calls whose counterpart in this run is certain. Capture counts none inside a dynamic branch."""
        return {call for call in self._steps.modules if self._calls[call.origin.module] == call.total}


def _is_among(x: torch.Tensor, variants: Sequence[torch.Tensor]) -> bool:
    return not torch.stack([compare.outside_tolerance(x, variant) for variant in variants]).all(0).any()


def _memory(x: Any) -> int:
    plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested
    return x.untyped_storage().data_ptr() if plain else 0


def _overwrite(x: torch.Tensor, contents: torch.Tensor) -> None:
    if x.is_quantized and x.qscheme() is torch.per_tensor_affine:
        contents = torch.quantize_per_tensor(contents, x.q_scale(), x.q_zero_point(), x.dtype)
    is_expanded = any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))
    if x.dtype == contents.dtype and not is_expanded:
        x.copy_(contents)
