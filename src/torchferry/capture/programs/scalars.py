"""What graphs do with numbers, lists, dicts and strings, as Python that lets symbolic numbers through."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from torchferry.capture.control.functions import symbolic_form, truth
from torchferry.errors import Unsupported

# Operators between tensors and numbers, or lists of some length. Their C++ kernels would freeze those.
QUERIES = {
    "size.int sym_size.int": "{0}.shape[{1}]",
    "size.default sym_size.default": "list({0}.shape)",
    "len.Tensor": "{0}.shape[0]",
    "numel sym_numel": "{0}.numel()",
    "stride.int sym_stride.int": "{0}.stride({1})",
    "stride.default sym_stride.default": "list({0}.stride())",
    "storage_offset sym_storage_offset": "{0}.storage_offset()",
    "is_contiguous": "{0}.is_contiguous()",
    "is_contiguous.memory_format sym_is_contiguous": "{0}.is_contiguous(memory_formats[{1}])",
    "item _local_scalar_dense": "{0}.item()",
    "unbind.int": "list({0}.unbind({1}))",
    "split.Tensor": "list({0}.split({1}, {2}))",
    **{f"{name}.default": f"torch.{name}({{all}})" for name in ("cat", "concat", "stack")},
    "is_nonzero": "as_bool({0})",
    "is_same_size": "equal({0}.shape, {1}.shape)",
}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%", "pow": "**"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SYMBOLS |= {"__and__": "&", "__or__": "|", "__xor__": "^", "__lshift__": "<<", "__rshift__": ">>"}
_MATH = "ceil floor sqrt exp log log10 sin cos tan tanh isnan"
_METHODS = "append extend insert remove reverse clear copy count pop popitem update setdefault get"
# TorchScript's own operators. {0} is the first argument, {all} all of them, and {rest} all but the first.
# Those that are missing here run in its interpreter, which notices a symbolic number and fixes it.
BUILTINS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()},
    **{name: f"math.{name}({{all}})" for name in _MATH.split()},
    **{name: f"{{0}}.{name}({{rest}})" for name in _METHODS.split()},
    **{name: f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    **{name: f"{name}({{all}})" for name in ("abs", "len", "list", "dict", "round", "sum")},
    "floordiv.float floordiv.int_float floordiv.float_int": "math.floor({0} / {1})",
    "divmod.int": "({0} // {1}, {0} % {1})",
    "__is__": "identical({0}, {1})",
    "__isnot__": "torch.sym_not(identical({0}, {1}))",
    "count.str": "torch.ops.aten.count.str({all})",  # Its end of -1 is not Python's.
    "_tensor_to_list": "{0}.tolist()",
    "neg": "-{0}",
    "fabs": "abs({0})",
    "log.int_int log.float_float log.int_float log.float_int": "math.log({0}) / math.log({1})",
    "eq": "equal({0}, {1})",
    "ne": "torch.sym_not(equal({0}, {1}))",
    "eq.enum": "{0}.name == {1}.name",
    "ne.enum": "{0}.name != {1}.name",
    "__not__": "torch.sym_not({0})",
    "min": "smallest({all})",
    "max": "largest({all})",
    "all": "fold_bools(operator.and_, {0}, True)",
    "any": "fold_bools(operator.or_, {0}, False)",
    "Bool": "as_bool({0})",
    "Int IntImplicit": "as_int({0})",
    "Float FloatImplicit": "as_float({0})",
    "ScalarImplicit": "{0}.item()",
    "NumToTensor": "number_tensor({0})",
    "tensor as_tensor": "new_tensor({all})",
    "as_tensor.default": "torch.ops.aten.as_tensor({0}, dtype={1}, device={2})",
    "__range_length": "range_length({all})",
    "__derive_index": "{1} + {0} * {2}",
    "__round_to_zero_floordiv": "as_int({0} / {1})",
    "Size _unwrap_optional unchecked_unwrap_optional": "{0}",
    "add_.t": "{0}.extend({1})",
    "mul_.t": "operator.imul({0}, {1})",
    "__getitem__ select.t": "{0}[{1}]",
    "slice.t slice.str": "{0}[{1}:{2}:{3}]",
    "__contains__": "{1} in {0}",
    "Delete": "operator.delitem({0}, {1})",
    "sort": "{0}.sort(reverse={1})",
    "str": "str({0})",
    "EnumName": "{0}.name",
    "EnumValue": "{0}.value",
    "data": "{0}.detach()",
    "numpy_T": "{0}.T",
    "mT": "{0}.mT",
    "broadcast_shapes _infer_size": "list(torch.broadcast_shapes({all}))",
    "__interpolate": "torch.nn.functional.interpolate({all})",
}


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: form for names, form in table.items() for name in names.split()}


_QUERIES, _BUILTINS = _by_name(QUERIES), _by_name(BUILTINS)


def python_form(name: str, overload: str, arguments: list[str], *, dispatched: bool) -> str | None:
    """The expression for an operator such as "aten::add", or None if the operator itself should be called.

    An ExportedProgram leaves off a last argument that has its default, which is 0 for all of these.
    """
    namespace, _, name = name.partition("::")
    for table in ([_QUERIES] if dispatched else [_QUERIES, _BUILTINS]) if namespace in ("aten", "prim") else []:
        if form := table.get(f"{name}.{overload or 'default'}") or table.get(name):
            return form.format(*arguments, 0, all=", ".join(arguments), rest=", ".join(arguments[1:]))
    return None


def fold_bools(combine: Any, items: Any, start: bool) -> Any:
    return functools.reduce(combine, map(truth, items), start)


def equal(a: Any, b: Any) -> Any:
    """Python would take the truth of each pair in two lists, and so branch on it."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and fold_bools(operator.and_, map(equal, a, b), True)
    return a == b


