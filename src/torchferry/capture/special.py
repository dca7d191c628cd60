"""Operators that do something which their schemas do not tell. Each has its own way to be recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchferry.capture.operators import Arguments, Operator
from torchferry.capture.strides import fills_memory, on_whole_memory

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder


def _fill_diagonal(recorder: Recorder, operator: Operator, arguments: Arguments) -> Any:
    """PyTorch's own kernel works with strides, which would fix the sizes."""
    diagonal, fill, wrap = arguments.values()
    if wrap:
        return recorder.record_plainly(operator, arguments)
    with recorder:
        while diagonal.ndim > 1:
            diagonal = diagonal.diagonal()
        diagonal.fill_(fill)
    return arguments[0]


def _in_place_on_request(recorder: Recorder, operator: Operator, arguments: Arguments) -> Any:
    result = recorder.record_plainly(operator, arguments | {1: False})
    if not arguments[1]:
        return result
    recorder.writes.assign(arguments[0], result)
    return arguments[0]


def _as_strided(recorder: Recorder, operator: Operator, arguments: Arguments) -> Any:
    return recorder.record_plainly(operator, on_whole_memory(recorder, arguments))


def _as_strided_scatter(recorder: Recorder, operator: Operator, arguments: Arguments) -> Any:
    if not fills_memory(recorder.real(arguments[0])):
        recorder.g.depend(None, "as_strided_scatter reads the layout of a view.", "Call it on a contiguous clone.")
    return recorder.record_plainly(operator, arguments)


def _item(recorder: Recorder, operator: Operator, arguments: Arguments) -> Any:
    return recorder.item(arguments[0])


def _nothing(recorder: Recorder, operator: Operator, arguments: Arguments) -> Any:
    return arguments[0]


SPECIAL: dict[str, Callable[[Recorder, Operator, Arguments], Any]] = {
    "aten::_local_scalar_dense": _item,
    "aten::as_strided": _as_strided,
    "aten::as_strided_scatter": _as_strided_scatter,
    "aten::detach_": _nothing,
    "aten::fill_diagonal_": _fill_diagonal,
    "aten::item": _item,
    "aten::requires_grad_": _nothing,
    "quantized::relu6": _in_place_on_request,
}
