"""Forms of Python's, numpy's and torch's functions that keep sizes and values symbolic.

Rewritten code calls these in place of the originals. Each returns NotImplemented for ordinary arguments.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry.capture.control import higher_order
from torchferry.capture.control.lists import DynamicList, Steps, split_along
from torchferry.capture.numbers import SYMBOLIC, Integer, Real, is_symbolic, size_of, tensor_from
from torchferry.capture.tensor import Traced
from torchferry.graph import dims

_NUMBERS = (*SYMBOLIC, int, float)


def number(x: Any) -> Any:
    return x.item() if isinstance(x, Traced) and x.slot.real.numel() == 1 else x


def truth(x: Any) -> Any:
    """`bool(x)`, as a SymBool where that is not yet known."""
    if isinstance(x, DynamicList | Steps):
        x = _len(x)
    elif isinstance(x, Traced) and x.slot.real.numel() == 1:
        x = (x if x.dtype is torch.bool else x != 0).item()
    return x if isinstance(x, torch.SymBool) else x != 0 if isinstance(x, SYMBOLIC) else bool(x)


def steps_of(items: Any) -> Steps | None:
    """What a Loop can run over, whatever its length."""
    if isinstance(items, DynamicList):
        return items.steps()
    if isinstance(items, range):
        return Steps(len(items), lambda index: items.start + index * items.step)
    if isinstance(items, torch.Tensor) and items.ndim:
        return Steps(items.shape[0], lambda index: items[index])
    return items if isinstance(items, Steps) else None


def is_dynamic(items: Any) -> bool:
    return (steps := steps_of(items)) is not None and is_symbolic(steps.count)


def _len(x: Any) -> Any:
    return steps.count if (steps := steps_of(x)) is not None else NotImplemented


def _int(x: Any = 0, *base: Any) -> Any:
    if base or not isinstance(x := number(x), SYMBOLIC):
        return NotImplemented
    return Integer(x.node.g, x.node.size).wrapped() if x.node.is_bool() else math.trunc(x)


def _float(x: Any = 0) -> Any:
    return x.node.sym_float().wrapped() if isinstance(x := number(x), SYMBOLIC) else NotImplemented


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **how: Any) -> Any:
        items = args[0] if len(args) == 1 else args
        if isinstance(items, DynamicList) and items.numbers and not how:
            return (items.data.max() if choose is torch.sym_max else items.data.min()).item()
        if (
            not how
            and len(args) > 1
            and all(map(_is_scalar, args))
            and len({x.dtype for x in args if isinstance(x, Traced)}) == 1
        ):
            tensor = next(x for x in args if isinstance(x, Traced))
            if tensor.is_floating_point() or not any(isinstance(x, float | torch.SymFloat) for x in args):
                better = operator.gt if choose is torch.sym_max else operator.lt
                tensors = (x if isinstance(x, Traced) else tensor_from(x, tensor.dtype).to(tensor.device) for x in args)
                return functools.reduce(lambda a, b: torch.where(better(b, a), b, a), tensors)
        plain = not how and isinstance(items, tuple | list) and all(isinstance(x, _NUMBERS) for x in items)
        return functools.reduce(choose, items) if plain and is_symbolic(items) else NotImplemented

    return extreme


def _is_scalar(x: Any) -> bool:
    return isinstance(x, _NUMBERS) or (isinstance(x, Traced) and not x.ndim)


def _range(*bounds: Any) -> Any:
    if not is_symbolic(bounds := tuple(map(number, bounds))):
        return NotImplemented
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return Steps(torch.sym_max(-((start - stop) // step), 0), lambda index: start + index * step, numbers=True)


def _zip(*columns: Any, strict: bool = False) -> Any:
    if not any(map(is_dynamic, columns)) or None in (steps := list(map(steps_of, columns))):
        return NotImplemented
    listed = [column for column in steps if column is not None]
    return Steps(functools.reduce(torch.sym_min, (c.count for c in listed)), lambda n: tuple(c.item(n) for c in listed))


def _over_steps(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (
        function(steps_of(args[0]), *args[1:], **kwargs) if args and is_dynamic(args[0]) else NotImplemented
    )


def _list(items: Any = ()) -> Any:
    if isinstance(items, DynamicList):
        return items.copy()
    if isinstance(items, Steps) and items.numbers:
        return DynamicList(items.item(torch.arange(items.count)), numbers=True)
    return DynamicList(items) if isinstance(items, Traced) and is_dynamic(items) else NotImplemented


def _sum(items: Any, start: Any = 0) -> Any:
    if not isinstance(items, DynamicList):
        return NotImplemented
    return start + (items.data.sum(0).item() if items.numbers else items.stacked().sum(0))


def _math(op: str, function: Callable[..., float], tensors: bool) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(number, args)) if tensors else args
        if kwargs or not is_symbolic(args) or not all(isinstance(x, _NUMBERS) for x in args):
            return NotImplemented
        node = next(x.node for x in args if isinstance(x, SYMBOLIC))
        reals = [x.node.sym_float() if isinstance(x, SYMBOLIC) else node.wrap_float(float(x)) for x in args]
        if op == "Log" and len(reals) == 2:
            return Real.float_truediv(*(Real.apply(math.log, op, x) for x in reals)).wrapped()
        if function in (math.log2, math.log10):
            return reals[0].logarithm(2 if function is math.log2 else 10, function(reals[0].hint)).wrapped()
        return Real.apply(function, op, *reals).wrapped()

    return apply


def _type(*args: Any) -> Any:
    return type(args[0].node.hint) if len(args) == 1 and isinstance(args[0], SYMBOLIC) else NotImplemented


def _isqrt(n: Any) -> Any:
    if not isinstance(n := number(n), torch.SymInt):
        return NotImplemented
    root = math.floor(FUNCTIONS[math.sqrt](n))
    return root - _int(root * root > n)  # Past 2**52, the float can round up.


def _over_integers(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        integers = tuple(map(number, args))
        return abs(functools.reduce(function, integers)) if is_symbolic(integers) else NotImplemented

    return apply


def _rounded(function: Callable[[Any], Any], as_float: bool) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(x := args[0] if as_float else number(args[0]), SYMBOLIC):
            return NotImplemented
        return torch.sym_float(function(x)) if as_float and isinstance(x, torch.SymFloat) else function(x)

    return apply


def _tensor(default: torch.dtype | None) -> Callable[..., Any]:
    def make(*args: Any, dtype: torch.dtype | None = default, device: Any = None, **_: Any) -> Any:
        data = args[0] if len(args) == 1 else None
        data = _list(data) if isinstance(data, Steps) and data.numbers else data
        if (
            not (isinstance(data, list | tuple) or default is None)
            or isinstance(data, torch.Tensor)
            or not _holds_dynamic(data)
        ):
            return NotImplemented
        if isinstance(data, DynamicList):
            data = data.stacked()
            return data.to(device, dtype or (torch.get_default_dtype() if data.dtype is torch.float64 else data.dtype))
        return tensor_from(data, dtype=dtype).to(device)

    return make


def _holds_dynamic(data: Any) -> bool:
    return isinstance(data, (Traced, DynamicList, *SYMBOLIC)) or (
        isinstance(data, list | tuple) and any(map(_holds_dynamic, data))
    )


def _unbind(x: Any, dim: int = 0) -> Any:
    return DynamicList(x.movedim(dim, 0)) if isinstance(x, Traced) and is_symbolic(x.shape[dim]) else NotImplemented


def _split(x: Any, length: Any = None, dim: int = 0, **named: Any) -> Any:
    length = next(iter(named.values()), length)
    if isinstance(length, DynamicList):
        return DynamicList(x, dim % x.ndim, torch.cat([length.data.new_zeros(1), length.data.cumsum(0)]))
    if not isinstance(x, Traced) or not isinstance(length, int | torch.SymInt) or size_of(length) == 0:
        return NotImplemented
    if isinstance(dims.maximum(dims.ceildiv(size_of(x.shape[dim]), size_of(length)), 1), int):
        return NotImplemented
    return _unbind(x.unsqueeze(dim % x.ndim + 1), dim % x.ndim) if size_of(length) == 1 else split_along(x, length, dim)


def _tolist(x: Any) -> Any:
    return DynamicList(x, numbers=True) if isinstance(x, Traced) and x.ndim == 1 and is_dynamic(x) else NotImplemented


def stored_key(table: Any, key: Any) -> Any:
    """The key of a dict or set that equals `key`, found by comparing, since a hash would freeze a size."""
    if is_symbolic(key) or any(map(is_symbolic, table)):
        return next((known for known in table if known == key), _ABSENT)
    return key


_ABSENT = object()


def _setdefault(table: dict[Any, Any], key: Any, default: Any = None) -> Any:
    return table[found] if (found := stored_key(table, key)) in table else table.setdefault(key, default)


_MATH = {
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "log2": "Log",
    "log10": "Log",
    "sin": "Sin",
    "cos": "Cos",
    "tan": "Tan",
    "tanh": "Tanh",
    "fabs": "Abs",
}
_TENSOR_MAKERS = {
    torch.tensor: None,
    torch.as_tensor: None,
    torch.LongTensor: torch.int64,
    torch.IntTensor: torch.int32,
    torch.FloatTensor: torch.float32,
    torch.Tensor: torch.float32,
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    len: _len,
    int: _int,
    operator.index: _int,
    float: _float,
    bool: lambda x=False: truth(x),
    min: _extreme(torch.sym_min),
    max: _extreme(torch.sym_max),
    divmod: lambda a, b: (a // b, a % b) if is_symbolic([a, b]) else NotImplemented,
    range: _range,
    zip: _zip,
    enumerate: _over_steps(lambda steps, start=0: Steps(steps.count, lambda n: (start + n, steps.item(n)))),
    reversed: _over_steps(lambda steps: Steps(steps.count, lambda n: steps.item(steps.count - 1 - n))),
    list: _list,
    tuple: _list,
    sum: _sum,
    any: lambda items: items.stacked().any().item() if isinstance(items, DynamicList) else NotImplemented,
    all: lambda items: items.stacked().all().item() if isinstance(items, DynamicList) else NotImplemented,
    type: _type,
    math.isqrt: _isqrt,
    math.gcd: _over_integers(higher_order.gcd),
    math.lcm: _over_integers(lambda a, b: abs(a * b) // torch.sym_max(higher_order.gcd(a, b), 1)),
    math.pow: _math("Pow", math.pow, tensors=True),
    math.isnan: lambda x: x != x if isinstance(x := number(x), SYMBOLIC) else NotImplemented,
    np.prod: lambda x, *args, **kwargs: math.prod(x) if is_symbolic(x) and not args and not kwargs else NotImplemented,
    torch.unbind: _unbind,
    torch.split: _split,
}
FUNCTIONS |= {
    getattr(m, name): _math(op, getattr(math, name), m is math) for name, op in _MATH.items() for m in (math, np)
}
FUNCTIONS |= {
    getattr(m, name): _rounded(getattr(math, name), m is np) for name in ("floor", "ceil", "trunc") for m in (math, np)
}
FUNCTIONS |= {maker: _tensor(dtype) for maker, dtype in _TENSOR_MAKERS.items()}

METHODS: dict[str, tuple[type, Callable[..., Any]]] = {
    "unbind": (Traced, _unbind),
    "split": (Traced, _split),
    "tolist": (Traced, _tolist),
    "new_tensor": (
        torch.Tensor,
        lambda x, data, **how: _tensor(None)(data, **{"dtype": x.dtype, "device": x.device} | how),
    ),
    "numel": (torch.Size, math.prod),
    "get": (dict, lambda table, key, *default: table.get(stored_key(table, key), *default)),
    "setdefault": (dict, _setdefault),
}


# These take a tensor of one integer as a size, by its `__index__`.
_TAKE_SIZES = frozenset(
    [f"{prefix}{name}" for prefix in ("", "new_") for name in ("zeros", "ones", "empty", "full")]
    + ["rand", "randn", "randperm", "arange", "eye", "view", "reshape", "expand", "repeat", "narrow", "topk"]
)


def _flag(argument: Any) -> Any:
    """PyTorch takes no SymBool for a flag such as `is_causal`, so the call is made once for each answer."""
    return bool(argument) if isinstance(argument, torch.SymBool) else argument


def _sizes(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return list(map(_sizes, argument))
    return (
        argument.item()
        if isinstance(argument, Traced) and not argument.ndim and not argument.is_floating_point()
        else argument
    )


def symbolic_form(function: Any) -> Any:
    """A function that does what `function` does, without freezing what it is given."""
    owner = getattr(function, "__self__", None)
    form: Any = (
        FUNCTIONS.get(function)
        if isinstance(function, (type, type(len), type(truth), np.ufunc, type(np.prod)))
        else None
    )
    if form is None and owner is not None:
        kind, method = METHODS.get(getattr(function, "__name__", ""), ((), None))
        form = functools.partial(method, owner) if method and isinstance(owner, kind) else None
    if (
        form is None
        and getattr(function, "__name__", "") in _TAKE_SIZES
        and (isinstance(owner, torch.Tensor) or function is getattr(torch, function.__name__, None))
    ):
        skip = int(function in (torch.reshape, torch.narrow, torch.topk))
        return lambda *args, **kwargs: function(*args[:skip], *map(_sizes, args[skip:]), **kwargs)
    if form is None and isinstance(function, functools._lru_cache_wrapper):
        return lambda *args, **kwargs: (function.__wrapped__ if is_symbolic([*args, *kwargs.values()]) else function)(
            *args, **kwargs
        )
    if (
        form is None
        and isinstance(function, type(len))
        and (isinstance(owner, torch.Tensor) or "torch" in str(function.__module__))
    ):
        return lambda *args, **kwargs: function(*map(_flag, args), **{name: _flag(x) for name, x in kwargs.items()})
    if form is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        result = form(*args, **kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result

    return call
