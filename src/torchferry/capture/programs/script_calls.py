"""Calls into TorchScript during a run of the model: turned into Python for capture, and always undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry.capture.patching import replaced
from torchferry.capture.programs import torch_private
from torchferry.capture.programs.scalars import refuse
from torchferry.capture.programs.script_objects import Mirror, attributes, converted, differs, signature_of
from torchferry.capture.programs.script_source import python_function
from torchferry.model import Model


class Scripts:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._before: dict[Any, dict[str, Any]] = {}  # Each C++ module's attributes as the run found them.
        self._mirrors: dict[Any, Mirror] = {}
        self._has_nested_path = False

    @contextlib.contextmanager
    def intercepted(self, entering: Callable[[str], None], leaving: Callable[[str, Any], None]) -> Iterator[None]:
        self._entering, self._leaving = entering, leaving
        for module in self.model.paths:
            if (script := torch_private.script_object(module)) is not None:
                for name in torch_private.method_names(script):
                    getattr(module, name)  # The first read caches it, which in a branch would be a change of state.
        with contextlib.ExitStack() as restore:
            restore.callback(self._undo)
            for kind in torch_private.SCRIPT_CALLABLES:
                restore.enter_context(replaced(kind, "__call__", self._call))
            restore.enter_context(replaced(torch_private.ScriptModule, "getattr", self._get))
            restore.enter_context(replaced(torch_private.ScriptModule, "setattr", self._set))
            yield

    def _undo(self) -> None:
        for module, values in self._before.items():
            for name, current in attributes(module).items():
                if differs(current, values[name]):
                    module.setattr(name, values[name])
        self._before, self._mirrors = {}, {}

    def _call(self, interpret: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = torch_private.script_object(function)
        if module is not None:
            self._keep(module)
        if torch.compiler.is_exporting() and (module is not None or not hasattr(function, "owner")):
            return self._call_in_python(function, module, args, kwargs)
        # Only this turns off a scripted TransformerEncoder's fast path, which gives padding other values.
        with torch.set_grad_enabled(self._has_nested_path or torch.is_grad_enabled()):
            return interpret(function, *args, **kwargs)

    def _get(self, get: Callable[..., Any], module: Any, name: str) -> Any:
        """Python code must see what a scripted method has set."""
        if module not in self._mirrors or isinstance(value := vars(self._mirrors[module])[name], Mirror):
            return get(module, name)
        return value.copy() if isinstance(value, list | dict) else value

    def _set(self, put: Callable[..., Any], module: Any, name: str, value: Any) -> None:
        self._keep(module)
        if torch.compiler.is_exporting() and name != "training":
            vars(self._mirrored(module))[name] = value.copy() if isinstance(value, list | dict) else value
        else:
            put(module, name, value)

    def _keep(self, module: Any) -> None:
        if module not in self._before:
            self._before[module] = attributes(module)
            if module.hasattr("training"):
                module.setattr("training", False)
            for _, child in torch_private.submodules(module):
                self._keep(child)

    def _mirror(self, module: Any, path: str) -> Mirror:
        if module not in self._mirrors:
            values = attributes(module)
            prefix = f"{path}." * bool(path)
            for name, value in values.items():
                if isinstance(value, torch.Tensor):
                    self.model.weight_names.setdefault(id(value), prefix + name)
            children = {name: self._mirror(child, prefix + name) for name, child in torch_private.submodules(module)}
            kind = torch_private.type_of(module).annotation_str
            mirror = self._mirrors[module] = Mirror(kind, values | children)
            mirror.module, mirror.path = module, path
        return self._mirrors[module]

    def _mirrored(self, value: Any) -> Any:
        module = torch_private.script_object(value)
        if module is None or module in self._mirrors:
            return value if module is None else self._mirrors[module]
        paths = {torch_private.script_object(other): path for other, path in self.model.paths.items()}
        return self._mirror(module, paths.get(module, ""))

    def _call_in_python(self, function: Any, module: Any, args: Any, kwargs: Any) -> Any:
        bound = signature_of(function).bind(*args, **kwargs)
        bound.apply_defaults()
        declared = (parameter.annotation for parameter in bound.signature.parameters.values())
        pairs = zip(bound.arguments.values(), declared, strict=True)
        arguments = [converted(self._mirrored(value), a.type, a.N) for value, a in pairs]
        if module is None:
            return self._function(function, function.qualified_name)(*arguments)
        return self._call_method(function.name, self._mirrored(module), *arguments)

    def _call_method(self, name: str, mirror: Any, *args: Any) -> Any:
        if not isinstance(mirror, Mirror):
            return refuse(f"call of {name!r} on an object that is not a module")
        function = self._function(torch_private.method_of(mirror.module, name), f"{mirror.kind}.{name}")
        self._entering(mirror.path)
        try:
            return function(mirror, *args)
        finally:
            self._leaving(mirror.path, None)

    def _function(self, script: Any, name: str) -> Callable[..., Any]:
        graph = script.graph
        if graph not in self._functions:
            self._has_nested_path |= graph.findNode("aten::_nested_tensor_from_mask") is not None
            self._functions[graph] = python_function(
                graph,
                ".".join(name.split(".")[-1 - hasattr(script, "owner") :]),
                library=name.startswith("__torch__.torch.nn."),
                calls={"call_method": self._call_method, "call_python": _call_python},
            )
        return self._functions[graph]


def _call_python(function: Callable[..., Any], *args: Any) -> Any:
    return function(*(x.module if isinstance(x, Mirror) else x for x in args))
