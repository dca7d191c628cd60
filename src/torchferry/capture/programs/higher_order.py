"""Control flow as an FX graph spells it: `torch.ops.higher_order`, in a program or in a module made from one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.capture.control import higher_order
from torchferry.capture.control.higher_order import Function
from torchferry.capture.programs import torch_private
from torchferry.torch_private import DispatchMode


def _while_loop(test: Function, body: Function, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    def goes_on(*state: Any) -> Any:
        answer = test(*state, *fixed)
        return answer[0] if isinstance(answer, list | tuple) else answer

    return higher_order.while_loop(goes_on, lambda *state: body(*state, *fixed), carried)


def _scan(combine: Function, start: Sequence[Any], xs: Sequence[Any], fixed: Sequence[Any]) -> Any:
    def step(carry: list[Any], rows: list[Any]) -> Any:
        results = list(combine(*carry, *rows, *fixed))
        return results[: len(start)], results[len(start) :]

    carry, stacks = higher_order.scan(step, list(start), list(xs))
    return [*carry, *stacks]


# In a graph, these take flat lists, and their functions take what they closed over as more arguments.
_HIGHER_ORDER: dict[str, Function] = {
    "cond": higher_order.cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda function, xs, fixed: _scan(function, [], xs, fixed),
    "invoke_subgraph": lambda function, identifier, *operands: function(*operands),
}


def call(dispatch: Function, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """These operators refuse to run under a mode, whether capture's or one that verification watches with."""
    plain = _HIGHER_ORDER.get(operator.name()) if isinstance(torch_private.current_mode(), DispatchMode) else None
    if plain is None:
        return dispatch(operator, *args, **kwargs)
    kwargs.pop("mutated_arg_indices", None)  # Capture sees the writes themselves.
    return plain(*args, **kwargs)
