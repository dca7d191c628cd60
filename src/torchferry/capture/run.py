"""One recorded run of the model."""

from __future__ import annotations

import contextlib
import pickle
import random
import re
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import torch

from torchferry import torch_private, trees
from torchferry.capture import sites, syntax
from torchferry.capture.aliasing import Slot
from torchferry.capture.conditions import CaptureBuilder, Condition
from torchferry.capture.control.installing import Installer
from torchferry.capture.control.lists import DynamicList
from torchferry.capture.control.passes import converting
from torchferry.capture.control.plan import Plan, Retry
from torchferry.capture.custom import Custom, symbolic_functions
from torchferry.capture.deferred import settle_deferred
from torchferry.capture.numbers import SYMBOLIC, graph_form
from torchferry.capture.patching import orderly_interrupts
from torchferry.capture.programs import original
from torchferry.capture.recorder import Recorder
from torchferry.capture.subscripts import Subscripts
from torchferry.capture.tensor import Traced
from torchferry.capture.writes import Entangled
from torchferry.errors import Blocker, ExportError, Origin, Unsupported
from torchferry.graph import DType, Graph, Value
from torchferry.graph.dims import Dim
from torchferry.inputs import Axes, Call
from torchferry.model import Model
from torchferry.ops.quantization import STILL_OBSERVING
from torchferry.ops.values import META_REMEDY, Complex, Held, dtype_of

_MOST_RUNS = 64
_SEQUENCE_DTYPES = (torch.bool, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64)


@dataclass
class Capture:
    graph: Graph
    output_paths: list[trees.Path]
    conditions: list[Condition]  # What the graph may rely on. Each must be settled before it is used.
    probed: list[Dim]  # Settled conditions, whose two sides verification tries.
    module_outputs: list[tuple[Origin, Value]]  # Each module call's main result, as the calls ended.
    weights: list[torch.Tensor]
    customised: bool  # Whether the user gave translations.


@syntax.remembering()
def capture(
    model: Model, call: Call, names: list[str], axes: Axes, custom: Custom, *, overridable_weights: bool
) -> Capture:
    """Run the model until a run teaches the plan nothing. Without dynamic control flow, that is once."""
    _refuse_observers(model)
    plan = Plan()
    installer = Installer(plan)

    def progress() -> object:
        # Narrower ranges, learnt late in a run, can prove conditions that came earlier.
        return plan.progress(), plan.regions and [(symbol.low, symbol.high) for symbol in axes.example]

    for _ in range(_MOST_RUNS):
        before = progress()
        g = CaptureBuilder(axes.example, original)
        g.autograd = plan.autograd
        recorder = Recorder(g, model, custom, overridable_weights=overridable_weights)
        inputs = [_input(g, *port) for port in zip(names, call.tensors, axes.shapes, strict=True)]
        try:
            captured = _run(recorder, call, inputs, plan, installer)
        except Retry:
            continue
        except ExportError:
            raise
        except Exception as error:
            if not (plan.doubt_values() or (_learn_from(error, plan) and progress() != before)):
                certain = [condition.blocker for condition in g.conditions.values() if condition.holds is None]
                raise ExportError([*certain, _failure(error)]) from error
            continue
        problems = (
            [node.attrs["problem"] for node in captured.graph.walk() if node.op == "Missing"] if plan.functions else []
        )
        if (problems or captured.conditions or plan.unexplorable) and plan.doubt_values():
            continue
        for problem in problems:
            if isinstance(problem, Entangled) and problem.site:
                plan.disentangle(problem.site, problem.cause)
        if progress() == before:
            return captured
    raise ExportError(f"The model's control flow was not settled after {_MOST_RUNS} runs. Make more axes static.")


