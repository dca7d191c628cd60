"""Check any file against the eager model: at the example, at other sizes and at other values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry import trees
from torchferry.errors import Blocker, ExportError
from torchferry.graph.dims import Symbol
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
        return "\n".join([head if self.inputs else "Not verified.", *self.notes])


class Mismatch(ExportError):
    """The file ran, or should have, and did not give the model's result."""


class Checker:
    """Knows nothing of how the file was made. `load()` gives the file as a function."""

    def __init__(
        self, model: Model, call: Call, axes: Axes, output_names: Sequence[str], load: Callable[[], Runner]
    ) -> None:
        self.model, self.call, self.axes, self.output_names = model, call, axes, output_names
        self.random_outputs: dict[str, bool] = {}  # And whether the shape of each is still certain.
        self.compared: Sequence[int] | None = None  # Which of the model's results the file has, if not all in order.
        self.found = Verification()
        self._load = load
        self._why_random = "is random"
        self._probed = [axes.example]
        self._may_not_end = True
        self._sequences: set[trees.Path] = set()  # Outputs that are lists of dynamic length.

    @functools.cached_property
    def _runner(self) -> Runner:
        return self._load()

    def verify(self, extra_inputs: Iterable[Tensors]) -> Verification:
        """Raise Mismatch at the first difference."""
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
        self._probe_branches()
        for symbol in self.axes.example:
            if symbol not in varied:
                self.found.notes.append(f"The model accepted no other size of {symbol.name!r} that was tried.")
        for name in self.random_outputs:
            self.found.notes.append(f"{name!r} {self._why_random}, so only its shape and dtype were compared.")
        return self.found

    def _probe_branches(self) -> None:
        """The file may have frozen a branch on values. Masks and indices stay, since few others are valid."""
        examples = self.call.tensors
        free = list(map(probes.is_continuous, examples))
        for label, others in probes.other_values(examples):
            inputs = [new if may_change else old for new, old, may_change in zip(others, examples, free, strict=True)]
            if not all(map(torch.equal, inputs, examples)) and (want := self._try_eager(inputs)) is not None:
                self._check(label, inputs, want)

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
        except Mismatch:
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
            raise Mismatch([self._located(f"Verification failed on {label}: {mismatch}.", inputs)])
        self.found.inputs.append(label)

    def _eager(self, inputs: Tensors, mode: Any = None, **hooks: Any) -> list[torch.Tensor]:
        with self.model.run(**hooks):
            with mode or contextlib.nullcontext():
                returned = self.call.apply(self.model.function, [x.clone() for x in inputs])
            found = [_comparable(x) for _, x in trees.results(returned, self._sequences)]
        return found if self.compared is None else [found[place] for place in self.compared]

    def _try_eager(self, inputs: Tensors, mode: Any = None) -> list[torch.Tensor] | None:
        try:
            with StepLimit() if self._may_not_end else contextlib.nullcontext():
                return self._eager(inputs, mode)
        except Exception:  # The model does not take this input, so the file need not either.
            return None

    def _mismatch(self, inputs: Tensors, want: Tensors) -> str | None:
        runner = self._runner
        try:
            got = [_comparable(x) if isinstance(x, list) else x for x in runner(inputs)]
        except Exception as error:
            return f"the runtime raised {str(error).strip()}"
        if len(got) != len(want):
            return f"the file has {len(got)} outputs, but the model gives {len(want)}"
        found = self._difference(got, want)
        if found and (found := self._unexcused(found, inputs, got, want)):
            return found
        compared = (
            pair for *pair, name in zip(got, want, self.output_names, strict=True) if name not in self.random_outputs
        )
        self.found.largest_error = max([self.found.largest_error, *(compare.largest_error(*pair) for pair in compared)])
        return None

    def _unexcused(self, found: str, inputs: Tensors, got: Tensors, want: Tensors) -> str | None:
        """Return None if the model itself moves that much when ties break and results round another way."""
        if self._difference(self._eager(inputs), want):
            return f"{found}. The model itself gives different results for the same input"
        tie_broken = self._try_eager(inputs, OtherRounding(None))
        if tie_broken is None:
            return found
        notes = [f"Within what ties and rounding can change, {found}."]
        if self._difference(got, tie_broken):
            modes = [OtherRounding(seed) for seed in range(_REROUNDINGS)]
            rerounded = [x for mode in modes if (x := self._try_eager(inputs, mode)) and len(x) == len(want)]
            if self._difference(got, tie_broken, rerounded, steps=modes[-1].ties.met):
                return found
            for place, name in enumerate(self.output_names):
                if name not in self.random_outputs and compare.is_unsteady(want[place], [x[place] for x in rerounded]):
                    notes.append(
                        f"Rounding ties alone move much of {name!r}, so only a gross fault in it would have shown."
                    )
        known = {note.partition(" differs")[0] for note in self.found.notes}
        self.found.notes += [note for note in notes if note.partition(" differs")[0] not in known]
        return None

    def _difference(
        self, got: Tensors, want: Tensors, rerounded: Sequence[Tensors] = (), *, steps: bool = False
    ) -> str | None:
        for place, name in enumerate(self.output_names):
            a, b, others = got[place], want[place], [other[place] for other in rerounded]
            if name in self.random_outputs:
                a, b, others = *(x.new_zeros(x.shape if self.random_outputs[name] else ()) for x in (a, b)), []
            if found := compare.difference(a, b, others) or (steps and compare.drift(a, b, others)):
                return f"output {name!r} {found}"
        return None

    def _located(self, cause: str, inputs: Tensors) -> Blocker:
        return Blocker(cause)


def _comparable(result: Any) -> torch.Tensor:
    """A result as a real tensor of our own. A list becomes its length, then each item's shape and elements."""
    if isinstance(result, list):
        pieces = (piece for x in map(_comparable, result) for piece in (torch.tensor(x.shape), x.flatten()))
        return torch.cat([piece.float() for piece in (torch.tensor([len(result)]), *pieces)])
    return as_real(result if isinstance(result, torch.Tensor) else torch.tensor(result)).to("cpu", copy=True)
