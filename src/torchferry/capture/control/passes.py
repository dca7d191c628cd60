"""What surrounds each run of the model, so that its control flow can be converted."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from torchferry import torch_private
from torchferry.capture import sites
from torchferry.capture.control.installing import Installer
from torchferry.capture.control.plan import Plan
from torchferry.capture.control.runtime import Control
from torchferry.capture.numbers import SYMBOLIC
from torchferry.capture.recorder import Recorder
from torchferry.capture.tensor import Traced
from torchferry.errors import Unsupported

_HIGHER_ORDER = ("cond", "while_loop", "scan", "map")


@contextlib.contextmanager
def converting(plan: Plan, installer: Installer, recorder: Recorder) -> Iterator[None]:
    control = recorder.g.converter = Control(plan, recorder)

    def hash_of(size: Any) -> int:
        # Rewritten code compares keys to look them up, so there a hash only files an entry.
        frame = next(sites.frames(recorder.g.top), None)
        return hash(size.node.hint if frame and control in frame.f_code.co_consts else int(size))

    def power(base: Any, exponent: Any) -> Any:  # PyTorch's own refuses a negative base.
        return (
            base.__float_pow__(torch.sym_float(exponent))
            if isinstance(exponent, (int, float, *SYMBOLIC))
            else NotImplemented
        )

    with contextlib.ExitStack() as restore:
        for kind, name, method in [(torch.SymInt, "__hash__", hash_of), (torch.SymFloat, "__pow__", power)]:
            restore.callback(setattr, kind, name, getattr(kind, name))
            setattr(kind, name, method)
        added: list[tuple[type, str, Any]] = [(kind, "__getattribute__", _attribute) for kind in SYMBOLIC]
        added += [(kind, "__format__", _formatted) for kind in SYMBOLIC]
        added += [(torch.Tensor, name, _reader(name)) for name in ("numpy", "tolist")]
        for owner, name, attribute in [*added, (torch.Tensor, "data", _data_property())]:
            setattr(owner, name, attribute)
            restore.callback(delattr, owner, name)
        for name in _HIGHER_ORDER:
            if (function := torch_private.higher_order_function(name)) is not None:
                restore.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _redirect.__code__.replace(co_name=name)
        restore.enter_context(installer.installed(control))
        yield


def _reader(name: str) -> Any:
    """PyTorch's own method would read the memory of a traced view of the tensor, which has none."""
    original = getattr(torch.Tensor, name)

    def read(tensor: torch.Tensor, **kwargs: Any) -> Any:
        view = tensor.detach()
        return getattr(view, name)(**kwargs) if isinstance(view, Traced) else original(tensor, **kwargs)

    return read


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


def _formatted(number: Any, spec: str) -> str:
    text, kind = repr(number), type(number.node.hint)
    return format(text == "True" if kind is bool else kind(text), spec)


def _attribute(number: Any, name: str) -> Any:
    """`isinstance` falls back on `__class__`. To the model, though not to PyTorch, a size is an int."""
    if name == "__class__" and sites.is_users(inspect.currentframe().f_back):  # type: ignore[arg-type,union-attr]
        return type(number.node.hint)
    return object.__getattribute__(number, name)


def _redirect(*args: Any, **kwargs: Any) -> Any:
    """Runs as the body of `torch.cond` and its kin, among their globals, however the user imported them."""
    import sys

    from torchferry.capture.control import higher_order

    return getattr(higher_order, sys._getframe().f_code.co_name)(*args, **kwargs)
