"""An ExportedProgram: its graph as a Python function, its example, and its dynamic axes."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchferry.capture.programs import scalars, torch_private
from torchferry.capture.programs.source import Source, frames_in, users_frame
from torchferry.errors import ExportError, Origin
from torchferry.inputs import Call, DynamicAxis
from torchferry.torch_private import Overload

_HINTS = ("aten::sym_constrain_range", "aten::sym_constrain_range_for_size", "aten::_assert_tensor_metadata")


class Exported:
    """Called like the model that was exported. Outside capture, it runs the program's own module."""

    def __init__(self, program: Any) -> None:
        self.program = program
        self.__self__ = self.module = program.module()
        self.__signature__ = inspect.signature(self.module.forward)
        self._function = _python_function(self.module)
        self._inputs = [node for node in self.module.graph.nodes if node.op == "placeholder"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_exporting():
            args, kwargs = self._as_exported(args, kwargs)
            return self.module(*args, **kwargs)
        results = self._function(*self._leaves(*args, **kwargs))
        return torch_private.tree_unflatten(results, self.program.call_spec.out_spec)

    def _as_exported(self, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """The program takes each argument only in the way that its example did, by place or by keyword."""
        values = self.__signature__.bind(*args, **kwargs).args
        keywords = self.program.call_spec.in_spec.child(1).context
        count = len(values) - len(keywords)
        return values[:count], dict(zip(keywords, values[count:], strict=True))

    def _leaves(self, *args: Any, **kwargs: Any) -> list[Any]:
        return torch_private.flatten_as(self.program.call_spec.in_spec, *self._as_exported(args, kwargs))

    def call(self, args: Any, kwargs: Any) -> Call:
        """The example call, checked against what the program takes, with the axes that it made dynamic."""
        if isinstance(args, tuple) and not args and not kwargs and self._inputs:
            if self.program.example_inputs is None:
                raise ExportError("This ExportedProgram holds no example inputs. Pass them as args.")
            args, kwargs = self.program.example_inputs
        call = Call(self, args, kwargs)
        try:
            leaves = call.apply(self._leaves, call.tensors)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ExportError(f"args are not nested as the ExportedProgram's inputs are: {error}") from None
        axes = {id(leaf): self._axes(node, leaf) for node, leaf in zip(self._inputs, leaves, strict=True)}
        call.recorded_axes = [axes.get(id(tensor), {}) for tensor in call.tensors]
        return call

    def _axes(self, node: Any, given: Any) -> dict[int, DynamicAxis]:
        taken = node.meta.get("val")
        if isinstance(taken, torch.Tensor) and isinstance(given, torch.Tensor):
            sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in taken.shape]
            dynamic = [axis for axis, size in enumerate(sizes) if getattr(size, "free_symbols", None)]
            if (taken.dtype, taken.ndim) == (given.dtype, given.ndim) and all(
                axis in dynamic or size == given.shape[axis] for axis, size in enumerate(sizes)
            ):
                return {axis: self._axis(taken.shape[axis]) for axis in dynamic}
        elif not any(isinstance(x, torch.Tensor) for x in (taken, given)) and (
            isinstance(taken, torch.SymInt | torch.SymFloat) or taken == given
        ):
            return {}
        taken, given = (f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x) for x in (taken, given))
        raise ExportError(f"The ExportedProgram takes {node.name!r} as {taken}, but args give {given}.")

    def _axis(self, size: Any) -> DynamicAxis:
        expression = size.node.expr
        offset, term = expression.as_coeff_Add()
        scale, root = term.as_coeff_Mul()
        if not (root.is_Symbol and scale.is_Integer and offset.is_Integer and scale > 0):
            root, scale, offset = expression, 1, 0  # Any other tie between axes is left to the caller to keep.
        name = torch_private.dim_names(size.node.shape_env).get(root, "")
        span = self.program.range_constraints.get(root)
        low, high = (int(x) if x.is_Integer else None for x in (span.lower, span.upper)) if span else (None, None)
        # Without a Dim of the user's, a least size of 2 is only how torch.export traces: the program takes 0 and 1.
        low = 0 if low is None or (low == 2 and not name) else low
        return DynamicAxis(str(root), name, low, high, int(scale), int(offset))


def _python_function(module: Any) -> Callable[..., Any]:
    source = Source(scalars.NAMES)
    nodes = [node for node in module.graph.nodes if node.op != "call_module" or node.target != "_guards_fn"]
    texts = {node: f"v{place}" for place, node in enumerate(nodes)}
    last_users = {used: node for node in nodes for used in node.all_input_nodes}

    def text(x: Any) -> str:
        if isinstance(x, torch.fx.Node):
            return texts[x]
        if isinstance(x, list | tuple):
            items = "".join(f"{text(item)}, " for item in x)
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        if isinstance(x, dict):
            return "{" + ", ".join(f"{text(key)}: {text(item)}" for key, item in x.items()) + "}"
        return f"slice{text((x.start, x.stop, x.step))}" if isinstance(x, slice) else source.literal(x)

    with source.block(f"def forward({', '.join(texts[node] for node in nodes if node.op == 'placeholder')})"):
        for node in nodes:
            source.at(functools.partial(_origin, node.meta))
            name = node.target.name() if isinstance(node.target, Overload) else ""
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                texts[node] = source.literal(_python_function(held) if isinstance(held, torch.fx.GraphModule) else held)
            elif node.op == "output":
                source.write(f"return {text(node.args[0])}")
            elif name == "aten::_assert_scalar":
                with source.block(f"if not {text(node.args[0])}"):
                    source.write(f"raise RuntimeError({text(node.args[1])})")
            elif node.op != "placeholder" and name not in _HINTS:
                arguments = [*map(text, node.args), *[f"**{text(node.kwargs)}"] * bool(node.kwargs)]
                packet, _, overload = name.partition(".")
                form = None if node.kwargs else scalars.python_form(packet, overload, arguments, dispatched=True)
                form = form or f"{text(_callee(module, node))}({', '.join(arguments)})"
                source.write(f"{texts[node]} = {form}")
                # A whole network is one function here, so its activations would pile up.
                if dead := [texts[x] for x in node.all_input_nodes if last_users[x] is node and x.op != "get_attr"]:
                    source.write(f"{' = '.join(dead)} = None")
    return source.function()


def _callee(module: Any, node: Any) -> Any:
    if node.op == "call_function":
        return node.target
    if node.op == "call_module":
        return module.get_submodule(node.target)
    return lambda owner, *args, **kwargs: getattr(owner, node.target)(*args, **kwargs)


def _origin(meta: dict[str, Any]) -> Origin:
    paths = [path for path, _ in meta.get("nn_module_stack", {}).values()]
    return users_frame(frames_in(meta.get("stack_trace") or "")[::-1])._replace(module=paths[-1] if paths else "")
