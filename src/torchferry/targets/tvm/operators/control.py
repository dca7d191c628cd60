"""If and Loop. Tensors cross their borders flat, with the sizes that the other side cannot know."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from torchferry.errors import Unsupported
from torchferry.graph import Dim, DType, Graph, Node, Shape, Value, dims
from torchferry.graph.ir import Type, serials
from torchferry.targets.tvm import expressions as ex
from torchferry.targets.tvm.emitter import Emitter, emits
from torchferry.targets.tvm.kernel import Kernel, Storage, ravel
from torchferry.targets.tvm.tensors import Tensor, of_size, plain, probe, stored, uniform

_LEVELS = 48
_MOST_INLINED = 128  # Nodes. A longer body hides the cost of its calls, and gains by sharing equal kernels.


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


class _Function:
    """A subgraph as a function of its own. TVM's planner of memory mixes up the tensors of nested blocks.

    It takes a shape with the sizes that it uses from around it, the tensors that it reads from there, and then `own`.
    """

    def __init__(self, e: Emitter, graph: Graph, own: Sequence[Any], result: Any, *others: Tensor) -> None:
        """`others` are read besides what the graph captures."""
        read = [e.cheap(x) for x in (*map(e.tensors.__getitem__, graph.captured), *others)]
        values: list[Value | Tensor] = [
            *e.node.outputs,
            *graph.inputs,
            *(x for node in graph.walk() for x in node.outputs),
            *read,
        ]
        trial = Kernel(e.processor, e.frame.aliases, {})  # It is never built, and only notes what is used.
        for tensor in read:
            tensor.at(trial, probe(tensor.shape))
        for size in dict.fromkeys(size for x in values for size in x.shape):
            trial.size(size)
        self.e, self.result = e, result
        self.variables = {s: tirx.Var(s.name or "n", "int64") for s in trial.symbols if s in e.frame.variables}
        self.handles = {s: relax.Var("outer", _flat(s.dtype)) for s in trial.buffers if not s.read}
        sizes = relax.Var("sizes", relax.ShapeType(list(self.variables.values())))
        self.parameters = [sizes, *self.handles.values(), *own]
        declaration = relax.Function.create_empty(self.parameters, result, is_pure=False)
        self.name = e.module.add_func(declaration.with_attr("serial", next(serials)), e.node.op.lower())

    def define(self, body: Callable[[], Any]) -> None:
        with self.e.nested() as frame:
            frame.variables, frame.handles = dict(self.variables), dict(self.handles)
            function = relax.Function(self.parameters, self.e.finish(body()), self.result, is_pure=False)
        self.e.module.update_func(self.name, self.e.module.normalize(function))

    def __call__(self, *own: Any) -> Any:
        e = self.e
        e.flush()
        sizes = relax.ShapeExpr([e.frame.variables[symbol] for symbol in self.variables])
        return e.bind(relax.Call(self.name, [sizes, *map(e.handle, self.handles), *own]))


def _either(e: Emitter, test: Any, *sides: Callable[[], Any]) -> Any:
    blocks = []
    for side in sides:
        with e.nested():
            blocks.append(e.finish(side()))
    return e.bind(relax.If(test, *blocks))


@emits("If")
def branch(e: Emitter, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> list[Tensor]:
    border = _Border(e, e.node.outputs)

    def side(graph: Graph) -> _Function:
        function = _Function(e, graph, [], border.type)
        function.define(lambda: border.send(e.run(graph)))
        return function

    test = e.view(e.handle(e.storage(condition)), (), "bool")
    return _as(e, e.node.outputs, border.receive(_either(e, test, side(then_branch), side(else_branch))))


@emits("Loop")
def loop(e: Emitter, limit: Tensor | None, proceed: Tensor | None, *state: Tensor, body: Graph) -> list[Tensor]:
    """Relax has no loops, and a call for each round would overflow the stack. So the rounds form a binary tree."""
    node, scanned = e.node, body.outputs[1 + len(state) :]
    if any(e.unknown(size) for value in scanned for size in value.shape):
        raise Unsupported("This loop stacks results whose sizes depend on the data.", "Give them fixed sizes.")
    rounds = None if limit is None or limit.size is None else dims.maximum(limit.size, 0)
    if rounds is not None and _is_plain(e, node):
        return _in_one_kernel(e, rounds, state, body)
    rows = [dims.prod(value.shape) for value in scanned]
    # With a known number of rounds each stack is filled in place. Otherwise it is copied as it grows.
    if not scanned or any(value.shape[0] != rounds for value in node.outputs[len(state) :]):
        rounds = None
    stacks = [
        uniform(0, x.dtype, (row * (0 if rounds is None else rounds),)) for x, row in zip(scanned, rows, strict=True)
    ]
    # The count of rounds travels as the first size of an empty tensor.
    types: list[Type | Value] = [
        Type(DType.bool, ()),
        Type(DType.bool, (None, 0)),
        *body.inputs[2:],
        *(Type(x.dtype, (None,)) for x in scanned),
    ]
    border = _Border(e, types)

    def parcel(go: Tensor, count: Dim, rest: Sequence[Tensor]) -> Any:
        def formula(k: Kernel, _: Any) -> Any:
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

    def subtree() -> Any:
        """One round, and then two trees that are a level lower."""
        after, lower = one_round(given), relax.ShapeExpr([level - 1])
        return _either(e, level > 0, lambda: function(lower, function(lower, after)), lambda: after)

    level, given = tirx.Var("level", "int64"), relax.Var("state", border.type)
    parameters = [relax.Var("levels", relax.ShapeType([level])), given]
    function = _Function(e, body, parameters, border.type, *filter(None, [limit]))
    function.define(
        lambda: _either(e, e.view(e.bind(relax.TupleGetItem(given, 1)), (), "bool"), subtree, lambda: given)
    )
    start = parcel(proceed or uniform(1, DType.bool), 0, [*state, *stacks])
    _, counter, *rest = border.receive(function(relax.ShapeExpr([_LEVELS]), start))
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


def _is_plain(e: Emitter, loop: Node) -> bool:
    """Whether a loop runs all of its rounds, and its body is short, straight and has the same sizes in each."""
    body, proceed = loop.attrs["body"], loop.inputs[1]
    values = [*body.inputs, *(value for node in body.nodes for value in node.outputs)]
    return (
        all(go is None or go is body.inputs[1] or go.scalar for go in (proceed, body.outputs[0]))
        and len(body.nodes) <= _MOST_INLINED
        and not any(node.subgraphs() or (node.op == "AsSize" and node.inputs != body.inputs[:1]) for node in body.nodes)
        and not any(e.unknown(size) for value in values for size in value.shape)
    )


def _in_one_kernel(e: Emitter, rounds: Dim, state: Sequence[Tensor], body: Graph) -> list[Tensor]:
    """A step of a small recurrent layer takes less time than the virtual machine needs to call its kernels."""

    def assign(target: tuple[Storage, Shape], start: Dim, x: Tensor) -> None:
        with e.kernel() as k:
            x.write(k, target[0], lambda index: start + ravel(index, x.shape))

    node, state = e.node, _as(e, body.inputs[2:], state)
    for value in body.captured:
        e.cheap(e.tensors[value])
    carried = [(Storage(x.dtype), x.shape) for x in state]
    stacks = [(Storage(x.dtype), (rounds, *x.shape)) for x in body.outputs[1 + len(state) :]]
    with e.kernel(*carried, *stacks, name="loop") as k:
        for target, x in zip(carried, state, strict=True):
            assign(target, 0, x)
        for count in k.loop(rounds):
            with e.nested():
                inputs = [of_size(count), uniform(1, DType.bool), *itertools.starmap(stored, carried)]
                e.tensors.update(zip(body.inputs, inputs, strict=True))
                # A result may read the old state, so all are copied before any of that is replaced.
                results = [stored(e.copy(x, plain(x.rank)), x.shape) for x in e.run(body)[1:]]
                for target, x in zip(carried, results, strict=False):
                    e.agree(target[1], x.shape)
                    assign(target, 0, x)
                for target, x in zip(stacks, results[len(state) :], strict=True):
                    assign(target, count * dims.prod(x.shape), x)
                e.flush()
    return _as(e, node.outputs, list(itertools.starmap(stored, [*carried, *stacks])))
