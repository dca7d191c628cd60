"""Views and writes. A write through a view updates its base; other views are replayed when read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Node, Value, dims
from torchferry.graph.indices import spliced
from torchferry.graph.ir import serials
from torchferry.graph.shapes.layout import slice_bounds
from torchferry.ops.values import Complex, Held, from_parts, parts


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor's current value. A view's is `replay(parent's value)`."""

    held: Held
    real: torch.Tensor
    parent: Slot | None = None
    replay: Callable[[Held], Held] | None = None
    external: bool = False  # True for the user's own tensors.
    twins: Sequence[tuple[Slot, Any]] = ()  # Tensors that this one may be, and the branch that decides that.
    born: int = field(default_factory=serials.__next__)
    _root: Slot | None = field(init=False)  # None for the root itself: a cycle would keep its memory.
    _root_held: Held = field(init=False)  # The root's value when `held` was made.

    def __post_init__(self) -> None:
        self._root = self.parent and self.parent.root
        self._root_held = self.root.held

    @property
    def root(self) -> Slot:
        return self._root or self

    def read(self) -> Held:
        stale, slot, current = [], self, self.root.held
        while slot.parent and (slot._root_held is not current or not parts(slot.held)[0].node.scope.open):
            stale.append(slot)
            slot = slot.parent
        for view in reversed(stale):
            assert view.parent and view.replay
            view.held, view._root_held = view.replay(view.parent.held), current
        return self.held

    def write(self, g: Builder, new: Held) -> None:
        slot = self
        while slot.parent and slot.replay:
            new = _updated(g, slot.parent.read(), slot.replay, new)
            slot = slot.parent
        slot.held = new


@dataclass(eq=False)
class Journal:
    """What tensors held before a branch or a loop wrote to them: the value, the real tensor and its copy."""

    before: dict[Slot, tuple[Held, torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    reshaped: bool = False
    born: int = field(default_factory=serials.__next__)

    def covers(self, slot: Slot) -> bool:
        return slot.external or slot.born < self.born


def replay_by_slice(view: Held, base: Held) -> Callable[[Held], Held] | None:
    """For one part of a split, a replay that does not make all the others."""
    if not isinstance(view, Value):
        return None
    part = view.node.needs()[0] if view.node.op == "Squeeze" else view
    split = part.node
    if split.op != "Split" or split.inputs != (base,):
        return None
    axis, sizes = split.attrs["axis"], split.attrs["split"]

    def replay(new: Any) -> Value:
        start = sum(sizes[: split.outputs.index(part)])
        piece = new.slice(axis, start, start + part.shape[axis])
        return piece if part is view else piece.squeeze(*view.node.attrs["axes"])

    return replay if set(map(type, sizes)) == {int} else None


def _updated(g: Builder, base: Held, replay: Callable[[Held], Held], new: Held) -> Held:
    """`base`, with the elements that `replay` selects replaced by `new`.

    Replaying the view on stand-ins shows which nodes it consists of, and each is then undone.
    """
    stand_ins = [g.input(part.dtype, part.shape) for part in parts(base)]
    updated = list(parts(base))
    for viewed, replacement in zip(parts(replay(from_parts(*stand_ins))), parts(new), strict=True):
        steps = []
        while viewed not in stand_ins and _is_undoable(viewed.node):
            steps.append(viewed)
            viewed = viewed.node.needs()[0]
        if viewed not in stand_ins:
            return _scattered(g, base, replay, new)
        place = stand_ins.index(viewed)
        updated[place] = _undone(g, updated[place], steps, replacement)
    return from_parts(*updated)


def _is_undoable(node: Node) -> bool:
    if node.op == "Slice":
        return bool(node.attrs["steps"] == (1,))
    if node.op == "Gather":
        return node.needs()[1].rank == 0
    return node.op in ("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Split", "Neg")


def _undone(g: Builder, old: Value, steps: list[Value], new: Value) -> Value:
    if not steps:
        return new
    node, attrs = steps[-1].node, steps[-1].node.attrs
    place = node.outputs.index(steps[-1])
    inner = g.emit(node.op, old, *node.inputs[1:], **attrs, outputs=len(node.outputs))[place]
    new = _undone(g, inner, steps[:-1], new)
    match node.op:
        case "Neg":
            return -new
        case "Transpose":
            return new.permute(*map(attrs["perm"].index, range(new.rank)))
        case "Slice":
            (axis,) = attrs["axes"]
            start, _ = slice_bounds(old.shape[axis], attrs["starts"][0], attrs["ends"][0], 1)
        case "Split":
            axis, start = attrs["axis"], sum(attrs["split"][:place])
        case "Gather":
            axis, index = attrs["axis"], g.as_size(node.needs()[1])
            start, new = dims.select(dims.lt(index, 0), index + old.shape[axis], index), new.unsqueeze(axis)
        case _:
            return new.reshape(*old.shape)
    return spliced(old, axis, start, new)


def _scattered(g: Builder, base: Held, replay: Callable[[Held], Held], new: Held) -> Held:
    """Any view of the elements' own positions tells where each new element goes."""
    if isinstance(base, Complex) != isinstance(new, Complex) or base.dtype is not new.dtype:
        raise Unsupported("This writes through a view of another dtype.", "Build the result without writing in place.")
    count = dims.prod(base.shape)
    positions = g.arange(count).reshape(*base.shape)
    targets = parts(replay(from_parts(*[positions] * len(parts(base)))))[0].to(DType.int64)
    flat = [
        g.ScatterElements(old.reshape(count), targets.reshape(targets.numel), part.reshape(targets.numel), axis=0)
        for old, part in zip(parts(base), parts(new), strict=True)
    ]
    return from_parts(*(part.reshape(*base.shape) for part in flat))
