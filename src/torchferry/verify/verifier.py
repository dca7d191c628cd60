"""Check our own export, with what capture knows: beyond each condition, and down to the module that differs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchferry.capture import Capture
from torchferry.capture.conditions import Condition, is_input_size
from torchferry.errors import Blocker, Origin
from torchferry.graph import Dim, Graph, Node, Value, dims
from torchferry.graph.shapes import RANDOM
from torchferry.inputs import Axes, Call
from torchferry.model import Model
from torchferry.verify import compare, probes
from torchferry.verify.checker import RERUNS, Checker, Verdict, Verification
from torchferry.verify.compare import Results
from torchferry.verify.modes import Namespaces
from torchferry.verify.runtime import NoKernel, Runner, Tensors
from torchferry.verify.steps import Following, Stepper, module_calls, rounded_values

_ZEROS = "comes from torch.onnx.ops.symbolic, for which PyTorch gives zeros"


class Verifier(Checker):
    """`runner_of(None)` gives the file, which is made of `graph`, as a function. Given another graph, it gives that."""

    def __init__(
        self,
        model: Model,
        call: Call,
        axes: Axes,
        captured: Capture,
        graph: Graph,
        output_names: Sequence[str],
        runner_of: Callable[[Graph | None], Runner],
    ) -> None:
        super().__init__(model, call, axes, output_names, lambda: runner_of(None))
        self.captured, self.graph, self.runner_of = captured, graph, runner_of
        nodes = list(captured.graph.walk())
        self._may_not_end = any(node.op == "Loop" and node.inputs[0] is None for node in nodes)
        self._foreign = [node.attrs["call"] for node in nodes if node.op == "Foreign"]
        self._placeholders = any(call.placeholder for call in self._foreign) and self._gives_zeros()
        random = self._random_values(captured.graph)
        for name, path, value in zip(output_names, captured.output_paths, captured.graph.outputs, strict=True):
            if value.node.op == "SplitToSequence":
                self._sequences.add(path)
            if value in random:
                self._random[name] = all(map(is_input_size, value.shape))
            if value.numel == 0 or value.static:  # There is no other result that it could have had.
                self._blank.discard(name)

    def _gives_zeros(self) -> bool:
        """Whether the model uses `torch.onnx.ops.symbolic` outside an export too, and has nothing to compare with."""
        self._try_eager(self.call.tensors, seen := Namespaces())
        return "onnx_symbolic" in seen.names

    def _random_values(self, graph: Graph) -> set[Value]:
        def is_source(node: Node) -> bool:
            return node.op in RANDOM or (self._placeholders and node.op == "Foreign" and node.attrs["call"].placeholder)

        random: set[Value] = set()
        for node in graph.walk():
            if is_source(node) or (
                random and not random.isdisjoint([*node.needs(), *(x for g in node.subgraphs() for x in g.outputs)])
            ):
                random.update(node.outputs)
        return random

    def verify(self, extra_inputs: Iterable[Tensors]) -> Verification:
        try:
            found = super().verify(extra_inputs)
        except NoKernel as problem:
            found = Verification(doubts=[str(problem)])
        else:
            why = _ZEROS if self._placeholders else "is random"
            found.notes += [f"{name!r} {why}, so only its shape and dtype were compared." for name in self._random]
        if found.doubts:
            warnings.warn(" ".join(["The export was not verified.", *found.doubts]), stacklevel=2)
        return found

    def unsettled(self) -> Iterator[Condition]:
        """The conditions that matter: beyond them the model runs, and the graph gives another answer."""
        is_harmless = functools.cache(self._is_harmless)
        return (c for c in self.captured.conditions if not (c.on_input_sizes and is_harmless(c.holds, c.frozen)))

    def _is_harmless(self, holds: Dim, frozen: bool) -> bool:
        tried = accepted = False
        # An empty axis is a last resort: some of ONNX Runtime's kernels do not survive one.
        for empty in (False, True):
            for sizes in () if accepted else probes.other_sides(holds, self.axes, empty=empty):
                tried = True
                trials = (probes.inputs_at(self.call.tensors, self.axes, sizes, scale) for scale in (1, 37))
                if taken := [(x, want) for x in trials if (want := self._try_eager(x)) is not None]:
                    accepted = True
                    # A frozen number can matter at any size, so a few equal answers show nothing.
                    if frozen or not self._surely_match(taken):
                        return False
        return tried

    def _surely_match(self, trials: Sequence[tuple[Tensors, Tensors]]) -> bool:
        """Magnified inputs can leave nothing but rounding noise, so one clear answer is enough."""
        try:
            verdicts = [self._verdict(inputs, want) for inputs, want in trials]
        except NoKernel:
            return False
        return not any(verdict.fault for verdict in verdicts) and not all(verdict.doubt for verdict in verdicts)

    def _probe_branches(self) -> None:
        for condition in filter(is_input_size, self.captured.probed):
            if len({dims.value_at(condition, sizes) for sizes in self._probed}) == 1:
                next(filter(self._probe, probes.other_sides(condition, self.axes)), None)
        if not all(map(is_input_size, self.captured.probed)):
            self._probe_values()

    def _probe_values(self) -> None:
        """Where the model branches or loops on values, try other values, and say what was not reached."""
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
            if verdict := self._tried(inputs):
                self._record(label, inputs, verdict)
                if any(len(sides) == 1 for sides in seen):
                    for sides, side in zip(seen, run_tests(inputs), strict=True):
                        sides.add(bool(side))
        for file, line in dict.fromkeys(
            node.origin[:2] for node, sides in zip(tests, seen, strict=True) if len(sides) == 1
        ):
            self.found.notes.append(
                f"The branch at {file}:{line} went one way on every input. Try the other with verify_inputs."
            )

    def _stepper(self, graph: Graph, others: Iterable[Value]) -> Stepper:
        random = self._random_values(graph)
        calls = {call: x for call, x in module_calls(self.captured.module_outputs, graph).items() if x not in random}
        return Stepper(graph, calls, others, self.axes.example, self.runner_of)

    @functools.cached_property
    def _file_stepper(self) -> Stepper:
        return self._stepper(self.graph, rounded_values(self.graph))

    def _followed(self, inputs: Tensors, mode: Following) -> Results:
        outputs = self._try_eager(inputs, mode, leaving=mode.leaving)
        return {str(call): x for call, x in mode.noted.items()} | self._labelled(outputs or ())

    def _step_by_step(self, inputs: Tensors, found: str) -> Verdict | None:
        try:
            steps = self._file_stepper.run(inputs)
        except Exception:  # The runtime cannot return some inner value.
            return None
        outputs = self._labelled(steps.outputs)
        got = {str(call): x for call, x in steps.modules.items()} | outputs
        want = self._followed(inputs, mode := Following(steps, steps.modules))
        if len(paired := mode.paired()) < len(steps.modules):
            want = self._followed(inputs, Following(steps, paired))
        # After a step that is unsteady by itself, results other than its first may be off the graph's track.
        judged, unsteady = {}, False
        for label, result in want.items():
            judged[label] = result
            if unsteady := compare.is_gross(got[label], result):
                break
        reruns = (self._followed(inputs, Following(steps, paired, seed)) for seed in range(RERUNS))
        if not (fault := compare.first_difference(got, judged, reruns)):
            matches = Verdict(note=f"Each step matches, but through ties and rounding {found}.")
            return matches if outputs.keys() <= want.keys() and not unsteady else None
        label, how = fault
        origin = next((call.origin for call in paired if str(call) == label), Origin())
        # Under export a module may rightly give something else, such as a mask of another form.
        free = self._followed(inputs, Following(steps, ()))
        if free.keys() == outputs.keys() and not compare.first_difference(outputs, free):
            return Verdict(doubt=f"Ties and rounding hide whether it matters that {label} {how}.", origin=origin)
        cause = f"{found}. Rounding is not the cause. Step by step, the first to differ is {label}, which {how}"
        return Verdict(cause, origin=origin)

    def _located(self, cause: str, origin: Origin | None, inputs: Tensors) -> Blocker:
        """Name the first module that differs. The captured graph has more of their results than the optimised one."""
        remedy = (
            "If the model acts differently under is_in_onnx_export() or is_exporting(), make both ways agree. "
            "Otherwise this is a fault in torchferry: please report it."
        )
        if self._foreign:
            names = ", ".join(sorted(set(map(str, self._foreign))))
            remedy = f"Check that the custom nodes compute what PyTorch does: {names}."
        elif self.captured.customised:
            remedy = "Check that the translations in custom_translation_table compute what PyTorch does."
        if origin:
            return Blocker(cause, remedy, origin)
        try:
            steps = self._stepper(self.captured.graph, ()).run(inputs)
        except Exception:  # The runtime fails on this input, and its message names the node.
            return Blocker(cause, remedy)
        self._followed(inputs, mode := Following(steps, steps.modules))
        paired = mode.paired()
        for differs in (compare.is_gross, compare.difference):  # A slight difference before a gross one may be a tie.
            for call, result in mode.noted.items():
                if call in paired and differs(steps.modules[call], result):
                    return Blocker(f"{cause} The first to differ is {call}.", remedy, call.origin)
        return Blocker(cause, remedy)
