"""Step into calls that PyTorch offers no hook for, without other threads noticing, and always step out again."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

Function = Callable[..., Any]
_TIDYING = ("__enter__", "__exit__", "enter_context")


@contextlib.contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class or a function, for all threads."""
    own = vars(owner) if name != "__code__" else {name: owner.__code__}
    restore = functools.partial(setattr, owner, name, own[name]) if name in own else lambda: delattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        restore()


def in_this_thread(replacement: Function, original: Function) -> Function:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else original)(*args, **kwargs)


def replaced(kind: type, name: str, replacement: Function) -> contextlib.AbstractContextManager[None]:
    """Replace a method, for this thread. The replacement gets the old one as its first argument."""
    method = getattr(kind, name)
    return assigned(kind, name, in_this_thread(functools.partial(replacement, method), method))


@contextlib.contextmanager
def redirected(function: Any, replacement: Function) -> Iterator[None]:
    """Replace a Python function, for this thread, under whatever names it has been imported."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    code = with_constant(_forward.__code__, "<target>", in_this_thread(replacement, original))
    # `__wrapped__` leads TorchScript to the true source.
    with assigned(function, "__code__", code), assigned(function, "__wrapped__", original):
        yield


def _forward(*args: Any, **kwargs: Any) -> Any:
    target: Any = "<target>"
    return target(*args, **kwargs)


def with_constant(code: CodeType, placeholder: str, value: object) -> CodeType:
    """Put an object in place of a string. That reaches code which runs among globals that are not ours."""

    def filled(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return with_constant(constant, placeholder, value)
        return value if isinstance(constant, str) and constant == placeholder else constant

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


@contextlib.contextmanager
def orderly_interrupts() -> Iterator[None]:
    """Hold back Ctrl-C while a `with` block starts or ends, where it would leave a change half made or not undone."""
    interrupt = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(interrupt):
        yield
        return

    def on_next_call(frame: FrameType, event: str, _: Any) -> None:
        if event == "c_call" and not _is_tidying(frame):
            sys.setprofile(None)
            interrupt(signal.SIGINT, frame)

    def on_signal(number: int, frame: FrameType | None) -> None:
        if _is_tidying(frame) and sys.getprofile() is not on_next_call:  # A second one is not held back.
            sys.setprofile(on_next_call)
        else:
            interrupt(number, frame)

    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)


def _is_tidying(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name not in _TIDYING:
        frame = frame.f_back
    return frame is not None
