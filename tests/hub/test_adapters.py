"""The library call takes and returns transformers' caches and model outputs."""

import pytest
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache, StaticCache

import torchferry

SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
PAST = ["past_key_values.0.key", "past_key_values.0.value"]
AXES = {"input_ids": {1: "new"}} | {name: {2: "past"} for name in PAST}


def filled(model, cache, tokens):
    with torch.no_grad():
        model(tokens, cache=cache)
    return cache


def test_a_decoder_takes_its_cache_and_leaves_it_as_it_was():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).eval()
    tokens = torch.randint(30, (2, 9))
    cache = filled(model, DynamicCache(), tokens[:, :4])
    result = torchferry.export(model, tokens[:, 4:7], kwargs={"cache": cache}, dynamic_axes=AXES)
    assert result.input_names == ["input_ids", *PAST]
    assert result.output_names == ["logits", "present.0.key", "present.0.value"]
    assert cache.get_seq_length() == 4
    logits, keys, _ = result(tokens[:, 8:], cache=filled(model, DynamicCache(), tokens[:, :8]))
    whole = model(tokens)
    torch.testing.assert_close((logits, keys), (whole.logits[:, 8:], whole.cache.layers[0].keys), atol=1e-4, rtol=1e-4)


def test_the_length_of_a_sliding_cache_is_not_frozen():
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, **HEADS, sliding_window=5)).eval()
    tokens = torch.randint(30, (2, 12))
    cache = filled(model, DynamicCache(config=model.config), tokens[:, :3])
    result = torchferry.export(model, tokens[:, 3:5], kwargs={"cache": cache}, dynamic_axes=AXES)
    logits, *_ = result(tokens[:, 11:], cache=filled(model, DynamicCache(), tokens[:, :11]))
    torch.testing.assert_close(logits, model(tokens).logits[:, 11:], atol=1e-4, rtol=1e-4)
    with pytest.raises(torchferry.ExportError, match="sliding window"):
        torchferry.export(model, tokens[:, :2], kwargs={"cache": filled(model, cache, tokens[:, 3:])})


def test_an_encoder_decoder_cache_names_its_halves():
    config = transformers.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    tokens, cache = torch.randint(30, (2, 5)), EncoderDecoderCache(DynamicCache(), DynamicCache())
    model(tokens, decoder_input_ids=tokens[:, :3], cache=cache)
    result = torchferry.export(model, tokens, kwargs={"decoder_input_ids": tokens[:, 3:], "cache": cache})
    halves = ["0.decoder.key", "0.decoder.value", "0.encoder.key", "0.encoder.value"]
    assert result.input_names[2:] == [f"past_key_values.{half}" for half in halves]
    assert result.output_names[1:5] == [f"present.{half}" for half in halves]


def test_a_static_cache_is_a_plain_object():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).eval()
    tokens = torch.randint(30, (2, 7))

    def cache(length):
        return filled(model, StaticCache(model.config, max_cache_len=8), tokens[:, :length])

    result = torchferry.export(model, tokens[:, 3:4], kwargs={"cache": cache(3)})
    logits, *_ = result(tokens[:, 6:], cache=cache(6))
    torch.testing.assert_close(logits, model(tokens).logits[:, 6:], atol=1e-4, rtol=1e-4)
