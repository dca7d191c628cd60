"""Find one form for the states that several runs of a block left, with graph values where they differ."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private, trees
from torchferry.capture.aliasing import Slot
from torchferry.capture.control.lists import DynamicList, Rows, Sparse, columns_of
from torchferry.capture.control.objects import UNSET
from torchferry.capture.control.plan import Site
from torchferry.capture.control.rewriting import RESULT, RETURNED
from torchferry.capture.control.state import Changes, Place, State
from torchferry.capture.numbers import (
    SYMBOLIC,
    graph_form,
    is_symbolic,
    size_of,
    symbolic_number,
    symbolic_size,
    tensor_from,
)
from torchferry.capture.syntax import PREFIX
from torchferry.capture.tensor import Traced, stretched
from torchferry.graph import Dim, Value
from torchferry.graph.ir import Type
from torchferry.model import UNREAD
from torchferry.ops.values import dtype_of, from_parts, parts

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

_KINDS = {bool: (bool, torch.SymBool), int: (int, torch.SymInt), float: (float, torch.SymFloat)}
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
Build = Callable[[], Any]


class Unjoinable(Exception):
    """The runs left values that no graph value can choose between."""


class LastingChange(Unjoinable):
    """Running more of the caller on each side would not help."""


@dataclass(eq=False)
class Leaf:
    """One tensor or number that differs between runs. `of[n]()` gives it as run n left it, or UNSET."""

    of: list[Build]
    dtype: torch.dtype
    shape: tuple[Dim | None, ...]  # None where the runs differ.
    kind: type | None = None  # For a number, its Python type.
    device: torch.device | None = None
    joined: Any = None

    @property
    def types(self) -> list[Type]:
        return [Type(dtype_of(self.dtype), self.shape)] * (1 + self.dtype.is_complex)


class Join:
    """Use outside the runs' scopes. Once each leaf has its `joined` value, `changes()` gives the new state."""

    def __init__(self, state: State, runs: Sequence[Changes], site: Site) -> None:
        self.recorder: Recorder = state.recorder
        self.g, self.site, self.state, self.runs = state.recorder.g, site, state, list(runs)
        self.leaves: list[Leaf] = []
        self.lost: dict[str, str] = {}  # Variables that cannot be joined. That matters only if they are read.
        self._builds: dict[Any, Build] = {}
        self._seen: dict[tuple[int, ...], tuple[Build, Any]] = {}
        self._built: dict[tuple[int, ...], Any] = {}
        self._roots: dict[Slot, list[Leaf]] = {}
        returned = [run.get(RETURNED) is True for run in runs]
        for key in dict.fromkeys(key for run in runs for key in run):
            values = [run[key] if key in run else state.at_start(key) for run in runs]
            if isinstance(key, Place):
                self._builds[key] = self._contents(values, key.lasting)
                continue
            if isinstance(key, str) and not key.startswith(PREFIX) and not all(returned):
                values = [UNSET if ended else value for value, ended in zip(values, returned, strict=True)]
            count, seen = len(self.leaves), dict(self._seen)
            try:
                self._builds[key] = self._join(values)
            except Unjoinable as why:
                if key == RESULT:
                    raise Unjoinable(f"the result is {why}") from None
                del self.leaves[count:]
                self._seen, self._builds[key], self.lost[str(key)] = seen, lambda: UNSET, f"`{key}` is {why}"

    def changes(self) -> Changes:
        self.recorder.lost |= {name: (self.site, why) for name, why in self.lost.items()}
        self._built = {}
        return {key: build() for key, build in self._builds.items()}

    def outline(self) -> Any:
        return list(self._builds), list(self.lost), [(leaf.dtype, leaf.shape, leaf.kind) for leaf in self.leaves]

    def _contents(self, values: list[Any], lasting: bool) -> Build:
        if isinstance(values[0], dict):
            # An entry under a dynamic size is a cache's. Once its function is over, it can be forgotten.
            items = [[(k, x) for k, x in v.items() if not (self.site.wide and is_symbolic(k))] for v in values]
            values = [dict(pairs) for pairs in items]
        count = len(self.leaves)
        with contextlib.suppress(Unjoinable):
            if len({len(value) for value in values}) == 1:
                build = self._join(values)
                new = self.leaves[count:]
                if not (lasting and new) or any(
                    leaf.kind is None or any(is_symbolic(x()) for x in leaf.of) for leaf in new
                ):
                    return build
        if lasting:
            raise LastingChange("it changes Python state that outlasts the call: an attribute or a global")
        raise Unjoinable("it changes Python state: a container or an object that others hold")

    def _join(self, values: list[Any]) -> Build:
        if any(value is not UNSET and value is not UNREAD for value in values):
            values = [UNSET if value is UNREAD else value for value in values]
        given = [value for value in values if value is not UNSET]
        if not given:
            return lambda: UNSET
        if all(value is given[0] for value in given):
            # A list that only some runs hold is copied, since a further holder would keep it from growing.
            outlives = _is_plain(given[0]) or (self.state.watches(given[0]) and not isinstance(given[0], list))
            if len(given) == len(values) or outlives:
                return lambda: given[0]
        key = tuple(map(id, values))
        if key not in self._seen:
            left = list(map(self.state.as_left_by, self.runs, values))
            self._seen[key] = (self._differing(left, [value for value in left if value is not UNSET]), values)
        build = self._seen[key][0]
        # What is one object in each run stays one object.
        return lambda: self._built[key] if key in self._built else self._built.setdefault(key, build())

    def _differing(self, values: list[Any], given: list[Any]) -> Build:
        first = given[0]
        thunks: list[Build] = [lambda value=value: value for value in values]  # type: ignore[misc]
        if all(isinstance(value, torch.Tensor) for value in given):
            if any(isinstance(value, Traced) and value.requires_grad for value in given):
                raise Unjoinable("a tensor whose gradient is taken later")
            if len({(value.dtype, value.ndim) for value in given}) == 1:
                return self._leaf(
                    thunks, first.dtype, self._common_shape([value.shape for value in given]), device=first.device
                )
        elif dtype := _scalar_dtype(given):
            return self._leaf([functools.partial(_as_tensor, value, dtype) for value in values], dtype, ())
        elif all(kinds := list(map(_kind, given))):
            if len(set(kinds)) == 1 and not any(map(is_symbolic, given)) and len(set(map(repr, given))) == 1:
                return lambda: first
            kind = max(kinds, key=list(_KINDS).index)
            return self._leaf(thunks, _DTYPES[kind], (), kind)
        elif all(isinstance(value, list) or type(value) is tuple for value in given) and (
            any(isinstance(value, DynamicList) for value in given) or len(set(map(len, given))) > 1
        ):
            return self._dynamic_list(values, given)
        elif len(set(map(type, given))) == 1:
            if isinstance(first, torch.Size) and len(set(map(len, given))) == 1:
                sizes = self._join([value if value is UNSET else tuple(value) for value in values])
                return lambda: torch.Size(sizes())
            branches = [None if value is UNSET else trees.branch_of(value) for value in values]
            found = [branch for branch in branches if branch]
            if len(found) == len(given) and all(_same_keys(branch.keys, found[0].keys) for branch in found):
                columns = [branch.children if branch else [UNSET] * len(found[0].keys) for branch in branches]
                children = [self._join(list(row)) for row in zip(*columns, strict=True)]
                if _same_otherwise(given, found[0].keys):
                    return lambda: found[0].rebuild([child() for child in children])
            elif not found and all((value == first) is True for value in given):
                return lambda: first
        raise Unjoinable(" or ".join(dict.fromkeys(map(_described, given))))

    def _common_shape(self, shapes: list[Sequence[Any]]) -> tuple[Dim | None, ...]:
        columns = ({size_of(size) for size in column} for column in zip(*shapes, strict=True))
        if self.g.rehearsing:  # A rehearsal gives the example's sizes where the other runs have symbols.
            columns = (column - {self.g.example_of(x) for x in column if not isinstance(x, int)} for column in columns)
        return tuple(self.g.visible(column.pop()) if len(column) == 1 else None for column in columns)

    def _leaf(
        self,
        of: list[Build],
        dtype: torch.dtype,
        shape: tuple[Dim | None, ...],
        kind: type | None = None,
        device: Any = None,
    ) -> Build:
        self.leaves.append(leaf := Leaf(of, dtype, shape, kind, device))
        return lambda: leaf.joined

    def _dynamic_list(self, values: list[Any], given: list[Any]) -> Build:
        dynamic = [value for value in given if isinstance(value, DynamicList)]
        items = [item for value in given if not isinstance(value, DynamicList) for item in value]
        rows = [x.columns for x in dynamic if isinstance(x, Rows)] + [x for x in items if type(x) is tuple]
        if len(rows) == len(dynamic) + len(items) and len(widths := set(map(len, rows))) == 1 and rows[0]:
            (width,) = widths
            tables = [[UNSET] * width if value is UNSET else columns_of(value, width) for value in values]
            columns = [self._dynamic_list(list(c), [x for x in c if x is not UNSET]) for c in zip(*tables, strict=True)]
            return lambda: Rows(column() for column in columns)
        made = Sparse if any(isinstance(x, Sparse) for x in dynamic) else DynamicList
        dynamic = [x for x in dynamic if not getattr(x, "is_blank", False)]
        if rows or not (dynamic or items):
            raise Unjoinable("a list of changing length that holds several kinds of value")
        tensors, kinds = [x for x in items if isinstance(x, torch.Tensor)], list(filter(None, map(_kind, items)))
        shapes = [*(x.item_shape() for x in dynamic), *(x.shape for x in tensors), *[()] * len(kinds)]
        forms = (
            {(x.data.dtype, x.numbers) for x in dynamic}
            | {(x.dtype, False) for x in tensors}
            | {(_DTYPES[k], True) for k in kinds}
        )
        if len(tensors) + len(kinds) < len(items) or len(forms) > 1 or len(set(map(len, shapes))) > 1:
            raise Unjoinable("a list of changing length that holds several kinds of value")
        ((dtype, numbers),), shape = forms, self._common_shape(shapes)
        uneven = {axis for axis, size in enumerate(shape) if size is None} | {
            x.axis for x in dynamic if x.axis is not None
        }
        if len(uneven) > 1:
            raise Unjoinable("a list of changing length whose tensors differ along several axes")
        axis = min(uneven, default=None)
        device = next((x.device for x in (*tensors, *(x.data for x in dynamic))), None)

        def part(value: Any, name: str) -> Any:
            if value is UNSET:
                return UNSET
            sizes = [0 if size is None or n == axis else symbolic_size(self.g, size) for n, size in enumerate(shape)]
            like = DynamicList(torch.zeros(0, *sizes, dtype=dtype, device=device), numbers=numbers).ragged(axis)
            return getattr(DynamicList.of(value, like), name)

        def leaf(name: str, dtype: torch.dtype, shape: tuple[Dim | None, ...]) -> Build:
            thunks: list[Build] = [lambda value=value: part(value, name) for value in values]  # type: ignore[misc]
            return self._leaf(thunks, dtype, shape, device=device if name == "data" else None)

        if axis is None:
            data = leaf("data", dtype, (None, *shape))
            return lambda: made(data(), numbers=numbers)
        data = leaf("data", dtype, tuple(None if n == axis else size for n, size in enumerate(shape)))
        bounds = leaf("bounds", torch.int64, (None,))
        return lambda: made(data(), axis, bounds())

    def read(self, leaf: Leaf, run: int) -> tuple[list[Value], Any]:
        """A leaf's graph values and its example, inside that run's scope and state."""
        value: Any = leaf.of[run]()
        if value is UNSET and not leaf.kind:  # The model cannot read it after this run, so anything will do.
            sizes = [0 if size is None else size for size in leaf.shape]
            with torch_private.without_modes():
                example = torch.zeros(
                    [max(self.g.example_of(size) or 0, 0) for size in sizes], dtype=leaf.dtype, device=leaf.device
                )
            return [self.g.full(sizes, 0, kind.dtype) for kind in leaf.types], example
        if value is UNSET:
            value = False
        if leaf.kind:
            symbolic = isinstance(value, SYMBOLIC)
            number = leaf.kind((value.node.hint or 0) if symbolic else value)  # A trial may have divided by zero.
            return [self.g.tensor(graph_form(value) if symbolic else value, dtype_of(leaf.dtype))], number
        slot = self.recorder.slot_of(value)
        self._roots.setdefault(slot.root, []).append(leaf)
        with torch_private.without_modes():
            return list(parts(slot.read())), self.recorder.real_of(slot).clone()

    def bind(self, leaf: Leaf, values: Sequence[Value], example: Any) -> None:
        if leaf.kind:
            leaf.joined = (
                symbolic_number(self.g, values[0], example) if values[0].known is None else leaf.kind(values[0].scalar)
            )
            return
        self.g.note_sizes(values[0], example.shape)
        with torch_private.without_modes():
            example = stretched(example, self.g.example_shape(values[0].shape, example.shape))
        if len(values) == 2:
            self.g.shaped(values[1], values[0].shape)
        leaf.joined = Traced.of(self.recorder, Slot(from_parts(*values), example))

    def entangle(self) -> None:
        """A joined tensor may be one of its sources, so a write to either leaves the other unknown."""
        for root, leaves in self._roots.items():
            for slot in dict.fromkeys(leaf.joined.slot for leaf in leaves):
                root.twins, slot.twins = [*root.twins, (slot, self.site)], [*slot.twins, (root, self.site)]


