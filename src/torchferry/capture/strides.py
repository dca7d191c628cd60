"""Where what an operator does depends on how a tensor lies in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private
from torchferry.capture.aliasing import Slot
from torchferry.capture.operators import Arguments
from torchferry.capture.tensor import Traced, memory_order

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder


def is_view_of(result: Any, tensor: Any) -> bool:
    both = isinstance(result, torch.Tensor) and isinstance(tensor, torch.Tensor)
    return both and result.layout is tensor.layout is torch.strided and torch_private.shares_memory(result, tensor)


def fills_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def contiguous_by_chance(slot: Slot) -> bool:
    """Whether a view is contiguous only because a dynamic axis is 1 in the example. At other sizes it is copied."""
    real, sizes = slot.real, enumerate(slot.held.shape)
    unit = [axis for axis, size in sizes if real.shape[axis] == 1 and not isinstance(size, int)] if slot.parent else []
    return any(real.stride(axis) != real.shape[axis + 1 :].numel() for axis in unit)


def on_whole_memory(recorder: Recorder, arguments: Arguments) -> Arguments:
    """`as_strided` reads a tensor's storage, not the tensor: give it that storage as a vector."""
    x = arguments[0]
    root = recorder.slot_of(x).root
    order = memory_order(root.real)
    if order is None or root.real.storage_offset() or root.real.dtype is not x.dtype:
        recorder.g.depend(None, "as_strided reads memory outside its tensor.", "Call it on a contiguous clone.")
        return arguments
    if any(not outer.viewing for outer in recorder.decomposing):  # PyTorch's kernels see the example's strides.
        for size in root.held.shape:
            recorder.g.fixed(size)
    offset = x.storage_offset() if arguments[3] is None else arguments[3]
    with recorder:
        return arguments | {0: Traced.of(recorder, root).permute(order).flatten(), 3: offset}
