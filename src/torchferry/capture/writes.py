"""In-place and `out=` operators, and what must be kept to undo them."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private
from torchferry.capture.aliasing import Journal, Slot
from torchferry.capture.operators import Arguments, Operator, flatten, shaped_like
from torchferry.capture.tensor import Traced, stretched
from torchferry.errors import Unsupported
from torchferry.ops.values import parts

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder


class Entangled(Unsupported):
    def __init__(self, site: Any) -> None:
        cause = "The input decides whether two variables are one tensor, and one of them is written in place."
        super().__init__(cause, "Clone it first.")
        self.site = site


def _twins_of(root: Slot) -> dict[Slot, Any]:
    """What a tensor may be: its sources, theirs, and all that may come from any of these. With a deciding branch."""
    found: dict[Slot, Any] = {root: None}
    for to_sources in (True, False):
        pending = list(found)
        while pending:
            slot = pending.pop()
            for twin, site in slot.twins:
                if (twin.born < slot.born) is to_sources and twin not in found:
                    found[twin] = site or found[slot]
                    pending.append(twin)
    del found[root]
    return found


class Writes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.g = recorder, recorder.g
        self.journals: list[Journal] = []  # One for each branch or loop that is being recorded.
        # By memory: how many of the user's tensors have been met in it, and whether it has been written.
        self._tenants: Counter[int] = Counter()
        self._written: set[int] = set()

    def record(self, operator: Operator, arguments: Arguments) -> Any:
        """Run an in-place or `out=` operator as its pure twin, and then assign the result."""
        targets = [x for key in operator.written for x in flatten(arguments[key])]
        returned = None if not operator.returns else targets[0] if len(operator.returns) == 1 else tuple(targets)
        if operator.pure is None:
            return self._record_opaque(operator, arguments, targets, returned)
        kept = {key: x for key, x in arguments.items() if isinstance(key, int) or key not in operator.written}
        if "dtype" in operator.pure.keyword_defaults and operator.written != [0]:
            kept.setdefault("dtype", targets[0].dtype)
        for target, result in zip(targets, flatten(self.recorder.record(operator.pure, kept)), strict=True):
            if not operator.reshapes_in_place and self.recorder.real(target).shape == self.recorder.real(result).shape:
                self.assign(target, result)
            elif isinstance(target, Traced):
                target.become(result)
            else:
                self.g.depend(
                    None,
                    "This changes the shape of one of the model's tensors in place.",
                    "Use the operator that returns a new tensor.",
                )
        return returned

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        slot, new = self.recorder.slot_of(target), self.recorder.slot_of(source)
        if new is slot:
            return
        if new.real.dtype is not slot.real.dtype:
            with self.recorder:
                new = self.recorder.slot_of(source.to(target.dtype))
        self.before(slot)
        held = new.read()
        self.recorder.real_of(slot).copy_(self.recorder.real_of(new))
        try:
            slot.write(self.g, held)
        except Unsupported as problem:
            slot.root.held = self.recorder.missing(problem, [held], slot.root.real)

    def overwrite(self, root: Slot, new: Slot) -> None:
        self._remember(root)
        root.held = new.held
        with torch_private.without_modes():
            real = self.recorder.real_of(root)  # The new contents may come from a path of other sizes.
            real.copy_(stretched(self.recorder.real_of(new), real.shape))

    def before(self, slot: Slot) -> None:
        root = slot.root
        self._remember(root)
        for twin, site in _twins_of(root).items() if root.twins else ():
            node = parts(twin.held)[0].node
            if not node.scope.open or isinstance(node.attrs.get("problem"), Entangled):
                continue
            self._remember(twin)
            twin.held = self.recorder.missing(Entangled(site), [], twin.real, twin.held.shape)
        if root.external:
            self._written.add(memory := torch_private.memory_of(root.real))
            self._check_sharing(memory)

    def meet(self, tensor: torch.Tensor) -> None:
        """Call when one of the user's tensors is first used."""
        self._tenants[memory := torch_private.memory_of(tensor)] += 1
        self._check_sharing(memory)

    def _check_sharing(self, memory: int) -> None:
        if memory in self._written and self._tenants[memory] > 1:
            cause = "Two of the model's tensors share memory, and one of them is written in place."
            self.g.depend(None, cause, "Keep one tensor, and take views of it in forward.")

    def _remember(self, root: Slot) -> None:
        """Keep what is needed to undo a write."""
        with torch_private.without_modes():
            if root.external:
                self.recorder.model.protect(root.real)
            for journal in self.journals:
                if journal.covers(root) and root not in journal.before:
                    journal.before[root] = (root.held, root.real, root.real.clone())

    def _record_opaque(self, operator: Operator, arguments: Arguments, targets: list[Any], returned: Any) -> Any:
        try:
            return shaped_like(returned, iter(self.recorder.decompose(operator, arguments)[0]))
        except Unsupported as problem:
            for slot in map(self.recorder.slot_of, targets):
                self.before(slot)
                slot.root.held = self.recorder.missing(problem, [slot.root.held], slot.root.real)
            operator.call({key: self.recorder.real(x) for key, x in arguments.items()})
            return returned
