"""Lists whose length is known only at run time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchferry.capture.numbers import SYMBOLIC, is_symbolic, size_of, tensor_from
from torchferry.errors import Unsupported
from torchferry.trees import WholeList


class Steps:
    """What a loop can run over: a count, and a function from an index to an item."""

    def __init__(self, count: Any, item: Callable[[Any], Any], *, numbers: bool = False) -> None:
        self.count, self.item = count, item
        self.numbers = numbers  # True for a range, whose `item` also takes a tensor of indices.

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.count > 0)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.item(index + self.count if index < 0 else index)


class DynamicList(WholeList):
    """A list of tensors, or of numbers, held in one tensor, so that Loop and If can carry it.

    Items of one shape are stacked along a new first axis. Items that differ along `axis` are
    joined along it, and `bounds` holds where each starts and the last ends.
    C code that reads a list's storage finds this object there, and so calls `__torch_function__`.
    """

    def __init__(self, data: torch.Tensor, axis: int | None = None, bounds: Any = None, numbers: bool = False) -> None:
        super().__init__([_Whole(self)])
        self.data, self.axis, self.bounds, self.numbers = data, axis, bounds, numbers

    @staticmethod
    def of(items: Sequence[Any], like: DynamicList | None = None) -> DynamicList:
        """`like` gives the layout, which an empty list cannot."""
        if isinstance(items, DynamicList):
            items = items.laid_out(like) if isinstance(items, Sparse) and like is not None else items
            return items.ragged(like.axis) if like is not None else items
        if like is None:
            first = _as_tensor(items[0])
            result, items = DynamicList(first[None], numbers=not isinstance(items[0], torch.Tensor)), items[1:]
        else:
            result = DynamicList(like.data.new_zeros(0, *like.item_shape()), numbers=like.numbers).ragged(like.axis)
        result.extend(items)
        return result

    def item_shape(self) -> Sequence[Any]:
        return self.data.shape[1:] if self.axis is None else self.data.shape

    @property
    def size(self) -> Any:
        return self.data.shape[0] if self.axis is None else self.bounds.shape[0] - 1

    def steps(self) -> Steps:
        return Steps(self.size, self.__copy__().__getitem__)

    def ragged(self, axis: int | None) -> DynamicList:
        if axis is None or axis == self.axis:
            return self
        if self.axis is not None:
            raise _uneven()
        bounds = torch.arange(self.size + 1) * self.data.shape[axis + 1]
        return DynamicList(self.data.movedim(0, axis).flatten(axis, axis + 1), axis, bounds)

    def extend(self, items: Iterable[Any]) -> None:
        for more in [items] if type(items) is DynamicList else (DynamicList.of([item]) for item in items):
            shapes = self.item_shape(), more.item_shape()
            if len(shapes[0]) != len(shapes[1]) or self.data.dtype != more.data.dtype or self.numbers != more.numbers:
                raise _uneven()
            uneven = {axis for axis, (a, b) in enumerate(zip(*shapes, strict=True)) if not _same_size(a, b)}
            uneven |= {axis for axis in (self.axis, more.axis) if axis is not None}
            if len(uneven) > 1:
                raise _uneven()
            axis = min(uneven, default=None)
            a, b = self.ragged(axis), more.ragged(axis)
            self.bounds = None if axis is None else torch.cat([a.bounds, b.bounds[1:] + a.bounds[-1]])
            self.data, self.axis = torch.cat([a.data, b.data], axis or 0), axis

    def append(self, item: Any) -> None:
        self.extend([item])

    def insert(self, index: Any, item: Any) -> None:
        vars(self).update(vars([item] + self if index == 0 else self._refuse()))  # noqa: RUF005

    def reverse(self) -> None:
        self.data = self.data.flip(0) if self.axis is None else self._refuse()

    def __setitem__(self, index: Any, item: Any) -> None:
        item = self._refuse() if self.axis is not None or isinstance(index, slice) else _as_tensor(item)
        if (
            item.dtype != self.data.dtype
            or item.ndim != self.data.ndim - 1
            or not all(map(_same_size, item.shape, self.item_shape()))
        ):
            raise _uneven()
        self.data = torch.select_scatter(self.data, item, 0, index)

    def __iadd__(self, items: Iterable[Any]) -> DynamicList:  # type: ignore[misc]
        self.extend(items)
        return self

    def __add__(self, items: Any) -> DynamicList:
        return self.__copy__().__iadd__(items)

    def __radd__(self, items: Any) -> DynamicList:
        return DynamicList.of(items, self) + self

    def __copy__(self) -> DynamicList:
        twin = type(self).__new__(type(self))
        list.append(twin, _Whole(twin))
        vars(twin).update(vars(self))
        return twin

    def copy(self) -> DynamicList:
        return self.__copy__()

    def __getitem__(self, index: Any) -> Any:
        if self.axis is None and isinstance(index, slice):
            data = self.data.flip(0) if index == slice(None, None, -1) else self.data[index]
            return DynamicList(data, numbers=self.numbers)
        if isinstance(index, slice):
            return list(self)[index]
        if self.axis is None:
            return self.data[index].item() if self.numbers else self.data[index]
        start, end = self.bounds[:-1][index].item(), self.bounds[1:][index].item()
        return self.data[(slice(None),) * self.axis + (slice(start, end),)]

    def __len__(self) -> int:
        return int(self.size)

    def __bool__(self) -> bool:
        return bool(self.size > 0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.steps())

    def __reversed__(self) -> Iterator[Any]:
        return iter(self[::-1])

    def __contains__(self, item: Any) -> bool:
        return bool((self.stacked() == item).any())

    def __repr__(self) -> str:
        return "[a list of dynamic length]"

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("A list of dynamic length cannot be changed in this way.", "Keep these values in a tensor.")

    __delitem__ = __mul__ = __rmul__ = __imul__ = __eq__ = __ne__ = _refuse
    pop = remove = clear = sort = index = count = _refuse

    def stacked(self, dim: int = 0) -> torch.Tensor:
        if self.axis is None:
            return self.data.movedim(0, dim).contiguous()
        parts = self.data.unflatten(self.axis, (self.size, self.data.shape[self.axis] // self.size))
        return parts.movedim(self.axis, dim).contiguous()

    def joined(self, dim: int = 0) -> torch.Tensor:
        dim %= len(self.item_shape())
        return self.data.clone() if dim == self.axis else self.stacked(dim).flatten(dim, dim + 1)


class Sparse(DynamicList):
    """`[None] * n`. The first item that is set gives the layout, and the others are zeros.

    So an item cannot be read, since it may be None. `torch.stack` and `torch.cat` would fail on one anyway.
    """

    is_blank = False

    @staticmethod
    def blank(count: Any) -> Sparse:
        items = Sparse(torch.zeros(count))
        items.is_blank = True
        return items

    def laid_out(self, like: DynamicList) -> Sparse:
        return (
            Sparse(like.data.new_zeros(self.size, *like.item_shape()), numbers=like.numbers) if self.is_blank else self
        )

    def __setitem__(self, index: Any, item: Any) -> None:
        vars(self).update(vars(self.laid_out(DynamicList.of([item]))), is_blank=False)
        super().__setitem__(index, item)

    def __getitem__(self, items: Any) -> Any:
        cause = "A list of dynamic length that starts as Nones can only be filled, and then stacked or concatenated."
        raise Unsupported(cause, "Start from an empty list, and append to it.")

    extend = __contains__ = __radd__ = __getitem__  # type: ignore[assignment]


class Rows(DynamicList):
    """A list of tuples, as one list for each place in them."""

    def __init__(self, columns: Iterable[DynamicList]) -> None:
        list.append(self, _Whole(self))
        self.columns = tuple(columns)

    def __getattr__(self, name: str) -> Any:
        if name not in ("data", "axis", "numbers"):
            raise AttributeError(name)
        raise Unsupported("A list of tuples of dynamic length is used as a whole.", "Take it apart with zip(*items).")

    @property
    def size(self) -> Any:
        return self.columns[0].size

    def __getitem__(self, index: Any) -> Any:
        return (Rows if isinstance(index, slice) else tuple)(column[index] for column in self.columns)

    def extend(self, items: Iterable[Any]) -> None:
        self.columns = tuple(map(operator.add, self.columns, columns_of(items, len(self.columns))))

    def __radd__(self, items: Any) -> DynamicList:
        return Rows(map(operator.add, columns_of(items, len(self.columns)), self.columns))

    def reverse(self) -> None:
        self.columns = self[::-1].columns


def columns_of(items: Any, width: int) -> Sequence[Any]:
    rows = [items.columns] if isinstance(items, Rows) else list(items)
    if any(type(row) is not tuple or len(row) != width for row in rows):
        raise _uneven()
    return items.columns if isinstance(items, Rows) else [[row[n] for row in rows] for n in range(width)]


class _Whole:
    """Stands for all items of a DynamicList in the storage that torch.cat and torch.stack read."""

    def __init__(self, items: DynamicList) -> None:
        self.items = items

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = dict(zip(("tensors", "dim"), args, strict=False)) | (kwargs or {})
        items, dim = arguments.pop("tensors", None), arguments.pop("dim", arguments.pop("axis", 0))
        if isinstance(items, DynamicList) and not arguments:
            if function is torch.stack:
                return items.stacked(dim)
            if function in (torch.cat, torch.concat, torch.concatenate):
                return items.joined(dim)
            if function in (torch.vstack, torch.hstack) and (rank := len(items.item_shape())):
                return (
                    items.stacked()
                    if function is torch.vstack and rank == 1
                    else items.joined(int(function is torch.hstack and rank > 1))
                )
        return function(*(list(x) if isinstance(x, DynamicList) else x for x in args), **kwargs or {})


def _same_size(a: Any, b: Any) -> bool:
    if (symbolic := next(filter(is_symbolic, (a, b)), None)) is not None and symbolic.node.g.rehearsing:
        return int(a) == int(b)
    return size_of(a) == size_of(b)


def _as_tensor(item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item
    if not isinstance(item, (*SYMBOLIC, bool, int, float)):
        raise _uneven()
    return tensor_from(item, dtype=torch.float64 if isinstance(item, float | torch.SymFloat) else None)


def _uneven() -> Unsupported:
    return Unsupported(
        "A list of dynamic length must hold numbers, or tensors of one dtype that differ along one axis at most.",
        "Use one list for each kind of value.",
    )


def split_along(x: torch.Tensor, length: Any, axis: int) -> DynamicList:
    total = x.shape[axis]
    count = torch.sym_max((total + length - 1) // length, 1)
    return DynamicList(x, axis % x.ndim, (torch.arange(count + 1) * length).clamp(max=total))
