"""Check any file against the eager model: at the example, at other sizes and at other values."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry import trees
from torchferry.errors import Blocker, ExportError, Origin, printable
from torchferry.graph.dims import Symbol
from torchferry.graph.witnesses import Sizes
from torchferry.inputs import Axes, Call
from torchferry.model import Model
from torchferry.verify import compare, probes
from torchferry.verify.compare import Results
from torchferry.verify.modes import OtherRounding, StepLimit
from torchferry.verify.runtime import Runner, Tensors, as_real

RERUNS = 4  # The most runs of the model with other rounding, for one input.


@dataclass
class Verification:
    """What verification found. An export that differs from the model raises an error instead."""

    inputs: list[str] = field(default_factory=list)  # A description of each input that was compared.
    largest_error: float = 0.0
    notes: list[str] = field(default_factory=list)  # What was checked only in part.
    doubts: list[str] = field(default_factory=list)  # Why a fault would not have shown.

    @property
    def verified(self) -> bool:
        return not self.doubts

    def __str__(self) -> str:
        head = (
            f"Verified on {len(self.inputs)} inputs ({'; '.join(self.inputs)}). Largest error {self.largest_error:.3g}."
        )
        return printable("\n".join([head if self.verified else "Not verified.", *self.doubts, *self.notes]))


class Mismatch(ExportError):
    """The file ran, or should have, and did not give the model's result."""


@dataclass
class Verdict:
    """On one input."""

    fault: str = ""
    doubt: str = ""
    note: str = ""
    error: float = 0.0
    origin: Origin | None = None  # Of a step that differs by itself, whatever the input's conditioning.