def _run(recorder: Recorder, call: Call, inputs: list[tuple[Value, Held]], plan: Plan, installer: Installer) -> Capture:
    g, model = recorder.g, recorder.model
    slots = [Slot(held, tensor.clone()) for (_, held), tensor in zip(inputs, call.tensors, strict=True)]
    module_outputs: list[tuple[Origin, Value]] = []

    def leaving(path: str, output: Any) -> None:
        first = trees.first_tensor(output)
        if not g.scope.depth and isinstance(first, Traced) and isinstance(first.slot.held, Value):
            module_outputs.append((g.origin._replace(module=path), first.slot.held))
        g.modules.pop()

    generators = _python_random_state()
    operators = contextlib.nullcontext() if plan.autograd else torch_private.whole_operators()
    # This mode slows every call into torch, so only a model that showed a need gets it.
    functions = Subscripts(autograd=plan.autograd) if plan.functions or plan.autograd else contextlib.nullcontext()
    with (
        orderly_interrupts(),
        converting(plan, installer, recorder),
        symbolic_functions(recorder),
        model.run(g.modules.append, leaving),
    ):
        g.top = sys._getframe()
        try:
            with operators, functions, recorder:
                returned = call.apply(model.function, [Traced.of(recorder, slot) for slot in slots])
            settle_deferred(g)
            results = trees.results(returned)
            outputs = [_output(recorder, leaf) for _, leaf in results]
        except Exception as error:
            plan.check_lost(error, recorder.lost)
            raise
        finally:
            g.top = None
    if _python_random_state() != generators:
        cause = "The model draws numbers from `random` or `numpy.random`, which would be frozen."
        g.conditions[cause] = Condition(None, True, Blocker(cause, "Draw them with torch.rand and its kin."))
    if not outputs:
        raise ExportError(f"The model returned no tensors, but {type(returned).__name__}.")
    return Capture(
        graph=Graph([value for value, _ in inputs], outputs, g.root),
        output_paths=[path for path, _ in results],
        conditions=list(g.conditions.values()),
        probed=list(g.probed),
        module_outputs=module_outputs,
        weights=[slot.real for slot in recorder.externals.values()],
        customised=bool(recorder.custom and recorder.custom.table),
    )


def _refuse_observers(model: Model) -> None:
    """Eval mode does not stop an observer, and a file cannot carry its statistics from call to call."""
    fixed = torch.ao.quantization.FixedQParamsFakeQuantize
    for module, path in model.paths.items():
        observes = isinstance(module, torch.ao.quantization.FakeQuantize) and not isinstance(module, fixed)
        if observes and module.observer_enabled.any() and module.fake_quant_enabled.any():  # type: ignore[operator]
            raise ExportError(f"{path or 'The model'}: {STILL_OBSERVING.cause} {STILL_OBSERVING.remedy}")


def _learn_from(error: Exception, plan: Plan) -> bool:
    """Plan a run in which this error may not come, if capture itself could have caused it."""
    if isinstance(error, RuntimeError) and "grad" in str(error):
        plan.autograd = True
    steps, trace = [], error.__traceback__
    while trace:
        if not sites.is_ours(frame := trace.tb_frame):
            steps.append(sites.Step(frame.f_code, trace.tb_lasti, frame.f_globals))
        trace = trace.tb_next
    plan.rewrite_innermost(steps[::-1])
    return not isinstance(error, Unsupported)


def _input(g: CaptureBuilder, name: str, tensor: torch.Tensor, shape: Any) -> tuple[Value, Held]:
    """A complex input or output is real in the file, with a last axis of two."""
    try:
        dtype = dtype_of(tensor.dtype)
    except Unsupported as problem:
        raise ExportError(f"Input {name!r}: {problem.cause} {problem.remedy}") from None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise ExportError(f"Input {name!r} must be a dense tensor that holds values.")
    if tensor.is_quantized:
        raise ExportError(f"Input {name!r} is quantised. Pass floats, and quantise them in the model with a QuantStub.")
    value = g.input(dtype, (*shape, 2) if tensor.is_complex() else shape, name)
    return value, Complex(value.select(-1, 0), value.select(-1, 1)) if tensor.is_complex() else value


def _output(recorder: Recorder, leaf: Any) -> Value:
    g = recorder.g
    if isinstance(leaf, DynamicList):
        if type(leaf) is not DynamicList:
            raise Unsupported("A list of dynamic length that holds tuples, or may hold None, is returned.", "Stack it.")
        if leaf.data.dtype not in _SEQUENCE_DTYPES:
            raise Unsupported(f"A list of dynamic length is returned in {leaf.data.dtype}.", "Return torch.cat of it.")
        data = _output(recorder, leaf.data)
        if leaf.axis is None:
            return g.SplitToSequence(data, axis=0, keepdims=0)
        bounds = _output(recorder, leaf.bounds)
        return g.SplitToSequence(data, bounds.slice(0, 1) - bounds.slice(0, 0, -1), axis=leaf.axis)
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
            origin = original(Origin(frame.f_code.co_filename, line, frame.f_code.co_qualname))
    if isinstance(error, Unsupported):
        return Blocker(error.cause, error.remedy, origin)
    cause = f"The model raised {type(error).__name__}: {str(error).strip().rstrip('.')}."
    if "Sym" in cause or "symbolic" in cause:
        return Blocker(cause, "A dynamic size cannot be used in this way. Make that axis static.", origin)
    if re.search(r"\bmeta\b", cause):
        return Blocker(cause, META_REMEDY, origin)
    return Blocker(cause, "Check that the model runs on the example inputs.", origin)
