"""Losses at dynamic sizes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from harness import check

REDUCTIONS = ("none", "mean", "sum")
at_opsets = pytest.mark.parametrize("opset", [9, 20])


def every_reduction(*losses):
    return lambda *args: [loss(*args, reduction=how) for loss in losses for how in REDUCTIONS]


@at_opsets
def test_losses_of_pairs(opset):
    model = every_reduction(
        *(F.mse_loss, F.l1_loss, F.soft_margin_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
        *(F.huber_loss, functools.partial(F.smooth_l1_loss, beta=0), F.hinge_embedding_loss, F.poisson_nll_loss),
        lambda x, y, reduction: torch.kl_div(x, y, REDUCTIONS.index(reduction)),
        lambda x, y, **how: F.margin_ranking_loss(x, y, y - 0.5, **how),
        lambda x, y, **how: F.triplet_margin_loss(x, y, x * y, **how),
        lambda x, y, **how: F.cosine_embedding_loss(x, y, (x[:, 0] > 0.5) * 2 - 1, **how),
    )
    ends = torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[0.0, 1, 0, 1]])
    check(model, tuple(torch.rand(2, 3, 5)), tuple(torch.rand(2, 4, 2)), ends, tuple(torch.rand(2, 0, 2)), opset=opset)


@at_opsets
@pytest.mark.parametrize("extra", [(), (2, 3)])
def test_cross_entropy(opset, extra):
    def sample(batch, classes):
        target = torch.randint(classes, (batch, *extra))
        target[:1] = -100
        return torch.randn(batch, classes, *extra) * 30, target, torch.rand(classes)

    model = every_reduction(
        F.nll_loss,
        functools.partial(F.cross_entropy, label_smoothing=0.2),
        lambda x, target, _, **how: F.cross_entropy(x, target, **how),
        lambda x, _, weight, **how: F.cross_entropy(x, x.softmax(1).flip(1), weight, label_smoothing=0.1, **how),
    )
    check(model, sample(4, 5), sample(6, 3), sample(1, 1), sample(0, 2), opset=opset)


@at_opsets
def test_margin_losses(opset):
    def sample(batch, classes):
        return torch.randn(batch, classes), torch.randint(-1, classes, (batch, classes)), torch.rand(classes)

    model = every_reduction(
        lambda x, labels, weight, **how: F.multi_margin_loss(x, labels[:, 0].abs(), 2, 0.7, weight, **how),
        lambda x, labels, _, **how: F.multilabel_margin_loss(x, labels, **how),
    )
    spoilt = sample(5, 4)
    spoilt[0].fill_diagonal_(torch.nan)
    check(model, sample(4, 5), sample(9, 3), sample(1, 2), spoilt, opset=opset)


@at_opsets
@pytest.mark.parametrize("padded", [True, False])
def test_ctc(opset, padded):
    def sample(steps, lengths):
        shape = (len(lengths), max(lengths) + 1) if padded else (sum(lengths),)
        scores = torch.randn(max(steps), len(steps), 3).log_softmax(2)
        return scores, torch.randint(1, 3, shape), torch.tensor(steps), torch.tensor(lengths)

    model = every_reduction(F.ctc_loss, functools.partial(F.ctc_loss, zero_infinity=True))
    check(model, sample([9, 7], [3, 2]), sample([12, 2, 5, 0], [4, 3, 0, 0]), opset=opset)
