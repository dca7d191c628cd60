import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, exported, run
from torch import nn

R, aten = torch.randn, torch.ops.aten


def inputs(batch, rows, keys, heads=(4, 4, 4), width=8):
    return R(batch, heads[0], rows, width), R(batch, heads[1], keys, width), R(batch, heads[2], keys, width)


def mask_with_an_empty_row(rows, keys, dtype):
    keep = torch.rand(rows, keys) > 0.3
    keep[0] = False
    return keep if dtype is torch.bool else R(rows, keys).masked_fill(~keep, -math.inf)


@pytest.mark.parametrize("opset", [9, 18, 23])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_masks(opset, dtype):
    cases = [(*inputs(b, m, n), mask_with_an_empty_row(m, n, dtype)) for b, m, n in [(2, 3, 5), (1, 4, 1)]]
    check(F.scaled_dot_product_attention, *cases, opset=opset)


@pytest.mark.parametrize("opset", [11, 23])
@pytest.mark.parametrize("heads", [[(4, 2, 2)] * 2, [(4, 1, 1)] * 2, [(4, 2, 1)] * 2, [(4, 2, 2), (9, 3, 3)]])
def test_causal_grouped_queries(opset, heads):
    def model(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True, scale=0.3)

    check(model, inputs(2, 3, 5, heads[0]), inputs(1, 6, 2, heads[1]), opset=opset)


def test_dynamic_width_sets_the_scale():
    check(F.scaled_dot_product_attention, inputs(2, 3, 5), inputs(2, 3, 5, width=3))


def test_dropout_zeroes_weights_and_scales_the_rest():
    args = (torch.zeros(1, 1, 50, 4), torch.zeros(1, 1, 40, 4), torch.eye(40)[None, None])
    (weights,) = run(exported(lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.25), args), args)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 40 / 0.75])
    assert 0.18 < (weights == 0).float().mean() < 0.32


def test_safe_softmax():
    rows = torch.tensor([[-math.inf, -math.inf], [0, -math.inf], [math.nan, -math.inf], [1, 2]])
    check(lambda x: aten._safe_softmax(x, -1), R(3, 2), rows)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_and_its_backward(causal):
    def model(q, k, v, mask):
        y, log_total = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return y, log_total, backward(q.cos(), q, k, v, y, log_total, 0.0, causal, attn_mask=mask)

    sizes = [(2, 3, 5), (1, 7, 4)]
    check(model, *((*inputs(b, m, n, (4, 2, 2)), mask_with_an_empty_row(m, n, torch.float32)) for b, m, n in sizes))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_math_attention_returns_its_weights(dropout):
    def model(q, k, v, kept):
        return aten._scaled_dot_product_attention_math(q, k, v, None, dropout, True, kept if dropout else None)

    check(model, *((*inputs(b, m, n), R(b, 4, m, n) > 0) for b, m, n in [(2, 3, 5), (1, 7, 4)]))


def padded(batch, length, mask_type):
    shape = [(length, length), (batch, length), (batch, 2, length, length)][mask_type]
    hidden = torch.rand(shape) > 0.6
    hidden[..., 0] = False
    return R(batch, length, 8), hidden


@pytest.mark.parametrize("mask_type", [0, 1, 2])
def test_fused_multi_head_attention(mask_type):
    weights = R(24, 8), R(24), R(8, 8), R(8)

    def model(x, mask):
        return aten._native_multi_head_attention(
            x, x * 2, -x, 8, 2, *weights, mask, mask_type > 0, mask_type < 2, mask_type
        )

    check(model, padded(2, 5, mask_type), padded(3, 4, mask_type))


@pytest.mark.parametrize("flag", [False, True])
def test_fused_encoder_layer(flag):
    attention, norms, layers = (R(24, 8), R(24), R(8, 8), R(8)), R(4, 8).unbind(), (R(6, 8), R(6), R(8, 6), R(8))

    def model(x, mask):
        return aten._transformer_encoder_layer_fwd(x, 8, 2, *attention, flag, flag, 1e-5, *norms, *layers, mask, 1)

    check(model, padded(2, 5, 1), padded(3, 4, 1))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_module(need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    check(lambda x, mask: layer(x, x, x, mask, need_weights), padded(2, 5, 1), padded(3, 4, 1), padded(1, 1, 1))


@pytest.mark.parametrize("opset", [13, 23])
def test_a_row_that_only_the_mask_and_causality_together_empty(opset):
    mask = torch.zeros(3, 3).index_fill(1, torch.tensor([0]), -math.inf)
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    check(lambda q, k, v, mask: flash(q, k, v, 0.0, True, attn_mask=mask), (*inputs(2, 3, 3), mask), opset=opset)


@pytest.mark.parametrize("opset", [13, 23])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(opset, dtype):
    args = *(x.to(dtype) for x in inputs(2, 3, 5)), mask_with_an_empty_row(3, 5, torch.bool)
    check(F.scaled_dot_product_attention, args, opset=opset)


@pytest.mark.parametrize("opset", [13, 23])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 8), (5, 8), (5, 2), (3, 5)],
        [(2, 3, 8), (1, 5, 8), (1, 5, 8), (1, 5)],
        [(2, 1, 3, 8), (2, 4, 5, 8), (2, 4, 5, 8), (3, 1)],
        [(2, 2, 2, 3, 8), (2, 2, 5, 8), (2, 5, 8), (2, 1, 3, 5)],
    ],
)
def test_ranks_and_broadcasting(opset, shapes):
    check(F.scaled_dot_product_attention, tuple(map(R, shapes)), opset=opset)


@pytest.mark.parametrize("opset", [13, 23])
def test_no_keys(opset):
    check(F.scaled_dot_product_attention, inputs(2, 3, 5), inputs(2, 3, 0), opset=opset)


def test_a_dynamic_scale_does_not_round_the_queries():
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    def inputs(width):
        return *(torch.rand(3, 8, 20, width) * 18 - 9).bfloat16(), torch.randn(20, 20).bfloat16()

    check(model, inputs(8), inputs(6), opset=14)
