"""The dispatch mode: run each operator on the real tensors, and record what it means."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry import torch_private
from torchferry.capture.aliasing import Slot, replay_by_slice
from torchferry.capture.autocast import autocast_arguments
from torchferry.capture.conditions import CaptureBuilder
from torchferry.capture.custom import Custom, aten_fallback, custom_translation, python_kernel
from torchferry.capture.deferred import settle_deferred
from torchferry.capture.numbers import SYMBOLIC, concrete, graph_form, symbolic_number
from torchferry.capture.operators import Arguments, Operator, flatten, operator_of, shaped_like
from torchferry.capture.special import SPECIAL
from torchferry.capture.strides import contiguous_by_chance, is_view_of
from torchferry.capture.tensor import Traced, stretched
from torchferry.capture.writes import Writes
from torchferry.errors import Unsupported
from torchferry.graph import DType, Shape, Value, dims
from torchferry.graph.builder import SMALL
from torchferry.graph.ir import Type
from torchferry.model import Model
from torchferry.ops.quantized_tensors import Packed, Quantizing, is_constant, stored_quantized
from torchferry.ops.values import Complex, Held, dtype_of, from_parts, parts, stored

aten = torch.ops.aten
_SEQUENCES = (list, tuple)
_LONGEST_FOLD = 64  # Each stored value is computed from the weights, so long chains would take quadratic time.
_MAY_COPY = ("aten::contiguous", "aten::reshape", "aten::flatten")


class Recorder(torch_private.DispatchMode):
    def __init__(self, g: CaptureBuilder, model: Model, custom: Custom, *, overridable_weights: bool) -> None:
        super().__init__()
        self.g, self.model, self.overridable_weights = g, model, overridable_weights
        self.externals: dict[int, Slot] = {}
        self.packed: dict[int, Packed] = {}
        self.custom: Custom | None = custom  # None while only the sizes of a result are wanted.
        self.pointers_taken = 0
        self.writes = Writes(self)
        self.lost: dict[str, tuple[Any, str]] = {}  # Variables that a branch or loop left without a value.
        self.decomposing: list[Operator] = []
        self._fold_lengths: dict[Value, int] = {}  # How many operators lie between a value and its weights.
        self._short_sizes: dict[dims.Dim, dims.Dim] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        if not self.decomposing:
            self.g.origin = self.g.here()
        arguments = operator.bind(args, kwargs or {})
        if self.g.deferred:
            settle_deferred(self.g, None if self.decomposing else operator.translation, arguments)
        if torch_private.in_autocast_block() and not self.decomposing:
            arguments = autocast_arguments(self, operator, arguments)
        if not self.g.autograd:
            return self.record(operator, arguments)
        with torch.no_grad(), torch_private.whole_operators():
            return self.record(operator, arguments)

    def real_of(self, slot: Slot) -> torch.Tensor:
        """The example's tensor. On a path that the example does not take, one of that path's sizes."""
        example = self.g.example
        if not example.speculative:
            return slot.real
        if slot not in example.stand_ins:
            shape = self.g.example_shape(slot.held.shape, slot.real.shape)
            with torch_private.without_modes():
                example.stand_ins[slot] = slot.real if shape == slot.real.shape else stretched(slot.real, shape)
        return example.stand_ins[slot]

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        if isinstance(tensor, Traced):
            if tensor.recorder is self:
                return tensor.slot
            tensor = tensor.slot.real
        if id(tensor) not in self.externals:
            name = self.model.weight_names.get(id(tensor), "")
            with torch_private.without_modes():
                try:
                    store = stored_quantized if tensor.is_quantized else stored
                    held = store(self.g, tensor, name, overridable=self.overridable_weights and bool(name))
                except Unsupported as problem:
                    held = self.missing(problem, [], tensor)
            self.externals[id(tensor)] = Slot(held, tensor, external=True)
            self.writes.meet(tensor)
        return self.externals[id(tensor)]

    def real(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return (self.real_of(x.slot) if x.recorder is self else x.slot.real) if isinstance(x, Traced) else x
        if isinstance(x, _SEQUENCES):
            return [self.real(item) for item in x]
        return x.node.hint if isinstance(x, SYMBOLIC) else x

    def symbolic(self, x: Any, fixed: bool = False) -> Any:
        if isinstance(x, torch.Tensor):
            return self.slot_of(x).read()
        if isinstance(x, _SEQUENCES):
            return [self.symbolic(item, fixed) for item in x]
        if isinstance(x, SYMBOLIC):
            return concrete(x) if fixed else graph_form(x)
        return x

    def record(self, operator: Operator, arguments: Arguments) -> Any:
        return SPECIAL.get(operator.packet, Recorder.record_plainly)(self, operator, arguments)

    def record_plainly(self, operator: Operator, arguments: Arguments) -> Any:
        if operator.written and not (operator.translation and operator.written[0] in range(len(arguments))):
            return self.writes.record(operator, arguments)
        changed = [x for key in operator.side_effects(arguments) for x in flatten(arguments[key]) if x is not None]
        for tensor in changed:
            self.writes.before(self.slot_of(tensor))
        reals = {key: self.real(x) for key, x in arguments.items()}
        results = self._run(operator, arguments, reals)
        flat = flatten(results)
        # A list of tensors that is empty for the example need not always be.
        gives = "List[Tensor]" in operator.returns or any(isinstance(x, torch.Tensor | int | float) for x in flat)
        if not gives and not changed:
            if isinstance(results, torch.ScriptObject):
                self._check_packing(operator, arguments)
            return results  # A check, a print or a profiler's mark.
        wrapped = self._results(operator, arguments, reals, flat)
        for tensor in changed:
            problem = Unsupported(
                f"This uses what {operator.packet} wrote in place.", "Do not read it after that call."
            )
            slot = self.slot_of(tensor).root
            slot.held = self.missing(problem, [slot.held], slot.real)
        return shaped_like(results, iter(wrapped))

    def _check_packing(self, operator: Operator, arguments: Arguments) -> None:
        """What goes into a packed object is stored from the example."""
        tensors = [x for x in flatten(list(arguments.values())) if isinstance(x, torch.Tensor)]
        if not all(is_constant(part) for x in tensors for part in parts(self.slot_of(x).read())):
            self.g.depend(None, f"{operator.packet} packs a tensor that varies.", "Pack weights outside forward.")

    def _run(self, operator: Operator, arguments: Arguments, reals: Arguments) -> Any:
        def harmless(x: Any) -> Any:
            varies = isinstance(x, Traced) and x.dtype is torch.int64 and not parts(x.slot.held)[0].static
            return torch.zeros_like(self.real(x)) if varies else self.real(x)

        try:
            return operator.call(reals)
        except (IndexError, RuntimeError):
            if not self.g.example.speculative:
                raise
        # The example's indices need not suit a path that it does not take.
        return operator.call(torch_private.tree_map(harmless, arguments))

    def _results(self, operator: Operator, arguments: Arguments, reals: Arguments, results: list[Any]) -> list[Any]:
        custom = custom_translation(self, operator, arguments, results)
        translation = custom or operator.translation
        operands = {
            key: self.symbolic(x, bool(translation and translation.wants_concrete(key))) for key, x in arguments.items()
        }
        inputs = [x for x in flatten(list(operands.values())) if isinstance(x, Value | Complex | dims.Expr)]
        values = [part for x in inputs if not isinstance(x, dims.Expr) for part in parts(x)]
        static = not any(isinstance(x, dims.Expr) for x in inputs) and all(x.static for x in values)
        static = static and not operator.is_random and not operator.is_uninitialised and not custom
        tensors = [x for x in flatten(list(arguments.values())) if isinstance(x, torch.Tensor)]
        dtype = next((x.dtype for x in results if isinstance(x, torch.Tensor)), torch.bool)
        if operator.quantizes or any(x.is_quantized for x in tensors):
            translation, static = Quantizing(translation, operator.name, results, self.packed), False

        def translate(operands: Arguments) -> Any:
            try:
                return translation(self.g, operands, reals, dtype) if translation else NotImplemented
            except (AttributeError, IndexError, TypeError, ValueError) as error:  # Not the model's, which ran.
                cause = (
                    f"{operator.packet} could not be translated for these arguments ({type(error).__name__}: {error})."
                )
                raise Unsupported(cause, "This is a fault in torchferry: please report it.") from error

        small = static and all(x.known is not None for x in values)
        small = small and all(x.numel() <= SMALL for x in results if isinstance(x, torch.Tensor))
        held: Any = NotImplemented
        try:
            if not (small and (translation or not any(is_view_of(x, reals.get(0)) for x in results))):
                held = translate(operands)
                if held is NotImplemented:
                    decomposed, exact = self.decompose(operator, arguments)
                    if exact and len(decomposed) == len(results):
                        return decomposed
                    held = [self.symbolic(x) for x in decomposed]
                held = [self.fitted(x, real, values) for x, real in zip(flatten(held), results, strict=True)]
                small = static and self._better_stored(held, values)
        except Unsupported as problem:
            small, held = static, aten_fallback(self, operator, arguments, operands, results)
            held = [self.fitted(x, real, values) for x, real in zip(held, results, strict=False)]
            held = held or [self.missing(problem, values, real) for real in results]
        if small:
            held = [stored(self.g, x.clone()) if isinstance(x, torch.Tensor) else x for x in results]
        return [
            self._traced(operator, x, real, tensors, functools.partial(_replayed, translate, operands, place))
            if isinstance(real, torch.Tensor)
            else self._number(x, real)
            for place, (x, real) in enumerate(zip(held, results, strict=True))
        ]

    def _traced(
        self,
        operator: Operator,
        held: Held,
        real: torch.Tensor,
        operands: list[torch.Tensor],
        replay: Callable[[Held, Held], Held],
    ) -> torch.Tensor:
        """A result as the model gets it: a new tensor, a view of an operand, or that operand itself."""
        base = next((x for x in operands if is_view_of(real, self.real(x))), None)
        if base is None:
            return Traced.of(self, Slot(held, real))
        parent = self.slot_of(base)
        if operator.packet in _MAY_COPY and contiguous_by_chance(parent):
            slot = Slot(held, real.clone(), twins=[(parent.root, None)])
            parent.root.twins = [*parent.root.twins, (slot, None)]
            return Traced.of(self, slot)
        if real is parent.real and held is parent.held and not self.g.autograd:
            return base
        again = replay_by_slice(held, parent.held) or functools.partial(replay, parent.held)
        return Traced.of(self, Slot(held, real, parent, again))

    def decompose(self, operator: Operator, arguments: Arguments) -> tuple[list[Any], bool]:
        """Record PyTorch's own breakdown of one call. Also says whether eager PyTorch runs just that."""
        outermost = (self.decomposing or [operator])[0]
        ways = [
            torch_private.composite_kernel(operator.overload),
            torch_private.reference_decomposition(operator.overload),
            python_kernel(self, operator),
        ]
        if operator.viewing:
            ways.insert(1, operator.viewing.overload)
        detail = ""
        for way in filter(None, ways) if operator not in self.decomposing else ():
            self.decomposing.append(operator)
            try:
                with self:
                    results = operator.call(arguments, way)
                if results is not NotImplemented:
                    return flatten(results), way is ways[0]
            except Exception as error:  # The real call worked, so the fault is not the user's.
                detail = " at dynamic sizes" if "symbolic" in str(error) else " for these arguments"
            finally:
                self.decomposing.pop()
        inner = f" (it needs {operator.packet})" if operator.packet != outermost.packet else ""
        remedy = (
            "Make the axes static, or give it one with custom_translation_table=."
            if "sizes" in detail
            else "Give it one with custom_translation_table=."
        )
        raise Unsupported(f"{outermost.packet} has no ONNX form{detail}{inner}.", remedy)

    def fitted(self, held: Any, real: Any, inputs: list[Value]) -> Any:
        """Give a translation's result the real dtype, and check its sizes against the real ones."""
        if not isinstance(real, torch.Tensor):
            return held
        if isinstance(held, Complex):
            return Complex(self.fitted(held.real, real, inputs), self.fitted(held.imag, real, inputs))
        value: Value = held.to(dtype_of(real.dtype))
        if value.shape == real.shape:
            return value
        g = self.g
        g.note_sizes(value, real.shape)
        examples = [g.example_of(size) for size in value.shape]
        fits = g.example.speculative or all(e in (None, n) for e, n in zip(examples, real.shape, strict=False))
        if value.rank != real.ndim or not fits:
            cause = f"The translation gave {value}, but PyTorch gave {tuple(real.shape)}."
            problem = Unsupported(cause, "This is a fault in torchferry: please report it.")
            return parts(self.missing(problem, inputs, real))[0]
        if None in examples or any(map(dims.is_unwieldy, value.shape)):
            shape = map(self._short, value.shape, examples)
            return self.fitted(g.shaped(g.Identity(value), tuple(shape)), real, inputs)
        return value

    def _short(self, size: dims.Dim, example: int | None) -> dims.Dim:
        """A new symbol, read at run time, for a size that has no example or whose formula has grown too long."""
        if example is None:
            return dims.Symbol().expr
        if dims.is_unwieldy(size) and size not in self._short_sizes:
            low, high = dims.interval(size)
            self.g.learn(self._short_sizes, size, dims.Symbol("", max(low, 0), high).expr)
        return self._short_sizes.get(size, size)

    def missing(self, problem: Unsupported, inputs: list[Any], real: Any, known_shape: Shape | None = None) -> Any:
        if not isinstance(real, torch.Tensor):
            if real is not None:
                self.g.depend(None, problem.cause, problem.remedy)
            return real
        values = [part for x in inputs for part in parts(x)]
        # Guess which axes stay dynamic, so that later lines raise no errors that are not their own.
        dynamic = {self.g.example_of(size): size for x in values for size in x.shape if isinstance(size, dims.Expr)}
        shape = known_shape or tuple(dynamic.get(size, size) for size in real.shape)
        try:
            dtype = dtype_of(real.dtype)
        except Unsupported:
            dtype = DType.float32
        return from_parts(*self.g.missing(problem, values, [Type(dtype, shape)] * (1 + real.is_complex())))

    def _number(self, held: Any, real: Any) -> Any:
        """An operator's result that is no tensor. Its C++ caller takes only a plain number."""
        number = symbolic_number(self.g, held, real) if isinstance(held, Value) else real
        return concrete(number) if isinstance(number, SYMBOLIC) else number

    def item(self, tensor: torch.Tensor) -> Any:
        with torch_private.without_modes():
            example = self.real(tensor).item()
        if not self.g.top:
            return example
        held = self.slot_of(tensor).read()
        if isinstance(held, Complex):
            return self.missing(
                Unsupported("A complex number is taken from a tensor.", "Keep it a tensor."), [], example
            )
        return symbolic_number(self.g, held, example)

    def _better_stored(self, held: list[Any], weights: list[Value]) -> bool:
        """Whether results made from weights alone are best taken from the run, and not folded from the graph."""
        values = [part for x in held if isinstance(x, Value | Complex) for part in parts(x)]
        length = 1 + max((self._fold_lengths.get(weight, 0) for weight in weights), default=0)
        for value in values:
            self._fold_lengths.setdefault(value, 0 if value in weights else length)
        folds = length < _LONGEST_FOLD and all(value.static for value in values)
        if folds or not all(dims.is_static(value.shape) for value in values):
            return False
        return sum(value.byte_size for value in values) <= 4 * sum(weight.byte_size for weight in weights) + SMALL


def _replayed(translate: Callable[[Arguments], Any], operands: Arguments, place: int, base: Held, new: Held) -> Held:
    """One result of an operator that gives views, with `new` in place of the `base` among its first operand."""
    first = [new if x is base else x for x in operands[0]] if isinstance(operands[0], list) else new
    results = translate(operands | {0: first}) if any(x is base for x in flatten(operands[0])) else NotImplemented
    if results is NotImplemented:
        raise Unsupported("A tensor is written while this kind of view of it is in use.", "Clone the view first.")
    return flatten(results)[place]
