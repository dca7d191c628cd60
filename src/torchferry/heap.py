"""When garbage is collected.

A full collection walks every object of torch and its libraries, and outlasts a small export. But a graph is full of
cycles, so only a collection frees it and lets go of its model's weights.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import ChainMap
from collections.abc import Iterable, Iterator

import torch

_MOST_BYTES, _MOST_GRAPHS = 2**25, 20
# Graphs of earlier exports that still live, and the bytes of each of their weights, by its id.
_earlier: weakref.WeakKeyDictionary[object, dict[int, int]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def young_collections_only() -> Iterator[None]:
    """What an export makes stays young, so a cheap collection frees it if its result is dropped."""
    thresholds = gc.get_threshold()
    gc.collect(1)
    try:
        gc.set_threshold(thresholds[0], 2**30, 2**30)
        yield
    finally:
        gc.set_threshold(*thresholds)


def free_earlier_graphs(holder: object, weights: Iterable[torch.Tensor]) -> None:
    """Collect everything if that may free much. `holder` lives as long as the new graph does."""
    own = {id(weight): weight.numel() * weight.element_size() for weight in weights}
    others = sum(size for key, size in ChainMap(*_earlier.values()).items() if key not in own)
    if others > _MOST_BYTES or len(_earlier) > _MOST_GRAPHS:
        gc.collect()
        _earlier.clear()
    _earlier[holder] = own
