import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, operators
from torch import nn
from torch.export import Dim

OPSETS = (11, 20, 23)
LOWEST = torch.finfo(torch.float32).min


def heads(batch, rows, keys, key_heads=2):
    return (
        torch.randn(batch, 6, rows, 8),
        torch.randn(batch, key_heads, keys, 8),
        torch.randn(batch, key_heads, keys, 8),
    )


def repeated(x):
    batch, count, rows, width = x.shape
    return x[:, :, None].expand(batch, count, 3, rows, width).reshape(batch, count * 3, rows, width)


def by_hand(q, k, v, mask=None):
    scores = q @ k.mT / math.sqrt(8)
    return (scores if mask is None else scores + mask).softmax(-1) @ v


def copies_keys(proto):
    """Whether anything but a transpose comes between the keys or values and the product."""
    names = {port.name for port in proto.graph.input[1:3]}
    return not {node.op_type for node in proto.graph.node if names & set(node.input)} <= {
        *("Transpose", "MatMul", "Attention", "Shape")
    }


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, by_hand])
@pytest.mark.parametrize("repeat", [repeated, lambda x: x.repeat_interleave(3, 1)])
def test_repeated_keys_are_not_copied(repeat, attend, opset):
    proto = check(lambda q, k, v: attend(q, repeat(k), repeat(v)), heads(2, 3, 5), heads(3, 1, 7), opset=opset)
    assert not copies_keys(proto)


def test_keys_repeated_in_another_order_are_copied():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1))

    assert copies_keys(check(attend, heads(2, 3, 5), heads(3, 1, 7)))


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize("mask_shape", [(2, 1, 3, 5), (2, 6, 3, 5), (2, 1, 1, 5), (1, 6, 1, 5), (3, 5), (3, 1)])
@pytest.mark.parametrize("fill", [False, -math.inf, LOWEST])
def test_wholly_masked_rows(fill, mask_shape, key_heads, opset):
    kept = torch.rand(mask_shape) > 0.3
    kept.view(-1, mask_shape[-1])[0] = False
    mask = kept if fill is False else torch.randn(mask_shape).masked_fill(~kept, fill)
    args = (*heads(2, 3, 5, key_heads), mask)
    check(lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True), args, opset=opset)


@pytest.mark.parametrize("opset", [20, 23])
def test_empty_axes(opset):
    def args(batch, rows, keys):
        return *heads(batch, rows, keys), torch.rand(batch, 1, rows, keys) > 0.5

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)

    check(attend, args(2, 3, 5), args(0, 3, 5), args(2, 0, 5), args(2, 3, 0), opset=opset)


@pytest.mark.parametrize(
    ("mask", "guarded"),
    [
        (lambda i, j: j <= i, False),
        (lambda i, j: (j <= i + 2) | (j == 4), False),
        (lambda i, j: torch.where(j > i, -math.inf, 0.0), False),
        (lambda i, j: torch.where(j < i, 0.0, LOWEST), False),
        (lambda i, j: torch.ones(i.shape[0], j.shape[0], dtype=torch.bool).tril(), False),
        (lambda i, j: torch.ones(i.shape[0], j.shape[0], dtype=torch.bool).tril(-1), True),
        (lambda i, j: j < i, True),
        (lambda i, j: j <= i - 1, True),
        (lambda i, j: (j <= i) & (j > 0), True),
        (lambda i, j: torch.where(j < i, 0.0, LOWEST) * 2, True),
    ],
)
def test_guard_is_left_out_only_where_every_row_has_a_key(mask, guarded):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, mask(torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2]))
        )

    proto = check(attend, heads(2, 3, 5, 6), heads(2, 4, 6, 6))
    assert ("ReduceSum" in operators(proto)) == guarded


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("least", [0, 1])
def test_attention_operator_needs_sizes_above_zero(least, key_heads, causal):
    rows, keys = Dim("rows", min=least), Dim("keys", min=least)
    proto = check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True),
        *(heads(2, *sizes, key_heads) for sizes in [(3, 5), (4, 2), (1, 4)]),
        dynamic_shapes=({2: rows}, {2: keys}, {2: keys}),
        opset=23,
    )
    assert ("Attention" in operators(proto)) == bool(least)


def test_attention_by_hand_is_one_operator():
    bias = torch.randn(3, 5)
    assert operators(check(lambda *qkv: by_hand(*qkv, bias), heads(2, 3, 5, 6), opset=23)) == ["Attention"]


def test_attention_by_hand_keeps_nan_rows():
    mask = torch.zeros(3, 5)
    mask[0] = -math.inf
    assert "Attention" not in operators(check(by_hand, (*heads(2, 3, 5, 6), mask), opset=23))


@pytest.mark.parametrize(
    ("mask", "is_open"), [(torch.zeros(3, 5), True), (torch.ones(3, 5) > 0, True), (torch.eye(3, 5), False)]
)
def test_mask_that_hides_nothing_is_dropped(mask, is_open):
    proto = check(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask), heads(2, 3, 5, 6))
    assert ("Add" not in operators(proto)) == is_open


def test_scale_goes_into_the_query_projection():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = nn.Linear(8, 8)

        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(self.query(q), k, v)

    assert "Mul" not in operators(check(Block(), heads(2, 3, 5, 6)))
    assert "Mul" in operators(check(Block(), heads(2, 3, 5, 6), keep_initializers_as_inputs=True))


def rotated(x, angles, cut=4):
    return x * angles.cos() + torch.cat([-x[..., cut:], x[..., :cut]], -1) * angles.sin()


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize(
    ("function", "fused", "has_operator"),
    [
        (lambda x, a: rotated(x, torch.cat([a, a], -1)), True, True),
        (lambda x, a: rotated(x, torch.cat([a, 2 * a], -1)), True, False),
        (lambda x, a: rotated(x, torch.cat([a, a], -1), cut=3), False, False),
    ],
)
def test_rotation(function, fused, has_operator, opset):
    cases = [(torch.randn(batch, 6, rows, 8), torch.randn(rows, 4)) for batch, rows in [(2, 3), (3, 5), (1, 0)]]
    found = operators(check(function, *cases, opset=opset))
    assert ("Neg" not in found) == fused
    assert ("RotaryEmbedding" in found) == (has_operator and opset >= 23)


def test_attention_over_a_cache_is_left_to_matmul():
    def step(q, k, v):
        return F.scaled_dot_product_attention(q, torch.cat([k, q], 2), torch.cat([v, q], 2))

    assert "Attention" not in operators(check(step, heads(2, 3, 5, 6), opset=23))
