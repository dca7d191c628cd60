"""Every private PyTorch name that torchferry uses, so that an upgrade touches one file."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.fx.experimental.sym_node  # Gives SymInt its arithmetic.
from torch._decomp import decomposition_table
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Overload: TypeAlias = torch._ops.OpOverload
no_torch_function = torch._C._disabled_torch_function_impl
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
keeping_write_count = torch.autograd.grad_mode._unsafe_preserve_version_counter
quantized = torch._make_per_tensor_quantized_tensor
without_modes = _disable_current_modes
tree_map, tree_flatten, tree_unflatten = _pytree.tree_map, _pytree.tree_flatten, _pytree.tree_unflatten


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes a second.


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    keyword_only: bool
    written: bool


def parameters_of(overload: Overload) -> list[Parameter]:
    return [
        Parameter(a.name, str(a.real_type), a.default_value, a.kwarg_only, bool(a.alias_info and a.alias_info.is_write))
        for a in overload._schema.arguments
    ]


def return_types(overload: Overload) -> list[str]:
    return [str(result.real_type) for result in overload._schema.returns]


def overloads_named(name: str) -> list[Overload]:
    """Every overload of an operator such as "aten::add"."""
    namespace, short = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def composite_kernel(overload: Overload) -> Callable[..., Any] | None:
    """The function that PyTorch itself runs for an operator that is made of others."""
    return overload.decompose if overload._can_decompose() else None


def reference_decomposition(overload: Overload) -> Callable[..., Any] | None:
    return decomposition_table.get(overload)


def cell_contents(cell: Any) -> tuple[Any, Any, bool]:
    """A quantised recurrent cell's packed input and hidden layers, and whether it reduces the range."""
    _, _, _, flags, (inputs, hidden) = cell.__getstate__()[0]
    return inputs, hidden, bool(flags and flags[0])


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a wrapper subclass, such as a quantised weight of torchao, is made of."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def in_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def called_under_autocast(device: str) -> bool:
    """Inside a dispatch mode, where autocast is always off: whether it was on for the operator's caller."""
    with torch.overrides.enable_reentrant_dispatch():
        return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def operator_name(operator: Any) -> str | None:
    """ "aten::add.Tensor" or "aten::gelu.default" for an overload or a custom op, and "aten::add" for a packet."""
    operator = operator._opoverload if isinstance(operator, torch._library.custom_ops.CustomOpDef) else operator
    if isinstance(operator, Overload):
        return f"{operator._schema.name}.{operator._overloadname}"
    return operator._qualified_op_name if isinstance(operator, torch._ops.OpOverloadPacket) else None


def python_kernel(overload: Overload, device: str) -> Callable[..., Any] | None:
    """A library operator's implementation, if it is written in Python."""
    for key in (torch._C._dispatch_key_for_device(device), "CompositeExplicitAutograd"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key):
            in_python = f"{overload.name().replace('::', '/')}/{key}" in torch.library._impls
            return functools.partial(overload._op_dk, getattr(torch.DispatchKey, key)) if in_python else None
    return None


def fake_kernel(overload: Overload) -> Callable[..., Any] | None:
    """What `register_fake` was given."""
    kernel = torch._library.simple_registry.singleton.find(overload.name()).fake_impl.kernel
    return kernel and kernel.func


def script_type(dtype: torch.dtype | None, sizes: list[int | None] | None) -> Any:
    kind = torch._C.TensorType.get()
    return kind.with_dtype(dtype).with_sizes(sizes or []) if dtype else kind


def counted_writes() -> contextlib.AbstractContextManager[Any]:
    """Undo `whole_operators`, under which `write_count` stands still."""
    return torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False)


def higher_order_function(name: str) -> Any:
    """`torch.cond`, `while_loop`, `scan` or `map`, if it has been imported."""
    return getattr(sys.modules.get(f"torch._higher_order_ops.{name}"), name, None)


def wrapper(cls: type[Any], like: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    # Without a storage size, PyTorch would work one out by asking whether each size is zero.
    return torch.Tensor._make_wrapper_subclass(
        cls, sizes, strides, dtype=like.dtype, device=like.device, storage_size=0
    )


def adopt_metadata(tensor: torch.Tensor, source: torch.Tensor) -> None:
    with torch._C._DisableTorchDispatch():
        torch._C.TensorBase.data.__set__(tensor, source)  # type: ignore[attr-defined]


def memory_of(tensor: torch.Tensor) -> int:
    """A number that is the same for tensors that share their storage."""
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else id(tensor)  # type: ignore[attr-defined]


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def tree_children(node: Any) -> tuple[list[Any], list[Any], Callable[[list[Any]], Any]] | None:
    """Keys, children and a way to rebuild, for a container that PyTorch knows."""
    entry = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(node))
    if entry is None:
        return None
    children, context = entry.flatten_fn(node)
    keys: list[Any] = list(range(len(children)))
    if entry.flatten_with_keys_fn:
        paths = [path for path, _ in entry.flatten_with_keys_fn(node)[0]]
        keys = [getattr(path, "key", getattr(path, "name", key)) for key, path in enumerate(paths)]
    return keys, children, lambda new: entry.unflatten_fn(new, context)


def whole_operators() -> contextlib.AbstractContextManager[Any]:
    """Let composite operators such as `linear` reach a dispatch mode undecomposed. Autograd is off inside."""
    return torch._C._AutoDispatchBelowADInplaceOrView()
