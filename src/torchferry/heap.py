"""Keep the garbage collector off the objects that existed before an export.

One full collection walks every object of torch and its libraries, and outlasts a small export.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if not gc.get_freeze_count():  # Otherwise the program has frozen them itself.
            gc.freeze()
            restore.callback(gc.unfreeze)
        yield


@contextlib.contextmanager
def whole_heap() -> Iterator[None]:
    """Inside `old_objects_frozen`, let `gc.get_objects` see everything."""
    gc.unfreeze()
    try:
        yield
    finally:
        gc.freeze()
