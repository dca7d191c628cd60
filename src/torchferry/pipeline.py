"""The way from a model to an optimised graph, and the checks on what a target makes of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

from torchferry import torch_private, trees
from torchferry.capture import capture
from torchferry.capture.conditions import Condition
from torchferry.capture.programs import borrow
from torchferry.checkpoints import Source
from torchferry.errors import ExportError
from torchferry.graph import Dim, DType, Graph, dims
from torchferry.graph.dims import Symbol
from torchferry.heap import free_earlier_graphs, young_collections_only
from torchferry.inputs import Call, declare_axes, label_outputs, port_names
from torchferry.model import Model
from torchferry.optimize import optimize
from torchferry.options import Options
from torchferry.verify import Verification, Verifier
from torchferry.verify.runtime import Runner
from torchferry.weights import Weights

_turn = threading.Lock()
_this_thread = threading.local()


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Exports take turns, since torch's export flags are shared by all threads."""
    if getattr(_this_thread, "exporting", False):
        raise ExportError("An export cannot start inside another. Move it out of the model's forward.")
    try:
        _this_thread.exporting = True
        with _turn, young_collections_only():
            yield
    finally:
        _this_thread.exporting = False


class Product(Protocol):
    def runner(self, graph: Graph | None = None) -> Runner:
        """What was built, as a function of the input tensors. Given another graph, the same for that."""


T = TypeVar("T", bound=Product)


class Pipeline:
    """A captured model, which can go to any target. Use it while `model` is entered."""

    def __init__(self, model: Model, call: Call, options: Options) -> None:
        self.model, self.call, self.options = model, call, options
        self.input_names = port_names("input_names", options.input_names, call.names, options.output_names)
        self.axes = declare_axes(call, self.input_names, options.dynamic_shapes, options.dynamic_axes)
        self._extra_inputs()  # A mistake in them shows now. Capture may yet narrow the axes.
        self.nonempty: list[Symbol] = []
        self.capture()
        if pinned := {symbol for symbol in self.axes.optional if symbol.low == symbol.high}:
            self.axes.fix(pinned)
            self.capture()

    def capture(self) -> None:
        options = self.options
        self.captured = capture(
            self.model,
            self.call,
            self.input_names,
            self.axes,
            options.custom,
            overridable_weights=options.overridable_weights,
        )
        free_earlier_graphs(self.captured.graph.outputs[0].g, self.captured.weights)
        graph = _failing_when_empty(self.captured.graph, self.nonempty) if self.nonempty else self.captured.graph
        defaults = [trees.name_of(path, "output") for path in self.captured.output_paths]
        names = port_names("output_names", options.output_names, defaults, self.input_names)
        ranks = {name: value.rank for name, value in zip(names, graph.outputs, strict=True)}
        self.output_names, self.output_axes = names, label_outputs(options.dynamic_axes, self.input_names, ranks)
        self.graph = optimize(graph, fold_weights=options.do_constant_folding) if options.optimize else graph
        self._write_counts = list(map(torch_private.write_count, self.captured.weights))
        self._settled = not self.captured.conditions

    def _extra_inputs(self) -> list[list[torch.Tensor]]:
        return [self.tensors_of(f"verify_inputs[{n}]", args) for n, args in enumerate(self.options.verify_inputs)]

    def tensors_of(self, label: str, args: Any, kwargs: Any = None) -> list[torch.Tensor]:
        """The tensors of other arguments, checked against what the export declares."""
        other = self.call.like(label, args, kwargs)
        sizes: dict[Symbol, int] = {}
        for name, tensor, example, shape in zip(
            self.input_names, other.tensors, self.call.tensors, self.axes.shapes, strict=True
        ):
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
                raise ExportError(f"{label} must give {name!r} as a dense tensor that holds values.")
            if (tensor.dtype, tensor.ndim) != (example.dtype, example.ndim) or not all(
                _fits(size, actual, sizes) for size, actual in zip(shape, tensor.shape, strict=True)
            ):
                raise ExportError(
                    f"{label} gives {name!r} as {tensor.dtype}{list(tensor.shape)}, "
                    f"but the export takes {example.dtype}{list(shape)}."
                )
        return other.tensors

    def check_weights(self) -> None:
        if list(map(torch_private.write_count, self.captured.weights)) != self._write_counts:
            raise ExportError("The model's weights have changed since it was captured. Export it again.")

    def deliver(self, build: Callable[[], AbstractContextManager[T]], *, verify: bool) -> tuple[T, Verification | None]:
        """Build the graph for a target, and check it. `build` keeps its work only if no error leaves its block."""
        while True:
            try:
                with contextlib.ExitStack() as stack:
                    try:
                        product = stack.enter_context(build())
                    except ExportError as error:
                        certain = [c.blocker for c in self.captured.conditions if c.frozen or not c.on_input_sizes]
                        raise ExportError([*error.blockers, *certain], error.opset) from error.__cause__
                    return product, self._checked(product, verify)
            except _AxesChanged:
                self.capture()

    def _checked(self, product: Product, verify: bool) -> Verification | None:
        if self._settled and not verify:
            return None
        verifier = Verifier(
            self.model, self.call, self.axes, self.captured, self.graph, self.output_names, product.runner
        )
        if not self._settled and (unsettled := list(verifier.unsettled())):
            if empty := _only_when_empty(unsettled):
                self.nonempty += empty
            elif optional := self.axes.optional & dims.symbols_of(*(c.holds for c in unsettled if c.on_input_sizes)):
                self.axes.fix(optional)
            else:
                raise ExportError(condition.blocker for condition in unsettled)
            raise _AxesChanged
        self._settled = True
        if not verify:
            return None
        found = verifier.verify(self._extra_inputs())
        found.notes += [
            f"When {s.name!r} is 0 the model's result has another form, and running raises an error."
            for s in self.nonempty
        ]
        found.notes += [self.model.checkpoint.note] if self.model.checkpoint else []
        return found


