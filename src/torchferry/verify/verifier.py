"""Check a file against the eager model: at the example, at other sizes, and beyond each condition."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry import trees
from torchferry.capture import Capture
from torchferry.capture.conditions import Condition, is_input_size
from torchferry.errors import Blocker, ExportError
from torchferry.graph import Graph, Value, dims
from torchferry.graph.dims import Symbol
from torchferry.graph.shapes import RANDOM
from torchferry.graph.witnesses import Sizes
from torchferry.inputs import Axes, Call
from torchferry.model import Model
from torchferry.verify import compare, probes
from torchferry.verify.modes import OtherRounding, StepLimit
from torchferry.verify.runtime import as_real

Tensors = Sequence[torch.Tensor]
Runner = Callable[[Tensors], list[torch.Tensor]]
_REROUNDINGS = 4


@dataclass
class Verification:
    """What verification found. An export that differs from the model raises an error instead."""

    inputs: list[str] = field(default_factory=list)  # A description of each input that was compared.
    largest_error: float = 0.0
    notes: list[str] = field(default_factory=list)  # What could not be checked.

    def __str__(self) -> str:
        head = (
            f"Verified on {len(self.inputs)} inputs ({'; '.join(self.inputs)}). Largest error {self.largest_error:.3g}."
        )
        return "\n".join([head, *self.notes])


class Verifier:
    """`runner_of(None)` gives the file as a function; `runner_of(graph)` does that for another graph."""

    def __init__(
        self,
        model: Model,
        call: Call,
        axes: Axes,
        captured: Capture,
        output_names: Sequence[str],
        runner_of: Callable[[Graph | None], Runner],
    ) -> None:
        self.model, self.call, self.axes, self.captured = model, call, axes, captured
        self.output_names, self.runner_of = output_names, runner_of
        self.random = _random_values(captured.graph)
        self.found = Verification()
        self._probed = [axes.example]
        self._may_not_end = any(node.op == "Loop" and node.inputs[0] is None for node in captured.graph.walk())

    @functools.cached_property
    def _runner(self) -> Runner:
        return self.runner_of(None)

    def unsettled(self) -> Iterator[Condition]:
        """The conditions that matter: beyond them the model runs, and the graph gives another answer."""
        verdicts: dict[object, bool] = {}
        for condition in self.captured.conditions:
            key = (condition.holds, condition.frozen)
            if key not in verdicts:
                verdicts[key] = condition.on_input_sizes and self._is_harmless(condition)
            if not verdicts[key]:
                yield condition

    def _is_harmless(self, condition: Condition) -> bool:
        assert condition.holds is not None
        tried = False
        for sizes in probes.other_sides(condition.holds, self.axes):
            tried = True
            for scale in (1, 37):
                inputs = probes.inputs_at(self.call.tensors, self.axes, sizes, scale)
                want = self._try_eager(inputs)
                # A frozen number can matter at any size, so a few equal answers show nothing.
                if want is not None and (condition.frozen or self._mismatch(inputs, want)):
                    return False
        return tried

    def verify(self, extra_inputs: Iterable[Tensors]) -> Verification:
        """Raise ExportError at the first difference."""
        self.found = Verification()
        for number, inputs in enumerate([self.call.tensors, *extra_inputs]):
            label = f"verify_inputs[{number - 1}]" if number else "the example"
            try:
                want = self._eager(inputs)
            except Exception as error:
                raise ExportError(
                    f"Outside export, the model raises {type(error).__name__} on {label}: {error}"
                ) from error
            self._check(label, inputs, want)
        varied: set[Symbol] = set()
        for meant, trials in probes.size_trials(self.axes):
            if not meant or not meant <= varied:
                sizes = next(filter(self._probe, trials), {})
                varied |= {symbol for symbol, size in sizes.items() if size != self.axes.example[symbol]}
        if not varied and any(map(probes.is_continuous, self.call.tensors)):
            self._probe(self.axes.example)
        for condition in self.captured.probed:
            if is_input_size(condition) and not self._tried_other_side(condition):
                next(filter(self._probe, probes.other_sides(condition, self.axes)), None)
        self._probe_values()
        for symbol in self.axes.example:
            if symbol not in varied:
                self.found.notes.append(f"The model accepted no other size of {symbol.name!r} that was tried.")
        for name, value in zip(self.output_names, self.captured.graph.outputs, strict=True):
            if value in self.random:
                self.found.notes.append(f"{name!r} is random, so only its shape and dtype were compared.")
        return self.found

    def _probe_values(self) -> None:
        """Where the model branches or loops on values, try other values, and say what was not reached."""
        on_values = [condition for condition in self.captured.probed if not is_input_size(condition)]
        if not on_values:
            return
        graph = self.captured.graph
        tests = [
            node
            for node in graph.nodes
            if node.op == "If" and not is_input_size(node.needs()[0].node.attrs.get("value", 0))
        ]
        watched = Graph(graph.inputs, [node.needs()[0] for node in tests], graph.outputs[0].g.root)
        run_tests = self.runner_of(watched) if tests else lambda inputs: []
        seen = [{bool(side)} for side in run_tests(self.call.tensors)]
        for label, inputs in probes.other_values(self.call.tensors):
            if (want := self._try_eager(inputs)) is not None:
                self._check(label, inputs, want)
                for sides, side in zip(seen, run_tests(inputs), strict=True):
                    sides.add(bool(side))
        for file, line in dict.fromkeys(
            node.origin[:2] for node, sides in zip(tests, seen, strict=True) if len(sides) == 1
        ):
            self.found.notes.append(
                f"The branch at {file}:{line} went one way on every input. Try the other with verify_inputs."
            )

    def _tried_other_side(self, condition: Any) -> bool:
        return len({dims.value_at(condition, sizes) for sizes in self._probed}) > 1

    def _probe(self, sizes: Sizes) -> bool:
        """Check these sizes, if the model accepts them."""
        inputs = probes.inputs_at(self.call.tensors, self.axes, sizes, 0.83)
        want = self._try_eager(inputs)
        if want is None:
            return False
        self._probed.append(sizes)
        label = ", ".join(f"{symbol.name}={size}" for symbol, size in sizes.items()) or "other values"
        try:
            self._check(label, inputs, want)
        except ExportError:
            # Stretching repeats rows, which makes a matrix singular and any two results rounding noise.
            distinct = probes.without_repeats(inputs, self.call.tensors)
            if distinct is None or (want := self._try_eager(distinct)) is None or self._mismatch(distinct, want):
                raise
            self.found.inputs.append(label)
            self.found.notes.append(
                f"At {label} the file matched only once the input's repeated rows were made distinct."
            )
        return True

    def _check(self, label: str, inputs: Tensors, want: Tensors) -> None:
        if mismatch := self._mismatch(inputs, want):
            raise ExportError([self._located(f"Verification failed on {label}: {mismatch}.", inputs)])
        self.found.inputs.append(label)

    def _eager(self, inputs: Tensors, mode: Any = None, **hooks: Any) -> list[torch.Tensor]:
        with self.model.run(**hooks):
            with mode or contextlib.nullcontext():
                returned = self.call.apply(self.model.function, [x.clone() for x in inputs])
            tensors = (x if isinstance(x, torch.Tensor) else torch.tensor(x) for _, x in trees.results(returned))
            return [as_real(x).to("cpu", copy=True) for x in tensors]

    def _try_eager(self, inputs: Tensors, mode: Any = None) -> list[torch.Tensor] | None:
        try:
            with StepLimit() if self._may_not_end else contextlib.nullcontext():
                return self._eager(inputs, mode)
        except Exception:  # The model does not take this input, so the file need not either.
            return None

    def _mismatch(self, inputs: Tensors, want: Tensors) -> str | None:
        runner = self._runner
        try:
            got = runner(inputs)
        except Exception as error:
            return f"the runtime raised {str(error).strip()}"
        if len(got) != len(want):
            return f"the file has {len(got)} outputs, but the model gives {len(want)}"
        found = self._difference(got, want)
        if found is None:
            errors = (
                compare.largest_error(a, b)
                for a, b, v in zip(got, want, self.captured.graph.outputs, strict=True)
                if v not in self.random
            )
            self.found.largest_error = max([self.found.largest_error, *errors])
            return None
        if self._difference(self._eager(inputs), want):
            return f"{found}. The model itself gives different results for the same input"
        tie_broken, *others = (self._try_eager(inputs, OtherRounding(seed)) for seed in (None, *range(_REROUNDINGS)))
        if tie_broken is None or self._difference(got, tie_broken, [x for x in others if x and len(x) == len(want)]):
            return found
        self.found.notes.append(f"Within what ties and rounding can change, {found}.")
        return None

    def _difference(self, got: Tensors, want: Tensors, rerounded: Sequence[Tensors] = ()) -> str | None:
        for place, (name, value) in enumerate(zip(self.output_names, self.captured.graph.outputs, strict=True)):
            a, b = got[place], want[place]
            if value in self.random:
                sized_by_chance = any(
                    not symbol.name for size in value.shape for symbol in getattr(size, "symbols", ())
                )
                a, b = (x.new_zeros(() if sized_by_chance else x.shape) for x in (a, b))
            if found := compare.difference(a, b, [] if value in self.random else [other[place] for other in rerounded]):
                return f"output {name!r} {found}"
        return None

    def _located(self, cause: str, inputs: Tensors) -> Blocker:
        """Name the first module whose output differs, by running a graph that returns them all."""
        remedy = (
            "If the model acts differently under is_in_onnx_export() or is_exporting(), make both ways agree. "
            "Otherwise this is a fault in torchferry: please report it."
        )
        eager: list[tuple[str, torch.Tensor | None]] = []

        def leaving(path: str, output: Any) -> None:
            first = trees.first_tensor(output)
            eager.append((path, None if first is None else as_real(first).to("cpu", copy=True)))

        self._eager(inputs, leaving=leaving)
        calls = self.captured.module_outputs
        graph = self.captured.graph
        try:
            got = self.runner_of(Graph(graph.inputs, [value for _, value in calls], graph.outputs[0].g.root))(inputs)
        except Exception:  # The runtime fails on this input, and its message names the node.
            return Blocker(cause, remedy)
        waiting: dict[str, list[torch.Tensor]] = {}
        for path, tensor in eager:
            waiting.setdefault(path, []).extend([] if tensor is None else [tensor])
        for (origin, value), tensor in zip(calls, got, strict=True):
            if (
                waiting.get(origin.module)
                and compare.difference(tensor, waiting[origin.module].pop(0))
                and value not in self.random
            ):
                name = f"module {origin.module!r}" if origin.module else "the model's own forward"
                return Blocker(f"{cause} The first to differ is {name}.", remedy, origin)
        return Blocker(cause, remedy)


def _random_values(graph: Graph) -> set[Value]:
    random: set[Value] = set()
    for node in graph.walk():
        inner = (value for subgraph in node.subgraphs() for value in subgraph.outputs)
        if node.op in RANDOM or (random and not random.isdisjoint([*node.needs(), *inner])):
            random.update(node.outputs)
    return random