class Checker:
    """Knows nothing of how the file was made. `load()` gives the file as a function."""

    def __init__(
        self, model: Model, call: Call, axes: Axes, output_names: Sequence[str], load: Callable[[], Runner]
    ) -> None:
        self.model, self.call, self.axes, self.output_names = model, call, axes, output_names
        self.compared: Sequence[int] | None = None  # Which of the model's results the file has, if not all in order.
        self.found = Verification()
        self._load = load
        self._probed = [axes.example]
        self._may_not_end = True
        self._stepped = False  # Whether some input was compared step by step.
        self._sequences: set[trees.Path] = set()  # Outputs that are lists of dynamic length.
        self._random: dict[str, bool] = {}  # Outputs that are random, and whether the shape of each is still certain.
        # The outputs that have been empty or all NaN on every input so far.
        self._blank = set(output_names) if all(x.numel() for x in call.tensors) else set()

    @functools.cached_property
    def _runner(self) -> Runner:
        return self._load()

    def verify(self, extra_inputs: Iterable[Tensors]) -> Verification:
        """Raise Mismatch at the first difference."""
        for number, inputs in enumerate([self.call.tensors, *extra_inputs]):
            label = f"verify_inputs[{number - 1}]" if number else "the example"
            try:
                want = self._eager(inputs)
            except Exception as error:
                raise ExportError(
                    f"Outside export, the model raises {type(error).__name__} on {label}: {error}"
                ) from error
            self._record(label, inputs, self._verdict(inputs, want))
        dense = [x.contiguous() for x in self.call.tensors]
        if any(map(operator.is_not, dense, self.call.tensors)) and (verdict := self._tried(dense)):
            self._record("the example made contiguous", dense, verdict)
        self._probe_sizes()
        self._probe_branches()
        if blank := [name for name in self.output_names if name in self._blank]:
            self.found.doubts.append(
                f"On every input there is nothing to compare in {', '.join(map(repr, blank))}: it is empty or all NaN. "
                "Pass an example, or verify_inputs, on which the model gives a result."
            )
        return self.found

    def _probe_sizes(self) -> None:
        """Make all axes larger, then smaller. Those that the model then refused are tried in ever smaller groups."""
        example, varied = self.axes.example, set[Symbol]()

        def vary(symbols: Sequence[Symbol], *ways: bool) -> None:
            trials = (sizes for larger in ways for sizes in probes.sizes_to_try(self.axes, symbols, larger=larger))
            sizes = next(filter(self._probe, trials), example)
            varied.update(symbol for symbol in symbols if sizes[symbol] != example[symbol])

        vary(list(example), True)
        vary(list(example), False)
        groups = [list(example)]
        while groups:
            left = [symbol for symbol in groups.pop() if symbol not in varied]
            for half in (left[: len(left) // 2], left[len(left) // 2 :]) if len(example) > 1 else ():
                vary(half, True, False)
                groups += [half] * (len(half) > 1)
        if not varied and any(map(probes.is_continuous, self.call.tensors)):
            self._probe(example)
        self.found.notes += [
            f"The model accepted no other size of {symbol.name!r} that was tried."
            for symbol in example
            if symbol not in varied
        ]

    def _probe_branches(self) -> None:
        """The file may have frozen a branch on values. Masks and indices stay, since few others are valid."""
        examples = self.call.tensors
        free = list(map(probes.is_continuous, examples))
        for label, others in probes.other_values(examples):
            inputs = [new if may_change else old for new, old, may_change in zip(others, examples, free, strict=True)]
            if not all(map(torch.equal, inputs, examples)) and (verdict := self._tried(inputs)):
                self._record(label, inputs, verdict)

    def _probe(self, sizes: Sizes) -> bool:
        """Check these sizes, if the model accepts them."""
        inputs = probes.inputs_at(self.call.tensors, self.axes, sizes, 0.83)
        if not (verdict := self._tried(inputs)):
            return False
        self._probed.append(sizes)
        label = ", ".join(f"{symbol.name}={size}" for symbol, size in sizes.items()) or "other values"
        # Stretching repeats rows, which makes a matrix singular and any two results rounding noise.
        unsure = (verdict.fault or verdict.doubt) and verdict.origin is None
        distinct = unsure and probes.without_repeats(inputs, self.call.tensors)
        if distinct and (second := self._tried(distinct)) and not (second.fault or second.doubt):
            verdict = second
            verdict.note = "The file matched only once the input's repeated rows were made distinct."
        self._record(label, inputs, verdict)
        return True

    def _record(self, label: str, inputs: Tensors, verdict: Verdict) -> None:
        if verdict.fault:
            raise Mismatch([self._located(f"Verification failed on {label}: {verdict.fault}.", verdict.origin, inputs)])
        found = self.found
        found.inputs.append(label)
        found.largest_error = max(found.largest_error, verdict.error)
        for said, remark in ((found.doubts, verdict.doubt), (found.notes, verdict.note)):
            # The same on another input would say nothing new.
            if remark and not any(remark.partition(" differs")[0] in earlier for earlier in said):
                said.append(f"{remark} ({label})")

    def _eager(self, inputs: Tensors, mode: Any = None, **hooks: Any) -> list[Any]:
        with self.model.run(**hooks):
            with mode or contextlib.nullcontext():
                returned = self.call.apply(self.model.function, [x.clone() for x in inputs])
            found = [_own_copy(x) for _, x in trees.results(returned, self._sequences)]
        return found if self.compared is None else [found[place] for place in self.compared]

    def _try_eager(self, inputs: Tensors, mode: Any = None, **hooks: Any) -> list[Any] | None:
        try:
            with StepLimit() if self._may_not_end else contextlib.nullcontext():
                return self._eager(inputs, mode, **hooks)
        except Exception:  # The model does not take this input, so the file need not either.
            return None

    def _tried(self, inputs: Tensors) -> Verdict | None:
        want = self._try_eager(inputs)
        return None if want is None else self._verdict(inputs, want)

    def _verdict(self, inputs: Tensors, results: Sequence[Any]) -> Verdict:
        runner = self._runner
        try:
            outputs = runner(inputs)
        except Exception as error:
            return Verdict(f"the runtime raised {str(error).strip()}")
        if len(outputs) != len(results):
            return Verdict(f"the file has {len(outputs)} outputs, but the model gives {len(results)}")
        got, want = self._labelled(outputs), self._labelled(results)
        if got.keys() != want.keys():
            return Verdict("the file gives a list where the model gives a tensor, or the other way round")
        self._blank -= {name for name in self._blank if _holds_a_number(want[f"output {name!r}"])}
        found = compare.first_difference(got, want)
        verdict = self._excused(" ".join(found), inputs, got, want) if found else Verdict()
        verdict.error = max(compare.largest_error(got[label], want[label]) for label in want)
        return verdict

    def _excused(self, found: str, inputs: Tensors, got: Results, want: Results) -> Verdict:
        """A difference is no fault only if the model itself moves that much when results round another way."""
        if compare.first_difference(self._labelled(self._eager(inputs)), want):
            return Verdict(f"{found}. The model itself gives different results for the same input")
        reruns = self._reruns(inputs, [None, *range(RERUNS)])
        tie_broken = next(reruns)
        if tie_broken.keys() != want.keys() or compare.first_difference(got, tie_broken, reruns):
            return Verdict(found)
        if not compare.first_difference(got, tie_broken):
            verdict = Verdict(note=f"The model leaves open the order of equal elements, and only by that {found}.")
            if self._stepped:  # The result is right. Once is enough to see that the ties hide no fault.
                return verdict
        elif gross := [label for label in want if compare.is_gross(got[label], tie_broken[label])]:
            verdict = Verdict(doubt=f"Rounding alone changes {gross[0]} so much that a fault would not show: {found}.")
        else:
            verdict = Verdict(note=f"Within what ties and rounding can change, {found}.")
        self._stepped = True
        return self._step_by_step(inputs, found) or verdict

    def _reruns(self, inputs: Tensors, seeds: Iterable[int | None]) -> Iterator[Results]:
        return (self._labelled(self._try_eager(inputs, OtherRounding(seed)) or ()) for seed in seeds)

    def _labelled(self, outputs: Sequence[Any]) -> dict[str, torch.Tensor]:
        """A list becomes its elements and its shapes. A random output is only its dtype, and its shape if certain."""
        found = {}
        for name, x in zip(self.output_names, outputs, strict=False):
            if isinstance(x, list):
                shapes = [len(x), *itertools.chain.from_iterable(item.shape for item in x)]
                if self._random.get(name, True):
                    found[f"the length and shapes of output {name!r}"] = torch.tensor(shapes, device="cpu")
                x = torch.cat([item.flatten() for item in x]) if x else torch.empty(0, device="cpu")
            if name in self._random:
                x = x.new_zeros(x.shape if self._random[name] else ())
            found[f"output {name!r}"] = x
        return found

    def _step_by_step(self, inputs: Tensors, found: str) -> Verdict | None:
        """A sharper verdict on a difference that rounding may explain. That needs the file's inner values."""
        return None

    def _located(self, cause: str, origin: Origin | None, inputs: Tensors) -> Blocker:
        return Blocker(cause)


def _own_copy(result: Any) -> Any:
    """A result may be the model's own memory, which the end of the run restores."""
    if isinstance(result, list):
        return list(map(_own_copy, result))
    return as_real(result if isinstance(result, torch.Tensor) else torch.tensor(result)).to("cpu", copy=True)


def _holds_a_number(x: torch.Tensor) -> bool:
    return x.numel() > 0 and not (x[(0,) * x.ndim].isnan() and x.isnan().all())