@contextlib.contextmanager
def captured(model: Any, args: Any, kwargs: Any, weights: Source | None, options: Options) -> Iterator[Pipeline]:
    """Take the turn, borrow the user's model and capture it."""
    with exclusively():
        borrowed, call = borrow(model, args, kwargs)
        borrowed.checkpoint = None if weights is None else Weights(model, weights)
        with borrowed:
            yield Pipeline(borrowed, call, options)


class _AxesChanged(Exception):
    """The model needs other ranges for its axes, and must be captured again."""


def _fits(size: Dim, actual: int, sizes: dict[Symbol, int]) -> bool:
    """Whether an axis can have this size, given the `sizes` of the axes before it. It is added to those."""
    if not (form := dims.linear(size)):
        return size == actual
    symbol, scale, offset = form
    value, left_over = divmod(actual - offset, scale)
    return not left_over and symbol.low <= value <= symbol.high and sizes.setdefault(symbol, value) == value


def _only_when_empty(conditions: Sequence[Condition]) -> list[Symbol]:
    """Raise to 1 the lowest size of each axis that is all that keeps one of these conditions from holding."""
    found = []
    for holds in (c.holds for c in conditions if c.holds is not None and c.on_input_sizes):
        symbols = sorted((s for s in holds.symbols if s.low == 0), key=lambda s: s.serial)
        if symbols and dims.substitute(holds, {symbol: symbol.expr + 1 for symbol in symbols}) == 1:
            found += symbols
            for symbol in symbols:
                symbol.low = 1
    return found


def _failing_when_empty(graph: Graph, symbols: Sequence[Symbol]) -> Graph:
    """Make the run fail on an empty axis, by an index out of range, where it would give a wrong answer."""
    first, *others = graph.outputs
    g = first.g
    for value, axis, size in map(g.source, symbols):
        empty = g.Equal(g.Shape(value).select(0, axis), dims.substitute(size, dict.fromkeys(symbols, 0)))
        first = g.Gather(first.unsqueeze(0), empty.to(DType.int64), axis=0)
    return Graph(graph.inputs, [first, *others], g.root)
