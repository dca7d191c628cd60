"""Walk a lowered graph, and write the Relax function that allocates flat tensors and calls kernels on them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tvm
from tvm import relax, tirx

from torchferry.errors import Blocker, ExportError, Unsupported
from torchferry.graph import Dim, DType, Graph, Node, Shape, Value, dims
from torchferry.graph.builder import LEAVES
from torchferry.graph.dims import Symbol
from torchferry.graph.ir import Array
from torchferry.graph.kernels import evaluate
from torchferry.graph.polynomial import Atom, Call
from torchferry.graph.shapes import RULES
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.kernel import Kernel, Processor, Storage
from torchferry.targets.tvm.tensors import Order, Tensor, layout, plain, stored, uniform

F = TypeVar("F", bound=Callable[..., Any])
PRIMITIVES: dict[str, Callable[..., Any]] = {}
POINTWISE: set[str] = set()
_FUSING: set[str] = set()
_LONGEST_CHAIN = 48  # Operators and views fused into one formula. Python's stack holds them all.


def emits(*ops: str, fuses: bool = False) -> Callable[[F], F]:
    """Define primitives by a function of the emitter, the node's inputs as Tensors, and its attributes.

    Inputs can be read at any index, unless the function `fuses`, and so deals with what is pending.
    """

    def register(rule: F) -> F:
        PRIMITIVES.update(dict.fromkeys(ops, rule))
        _FUSING.update(ops if fuses else ())
        return rule

    return register


@dataclass
class Frame:
    """What the current Relax block can see."""

    handles: dict[Storage, Any] = field(default_factory=dict)
    variables: dict[Symbol, Any] = field(default_factory=dict)  # Never negative, as Relax assumes.
    aliases: dict[Symbol, Dim] = field(default_factory=dict)
    checked: set[Dim] = field(default_factory=set)
    bindings: list[Any] = field(default_factory=list)


class Emitter:
    node: Node

    def __init__(self, processor: Processor, folded: set[Node]) -> None:
        self.processor, self._folded = processor, folded
        self.module = relax.BlockBuilder()
        self.frame = Frame()
        self.tensors: dict[Value, Tensor] = {}
        self.weight_bytes = 0
        self._constants: dict[Any, Storage] = {}
        self._unchecked: list[tuple[Dim, str, str]] = []
        self._fresh: set[Storage] = set()
        self._open: Kernel | None = None

    @property
    def shape(self) -> Shape:
        return self.node.outputs[0].shape

    def main(self, graph: Graph) -> Any:
        """The module. Its `main` takes the inputs, and returns a tuple of new tensors."""
        parameters = []
        sizes: dict[Dim, Dim] = {}
        for value in graph.inputs:
            name = value.node.attrs["name"]
            for size in value.shape:
                if not isinstance(size, int) and size not in sizes:
                    sizes[size] = self.variable(str(size) if size.atom else "")
            shape = tuple(sizes.get(size, size) for size in value.shape)
            parameters.append(relax.Var(name, relax.TensorType(list(map(self.size, shape)), value.dtype.name)))
            self.agree(value.shape, shape, f"The input {name!r} must have the shape {list(value.shape)}")
            storage = Storage(value.dtype)
            self.frame.handles[storage] = self.view(parameters[-1], [dims.prod(shape)], ex.held_as(value.dtype))
            self.tensors[value] = stored(storage, value.shape)
        self.flush()
        results = []
        for tensor in self.run(graph):
            storage = self.storage(tensor)
            if storage not in self._fresh:  # An output shares no memory with an input, a weight or another output.
                storage = self.copy(tensor, plain(tensor.rank))
            self._fresh.remove(storage)
            results.append(self.view(self.handle(storage), tensor.shape, tensor.dtype.name))
        body = self.finish(relax.Tuple(results))
        function = relax.Function(parameters, body, body.body.ty, is_pure=False)
        self.module.add_func(self.module.normalize(function).with_attr("global_symbol", "main"), "main")
        return self.module.finalize()

    def run(self, graph: Graph) -> list[Tensor]:
        shared = _shared_values(graph)
        for node in graph.nodes:
            self.node = node
            try:
                results = self._node(node)
            except Unsupported as problem:
                raise ExportError([Blocker(problem.cause, problem.remedy, node.origin)]) from None
            for value, tensor in zip(node.outputs, results, strict=False):
                if tensor.depth > _LONGEST_CHAIN:
                    tensor = stored(self.copy(tensor, tensor.order), tensor.shape, tensor.order)
                self.tensors[value] = self.cheap(tensor) if value in shared else tensor
        return [self.tensors[value] for value in graph.outputs]

    def _node(self, node: Node) -> Sequence[Tensor]:
        if node.op in LEAVES or node in self._folded:
            return [
                uniform(x.scalar, x.dtype, x.shape)
                if x.scalar is not None
                else stored(self.constant(x, x.dtype, functools.partial(evaluate, x)), x.shape)
                for x in node.outputs
            ]
        if not node.subgraphs():
            derived = RULES[node.op](*node.inputs, **node.attrs)
            for value, actual in zip(node.outputs, derived if isinstance(derived, list) else [derived], strict=False):
                self.agree(value.shape, actual.shape)
        inputs = [x and self.tensors[x] for x in node.inputs]
        if node.op not in _FUSING:
            inputs = [self.store(x) if x and x.pending else x for x in inputs]
        results = PRIMITIVES[node.op](self, *inputs, **node.attrs)
        return [results] if isinstance(results, Tensor) else results

    # Sizes.

    def variable(self, name: str = "") -> Dim:
        symbol = Symbol(name)
        self.frame.variables[symbol] = tirx.Var(name or "n", "int64")
        return symbol.expr

    def unknown(self, size: Dim) -> list[Symbol]:
        return [s for s in dims.symbols_of(size) if s not in self.frame.variables and s not in self.frame.aliases]

    def size(self, size: Dim) -> Any:
        def of_atom(atom: Atom) -> Any:
            if isinstance(atom, Call):
                return ex.call_expression(atom, list(map(self.size, atom.args)))
            assert isinstance(atom, Symbol)
            variables = self.frame.variables
            return variables[atom] if atom in variables else self.size(self.frame.aliases[atom])

        return ex.size_expression(self._plainest(size), of_atom)

    def _plainest(self, size: Dim) -> Dim:
        """An int if every symbol in it stands for one. Relax cannot work out an expression that has no variable."""
        numbers = {s: n for s in dims.symbols_of(size) if isinstance(n := self.frame.aliases.get(s), int)}
        return size if (value := dims.value_at(size, numbers)) is None else value

    def agree(self, stated: Sequence[Dim], actual: Sequence[Dim], message: str = "") -> None:
        """Define the symbols that the stated sizes bring in, and have the run check all that was assumed of them."""
        for size, found in zip(stated, actual, strict=True):
            if self.unknown(size):
                if not (form := dims.linear(size)):
                    raise Unsupported(f"The size {size} cannot be worked out here.", "Make that axis static.")
                symbol, scale, offset = form
                value = self.frame.aliases[symbol] = self._plainest((found - offset) // scale)
                bounds = [(dims.ge, symbol.low, "at least"), (dims.le, symbol.high, "at most")]
                for test, bound, words in bounds:
                    if math.isfinite(bound):
                        detail = message and f"{message}, where {symbol} is {words} {int(bound)}"
                        self.require(test(value, int(bound)), detail)
                self.require(dims.eq(value * scale + offset, found), message)
            else:
                self.require(dims.eq(size, found), message)

    def require(self, condition: Dim, message: str = "", error: str = "ValueError") -> None:
        """Have the run raise an error unless this holds, before it calls another kernel."""
        if condition != 1 and condition not in self.frame.checked:
            self.frame.checked.add(condition)
            text = f"{message}." if message and error == "ValueError" else self.located(message)
            self._unchecked.append((condition, error, text))

    def located(self, message: str = "") -> str:
        origin = self.node.origin
        place = f" at {Path(origin.file).name}:{origin.line}" if origin.file else ""
        return f"{message or 'The sizes of the tensors do not fit'}{place}."

    def flush(self) -> None:
        checks, self._unchecked = self._unchecked, []
        if checks:
            with self.kernel(name="check") as k:
                for condition, error, message in checks:
                    k.check(ex.ne(k.size(condition), 0), error, message)

    # Memory.

    def constant(self, key: Any, dtype: DType, compute: Callable[[], Array]) -> Storage:
        """It is computed when a kernel first reads it."""

        @functools.cache
        def read() -> Any:
            array = np.ravel(compute()).view(ex.held_as(dtype))
            self.weight_bytes += array.nbytes
            return relax.const(tvm.runtime.tensor(array))

        return self._constants.setdefault(key, Storage(dtype, read))

    def handle(self, storage: Storage) -> Any:
        return storage.read() if storage.read else self.frame.handles[storage]

    def store(self, tensor: Tensor, order: Order | None = None) -> Tensor:
        """The tensor in memory, in this order if one is given. One that is costly stays there for other readers."""
        if tensor.is_laid_out(order) if order is not None else tensor.memory:
            return tensor
        if (
            tensor.pending
            and order is not None
            and not stored(Storage(tensor.dtype), tensor.shape, order).is_laid_out(tensor.order)
        ):
            self.store(tensor)
        order = tensor.order if order is None else order
        result = stored(self.copy(tensor, order), tensor.shape, order)
        if tensor.costly:
            tensor.memory, tensor.order, tensor.costly, tensor.depth = result.memory, order, False, 0
        return result

    def cheap(self, tensor: Tensor) -> Tensor:
        """For a reader that takes elements more than once."""
        return self.store(tensor) if tensor.costly else tensor

    def storage(self, tensor: Tensor) -> Storage:
        """Memory that starts with the elements, in plain order."""
        memory = self.store(tensor, plain(tensor.rank)).memory
        assert memory
        return memory[0]

    def copy(self, tensor: Tensor, order: Order) -> Storage:
        storage = Storage(tensor.dtype)
        name = getattr(tensor.pending and tensor.pending.loops, "__name__", "elementwise")
        if not tensor.pending:  # Vectors run along what is written.
            tensor = tensor.viewed(tensor.shape, order, lambda index: index)
        with self.kernel((storage, tensor.shape), name=name) as k:
            tensor.write(k, storage, layout(tensor.shape, order))
        return storage

    @contextlib.contextmanager
    def kernel(self, *outputs: tuple[Storage, Shape], name: str = "") -> Iterator[Kernel]:
        """Write a kernel, and call it. Equal kernels are compiled once. One begun inside another is part of that."""
        self.flush()
        if k := self._open:
            k.aliases = self.frame.aliases
            k.outputs |= {storage: dims.maximum(dims.prod(shape), 0) for storage, shape in outputs}
            with k.block():
                yield k
            return
        self._open = k = Kernel(self.processor, self.frame.aliases, {s: dims.prod(shape) for s, shape in outputs})
        yield k
        self._open = None
        function, inputs = k.function()
        callee = self.module.add_func(function, name or self.node.op.lower())
        args = [*map(self.handle, inputs), *(self.frame.variables[symbol] for symbol in k.symbols)]
        if not k.outputs:
            self.bind(relax.Call(callee, args))
            return
        types = [relax.TensorType([self.size(count)], ex.held_as(s.dtype)) for s, count in k.outputs.items()]
        result = self.bind(relax.call_tir(callee, relax.Tuple(args), types))
        for place, storage in enumerate(k.outputs):
            self.frame.handles[storage] = self.bind(relax.TupleGetItem(result, place)) if len(types) > 1 else result
            self._fresh.add(storage)

    # Relax.

    def bind(self, value: Any, as_type: Any = None) -> Any:
        """With a type, this also defines the variables that are new in it."""
        if as_type is not None:
            variable = relax.Var("t", as_type)
            self.frame.bindings.append(relax.MatchCast(variable, value, as_type))
            return variable
        value = self.module.normalize(value)
        variable = relax.Var("t", value.ty)
        self.frame.bindings.append(relax.VarBinding(variable, value))
        return variable

    def view(self, handle: Any, shape: Sequence[Dim], element: str) -> Any:
        sizes = relax.ShapeExpr(list(map(self.size, shape)))
        return self.bind(relax.op.memory.view(handle, sizes, element))

    def finish(self, result: Any) -> Any:
        self.flush()
        result = self.bind(result)
        return relax.SeqExpr([relax.BindingBlock(self.frame.bindings)], result)

    @contextlib.contextmanager
    def nested(self) -> Iterator[Frame]:
        self.flush()
        outer, node = self.frame, self.node
        self.frame = Frame(dict(outer.handles), dict(outer.variables), dict(outer.aliases), set(outer.checked))
        yield self.frame
        self.frame, self.node = outer, node


def _shared_values(graph: Graph) -> set[Value]:
    """The values that must be stored, since more than one kernel would compute them."""
    # Each value's last pointwise descendant that all of its uses lead to.
    readers: defaultdict[Value, list[Value | None]] = defaultdict(list)
    shared = set()
    for value in graph.outputs:
        readers[value].append(None)
    for node in reversed(graph.nodes):
        for value in node.outputs:
            ends = readers[value]
            fused = len(set(ends)) == 1 and ends[0]
            if len(ends) > 1 and not fused:
                shared.add(value)
            for x in (
                filter(None, node.needs() if node.subgraphs() else node.inputs) if ends or node.op == "AsSize" else ()
            ):
                readers[x].append(fused or value if node.op in POINTWISE and x.shape == value.shape else None)
    return shared
