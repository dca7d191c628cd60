"""Tensors as recipes. Fusion is what happens when one is read by another before it is stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torchferry.graph import Dim, DType, Shape, dims
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.expressions import Expression
from torchferry.targets.tvm.kernel import Index, Kernel, Storage, ravel, unravel

Order: TypeAlias = tuple[int, ...]
Sink: TypeAlias = Callable[[Index, Expression], None]


@dataclass(eq=False)
class Tensor:
    """It is in memory, or has a formula for any element, or has loops of its own that give every element."""

    dtype: DType
    shape: Shape
    order: Order  # The axes as they lie in memory, or would best lie: the outermost first.
    memory: tuple[Storage, Callable[[Index], Dim]] | None = None
    formula: Callable[[Kernel, Index], Expression] | None = None
    loops: Callable[[Kernel, Sink], None] | None = None
    # A tensor with loops that the formula reads, only ever at its own index. The formula can run inside those loops.
    anchor: Tensor | None = None
    costly: bool = False  # Whether an element takes more than a load.
    depth: int = 0  # The longest chain of operators and views behind an element.
    size: Dim | None = None  # What every element equals, if that is a Dim.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def pending(self) -> Tensor | None:
        """The tensor whose loops must run for this one to be read."""
        found = self if self.loops else self.anchor
        return found if found and not found.memory and not self.memory else None

    def at(self, k: Kernel, index: Index) -> Expression:
        def compute() -> Expression:
            if self.memory:
                return k.load(self.memory[0], self.memory[1](index))
            assert self.formula
            return self.formula(k, index)

        return k.once((self, index), compute)

    def each(self, k: Kernel, sink: Sink) -> None:
        """Hand every element to `sink`, some maybe twice."""
        anchor = self.pending
        if anchor and anchor.loops:

            def finish(index: Index, value: Expression) -> None:
                k.once((anchor, index), lambda: value)
                sink(index, self.at(k, index))

            anchor.loops(k, finish)
        else:
            for index, _ in k.points(self.shape, self.order, self.dtype):
                sink(index, self.at(k, index))

    def write(self, k: Kernel, storage: Storage, address: Callable[[Index], Dim]) -> None:
        self.each(k, lambda index, value: k.store(storage, address(index), value))

    def viewed(self, shape: Sequence[Dim], order: Sequence[int], source: Callable[[Index], Sequence[Dim]]) -> Tensor:
        """The same elements at other indices. Nothing may be pending."""
        view = Tensor(self.dtype, tuple(shape), tuple(order), costly=self.costly, depth=self.depth + 1, size=self.size)
        if self.memory:
            storage, address = self.memory
            view.memory = storage, lambda index: address(tuple(source(index)))
        else:
            view.formula = lambda k, index: self.at(k, tuple(source(index)))
        return view

    def reshaped(self, shape: Shape) -> Tensor:
        groups = _groups(self.shape, shape)

        def source(index: Index) -> list[Dim]:
            flats = [ravel(index[new], shape[new]) for _, new in groups]
            return [i for flat, (old, _) in zip(flats, groups, strict=True) for i in unravel(flat, self.shape[old])]

        def depth(group: tuple[slice, slice]) -> int:
            axes = [axis for axis in range(self.rank)[group[0]] if self.shape[axis] != 1]
            return self.order.index(axes[-1]) if axes else -1

        order = [axis for _, new in sorted(groups, key=depth) for axis in range(len(shape))[new]]
        return self.viewed(shape, order, source)

    def is_laid_out(self, order: Order) -> bool:
        """Whether its elements are at the start of its storage, in this order and without gaps."""
        index = probe(self.shape)
        return self.memory is not None and self.memory[1](index) == layout(self.shape, order)(index)

    def is_strided(self, axes: Sequence[int]) -> bool:
        """Whether it is in memory, with even steps along these axes."""
        index = probe(self.shape)
        address = self.memory and self.memory[1](index)
        moving = dims.symbols_of(*(index[axis] for axis in axes))
        atoms = address.atoms() if isinstance(address, dims.Expr) else ()
        return address is not None and all(atom in moving or moving.isdisjoint(atom.symbols) for atom in atoms)


def probe(shape: Shape) -> Index:
    return tuple(0 if size == 1 else dims.Symbol().expr for size in shape)


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def layout(shape: Shape, order: Order) -> Callable[[Index], Dim]:
    return lambda index: ravel([index[axis] for axis in order], [shape[axis] for axis in order])


def stored(storage: Storage, shape: Shape, order: Order | None = None) -> Tensor:
    order = order or plain(len(shape))
    return Tensor(storage.dtype, shape, order, memory=(storage, layout(shape, order)))


def of_size(size: Dim, shape: Shape = ()) -> Tensor:
    return Tensor(DType.int64, shape, plain(len(shape)), formula=lambda k, _: k.size(size), size=size)


def uniform(value: object, dtype: DType, shape: Shape = ()) -> Tensor:
    size = int(value) if dtype is DType.int64 else None  # type: ignore[call-overload]
    return Tensor(dtype, shape, plain(len(shape)), formula=lambda k, _: ex.literal(value, dtype), size=size)


def broadcast_index(index: Sequence[Dim], shape: Sequence[Dim], own: Sequence[Dim]) -> Index:
    """The index into a tensor of shape `own`, for one into the `shape` that it broadcasts to."""
    extra = len(shape) - len(own)
    axes = zip(index[extra:], shape[extra:], own, strict=True)
    return tuple(place if size == whole else place * dims.ne(size, 1) for place, whole, size in axes)


def _groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Runs of axes that hold the same elements before and after a reshape."""
    tail: list[tuple[slice, slice]] = []
    while old and new and old[-1] == new[-1]:
        tail.insert(0, (slice(len(old) - 1, len(old)), slice(len(new) - 1, len(new))))
        old, new = old[:-1], new[:-1]
    ends = {dims.prod(new[:end]): end for end in range(1, len(new))}
    groups, i, j = [], 0, 0
    for cut in range(1, len(old)):
        if (end := ends.get(dims.prod(old[:cut]), 0)) > j:
            groups.append((slice(i, cut), slice(j, end)))
            i, j = cut, end
    return [*groups, (slice(i, len(old)), slice(j, len(new))), *tail]
