"""Autocast casts the arguments of the operators that it lists before the recorder sees them.

An operator that is made of listed ones, such as `tensordot`, arrives whole and so escapes it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchferry import torch_private
from torchferry.capture.operators import Arguments, Operator

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder


def _is_cast(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype is not torch.float64


def _dtypes(operator: Operator, reals: Arguments) -> list[torch.dtype]:
    try:
        return [x.dtype for x in torch_private.tree_flatten(operator.call(reals))[0] if _is_cast(x)]
    except RuntimeError:  # Without autocast, it may not take mixed dtypes.
        return []


def autocast_arguments(recorder: Recorder, operator: Operator, arguments: Arguments) -> Arguments:
    """The arguments in the dtype that autocast makes this operator compute in."""
    first = next(filter(_is_cast, torch_private.tree_flatten(arguments)[0]), None)
    if first is None or operator.side_effects(arguments) or not torch_private.composite_kernel(operator.overload):
        return arguments
    device = first.device.type
    if not torch_private.called_under_autocast(device):
        return arguments
    reals = {key: recorder.real(x) for key, x in arguments.items()}
    with torch.autocast(device, torch.get_autocast_dtype(device)):
        wanted = _dtypes(operator, reals)
    if not wanted or wanted == _dtypes(operator, reals):
        return arguments
    with recorder:
        return torch_private.tree_map(lambda x: x.to(wanted[0]) if _is_cast(x) else x, arguments)
