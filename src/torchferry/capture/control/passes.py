"""What surrounds each run of the model, so that its control flow can be converted."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchferry import torch_private
from torchferry.capture import sites
from torchferry.capture.control import higher_order
from torchferry.capture.control.installing import Installer
from torchferry.capture.control.objects import LASTING
from torchferry.capture.control.plan import Plan
from torchferry.capture.control.runtime import Control
from torchferry.capture.numbers import SYMBOLIC, Number
from torchferry.capture.patching import assigned, redirected, replaced
from torchferry.capture.recorder import Recorder
from torchferry.capture.tensor import Traced
from torchferry.errors import Unsupported

_HIGHER_ORDER = ("cond", "while_loop", "scan", "map")
_FLAGS = (torch.onnx.is_in_onnx_export, torch.compiler.is_exporting, torch.compiler.is_compiling)


@contextlib.contextmanager
def converting(plan: Plan, installer: Installer, recorder: Recorder) -> Iterator[None]:
    control = recorder.g.converter = Control(plan, recorder)

    def hash_of(_: Any, size: Any) -> int:
        # Rewritten code compares keys to look them up, so there a hash only files an entry.
        frame = next(sites.frames(recorder.g.top), None)
        return hash(size.node.hint if frame and control in frame.f_code.co_consts else int(size))

    patches = [
        replaced(torch.SymInt, "__hash__", hash_of),
        replaced(torch.SymFloat, "__pow__", _power),
        *(assigned(kind, "__getattribute__", _attribute) for kind in SYMBOLIC),
        *(replaced(kind, "__format__", _formatted) for kind in SYMBOLIC),
        *(replaced(torch.Tensor, name, _read) for name in ("numpy", "tolist")),
        assigned(torch.Tensor, "data", _data_property()),
        *(redirected(flag, lambda: True) for flag in _FLAGS),
        installer.installed(control),
    ]
    for name in _HIGHER_ORDER:
        if function := torch_private.higher_order_function(name):
            patches.append(redirected(function, getattr(higher_order, name)))
    if plan.functions:
        patches += [assigned(kind, "__getattribute__", control.watcher(kind)) for kind in LASTING]
    with contextlib.ExitStack() as restore:
        restore.callback(control.close)
        for patch in patches:
            restore.enter_context(patch)
        yield


def _power(_: Any, base: Any, exponent: Any) -> Any:
    """PyTorch's own refuses a negative base."""
    is_number = isinstance(exponent, (int, float, *SYMBOLIC))
    return base.__float_pow__(torch.sym_float(exponent)) if is_number else NotImplemented


def _read(method: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
    """PyTorch's own method would read the memory of a traced view of the tensor, which has none."""
    view = tensor.detach()
    return getattr(view, method.__name__)(**kwargs) if isinstance(view, Traced) else method(tensor, **kwargs)


def _data_property() -> property:
    """`weight.data = y` would give the user's own tensor a traced one's memory, for good."""
    original: Any = torch.Tensor.data

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not isinstance(value, Traced):
            original.__set__(tensor, value)
        elif (tensor.dtype, tensor.shape) == (value.dtype, value.slot.held.shape):
            tensor.detach().copy_(value)
        else:
            raise Unsupported(
                "This gives one of the model's tensors another shape or dtype.", "Do that before the export."
            )

    return property(original.__get__, assign)


def _formatted(_: Any, number: Any, spec: str) -> str:
    text, kind = repr(number), type(number.node.hint)
    return format(text == "True" if kind is bool else kind(text), spec)


def _attribute(number: Any, name: str) -> Any:
    """`isinstance` falls back on `__class__`. To the model, though not to PyTorch, a size is an int."""
    if name == "__class__" and isinstance(number.node, Number) and sites.is_users(sys._getframe(1)):
        return type(number.node.hint)
    return object.__getattribute__(number, name)
