"""transformers' own operators, and its KV caches under the names that optimum and transformers.js give them."""

from __future__ import annotations

import copy
from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from torchferry.errors import ExportError
from torchferry.ops.matmul import grouped_mm
from torchferry.ops.registry import translates
from torchferry.trees import Branch, Port

_FIELDS = {"key": "keys", "value": "values"}
_HALVES = {"decoder.": "self_attention_cache", "encoder.": "cross_attention_cache"}

# Tracing its body would cost an If for each expert.
translates("transformers::grouped_mm_fallback")(grouped_mm)


def branch_of(node: Any) -> Branch | None:
    """None for any other object, and for a cache of other state than keys and values: those are plain objects."""
    paired = isinstance(node, EncoderDecoderCache)
    halves = {role: getattr(node, field) for role, field in _HALVES.items()} if paired else {"": node}
    if not all(map(_holds_keys_and_values, halves.values())):
        return None
    places = sorted(
        (number, role, kind)
        for role, half in halves.items()
        for number, layer in enumerate(half.layers)
        for kind in _FIELDS
        if layer.is_initialized
    )

    def rebuild(tensors: list[Any]) -> Any:
        twins = {role: copy.copy(half) for role, half in halves.items()}
        for twin in twins.values():
            twin.layers = list(map(_growing, twin.layers))
        for (number, role, kind), tensor in zip(places, tensors, strict=True):
            setattr(twins[role].layers[number], _FIELDS[kind], tensor)
        if not paired:
            return twins[""]
        whole = copy.copy(node)
        vars(whole).update({_HALVES[role]: twin for role, twin in twins.items()}, is_updated=dict(node.is_updated))
        return whole

    keys = [Port(f"past_key_values.{n}.{role}{kind}", f"present.{n}.{role}{kind}") for n, role, kind in places]
    return Branch(keys, [getattr(halves[role].layers[n], _FIELDS[kind]) for n, role, kind in places], rebuild)


def _holds_keys_and_values(cache: Any) -> bool:
    known = (DynamicLayer, DynamicSlidingWindowLayer)
    return isinstance(cache, DynamicCache) and all(type(layer) in known for layer in cache.layers)


def _growing(layer: Any) -> Any:
    """A copy that keeps every position, so that its tensors alone say how many came before.

    A sliding layer counts them in a Python int, which the file would freeze. The model's mask applies the window.
    """
    if layer.is_sliding and layer.is_initialized and layer.get_seq_length() != layer.keys.shape[-2]:
        raise ExportError(
            "The example's cache has dropped positions that left its sliding window, so its tensors do not show "
            "its length. Fill a DynamicCache() that was made without a config."
        )
    twin = DynamicLayer()
    vars(twin).update({name: x for name, x in vars(layer).items() if name in (*vars(twin), "device", "dtype")})
    return twin
