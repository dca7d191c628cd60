"""Lend a model the weights of a checkpoint, so that one on the meta device runs without holding them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchferry.checkpoints import Source, label_of, state_dict
from torchferry.errors import Blocker, ExportError
from torchferry.mapping import converted

_MOST_NAMED = 12


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Build a model in this block, and its parameters take no memory. Export it with `weights=`.

    Unlike under `torch.device("meta")`, buffers get their values. Checkpoints leave out many of them.
    """
    thread, moved = threading.get_ident(), WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        return moved.setdefault(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


class Weights:
    """A checkpoint, matched to a module's parameters and buffers. Raises ExportError if it does not fit."""

    def __init__(self, model: Any, source: Source, key: str | None = None) -> None:
        module = getattr(model, "__self__", model)
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise ExportError("weights= needs an nn.Module or one of its methods. Load them into this model yourself.")
        if odd := other_state(module):
            raise ExportError(
                f"The model has state that is no plain parameter or buffer: {_listed(odd)}. "
                "Load the checkpoint with load_state_dict, and leave out weights=."
            )
        pairs = _matched(module, source, key)
        values = converted([(tensor, own.dtype) for own, tensor in pairs])
        lent = {id(own): _in_place_of(own, value) for (own, _), value in zip(pairs, values, strict=True)}
        self._swaps = [
            (owner, name, own, lent[id(own)])
            for owner in module.modules()
            for name, own in _tensors(owner, recurse=False)
            if id(own) in lent
        ]
        self.note = (
            f"The model and the file both ran on the weights of {label_of(source)}. "
            "Their names and shapes fit the model; their values were compared with nothing else."
        )
        if changes := {f"{x.dtype} to {own.dtype}" for own, x in pairs if x.dtype is not own.dtype}:
            self.note += f" They were converted from {', '.join(sorted(changes))}.".replace("torch.", "")

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """In this block the module has the checkpoint's tensors. Afterwards it has its own again."""
        with contextlib.ExitStack() as restore:
            for owner, name, own, tensor in self._swaps:
                restore.callback(setattr, owner, name, own)
                setattr(owner, name, tensor)
            yield


def other_state(module: nn.Module) -> list[str]:
    """The entries of its state dict that only the module can load, such as packed weights and extra state."""
    plain = {id(x) for _, x in _tensors(module, recurse=True) if not nn.parameter.is_lazy(x) and not x.is_quantized}
    return [name for name, x in module.state_dict(keep_vars=True).items() if x is not None and id(x) not in plain]


def _tensors(module: nn.Module, *, recurse: bool) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters("", recurse, False), *module.named_buffers("", recurse, False)]


def _in_place_of(own: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    value = value.to("cpu" if own.is_meta else own.device)
    return nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value


def _matched(module: nn.Module, source: Source, key: str | None) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of the module's tensors that the checkpoint holds, with that one. A tied tensor needs one of its names."""
    registered = dict(_tensors(module, recurse=True))
    state = {name: x for name, x in module.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    named = registered | state
    label = label_of(source)
    stored = {name: x.detach() for name, x in state_dict(source, named, key).items() if torch.is_tensor(x)}
    held: dict[int, str] = {}
    unfit = []
    for name in filter(named.__contains__, stored):
        own, tensor, first = named[name], stored[name], held.setdefault(id(named[name]), name)
        if tensor.is_meta or tensor.layout is not torch.strided:
            unfit.append(f"{name} is not a dense tensor that holds values")
        elif own.shape != tensor.shape:
            unfit.append(f"{name} is {list(tensor.shape)}, not {list(own.shape)}")
        elif _kind(own) != _kind(tensor):
            unfit.append(f"{name} is {tensor.dtype}, not {own.dtype}")
        elif first != name and not torch.equal(tensor, stored[first]):
            unfit.append(f"{name} differs from {first}, but the model ties them")
    saved = set(map(id, state.values()))
    empty = [name for name, x in registered.items() if x.is_meta and id(x) not in held and id(x) not in saved]
    # Older checkpoints lack this counter, which only training reads.
    missing = [name for name, x in state.items() if id(x) not in held and not name.endswith("num_batches_tracked")]
    problems = [
        (f"Missing from {label}", missing, ""),
        (f"In {label}, but not in the model", [name for name in stored if name not in named], ""),
        (f"Not as the model has them, in {label}", unfit, ""),
        (
            "These buffers are on the meta device, and checkpoints leave them out",
            empty,
            "Build the model under `with torchferry.parameters_on_meta():`, which computes them.",
        ),
    ]
    if blockers := [Blocker(f"{what}: {_listed(names)}.", remedy) for what, names, remedy in problems if names]:
        raise ExportError(blockers)
    return [(named[name], stored[name]) for name in held.values()]


def _kind(tensor: torch.Tensor) -> object:
    """Widths may differ. But quantised weights, cast without their scales, would be wrong."""
    return tensor.is_floating_point(), tensor.is_complex(), tensor.is_floating_point() and tensor.itemsize == 1


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + (f"; and {more} more" if more > 0 else "")
