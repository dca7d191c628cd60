"""When the projections of an attention become one product."""

import pytest
import torch
import torch.nn.functional as F
from harness import check
from torch import nn


def turned(x, angles):
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


class Step(nn.Module):
    def __init__(self, bias="", rotate="", cache=True, cross=False, peek=False):
        super().__init__()
        self.layers = nn.ModuleDict({p: nn.Linear(16, 48 if p == "q" else 16, bias=p in bias) for p in "vkq"})
        self.rotate, self.cache, self.cross, self.peek = rotate, cache, cross, peek

    def forward(self, x, angles, past):
        flat = {p: layer(x.sin() if self.cross and p != "q" else x) for p, layer in self.layers.items()}
        heads = {p: y.unflatten(2, (-1, 8)).transpose(1, 2) for p, y in flat.items()}
        q, k, v = (turned(heads[p], angles) if p in self.rotate else heads[p] for p in "qkv")
        if self.cache:
            k, v = torch.cat([past, k], 2), torch.cat([past.cos(), v], 2)
        y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return y, k[:, :, -3:], v, flat["k"] if self.peek else None


def matrices(model, sizes, **options):
    cases = [(torch.randn(b, n, 16), torch.randn(n, 8), torch.randn(b, 2, past, 8)) for b, n, past in sizes]
    return sum(len(weight.dims) == 2 for weight in check(model, *cases, **options).graph.initializer)


@pytest.mark.parametrize("opset", [9, 20, 23])
@pytest.mark.parametrize("options", [{}, {"bias": "qv"}, {"rotate": "qk"}, {"rotate": "qk", "bias": "qkv"}])
@pytest.mark.parametrize("sizes", [[(2, 3, 5), (3, 1, 7), (1, 4, 0)], [(2, 1, 5), (3, 1, 7)]])
def test_projections_before_a_cache_merge(sizes, options, opset):
    assert matrices(Step(**options), sizes, opset=opset) == 1


@pytest.mark.parametrize("options", [{"cache": False}, {"cross": True}, {"rotate": "q"}, {"peek": True}])
def test_projections_that_stay_apart(options):
    assert matrices(Step(**options), [(2, 3, 5), (3, 1, 7)]) == 3


def test_weights_that_must_stay_are_not_merged():
    assert matrices(Step(), [(2, 3, 5), (3, 1, 7)], do_constant_folding=False) == 3
