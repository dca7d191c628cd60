"""If and Loop. Tensors cross their borders flat, with the sizes that the other side cannot know."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from torchferry.errors import Unsupported
from torchferry.graph import Dim, DType, Graph, Value, dims
from torchferry.graph.ir import Type
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.kernel import Storage, ravel
from torchferry.targets.tvm.tensors import Tensor, of_size, stored, uniform

_LEVELS = 48


def _flat(dtype: DType) -> Any:
    return relax.TensorType(None, ex.held_as(dtype), ndim=1)


class _Border:
    """Tensors of these types, as a tuple. It starts with their sizes, where those hold a symbol that is new here."""

    def __init__(self, e: Emitter, types: Sequence[Type | Value]) -> None:
        self.e, self.dtypes = e, [t.dtype for t in types]
        self.shapes = [[None if size is None or e.unknown(size) else size for size in t.shape] for t in types]
        count = sum(size is None for shape in self.shapes for size in shape)
        self.type = relax.TupleType([relax.ShapeType(ndim=count), *map(_flat, self.dtypes)])

    def send(self, tensors: Sequence[Tensor]) -> Any:
        e, sizes = self.e, []
        for tensor, shape in zip(tensors, self.shapes, strict=True):
            for actual, size in zip(tensor.shape, shape, strict=True):
                if size is None:
                    sizes.append(e.size(actual))
                else:
                    e.require(dims.eq(actual, size))
        handles = [e.handle(e.storage(tensor)) for tensor in tensors]
        e.flush()
        return e.bind(relax.Tuple([relax.ShapeExpr(sizes), *handles]))

    def receive(self, parcel: Any) -> list[Tensor]:
        e, sizes, tensors = self.e, [], []
        for place, (dtype, shape) in enumerate(zip(self.dtypes, self.shapes, strict=True), 1):
            actual = tuple(e.variable() if size is None else size for size in shape)
            sizes += [e.size(found) for found, size in zip(actual, shape, strict=True) if size is None]
            e.frame.handles[storage := Storage(dtype)] = e.bind(relax.TupleGetItem(parcel, place))
            tensors.append(stored(storage, actual))
        if sizes:
            e.bind(e.bind(relax.TupleGetItem(parcel, 0)), relax.ShapeType(sizes))
        return tensors


def _as(e: Emitter, values: Sequence[Value], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors with the sizes that the graph states for them."""
    for value, tensor in zip(values, tensors, strict=True):
        e.agree(value.shape, tensor.shape)
    return [x.viewed(value.shape, x.order, lambda index: index) for value, x in zip(values, tensors, strict=True)]


def _capture(e: Emitter, *graphs: Graph) -> None:
    """What a subgraph reads is computed before it."""
    for graph in graphs:
        for value in graph.captured:
            e.cheap(e.tensors[value])


