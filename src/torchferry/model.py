"""The user's model, borrowed: run in eval mode, and handed back as it was."""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchferry.errors import ExportError
from torchferry.torch_private import inner_tensors, keeping_write_count, without_modes
from torchferry.weights import Weights

_LARGEST_COPIED_BUFFER = 2**18  # Elements. Larger ones are copied only once they are seen written.
UNREAD = object()  # What a model's graph leaves in a variable on a path that may copy it, but never uses it.


class Model:
    """A module or a function. The modules that a function calls are found as it runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.paths: dict[nn.Module, str] = {}
        self.weight_names: dict[int, str] = {}
        self.written: dict[int, torch.Tensor] = {}  # Tensors that a run is known to change.
        self.checkpoint: Weights | None = None  # What the model has in place of its own weights.
        self._modes = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Model:
        self.paths = {}
        if self.checkpoint:
            self._modes.enter_context(self.checkpoint.lent())
        owner = getattr(self.function, "__self__", self.function)
        if isinstance(owner, nn.Module):
            self._adopt(owner, "")
        return self

    def __exit__(self, *error: object) -> None:
        self._modes.close()

    def _adopt(self, root: nn.Module, prefix: str) -> list[nn.Module]:
        named = root.named_modules(prefix=prefix)
        modules = {module: _as_written(path) for path, module in named if module not in self.paths}
        self.paths |= modules
        for name, tensor in itertools.chain(root.named_parameters(prefix), root.named_buffers(prefix)):
            self.weight_names.setdefault(id(tensor), _as_written(name))
            for part, inner in inner_tensors(tensor).items():
                self.weight_names.setdefault(id(inner), _as_written(f"{name}.{part}"))
        if any(getattr(module, "training", False) for module in modules):
            flagged = [module for module in modules if hasattr(module, "training")]  # A frozen script has no flag.
            for module in flagged:
                self._modes.callback(setattr, module, "training", module.training)
            self._modes.callback(_set_mode, root, root.training, [])
            _set_mode(root, False, flagged)
        return list(modules)

    def meet(self, module: nn.Module) -> None:
        """Borrow a module that a running function turns out to use."""
        if module not in self.paths:
            with without_modes():
                self._keep_state(self._adopt(module, type(module).__name__))

    def protect(self, tensor: torch.Tensor) -> None:
        """Call before writing to one of the user's tensors. The run's end puts its contents back."""
        if id(tensor) not in self.written:
            self.written[id(tensor)] = tensor
            self._keep_contents(tensor)

    def _keep_contents(self, tensor: torch.Tensor) -> None:
        saved = tensor.detach().clone()
        if not tensor.is_inference():
            self._undo.enter_context(keeping_write_count(tensor))

        def restore() -> None:
            if tensor.shape != saved.shape:
                tensor.data = saved
            elif not torch.equal(tensor, saved):
                tensor.data.copy_(saved)

        self._undo.callback(restore)

    def _keep_state(self, modules: list[nn.Module]) -> None:
        for module in modules:
            attributes = vars(module)
            containers = [(x, x.copy()) for x in (attributes, *attributes.values()) if isinstance(x, dict | list | set)]
            self._undo.callback(_refill_all, containers)
            for buffer in module.buffers(recurse=False):
                has_values = not nn.parameter.is_lazy(buffer) and buffer.layout is torch.strided and not buffer.is_meta
                if has_values and buffer.numel() <= _LARGEST_COPIED_BUFFER:
                    self._keep_contents(buffer)

    @contextlib.contextmanager
    def run(
        self,
        entering: Callable[[str], None] = lambda path: None,
        leaving: Callable[[str, Any], None] = lambda path, output: None,
    ) -> Iterator[None]:
        """Surround one call of `function`, and undo what it changes. The hooks see each module's call."""
        thread = threading.get_ident()

        def before(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                self.meet(module)
                entering(self.paths[module])
                # Its first call changes its class and its parameters, which cannot be undone.
                if isinstance(module, LazyModuleMixin) and (module.cls_to_become or module.has_uninitialized_params()):
                    raise ExportError(f"A {type(module).__name__} has not run yet. Call the model once before export.")

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                leaving(self.paths[module], output)

        with self._undo as undo, torch.no_grad():
            _steady_devices(undo)
            # A cast weight that autocast keeps would outlive the branch, or the run, that made it.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            self._keep_state(list(self.paths))
            for tensor in self.written.values():
                self._keep_contents(tensor)
            undo.enter_context(nn.modules.module.register_module_forward_pre_hook(before))
            undo.enter_context(nn.modules.module.register_module_forward_hook(after, always_call=True))
            yield


def _steady_devices(undo: contextlib.ExitStack) -> None:
    """Keep the random generators' states, and compute float32 in full: a GPU's convolutions round to TF32."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    undo.enter_context(torch.random.fork_rng(devices=gpus, device_type="cuda"))
    backends: Any = torch.backends
    on_gpu = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn] if gpus else []
    for backend in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn, *on_gpu):
        if backend.fp32_precision in ("tf32", "bf16"):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"


def _as_written(path: str) -> str:
    """Without the level that torch.compile puts around a module."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def _set_mode(root: nn.Module, training: bool, modules: list[nn.Module]) -> None:
    try:
        root.train(training)
    except NotImplementedError:  # An ExportedProgram's module refuses, and stops the walk part of the way.
        for module in modules:
            module.training = training


def _refill_all(containers: list[tuple[Any, Any]]) -> None:
    for holder, contents in containers:
        if (holder or contents) and not same_items(holder, contents):
            refill(holder, contents)


def same_items(holder: Any, before: Any) -> bool:
    """Whether a list, set or dict holds the very objects of its earlier copy, in their order."""
    same_values = not isinstance(holder, dict) or all(map(operator.is_, holder.values(), before.values()))
    return len(holder) == len(before) and same_values and all(map(operator.is_, holder, before))


def refill(holder: Any, contents: Any) -> None:
    """A dict is never empty in between, since another thread may be reading it."""
    if isinstance(holder, dict):
        for key in holder.keys() - contents.keys():
            del holder[key]
        moved = not all(map(operator.is_, holder, contents))
        for key, value in contents.items():
            if moved:
                holder.pop(key, None)
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
