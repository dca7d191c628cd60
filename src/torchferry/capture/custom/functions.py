"""An `autograd.Function` with a `symbolic` method, or with an entry in the user's table."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Function

from torchferry import torch_private
from torchferry.capture.aliasing import Slot
from torchferry.capture.custom.building import CustomBuilder, Untyped
from torchferry.capture.custom.tracing import traced_shapes
from torchferry.capture.deferred import settle_deferred
from torchferry.capture.patching import assigned
from torchferry.capture.tensor import Traced
from torchferry.errors import Unsupported
from torchferry.graph import Value, dims
from torchferry.torch_private import tree_flatten, tree_map, tree_unflatten, write_count

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

_SUFFIXES: dict[str, Callable[[Any], Any]] = {
    "i": int,
    "f": float,
    "s": lambda x: x.decode() if isinstance(x, bytes) else str(x),
    "t": torch.as_tensor,
}


class Handle:
    """A tensor as `symbolic` sees it. Types come from the real run, so `setType` need do nothing."""

    def __init__(self, held: Value | Untyped) -> None:
        self.held = held

    def type(self) -> Any:
        if isinstance(self.held, Untyped):
            return torch_private.script_type(None, None)
        sizes = [size if isinstance(size, int) else None for size in self.held.shape]
        return torch_private.script_type(getattr(torch, self.held.dtype.name), sizes)

    def setType(self, _: Any) -> Handle:
        return self


def _held(x: Any) -> Any:
    return x.held if isinstance(x, Handle) else x


class SymbolicGraph:
    """The `g` of a `symbolic` method: `g.op("my.domain::Name", x, alpha_f=0.1, outputs=2)`."""

    def __init__(self, g: CustomBuilder) -> None:
        self.opset, self._g = g.opset, g

    def op(self, name: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        typed = {}
        for key, x in attributes.items():
            stem, _, suffix = key.rpartition("_")
            if not stem or suffix not in _SUFFIXES:
                raise ValueError(f"the attribute {key} needs a suffix for its type: _i, _f, _s or _t")
            convert = _SUFFIXES[suffix]
            several = isinstance(x, list | tuple | range) and suffix != "t"
            typed[stem] = None if x is None else list(map(convert, x)) if several else convert(x)
        results = list(map(Handle, self._g.node(name, list(map(_held, inputs)), typed, outputs)))
        return results[0] if outputs == 1 else tuple(results)


def _by_symbolic(symbolic: Callable[..., Any], g: CustomBuilder, *args: Any) -> Any:
    handles = tree_map(lambda x: Handle(g.tensor(x)) if isinstance(x, Value | dims.Expr) else x, args)
    return tree_map(_held, symbolic(SymbolicGraph(g), *handles))


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


@contextlib.contextmanager
def symbolic_functions(recorder: Recorder) -> Iterator[None]:
    """Replace `forward`, and not `apply`: models often keep `apply` in a variable of their own."""
    table = recorder.custom.table if recorder.custom else {}
    replacements = {}
    for cls in _subclasses(Function):
        symbolic = getattr(cls, "symbolic", None)
        if translation := table.get(cls, symbolic and functools.partial(_by_symbolic, symbolic)):
            owner = f"The translation of {cls.__name__}" if cls in table else f"{cls.__name__}.symbolic"
            replacements[cls] = _forward(recorder, cls, owner, translation)
    with contextlib.ExitStack() as restore:
        for cls, forward in replacements.items():
            restore.enter_context(assigned(cls, "forward", staticmethod(forward)))
        yield


def _forward(recorder: Recorder, cls: Any, owner: str, translation: Callable[..., Any]) -> Callable[..., Any]:
    original, thread = cls.forward, threading.get_ident()
    takes_context = inspect.unwrap(cls.setup_context) is Function.setup_context

    def plain(*args: Any) -> Any:
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return original(context, *args) if takes_context else original(*args)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        # A model that takes gradients needs what `forward` saves for `backward`.
        if threading.get_ident() != thread or not recorder.g.top or not recorder.custom or recorder.g.autograd:
            return original(*args, **kwargs)
        bound = inspect.signature(original).bind(*args, **kwargs).args if kwargs else args
        return _record(recorder, plain, owner, translation, bound[takes_context:])

    return forward


def _record(
    recorder: Recorder, forward: Callable[..., Any], owner: str, translation: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """Run `forward` on real tensors, since it may hand them to code that knows nothing of ours."""
    g, (given, layout) = recorder.g, tree_flatten(args)
    settle_deferred(recorder.g)
    g.origin = g.here()
    with torch_private.without_modes(), torch_private.counted_writes():
        reals = [recorder.real(x).clone() if isinstance(x, torch.Tensor) else recorder.real(x) for x in given]
        pairs = zip(given, reals, strict=True)
        copies = [(x, real, write_count(real)) for x, real in pairs if isinstance(x, torch.Tensor)]
        results, result_layout = tree_flatten(forward(*tree_unflatten(reals, layout)))
        changed = [(x, real) for x, real, n in copies if write_count(real) > n or not _same(real, recorder.real(x))]
        tensors = [x for x in results if isinstance(x, torch.Tensor)]

    def find_shapes() -> Any:
        return None if changed else traced_shapes(recorder, lambda: forward(*args))

    assert recorder.custom
    builder = CustomBuilder(g, recorder.custom, tensors, find_shapes)
    operands = [recorder.symbolic(x) for x in given]
    values = [x for x in operands if isinstance(x, Value)]
    try:
        with torch_private.without_modes():
            held = builder.run(owner, lambda: translation(builder, *tree_unflatten(operands, layout)))
        if held is NotImplemented:
            return forward(*args)
        held = [recorder.fitted(x, real, values) for x, real in zip(held, tensors, strict=True)]
    except Unsupported as problem:
        held = [recorder.missing(problem, values, real) for real in tensors]
    traced: dict[int, torch.Tensor] = {
        id(real): Traced.of(recorder, Slot(x, real)) for x, real in zip(held, tensors, strict=True)
    }
    for target, real in changed:
        lost = Unsupported(f"This uses what the function of {owner} wrote in place.", "Return that tensor.")
        source = traced.get(id(real))
        source = Traced.of(recorder, Slot(recorder.missing(lost, values, real), real)) if source is None else source
        traced[id(real)] = target.copy_(source)
    return tree_unflatten([traced.get(id(x), x) for x in results], result_layout)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """An extension may write through a pointer, which no counter notices."""
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
