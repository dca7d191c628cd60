"""Models that generate, as graphs that take and return their KV cache."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from torchferry import trees
from torchferry.errors import ExportError
from torchferry.hub.part import BATCH, Part
from torchferry.hub.samples import SEQUENCE, Batch

PAST, ENCODED = "past_sequence_length", "encoder_sequence_length"
_ROWS = 2
# New and cached tokens: the example, then a prompt with an empty cache, a first token, and a later one.
_STEPS = ((3, 5), (4, 0), (1, 0), (1, 6))


def uncached(model: Any, example: Batch, axes: dict[str, dict[int, str]]) -> Part:
    """Any model, as one pass over all its inputs."""
    parameters = inspect.signature(model.forward).parameters
    kwargs: dict[str, Any] = dict(example)
    if "decoder_input_ids" in parameters and (model.can_generate() or model.base_model is model):
        kwargs["decoder_input_ids"] = _tokens(model, 4)
        axes = axes | {"decoder_input_ids": {0: BATCH, 1: f"decoder_{SEQUENCE}"}}
    return Part(model, kwargs=kwargs | ({"use_cache": False} if "use_cache" in parameters else {}), axes=axes)


def decoder(model: Any) -> Part:
    parameters, keyword = inspect.signature(model.forward).parameters, _cache_keyword(model)
    filled = DynamicCache()  # Made without a config, it keeps every position even of a sliding window.
    model(input_ids=_tokens(model, _longest_past()), use_cache=True, **{keyword: filled})

    def step(new: int, past: int) -> dict[str, Any]:
        mask = torch.ones(_ROWS, past + new, dtype=torch.int64)
        mask[1, : min(past, 2)] = 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
        inputs: dict[str, Any] = {"input_ids": _tokens(model, new), "attention_mask": mask, "position_ids": positions}
        inputs |= {keyword: _shortened(filled, past), "use_cache": True}
        return {name: x for name, x in inputs.items() if name in parameters}

    def with_whole_mask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The mask covers old and new tokens. Saying so saves the graph an If that pads a short one."""
        rows, new = kwargs["input_ids"].shape
        past = next(iter(_cached(kwargs[keyword]).values())).shape[-2]
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].reshape(rows, past + new)}

    if "attention_mask" in parameters:
        model.register_forward_pre_hook(with_whole_mask, with_kwargs=True)
    example, *others = (step(*sizes) for sizes in _STEPS)
    lengths = {"input_ids": SEQUENCE, "attention_mask": "total_sequence_length", "position_ids": SEQUENCE}
    axes = {name: {0: BATCH, 1: length} for name, length in lengths.items() if name in example}
    return Part(model, kwargs=example, axes=axes | _cache_axes(filled), more_inputs=others)


def encoder_and_decoder(model: Any, source: Batch, source_axes: dict[str, dict[int, str]]) -> list[Part]:
    """The encoder also returns the keys and values of cross-attention, so no step computes or copies them again."""
    encoder = Encoder(model)
    hidden, filled = encoder.prefill(source, _longest_past())
    longer = {
        name: x.repeat([2 if axis in source_axes[name] and axis else 1 for axis in range(x.ndim)])
        for name, x in source.items()
    }
    varies = any(len(axes) > 1 for axes in source_axes.values()) and (
        encoder.prefill(longer, 1)[0].shape != hidden.shape
    )
    encoded = {1: ENCODED} if varies else {}
    context, axes = {"encoder_hidden_states": hidden}, {"encoder_hidden_states": {0: BATCH} | encoded}
    if (mask := source.get("attention_mask")) is not None:
        context["encoder_attention_mask"] = mask
        # An encoder of sound shortens its input, and the model shortens the mask to fit.
        length = encoded if mask.shape[1] == hidden.shape[1] else {1: "source_length"}
        axes["encoder_attention_mask"] = {0: BATCH} | length
    example, *others = (
        {"input_ids": _tokens(model, new), "cache": _shortened(filled, past), **context} for new, past in _STEPS
    )
    axes |= {"input_ids": {0: BATCH, 1: SEQUENCE}, **_cache_axes(filled, encoded=varies)}
    return [
        Part(encoder, kwargs=source, axes=source_axes, role="encoder"),
        Part(Decoder(model), kwargs=example, axes=axes, more_inputs=others),
    ]


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def prefill(self, source: Batch, tokens: int) -> tuple[torch.Tensor, Any]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        first = source[self.model.main_input_name]
        ids = first.new_zeros((first.shape[0], tokens), dtype=torch.int64)
        output = self.model(**source, decoder_input_ids=ids, use_cache=True, **{_cache_keyword(self.model): cache})
        return output.encoder_last_hidden_state, cache

    def forward(self, **source: torch.Tensor) -> dict[str, torch.Tensor]:
        # Only the projections of the decoder's step are used, and the rest of it is dropped from the graph.
        hidden, cache = self.prefill(source, 1)
        return {"last_hidden_state": hidden, **_present(cache, ".encoder.")}


class Decoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_attention_mask: torch.Tensor | None = None,
        cache: Any = None,
    ) -> dict[str, torch.Tensor]:
        options = {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
        options[_cache_keyword(self.model)] = cache
        encoded = BaseModelOutput(last_hidden_state=encoder_hidden_states)
        output = self.model(decoder_input_ids=input_ids, encoder_outputs=encoded, use_cache=True, **options)
        return {"logits": output.logits, **_present(cache, ".decoder.")}


def _cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _longest_past() -> int:
    return max(past for _, past in _STEPS)


def _tokens(model: Any, length: int) -> torch.Tensor:
    return torch.randint(model.config.get_text_config(decoder=True).vocab_size, (_ROWS, length))


def _cached(cache: Any) -> dict[trees.Port, torch.Tensor]:
    found = {path[-1]: tensor for path, tensor in trees.leaves(cache) if path and isinstance(path[-1], trees.Port)}
    if not found:
        raise ExportError("The model keeps other state than a KV cache. Pass --no-cache to export it without one.")
    return found


def _present(cache: Any, half: str) -> dict[str, torch.Tensor]:
    return {port.as_output: tensor for port, tensor in _cached(cache).items() if half in port}


def _shortened(cache: Any, length: int) -> Any:
    def cut(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if ".encoder." in path[-1] else tensor[..., :length, :].contiguous()

    _cached(cache)
    return trees.map_leaves(cut, cache)


def _cache_axes(cache: Any, encoded: bool = False) -> dict[str, dict[int, str]]:
    cross = {-2: ENCODED} if encoded else {}
    return {str(port): {0: BATCH} | (cross if ".encoder." in port else {-2: PAST}) for port in _cached(cache)}