@emits("If")
def branch(e: Emitter, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> list[Tensor]:
    _capture(e, then_branch, else_branch)
    border, sides = _Border(e, e.node.outputs), []
    test = e.view(e.handle(e.storage(condition)), (), "bool")
    for graph in (then_branch, else_branch):
        with e.nested():
            sides.append(e.finish(border.send(e.run(graph))))
    return _as(e, e.node.outputs, border.receive(e.bind(relax.If(test, *sides))))


@emits("Loop")
def loop(e: Emitter, limit: Tensor | None, proceed: Tensor | None, *state: Tensor, body: Graph) -> list[Tensor]:
    """Relax has no loops, and a call for each round would overflow the stack. So the rounds form a binary tree."""
    node, scanned = e.node, body.outputs[1 + len(state) :]
    limit = limit and e.cheap(limit)
    _capture(e, body)
    if any(e.unknown(size) for value in scanned for size in value.shape):
        raise Unsupported("This loop stacks results whose sizes depend on the data.", "Give them fixed sizes.")
    rows = [dims.prod(value.shape) for value in scanned]
    # With a known number of rounds each stack is filled in place. Otherwise it is copied as it grows.
    rounds = None if limit is None or limit.size is None else dims.maximum(limit.size, 0)
    if not scanned or any(value.shape[0] != rounds for value in node.outputs[len(state) :]):
        rounds = None
    stacks = [
        uniform(0, x.dtype, (row * (0 if rounds is None else rounds),)) for x, row in zip(scanned, rows, strict=True)
    ]
    # The count of rounds travels as the first size of an empty tensor.
    types = [
        Type(DType.bool, ()),
        Type(DType.bool, (None, 0)),
        *body.inputs[2:],
        *(Type(x.dtype, (None,)) for x in scanned),
    ]
    border = _Border(e, types)

    def parcel(go: Tensor, count: Dim, rest: Sequence[Tensor]) -> Any:
        def formula(k: Any, _: Any) -> Any:
            wanted = go.at(k, (0,) * go.rank)
            return ex.select(ex.lt(k.size(count), limit.at(k, ())), wanted, 0) if limit else wanted

        go = e.cheap(go)
        return border.send([Tensor(DType.bool, (), (), formula=formula), uniform(0, DType.bool, (count, 0)), *rest])

    def one_round(given: Any) -> Any:
        _, counter, *rest = border.receive(given)
        count, inputs = counter.shape[0], _as(e, body.inputs[2:], rest[: len(state)])
        e.tensors.update(zip(body.inputs, [of_size(count), uniform(1, DType.bool), *inputs], strict=True))
        go, *results = e.run(body)
        grown = [
            _appended(e, stack, count * row, e.cheap(x), in_place=rounds is not None)
            for stack, row, x in zip(rest[len(state) :], rows, results[len(state) :], strict=True)
        ]
        return parcel(go, count + 1, [*results[: len(state)], *grown])

    start = parcel(proceed or uniform(1, DType.bool), 0, [*state, *stacks])
    read = [e.tensors[value] for value in body.captured] + [limit] * bool(limit)
    storages = list(dict.fromkeys(x.memory[0] for x in read if x and x.memory and not x.memory[0].read))
    callee = _repeated(e, border.type, storages, one_round)
    _, counter, *rest = border.receive(_call(e, callee, _LEVELS, start, storages))
    stacked = [x.reshaped((counter.shape[0], *y.shape)) for x, y in zip(rest[len(state) :], scanned, strict=True)]
    return _as(e, node.outputs, [*rest[: len(state)], *stacked])


def _appended(e: Emitter, stack: Tensor, used: Dim, row: Tensor, *, in_place: bool) -> Tensor:
    storage = e.storage(stack) if in_place else Storage(stack.dtype)
    shape = stack.shape if in_place else (used + dims.prod(row.shape),)
    with e.kernel(*[] if in_place else [(storage, shape)], name="append") as k:
        if not in_place:
            stack.write(k, storage, lambda index: index[0])
        row.write(k, storage, lambda index: used + ravel(index, row.shape))
    return stored(storage, shape)


def _call(e: Emitter, callee: Any, level: Any, parcel: Any, storages: Sequence[Storage], symbols: Any = None) -> Any:
    variables = e.frame.variables
    sizes = relax.ShapeExpr([level, *(variables[symbol] for symbol in (variables if symbols is None else symbols))])
    return e.bind(relax.Call(callee, [sizes, parcel, *map(e.handle, storages)]))


def _repeated(e: Emitter, parcel_type: Any, storages: Sequence[Storage], one_round: Any) -> Any:
    """A function that, while the parcel says to go on, runs one round and then itself twice, one level down."""
    symbols = list(e.frame.variables)
    with e.nested() as frame:
        level = tirx.Var("level", "int64")
        frame.variables = {symbol: tirx.Var(symbol.name or "n", "int64") for symbol in symbols}
        frame.handles = {storage: relax.Var("outer", _flat(storage.dtype)) for storage in storages}
        sizes, given = relax.Var("sizes", relax.ShapeType(ndim=1 + len(symbols))), relax.Var("state", parcel_type)
        parameters = [sizes, given, *frame.handles.values()]
        e.bind(sizes, relax.ShapeType([level, *frame.variables.values()]))
        placeholder = relax.Function.create_empty(parameters, parcel_type, is_pure=False)
        callee = e.module.add_func(placeholder.with_attr("loop", e.node.serial), "loop")
        test = e.view(e.bind(relax.TupleGetItem(given, 1)), (), "bool")
        with e.nested():
            after = later = one_round(given)
            with e.nested():
                for _ in range(2):
                    later = _call(e, callee, level - 1, later, storages, symbols)
                deeper = e.finish(later)
            running = e.finish(e.bind(relax.If(level > 0, deeper, after)))
        function = relax.Function(parameters, e.finish(relax.If(test, running, given)), parcel_type, is_pure=False)
    e.module.update_func(callee, e.module.normalize(function))
    return callee
