"""Put off full garbage collections during an export.

One walks every object of torch and its libraries, and outlasts a small export. A large graph would set off many.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def young_collections_only() -> Iterator[None]:
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], 2**30)
        yield
    finally:
        gc.set_threshold(*thresholds)
