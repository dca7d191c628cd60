"""Step into calls that PyTorch offers no hook for."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(kind: type, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method, for this thread. The replacement gets the old one as its first argument."""
    method, thread = getattr(kind, name), threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return replacement(method, *args, **kwargs) if threading.get_ident() == thread else method(*args, **kwargs)

    restore = functools.partial(setattr, kind, name, method) if name in vars(kind) else lambda: delattr(kind, name)
    setattr(kind, name, chosen)
    try:
        yield
    finally:
        restore()
