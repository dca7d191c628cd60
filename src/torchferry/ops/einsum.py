"""Einstein sums and their relatives, as transposes, reshapes and matrix products.

ONNX's own Einsum needs opset 12, hides its products from optimisers, and few accelerators have it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.ops.registry import Ints, Promoted, translates
from torchferry.ops.strided import diagonal

Label: TypeAlias = str | int


class Term(NamedTuple):
    """A tensor with a label on each axis."""

    value: Value
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, Dim]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def arranged(self, order: Sequence[Label]) -> Value:
        """With its axes in this order, and one of size 1 for each label that it lacks."""
        present = self.value.permute(*(self.labels.index(label) for label in order if label in self.labels))
        return present.unsqueeze(*(axis for axis, label in enumerate(order) if label not in self.labels))

    def summed(self, kept: Collection[Label]) -> Term:
        """Summed over the labels that are not kept."""
        x, axes = self.value, [axis for axis, label in enumerate(self.labels) if label not in kept]
        x = x.squeeze(*axes) if all(x.shape[axis] == 1 for axis in axes) else x.g.ReduceSum(x, axes=axes, keepdims=0)
        return Term(x, [label for label in self.labels if label in kept])


def _diagonals(x: Value, labels: list[Label]) -> Term:
    """A term in which no label repeats."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            rest = [other for axis, other in enumerate(labels) if axis not in (first, second)]
            return _diagonals(diagonal(x.g, x, 0, first, second), [*rest, label])
    return Term(x, labels)


def _product(a: Term, b: Term, needed: Sequence[Label]) -> Term:
    """Multiply two terms and sum over what is not needed. The result follows that order where it can."""
    sizes = a.sizes | {label: dims.broadcast(size, a.sizes.get(label, 1)) for label, size in b.sizes.items()}
    a, b = (x.summed([label for label in x.labels if x.sizes[label] != 1 or sizes[label] == 1]) for x in (a, b))
    a, b = a.summed([*needed, *b.labels]), b.summed([*needed, *a.labels])
    kept = [label for label in needed if label in sizes]
    inner = [label for label in a.labels if label not in needed]
    if not inner:
        return Term(a.arranged(kept) * b.arranged(kept), kept)
    batch = [label for label in kept if label in a.labels and label in b.labels]
    free = [label for label in kept if label not in batch]
    # Runtimes pack a weight once if it is on the right. Otherwise, spare the result a transpose.
    if a.value.static if a.value.static != b.value.static else free and free[0] in b.labels:
        a, b = b, a
    rows, columns = ([label for label in free if label in x.labels] for x in (a, b))

    def matrices(x: Term, *groups: list[Label]) -> Value:
        """Each group of labels becomes one axis. MatMul broadcasts the batch, but not the inner axis."""
        own = x.sizes | {label: sizes[label] for label in inner}
        order = [*batch, *(label for group in groups for label in group)]
        whole = x.arranged(order).expand(*(own[label] for label in order))
        return whole.reshape(*whole.shape[: len(batch)], *(dims.prod(map(own.__getitem__, group)) for group in groups))

    left = matrices(a, rows, inner) if batch else matrices(a, *([label] for label in rows), inner)
    right = matrices(b, inner, columns) if batch or columns else matrices(b, inner)
    labels = [*batch, *rows, *columns]
    return Term((left @ right).reshape(*(sizes[label] for label in labels)), labels)


def contract(
    operands: Iterable[tuple[Value, Iterable[Label]]], output: Sequence[Label], path: Ints | None = None
) -> Value:
    """The Einstein sum of labelled tensors. `path` lists pairs of places, whose product goes to the end."""
    terms = [_diagonals(x, list(labels)) for x, labels in operands]
    steps = iter(path or ())
    while len(terms) > 1:
        first, second = sorted([next(steps, 0), next(steps, 1)])
        b, a = terms.pop(second), terms.pop(first)
        needed = dict.fromkeys([*output, *(label for term in terms for label in term.labels)])
        terms.insert(len(terms) if path else 0, _product(a, b, list(needed)))
    return terms[0].summed(output).arranged(output)


@translates("einsum")
def einsum(g: Builder, equation: str, tensors: Sequence[Value], *, path: Ints | None = None, result: DType) -> Value:
    def labels(subscripts: str, rank: int) -> list[Label]:
        """The axes under an ellipsis are numbered from the right, as broadcasting aligns them."""
        before, _, after = subscripts.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = [(x.to(result), labels(text, x.rank)) for text, x in zip(left.split(","), tensors, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    hidden = {label for _, names in operands for label in names if isinstance(label, int)}
    rank = len(right) - 3 + len(hidden) if "..." in right else len(right)
    return contract(operands, labels(right, rank), path)


@translates("tensordot")
def tensordot(g: Builder, a: Promoted, b: Promoted, axes_a: Ints, axes_b: Ints) -> Value:
    paired = {j % b.rank: i % a.rank for i, j in zip(axes_a, axes_b, strict=True)}
    left, right = range(a.rank), [paired.get(axis, a.rank + axis) for axis in range(b.rank)]
    return contract([(a, left), (b, right)], [label for label in (*left, *right) if label not in paired.values()])


@translates("inner")
def inner(g: Builder, a: Promoted, b: Promoted) -> Value:
    return tensordot(g, a, b, [-1], [-1]) if a.rank and b.rank else a * b


@translates("bilinear")
def bilinear(g: Builder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    batch = range(x.rank - 1)
    product = contract([(x, [*batch, "i"]), (weight, "oij"), (y, [*batch, "j"])], [*batch, "o"])
    return product + bias if bias else product


@translates("_trilinear")
def trilinear(
    g: Builder, a: Value, b: Value, c: Value, new_a: Ints, new_b: Ints, new_c: Ints, summed: Ints, *_: int
) -> Value:
    rank = a.rank + len(new_a)

    def without(axes: Ints) -> list[Label]:
        return [axis for axis in range(rank) if axis not in axes and axis - rank not in axes]

    return contract(zip((a, b, c), map(without, (new_a, new_b, new_c)), strict=True), without(summed))
