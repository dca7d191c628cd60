"""One recorded run of the model."""

from __future__ import annotations

import pickle
import random
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import torch

from torchferry import torch_private, trees
from torchferry.capture import sites
from torchferry.capture.aliasing import Slot
from torchferry.capture.conditions import CaptureBuilder, Condition
from torchferry.capture.numbers import SYMBOLIC, graph_form
from torchferry.capture.recorder import Recorder
from torchferry.capture.tensor import Traced
from torchferry.errors import Blocker, ExportError, Origin, Unsupported
from torchferry.graph import DType, Graph, Value
from torchferry.graph.dims import Expr
from torchferry.inputs import Axes, Call
from torchferry.model import Model
from torchferry.ops.values import Complex, Held, dtype_of


@dataclass
class Capture:
    graph: Graph
    output_paths: list[trees.Path]
    conditions: list[Condition]  # What the graph may rely on. Each must be settled before it is used.
    harmless: list[Expr]
    module_outputs: list[tuple[Origin, Value]]  # Each module call's main result, as the calls ended.
    weights: list[torch.Tensor]


def capture(model: Model, call: Call, names: list[str], axes: Axes, *, overridable_weights: bool) -> Capture:
    g = CaptureBuilder(axes.example)
    recorder = Recorder(g, model, overridable_weights=overridable_weights)
    inputs, traced = [], []
    for name, tensor, shape in zip(names, call.tensors, axes.shapes, strict=True):
        value, held = _input(g, name, tensor, shape)
        inputs.append(value)
        traced.append(Slot(held, tensor.clone()))
    module_outputs: list[tuple[Origin, Value]] = []

    def leaving(path: str, output: Any) -> None:
        first = trees.first_tensor(output)
        if not g.scope.depth and isinstance(first, Traced) and isinstance(first.slot.held, Value):
            module_outputs.append((g.origin._replace(module=path), first.slot.held))
        g.modules.pop()

    generators = _python_random_state()
    try:
        with model.run(g.modules.append, leaving), torch_private.exporting_flags():
            g.top = sys._getframe()
            with torch_private.whole_operators(), recorder:
                returned = call.apply(model.function, [Traced.of(recorder, slot) for slot in traced])
            results = trees.results(returned)
            outputs = [_output(recorder, leaf) for _, leaf in results]
    except ExportError:
        raise
    except Exception as error:
        raise ExportError([*(c.blocker for c in g.conditions.values() if c.holds is None), _failure(error)]) from error
    finally:
        g.top = None
    if _python_random_state() != generators:
        cause = "The model draws numbers from `random` or `numpy.random`, which would be frozen."
        g.conditions[cause] = Condition(None, True, Blocker(cause, "Draw them with torch.rand and its kin."))
    if not outputs:
        raise ExportError(f"The model returned no tensors, but {type(returned).__name__}.")
    weights = [slot.real for slot in recorder.externals.values()]
    graph = Graph(inputs, outputs, g.root)
    return Capture(
        graph, [path for path, _ in results], list(g.conditions.values()), list(g.harmless), module_outputs, weights
    )


def _input(g: CaptureBuilder, name: str, tensor: torch.Tensor, shape: Any) -> tuple[Value, Held]:
    """A complex input or output is real in the file, with a last axis of two."""
    try:
        dtype = dtype_of(tensor.dtype)
    except Unsupported as problem:
        raise ExportError(f"Input {name!r}: {problem.cause} {problem.remedy}") from None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise ExportError(f"Input {name!r} must be a dense tensor that holds values.")
    value = g.input(dtype, (*shape, 2) if tensor.is_complex() else shape, name)
    return value, Complex(value.select(-1, 0), value.select(-1, 1)) if tensor.is_complex() else value


def _output(recorder: Recorder, leaf: Any) -> Value:
    g = recorder.g
    if not isinstance(leaf, torch.Tensor):
        kinds = {DType.bool: (bool, torch.SymBool), DType.int64: (int, torch.SymInt), DType.float32: object}
        dtype = next(dtype for dtype, kind in kinds.items() if isinstance(leaf, kind))  # type: ignore[arg-type]
        return g.tensor(graph_form(leaf) if isinstance(leaf, SYMBOLIC) else leaf, dtype)
    held = recorder.slot_of(leaf).read()
    return (
        g.Concat(held.real.unsqueeze(-1), held.imag.unsqueeze(-1), axis=held.rank)
        if isinstance(held, Complex)
        else held
    )


def _python_random_state() -> Any:
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), numpy_random and pickle.dumps(numpy_random.get_state(legacy=False))


def _failure(error: Exception) -> Blocker:
    origin = Origin()
    for frame, line in traceback.walk_tb(error.__traceback__):
        if sites.is_users(frame):
            origin = Origin(frame.f_code.co_filename, line, frame.f_code.co_qualname)
    if isinstance(error, Unsupported):
        return Blocker(error.cause, error.remedy, origin)
    cause = f"The model raised {type(error).__name__}: {str(error).strip().rstrip('.')}."
    if "Sym" in cause or "symbolic" in cause:
        return Blocker(cause, "A dynamic size cannot be used in this way. Make that axis static.", origin)
    return Blocker(cause, "Check that the model runs on the example inputs.", origin)
