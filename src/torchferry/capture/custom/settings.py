"""What one export was told about custom operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchferry import torch_private
from torchferry.errors import Blocker


@dataclass(frozen=True)
class Custom:
    opset: int = 0
    # By "aten::add.Tensor", by "aten::add" for every overload, or by autograd.Function.
    table: Mapping[Any, Callable[..., Any] | None] = field(default_factory=dict)
    versions: Mapping[str, int] = field(default_factory=dict)
    aten_fallback: bool = False

    @staticmethod
    def of(opset: int, table: Mapping[Any, Any] | None, versions: Mapping[str, int] | None, fallback: bool) -> Custom:
        return Custom(opset, {_key(key): value for key, value in (table or {}).items()}, versions or {}, fallback)


def _key(key: Any) -> Any:
    """None for what names no operator."""
    if isinstance(key, type) and issubclass(key, torch.autograd.Function):
        return key
    return torch_private.operator_name(key)


def _uses_onnxscript(function: Any) -> bool:
    """A compiled script function, or a plain one that names an opset of onnxscript."""
    code, used = getattr(function, "__code__", None), [function]
    if code and not type(function).__module__.startswith("onnxscript"):
        used += [function.__globals__.get(name) for name in code.co_names]
        used += [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    homes = (x.__name__ if isinstance(x, type(torch)) else type(x).__module__ for x in used)
    return any(home.startswith("onnxscript") for home in homes)


def table_problems(table: Any) -> Iterator[Blocker]:
    if not isinstance(table, Mapping):
        yield Blocker(f"custom_translation_table={table!r} must be a dict from operators to functions.")
        return
    for key, function in table.items():
        name = _key(key)
        if name is None:
            yield Blocker(
                f"custom_translation_table has the key {key!r}, which is no operator.",
                "Use one such as torch.ops.aten.gelu.default, a torch.library custom op, or an autograd.Function.",
            )
        elif any(map(_uses_onnxscript, function if isinstance(function, list | tuple) else [function])):
            yield Blocker(
                f"The translation of {name} is written with onnxscript, which torchferry does not run.",
                'Take the builder as a first argument `g`, and write op.Relu(x) as g.op("Relu", x).',
            )
        elif not callable(function) and (function is not None or isinstance(name, str)):
            yield Blocker(f"The translation of {name} must be one function, not {function!r}.")