def _kind(value: Any) -> Any:
    return next((kind for kind, classes in _KINDS.items() if isinstance(value, classes)), None)


def _scalar_dtype(values: list[Any]) -> torch.dtype | None:
    """For a mix of numbers and 0-d tensors of their kind, which compute alike, the tensors' dtype."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if len({(x.dtype, x.ndim) for x in tensors}) != 1 or tensors[0].ndim:
        return None
    dtype = tensors[0].dtype
    kinds = (bool,) if dtype is torch.bool else (int, float) if dtype.is_floating_point else (int,)
    return dtype if all(isinstance(value, torch.Tensor) or _kind(value) in kinds for value in values) else None


def _as_tensor(value: Any, dtype: torch.dtype) -> Any:
    return tensor_from(value, dtype) if _kind(value) else value


def _is_plain(value: Any) -> bool:
    """Whether it holds nothing that was made in the run, and so outlives the run's scope as it is."""
    return not isinstance(value, (Traced, DynamicList, *SYMBOLIC)) and trees.branch_of(value) is None


def _same_keys(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(x is y or (not is_symbolic([x, y]) and x == y) for x, y in zip(a, b, strict=True))


def _same_otherwise(objects: list[Any], keys: list[Any]) -> bool:
    """Whether objects agree in the attributes that hold no tensor."""
    rest = [{name: x for name, x in getattr(item, "__dict__", {}).items() if name not in keys} for item in objects]
    return all(
        r.keys() == rest[0].keys() and all(x is rest[0][k] or (x == rest[0][k]) is True for k, x in r.items())
        for r in rest
    )


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if type(value) in (tuple, list, dict):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, str | None) else f"of type {type(value).__name__}"
