"""Any kind of model, as a function with a signature."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchferry.capture.patching import orderly_interrupts, redirected, replaced
from torchferry.capture.programs import higher_order, torch_private
from torchferry.capture.programs.exported import Exported
from torchferry.capture.programs.script_calls import Scripts
from torchferry.capture.programs.script_objects import signature_of
from torchferry.errors import ExportError
from torchferry.inputs import Call
from torchferry.model import Model


def borrow(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[Model, Call]:
    if torch_private.is_exported_program(model):
        exported = Exported(model)
        return _Mixed(exported), exported.call(args, kwargs)
    if not callable(model):
        raise ExportError(f"model must be a module, a function or an ExportedProgram, not {type(model).__name__}.")
    inner = torch_private.compiled_module(model)
    entry = getattr(inner, "forward", None) if isinstance(inner, torch.nn.Module) else inner
    if entry is None:
        methods = torch_private.method_names(torch_private.script_object(inner))
        raise ExportError(f"This TorchScript module has no forward. Pass one of its methods as the model: {methods}.")
    function = model
    if isinstance(entry, torch_private.SCRIPT_CALLABLES):
        parameters = signature_of(entry).parameters.values()
        function = _Signed(model, inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    elif inner is not model:
        function = _Signed(model, inspect.signature(entry))
    return _Mixed(function), Call(function, args, kwargs)


class _Signed:
    """A model whose signature Python cannot see."""

    def __init__(self, model: Any, signature: inspect.Signature) -> None:
        self.__self__, self.__signature__ = model, signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__self__(*args, **kwargs)


class _Mixed(Model):
    """Any model may call scripted or compiled code somewhere inside."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._scripts = Scripts(self)

    @contextlib.contextmanager
    def run(
        self,
        entering: Callable[[str], None] = lambda path: None,
        leaving: Callable[[str, Any], None] = lambda path, output: None,
    ) -> Iterator[None]:
        with (
            orderly_interrupts(),
            super().run(entering, leaving),
            # The fused path of nn.MultiheadAttention is one opaque operator.
            redirected(torch.backends.mha.get_fastpath_enabled, lambda: False),
            self._scripts.intercepted(entering, leaving),
            replaced(torch_private.HigherOrderOperator, "__call__", higher_order.call),
            torch_private.uncompiled(),
        ):
            yield
