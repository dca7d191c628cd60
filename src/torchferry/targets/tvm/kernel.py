"""Write one loop nest. Indices are Dims, so that the algebra of sizes also simplifies addresses."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import tvm
from tvm import tirx

from torchferry.graph import Dim, DType, Shape, dims
from torchferry.graph.dims import Expr, Symbol
from torchferry.graph.polynomial import Atom, Call
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.expressions import Expression

Index: TypeAlias = tuple[Dim, ...]
_WORTH_THREADS = 2**15  # Elements. Below this, waking the threads takes longer than the work.
_STAYS_ON_STACK = {"disable_lower_builtin": ex.number(1, "int32")}
_TYPICAL_SIZE = 32  # What a dynamic size counts as, where only speed depends on it.


class Processor(NamedTuple):
    vector_bytes: int
    registers: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.numpy.itemsize, 4)


@dataclass(eq=False)
class Storage:
    """Flat memory. A constant has `read`, which gives its Relax expression."""

    dtype: DType
    read: Callable[[], Any] | None = None


class Lane(Symbol):
    """An index that takes all of its values at once, as a vector."""


@dataclass
class _Block:
    statements: list[Any] = field(default_factory=list)
    known: dict[Any, Expression] = field(default_factory=dict)


def typical(size: Dim) -> int:
    return dims.value_at(size, dict.fromkeys(dims.symbols_of(size), _TYPICAL_SIZE)) or 0


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for place, size in zip(index, shape, strict=True):
        flat = flat * size + place
    return flat


def unravel(flat: Dim, shape: Sequence[Dim]) -> Index:
    index: list[Dim] = []
    for size in reversed(shape[1:]):
        above = _quotient(flat, size) if size != 0 else 0
        index.append(flat - above * size)
        flat = above
    return (flat, *reversed(index)) if shape else ()


def _quotient(flat: Dim, size: Dim) -> Dim:
    """A vector that cannot straddle a multiple of `size` has one quotient, which keeps its loads contiguous."""
    for lane in dims.symbols_of(flat):
        if isinstance(lane, Lane) and isinstance(size, int):
            width, start = int(lane.high) + 1, flat - lane.expr
            if size % width == 0 and lane not in dims.symbols_of(start) and start % width == 0:
                return start // size
    return flat // size


class Kernel:
    """The tensors and the symbols that the statements use become the function's parameters."""

    def __init__(self, processor: Processor, aliases: Mapping[Symbol, Dim], outputs: dict[Storage, Dim]) -> None:
        """`outputs` has the length of each."""
        self.processor, self.aliases, self.outputs = processor, aliases, outputs
        self.buffers: dict[Storage, Any] = {}
        self.symbols: dict[Symbol, Any] = {}
        self._locals: dict[Storage, Any] = {}
        self._blocks = [_Block()]
        self._sizes: dict[Dim, Expression] = {}
        self._atoms: dict[Atom, tuple[Expression, int]] = {}  # With the depth of the block that defines each.

    def function(self) -> tuple[Any, list[Storage]]:
        """The function, and the tensors that it reads. It takes those, then the symbols, then the outputs."""
        inputs = [storage for storage in self.buffers if storage not in self.outputs]
        parameters = [*map(self._buffer, inputs), *self.symbols.values(), *map(self._buffer, self.outputs)]
        attrs = {"tirx.noalias": True, "tirx.is_scheduled": True, "s_tir": True}
        body = _sequence(self._blocks[0].statements)
        return tirx.PrimFunc(parameters, body, attrs=tvm.ir.DictAttrs(attrs)), inputs

    def do(self, statement: Any) -> None:
        self._blocks[-1].statements.append(statement)

    def let(self, value: Expression, depth: int = -1) -> Expression:
        """Compute a value here, into a cell that LLVM turns into a register.

        TVM would inline a bound variable into each use to analyse it, which takes time exponential in a chain's length.
        """
        element, lanes = ex.type_of(value)
        if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm) or element == "bool":
            return value
        cell, whole = self._on_stack(element, lanes, depth), [_lanes(lanes)]
        self._blocks[depth].statements.append(tirx.BufferStore(cell, value, whole))
        return tirx.BufferLoad(cell, whole)

    def once(self, key: Any, compute: Callable[[], Expression]) -> Expression:
        for block in self._blocks:
            if key in block.known:
                return block.known[key]
        value = self._blocks[-1].known[key] = self.let(compute())
        return value

    def size(self, size: Dim) -> Expression:
        if size not in self._sizes:
            self._sizes[size] = ex.size_expression(size, lambda atom: self._atom(atom)[0])
        return self._sizes[size]

    def _atom(self, atom: Atom) -> tuple[Expression, int]:
        """Each is computed in the outermost block that can."""
        if atom not in self._atoms:
            if isinstance(atom, Symbol) and atom not in self.aliases:
                self.symbols[atom] = tirx.Var(atom.name or "n", "int64")
                self._atoms[atom] = self.symbols[atom], 0
                return self._atoms[atom]
            parts = atom.args if isinstance(atom, Call) else (self.aliases[atom],)  # type: ignore[index]
            args = list(map(self.size, parts))
            depth = max((self._atom(a)[1] for part in parts if isinstance(part, Expr) for a in part.atoms()), default=0)
            value = ex.call_expression(atom, args) if isinstance(atom, Call) else args[0]
            self._atoms[atom] = self.let(value, depth), depth
        return self._atoms[atom]

    def index(self, value: Expression, limit: Dim | None = None, kind: type[Symbol] = Symbol) -> Dim:
        """A Dim for an int64 expression that is not negative, and is below `limit`."""
        symbol = kind("", 0, limit - 1 if isinstance(limit, int) and limit > 1 else math.inf)
        self._atoms[symbol] = self.let(value), len(self._blocks) - 1
        return symbol.expr

    def named(self, index: Dim, limit: Dim | None = None) -> Dim:
        """The same number as one symbol, which keeps the expressions that use it short."""
        return index if isinstance(index, int) else self.index(self.size(index), limit)

    def local(self, dtype: DType, count: int = 1) -> Storage:
        storage = Storage(dtype)
        self._locals[storage] = self._on_stack(ex.held_as(dtype), count)
        return storage

    def _on_stack(self, element: str, count: int, depth: int = -1) -> Any:
        buffer = tirx.decl_buffer([count], element, "v", layout=None)
        self._blocks[depth].statements.append(tirx.AllocBuffer(buffer, _STAYS_ON_STACK))
        return buffer

    def _buffer(self, storage: Storage) -> Any:
        if storage in self._locals:
            return self._locals[storage]
        if storage not in self.buffers:
            length = tirx.Var("length", "int64")
            self.buffers[storage] = tirx.decl_buffer([length], ex.held_as(storage.dtype), "tensor", layout=None)
        return self.buffers[storage]

    def _address(self, address: Dim) -> Expression:
        for lane in dims.symbols_of(address):
            if isinstance(lane, Lane):
                stride, start = map(self.size, address.split(lane))  # type: ignore[union-attr]
                if ex.lanes_of(stride) == ex.lanes_of(start) == 1:
                    return tirx.Ramp(start, stride, int(lane.high) + 1)
        return self.size(address)

    def load(self, storage: Storage, address: Dim = 0) -> Expression:
        return self.let(tirx.BufferLoad(self._buffer(storage), [self._address(address)]))

    def store(self, storage: Storage, address: Dim, value: Expression) -> None:
        place = self._address(address)
        self.do(tirx.BufferStore(self._buffer(storage), ex.spread(value, ex.lanes_of(place)), [place]))

    def prefetch(self, storage: Storage, address: Dim) -> None:
        """Into the second-level cache. The address may be out of range."""
        pointer = tirx.address_of(tirx.BufferLoad(self._buffer(storage), [self.size(address)]))
        self.do(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", pointer, 0, 2, 1)))

    def check(self, condition: Expression, error: str, message: str) -> None:
        """Not for use inside a parallel loop."""
        # The condition goes first, though the names of the constructor's parameters say otherwise.
        self.do(tirx.AssertStmt(condition, tvm.ir.StringImm(error), [tvm.ir.StringImm(message)]))

    @contextlib.contextmanager
    def block(self, wrap: Callable[[Any], Any] = lambda body: body) -> Iterator[None]:
        self._blocks.append(_Block())
        yield
        body = _sequence(self._blocks.pop().statements)
        self.do(wrap(body))

    def when(self, condition: Expression) -> contextlib.AbstractContextManager[None]:
        return self.block(lambda body: tirx.IfThenElse(condition, body, None))

    def provided(self, condition: Dim) -> Iterator[None]:
        """Yields once, unless the condition never holds."""
        if condition != 0:
            with contextlib.nullcontext() if condition == 1 else self.when(ex.ne(self.size(condition), 0)):
                yield

    def loop(self, count: Dim, *, work: Dim = 0) -> Iterator[Dim]:
        """Yields once. Threads share the rounds if their `work`, in elements and in all, is worth it."""
        if count == 1:
            yield 0
        elif count != 0:
            kind = tirx.ForKind.PARALLEL if typical(work) >= _WORTH_THREADS else tirx.ForKind.SERIAL
            variable, extent = tirx.Var("i", "int64"), self.size(count)
            with self.block(lambda body: tirx.For(variable, self.size(0), extent, kind, body)):
                yield self.index(variable, count)

    def nest(self, shape: Sequence[Dim]) -> Iterator[Index]:
        if not shape:
            yield ()
            return
        for first in self.loop(shape[0]):
            for rest in self.nest(shape[1:]):
                yield (first, *rest)

    def lane(self, width: int) -> Dim:
        """`width` is a power of two."""
        return self.index(_lanes(width), width, Lane) if width > 1 else 0

    def vectors(self, count: Dim, lanes: int, most: int = 0) -> Iterator[tuple[Dim, Dim]]:
        """Cover a range with vectors of up to `most` lanes. Yields each index, and the lane that is part of it.

        The last vector overlaps the one before it, so the body must not mind being run twice on an index.
        """
        if isinstance(count, int):
            lanes = max(lanes, most)
            while lanes > 1 and (lanes > count or (lanes > 8 and -count % lanes > count / 4)):
                lanes //= 2
        for _ in self.provided(dims.ge(count, lanes)):
            for step in self.loop(dims.ceildiv(count, lanes)):
                start = step * lanes if count % lanes == 0 else dims.minimum(step * lanes, count - lanes)
                lane = self.lane(lanes)
                yield start + lane, lane
        for _ in self.provided(dims.lt(count, lanes)):
            for place in self.loop(count):
                yield place, 0

    def rows(self, shape: Shape, axes: Sequence[int], work: Dim) -> Iterator[list[Dim]]:
        """One loop over these axes, shared among threads. The index is 0 on the other axes."""
        sizes = [shape[axis] for axis in axes]
        for row in self.loop(dims.prod(sizes), work=work):
            found = dict(zip(axes, unravel(row, sizes), strict=True))
            yield [found.get(axis, 0) for axis in range(len(shape))]

    def points(
        self, shape: Shape, order: Sequence[int], dtype: DType, *, effort: Dim = 1, unroll: int = 1
    ) -> Iterator[tuple[Index, Dim]]:
        """Every index, with vectors along the last axis of `order`. Yields what `vectors` does."""
        axes, lanes = [axis for axis in order if shape[axis] != 1], self.processor.lanes(dtype)
        for index in self.rows(shape, axes[:-1], dims.prod(shape) * effort):
            for place, lane in self.vectors(shape[axes[-1]] if axes else 1, lanes, lanes * unroll):
                yield tuple(place if [axis] == axes[-1:] else at for axis, at in enumerate(index)), lane


@functools.cache
def _lanes(count: int) -> Expression:
    zero, one = (ex.number(n, "int64") for n in (0, 1))
    return tirx.Ramp(zero, one, count) if count > 1 else zero


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)
