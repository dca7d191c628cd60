"""Translations from the user's table, those of `torch.onnx.ops`, and ATen nodes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private
from torchferry.capture.custom.building import CustomBuilder, Shapes
from torchferry.capture.custom.tracing import traced_shapes
from torchferry.capture.operators import Arguments, Operator
from torchferry.errors import Unsupported
from torchferry.graph import Builder, DType, Value, dims
from torchferry.graph.foreign import ATEN_DOMAIN
from torchferry.graph.ir import Type
from torchferry.ops.registry import Translation

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

_SIZED_BY_VALUES = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def custom_translation(
    recorder: Recorder, operator: Operator, arguments: Arguments, results: list[Any]
) -> Translation | None:
    """The translation of this one call, if it is not ours."""
    if recorder.custom is None or not (recorder.custom.table or operator.name in _ONNX_OPS):
        return None
    table = recorder.custom.table
    function = table.get(operator.name if "." in operator.name else f"{operator.name}.default")
    function = function or table.get(operator.packet) or _ONNX_OPS.get(operator.name)
    return function and _Given(function, operator, _builder(recorder, operator, arguments, results))


def _builder(recorder: Recorder, operator: Operator, arguments: Arguments, results: list[Any]) -> CustomBuilder:
    def find_shapes() -> Shapes | None:
        given = torch_private.tree_flatten(arguments)[0]
        sizes = [size for x in given for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
        settled = operator.packet.startswith("aten::") and set(operator.overload.tags).isdisjoint(_SIZED_BY_VALUES)
        ways = [torch_private.fake_kernel(operator.overload), None if operator.written else operator.overload]
        shapes = traced_shapes(recorder, *(functools.partial(operator.call, arguments, way) for way in ways if way))
        if shapes is None and settled and not any(isinstance(size, torch.SymInt) for size in sizes):
            return [tuple(torch.as_tensor(x).shape) for x in results if x is not None]
        return shapes

    assert recorder.custom
    return CustomBuilder(recorder.g, recorder.custom, results, find_shapes)


class _Given(Translation):
    """It may leave off arguments that have their defaults. NotImplemented hands the call back to us."""

    def __init__(self, function: Callable[..., Any], operator: Operator, builder: CustomBuilder) -> None:
        super().__init__(self._call, operator.packet.removeprefix("aten::"))
        self.given, self.operator, self.builder = function, operator, builder
        self.parameters = list(inspect.signature(function).parameters.values())[1:]

    @functools.cached_property
    def kinds(self) -> dict[int | str, str]:
        keywords = self.operator.keyword_defaults
        kinds: dict[int | str, str] = dict.fromkeys(keywords, "Any")
        for place, p in enumerate(self.parameters):
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                key = p.name if p.kind is p.KEYWORD_ONLY or p.name in keywords else place
                kinds[key] = str(getattr(p.annotation, "__name__", p.annotation)).removesuffix(" | None")
        return kinds

    def __call__(self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype) -> Any:
        owner = f"The translation of {self.operator.name}"
        held = self.builder.run(owner, lambda: self.apply(g, arguments, reals, result))
        ours = self.operator.translation
        if held is NotImplemented and ours:
            fixed = {key: _fixed(g, x) for key, x in arguments.items() if ours.wants_concrete(key)}
            return ours(g, arguments | fixed, reals, result)
        return held

    def _call(self, g: Builder, *args: Any, **kwargs: Any) -> Any:
        forms, defaults = [p.kind for p in self.parameters], self.operator.keyword_defaults
        count = len(args)
        if inspect.Parameter.VAR_POSITIONAL not in forms:
            taken = sum(isinstance(key, int) for key in self.kinds)
            while count > taken and _is_default(args[count - 1], self.operator.defaults[count - 1]):
                count -= 1
        declared = {p.name: p for p in self.parameters}
        required = {
            name: x
            for name, x in defaults.items()
            if name in declared and declared[name].default is inspect.Parameter.empty
        }
        if inspect.Parameter.VAR_KEYWORD not in forms:
            kwargs = {k: x for k, x in kwargs.items() if k in declared or not _is_default(x, defaults.get(k))}
        return self.given(self.builder, *args[:count], **required | kwargs)


def _is_default(x: Any, default: Any) -> bool:
    return not isinstance(x, Value | dims.Expr) and bool(x == default)


def _fixed(g: Builder, x: Any) -> Any:
    if isinstance(x, Value):
        raise Unsupported("An argument of this operator is known only at run time.", "Translate that case too.")
    return [_fixed(g, item) for item in x] if isinstance(x, list) else g.fixed(x) if isinstance(x, dims.Expr) else x


def _symbolic(g: CustomBuilder, inputs: list[Any], name: str, dtypes: Any, **encoded: Any) -> Any:
    """`torch.onnx.ops.symbolic` packs its attributes into one list for each type."""
    lists = {"i": encoded["attr_ints"], "f": encoded["attr_floats"], "s": encoded["attr_strs"]}
    fields = zip(encoded["attr_keys"], encoded["attr_types"], encoded["attr_pos"], strict=True)
    attributes = {key: lists[kind[0]][a:b] if kind[1:] else lists[kind][a] for key, kind, (a, b) in fields}
    pairs = zip(dtypes, encoded["shapes"], strict=True) if "shapes" in encoded else [(dtypes, encoded["shape"])]
    types = [Type(DType(dtype), shape) for dtype, shape in pairs]
    name = f"{encoded.get('domain', '')}::{name}"
    return g.node(name, inputs, attributes, types, version=encoded.get("version"), placeholder=True)


def _rotary_embedding(g: CustomBuilder, x: Value, *others: Value | None, **attributes: Any) -> Any:
    if g.opset < 23 or x.dtype not in (DType.float32, DType.float16):
        return NotImplemented
    return g.op("RotaryEmbedding", x, *others, like=x, **attributes)


def _attention(g: CustomBuilder, *inputs: Value | None, **attributes: Any) -> Any:
    """Traced instead wherever PyTorch's function and ONNX's operator mean different things."""
    q, k, v, mask, past, _ = inputs
    assert q and k and v
    differs = (past and attributes.get("is_causal")) or attributes.get("qk_matmul_output_mode")
    differs = differs or (attributes.get("softcap") and (mask or attributes.get("is_causal")))
    if g.opset < 23 or q.dtype not in (DType.float32, DType.float16) or differs:
        return NotImplemented
    return g.op("Attention", *inputs, like=g.results, **attributes)


_ONNX_OPS: dict[str, Callable[..., Any]] = {
    "onnx_symbolic::_symbolic": _symbolic,
    "onnx_symbolic::_symbolic_multi_out": _symbolic,
    "onnx::RotaryEmbedding.opset23": _rotary_embedding,
    "onnx::Attention.opset23": _attention,
}


def aten_fallback(
    recorder: Recorder, operator: Operator, arguments: Arguments, operands: Arguments, results: list[Any]
) -> list[Any]:
    """If it was asked for, an ATen node that names the operator. Strings are attributes, and the rest inputs."""
    if not (recorder.custom and recorder.custom.aten_fallback and all(map(torch.is_tensor, results))):
        return []
    packet, _, overload = operator.name.removeprefix("aten::").partition(".")
    inputs, attributes = [], {"operator": packet, "overload_name": overload}
    for place, parameter in enumerate(operator.parameters):
        x = operands.get(parameter.name if parameter.keyword_only else place, parameter.default)
        if isinstance(x, str | torch.device | torch.layout | torch.memory_format | torch.dtype):
            attributes[parameter.name] = str(x)
        else:
            inputs += x if isinstance(x, list) and "Tensor" in parameter.type else [x]
    g = _builder(recorder, operator, arguments, results)
    try:
        return g.node(f"{ATEN_DOMAIN}::ATen", inputs, attributes, g.results)
    except (Unsupported, TypeError):  # No node can take or give this.
        return []