def identical(a: Any, b: Any) -> Any:
    return a == b if all(isinstance(x, bool | torch.SymBool) for x in (a, b)) else a is b


def range_length(start: Any, stop: Any, step: Any) -> Any:
    span, step = (stop - start, step) if step > 0 else (start - stop, -step)
    return torch.sym_max((span + step - 1) // step, 0)


def number_tensor(x: Any) -> torch.Tensor:
    """At the number's full width, as TorchScript holds one."""
    wide = {float: torch.float64, torch.SymFloat: torch.float64, complex: torch.complex128}
    return symbolic_form(torch.tensor)(x, dtype=wide.get(type(x)))


def new_tensor(data: Any, dtype: int | None, device: Any, requires_grad: bool = False) -> torch.Tensor:
    return symbolic_form(torch.tensor)(data, dtype=None if dtype is None else dtypes()[dtype], device=device)


def code_of(option: torch.dtype | torch.layout | torch.memory_format) -> int:
    """TorchScript holds these as ints, and converts them wherever an operator takes one."""
    return torch.ops.aten.add.int(option, 0)


@functools.cache
def dtypes() -> dict[int, torch.dtype]:
    known = {x for x in vars(torch).values() if isinstance(x, torch.dtype)}
    return {code_of(x): x for x in known}


def formatted(template: str, *values: Any) -> str:
    head, *pieces = template.split("{}")
    return head + "".join(f"{value}{piece}" for value, piece in zip(values, pieces, strict=False))


def refuse(what: str) -> None:
    raise Unsupported(f"TorchScript's {what} cannot be exported.", "Export the Python model, or write it without that.")


# What generated code may name.
NAMES = {
    "math": math,
    "operator": operator,
    "torch": torch,
    "memory_formats": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
    "as_bool": truth,
    **{f"as_{kind.__name__}": symbolic_form(kind) for kind in (int, float)},
    "smallest": symbolic_form(min),
    "largest": symbolic_form(max),
    **{f.__name__: f for f in (fold_bools, equal, identical, range_length, number_tensor, new_tensor)},
    "formatted": formatted,
    "refuse": refuse,
}
