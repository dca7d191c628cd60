"""The private PyTorch names that TorchScript, torch.export and torch.compile need."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
ScriptObject, ScriptModule = _C.ScriptObject, _C.ScriptModule
SCRIPT_CALLABLES = (_C.ScriptFunction, _C.ScriptMethod)
HigherOrderOperator = torch._ops.HigherOrderOperator
current_mode = _python_dispatch._get_current_dispatch_mode
tree_unflatten = _pytree.tree_unflatten


def compiled_module(model: Any) -> Any:
    """The module inside what `torch.compile` returned. Anything else stays as it is."""
    while isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        model = model._orig_mod
    return model


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    if "torch._dynamo" not in sys.modules:  # Then nothing was compiled, and importing it takes a second.
        yield
        return
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        yield


def script_object(value: Any) -> Any:
    """The C++ module behind a ScriptModule or one of its methods, or else None."""
    if isinstance(value, _C.ScriptMethod):
        # `owner` is a bare object. It becomes a module only by passing through the interpreter.
        graph = new_graph()
        graph.registerOutput(graph.addInput())
        is_native = value.owner._type().annotation_str.startswith("__torch__.torch.classes.")
        with contextlib.suppress(RuntimeError):
            return None if is_native else script_object(interpret(graph, value.owner))
    if isinstance(value, _C.ScriptModule):
        return value
    return value._c if isinstance(value, torch.jit.ScriptModule) else None


def is_module_type(kind: Any) -> bool:
    try:
        return kind.kind() == "ClassType" and bool(attribute_types(kind))
    except RuntimeError:  # Python has no other way to ask.
        return False


def attribute_types(kind: Any) -> dict[str, Any]:
    """Those of a module's type, without its submodules."""
    return {name: entry[0] for name, entry in _C.ConcreteModuleType.from_jit_type(kind).get_attributes().items()}


def type_of(module: Any) -> Any:
    return module._type()


def submodules(module: Any) -> list[tuple[str, Any]]:
    return _C.ModuleDict(module).items()


def method_names(module: Any) -> list[str]:
    return module._method_names()


def method_of(module: Any, name: str) -> Any:
    return module._get_method(name)


def new_graph() -> Any:
    return _C.Graph()


def interpret(graph: Any, *args: Any) -> Any:
    return _C._jit_interpret_graph(graph, args)


def inline_calls(graph: Any) -> None:
    _C._jit_pass_inline(graph)


def inline_forks(graph: Any) -> None:
    _C._jit_pass_inline_fork_wait(graph)


def schema_of(node: Any) -> Any:
    text = node.schema()
    return None if text == "(no schema)" else _C.parse_schema(text)


def is_dispatched(name: str) -> bool:
    """False for the operators that only TorchScript's interpreter has, such as "aten::add.int"."""
    return _C._dispatch_has_kernel(name)


def is_exported_program(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def flatten_as(spec: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    from torch.fx import _pytree as fx_pytree

    return fx_pytree.tree_flatten_spec((tuple(args), kwargs), spec)


def dim_names(shape_env: Any) -> dict[Any, str]:
    """The name of the Dim that each symbol stands for. A program that was saved has lost them."""
    names = {}
    for symbol, sources in shape_env.var_to_sources.items():
        for source in sources:
            if found := re.search(r"[^\W\d]\w*", shape_env.source_name_to_debug_name.get(source.name, "")):
                names[symbol] = found[0]
    return names
