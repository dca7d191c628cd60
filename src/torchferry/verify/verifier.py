"""Check our own export, with what capture knows: beyond each condition, and down to the module that differs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchferry import trees
from torchferry.capture import Capture
from torchferry.capture.conditions import Condition, is_input_size
from torchferry.errors import Blocker
from torchferry.graph import Graph, Node, Value, dims
from torchferry.graph.shapes import RANDOM
from torchferry.inputs import Axes, Call
from torchferry.model import Model
from torchferry.verify import compare, probes
from torchferry.verify.checker import Checker, Runner, Tensors, Verification
from torchferry.verify.modes import Namespaces
from torchferry.verify.runtime import NoKernel, as_real

__all__ = ["Runner", "Verifier"]


class Verifier(Checker):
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
        super().__init__(model, call, axes, output_names, lambda: runner_of(None))
        self.captured, self.runner_of = captured, runner_of
        self._may_not_end = any(node.op == "Loop" and node.inputs[0] is None for node in captured.graph.walk())
        outputs = zip(captured.output_paths, captured.graph.outputs, strict=True)
        self._sequences = {path for path, value in outputs if value.node.op == "SplitToSequence"}
        placeholders = {
            node for node in captured.graph.walk() if node.op == "Foreign" and node.attrs["call"].placeholder
        }
        if placeholders and self._gives_zeros():
            self._why_random = "comes from torch.onnx.ops.symbolic, for which PyTorch gives zeros"
        else:
            placeholders.clear()
        self.random = _random_values(captured.graph, placeholders)
        self.random_outputs = {
            name: all(symbol.name for symbol in dims.symbols_of(*value.shape))
            for name, value in zip(output_names, captured.graph.outputs, strict=True)
            if value in self.random
        }

    def _gives_zeros(self) -> bool:
        """Whether the model uses `torch.onnx.ops.symbolic` outside an export too, and has nothing to compare with."""
        self._try_eager(self.call.tensors, seen := Namespaces())
        return "onnx_symbolic" in seen.names

    def verify(self, extra_inputs: Iterable[Tensors]) -> Verification:
        try:
            return super().verify(extra_inputs)
        except NoKernel as problem:
            warnings.warn(f"The export was not verified. {problem}", stacklevel=2)
            return Verification(notes=[str(problem)])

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
                try:
                    if want is not None and (condition.frozen or self._mismatch(inputs, want)):
                        return False
                except NoKernel:
                    return False
        return tried

    def _probe_branches(self) -> None:
        for condition in self.captured.probed:
            if is_input_size(condition) and not self._tried_other_side(condition):
                next(filter(self._probe, probes.other_sides(condition, self.axes)), None)
        self._probe_values()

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

    def _located(self, cause: str, inputs: Tensors) -> Blocker:
        """Name the first module whose output differs, by running a graph that returns them all."""
        remedy = (
            "If the model acts differently under is_in_onnx_export() or is_exporting(), make both ways agree. "
            "Otherwise this is a fault in torchferry: please report it."
        )
        if names := sorted({str(node.attrs["call"]) for node in self.captured.graph.walk() if node.op == "Foreign"}):
            remedy = f"Check that the custom nodes compute what PyTorch does: {', '.join(names)}."
        elif self.captured.customised:
            remedy = "Check that the translations in custom_translation_table compute what PyTorch does."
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


def _random_values(graph: Graph, placeholders: set[Node]) -> set[Value]:
    random: set[Value] = set()
    for node in graph.walk():
        inner = (value for subgraph in node.subgraphs() for value in subgraph.outputs)
        if node.op in RANDOM or node in placeholders or (random and not random.isdisjoint([*node.needs(), *inner])):
            random.update(node.outputs)
    return random
