"""The tensor that the model sees during capture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private
from torchferry.capture import sites
from torchferry.capture.aliasing import Slot
from torchferry.capture.conditions import CaptureBuilder
from torchferry.capture.numbers import symbolic_size
from torchferry.errors import Unsupported
from torchferry.graph import dims
from torchferry.ops.values import parts

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

aten = torch.ops.aten


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes from slowest to fastest, if the tensor fills its span of memory exactly."""
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    order = sorted(range(tensor.ndim), key=lambda axis: (-tensor.stride()[axis], -tensor.shape[axis]))
    with torch_private.without_modes():
        return order if tensor.permute(order).is_contiguous() else None


def stretched(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeat or drop elements evenly to reach a shape. That keeps sorted keys sorted, and padding at the end."""
    if not tensor.numel():
        return tensor.new_ones(shape)
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) * old // max(new, 1))
    return tensor


def _dense_strides(g: CaptureBuilder, slot: Slot) -> tuple[Any, ...] | None:
    if (order := memory_order(slot.real)) is None:
        return None
    strides = {axis: dims.prod(slot.held.shape[i] for i in order[place + 1 :]) for place, axis in enumerate(order)}
    return tuple(symbolic_size(g, strides[axis]) for axis in sorted(order))


class Traced(torch.Tensor):
    """Holds the example's real tensor and reports symbolic sizes. After capture it acts as the real one."""

    slot: Slot
    recorder: Recorder
    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(recorder: Recorder, slot: Slot) -> Traced:
        if slot.real.layout is not torch.strided:
            raise Unsupported(f"Tensors of layout {slot.real.layout} cannot be exported.", "Keep them dense.")
        sizes = [symbolic_size(recorder.g, size) for size in slot.held.shape]
        strides = slot.real.stride()
        if recorder.g.autograd:  # Then PyTorch's C++ breaks up composite operators, and reads strides for that.
            strides = _dense_strides(recorder.g, slot) or strides
        traced: Traced = torch_private.wrapper(Traced, slot.real, sizes, strides)
        traced.slot, traced.recorder = slot, recorder
        return traced

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def real(x: Any) -> Any:
            if isinstance(x, Traced):
                x._leave_graph("A tensor is used where it cannot be recorded, such as another thread.")
            return x.slot.real if isinstance(x, Traced) else x

        args, kwargs = torch_private.tree_map(real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def become(self, other: Traced) -> None:
        """Take another tensor's shape and memory, as `unsqueeze_` and `x.data = y` do."""
        for journal in self.recorder.writes.journals:
            journal.reshaped |= journal.covers(self.slot)
        torch_private.adopt_metadata(self, other)
        self.slot = other.slot

    def _leave_graph(self, cause: str) -> torch.Tensor:
        if self.recorder.g.top and not all(part.static for part in parts(self.slot.read())):
            self.recorder.g.depend(
                None, f"{cause} The example's values would be frozen.", "Use torch operations on it instead."
            )
        return self.slot.real

    def numpy(self, *, force: bool = False) -> Any:
        real = self._leave_graph("A tensor is converted to a numpy array.")
        with torch_private.without_modes():
            array = real.numpy(force=force)
        return array.copy() if self.recorder.g.top else array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._leave_graph("A tensor is handed to another library.").__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        if self.recorder.g.top and not all(part.static for part in parts(self.slot.read())):
            return [row.tolist() for row in self.unbind()] if self.ndim else self.item()
        with torch_private.without_modes():
            return self.slot.real.tolist()

    def item(self) -> Any:
        return self.recorder.item(self)

    def __bool__(self) -> bool:
        if self.slot.real.numel() != 1:
            return bool(self.slot.real)
        return bool((self if self.dtype is torch.bool else self != 0).item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        with torch_private.without_modes():
            self.slot.real.__index__()
        return int(self)

    def __len__(self) -> int:
        return int(super().__len__())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        top = self.recorder.g.top
        real = (
            self.slot.real if not top or sites.only_reports(top) else self._leave_graph("A tensor is made into text.")
        )
        with torch_private.without_modes():
            return repr(real)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.ndim else format(repr(self), spec)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        self.become(other.detach())  # type: ignore[arg-type]

    def data_ptr(self) -> int:
        self.recorder.pointers_taken += 1
        return self.slot.real.data_ptr()

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        return aten.contiguous.default(self, memory_format=memory_format)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return self.slot.real.is_contiguous(memory_format=memory_format)

    def is_conj(self) -> bool:
        return False

    def stride(self, dim: int | None = None) -> Any:
        if (sizes := _dense_strides(self.recorder.g, self.slot)) is None:
            self._fix_layout()
            sizes = self.slot.real.stride()
        return sizes if dim is None else sizes[dim]

    def storage_offset(self) -> Any:
        if self.slot.real.storage_offset():
            self._fix_layout()
        return self.slot.real.storage_offset()

    def _fix_layout(self) -> None:
        for size in (*self.slot.root.held.shape, *self.slot.held.shape):
            self.recorder.g.fixed(size)
