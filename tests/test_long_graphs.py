"""Long chains of one kind of step. They pass Python's recursion limit, and what they cost must not pile up."""

import pytest
import torch
import torch.nn.functional as F
from harness import check

import torchferry

W = torch.randn(70, 70)


def repeated(step, count):
    def chain(x):
        x = x.clone()
        for _ in range(count):
            x = step(x)
        return x.add_(1)

    return chain


@pytest.mark.parametrize(
    "step", [torch.t, lambda x: x.sin_(), lambda x: x.double().float(), lambda x: (x.t().cos() + x.t()).t() / 2]
)
def test_depth_past_the_recursion_limit(step):
    check(repeated(step, 1100), torch.randn(3, 4), torch.randn(5, 4))


def test_crops_of_a_dynamic_axis_read_no_size():
    proto = check(repeated(lambda x: x[1:-1].sin(), 60), *(torch.randn(n, 2) for n in (130, 121, 7, 0)))
    assert len(proto.graph.node) == 121


@pytest.mark.parametrize("opset", [9, 20])
def test_sizes_with_long_formulas_are_read_at_run_time(opset):
    def grow(x):
        y = repeated(lambda x: torch.cat([x, x[-1:] + 1]), 40)(x)
        return F.pad(y, (0, 0, 0, 1)).reshape(y.shape[0] + 1, 1, 2)

    check(grow, *(torch.randn(n, 2) for n in (3, 1, 0, 6)), opset=opset)


def test_many_inputs_whose_axes_have_their_own_names():
    cases = [tuple(torch.randn(size(i), 2) for i in range(80)) for size in (lambda i: 3, lambda i: 1 + 4 * (i == 70))]
    check(lambda *xs: sum(xs).flatten(), *cases, dynamic_shapes=[{0: f"n{i}"} for i in range(80)])


def test_long_arithmetic_on_a_weight():
    def decay(x):
        w = W
        for _ in range(150):
            w = w * 0.99
            x = x + w[0]
        return x @ w

    check(decay, torch.randn(2, 70), torch.randn(3, 70))


@pytest.mark.parametrize("pieces", [lambda x: x.unbind(1), lambda x: x.split(2, 1)])
def test_writes_to_each_part_of_a_split(pieces):
    def update(x):
        x = x.clone()
        parts = pieces(x)
        for part in parts:
            part.sin_()
        return x, parts[0] * parts[1]

    proto = check(update, torch.randn(2, 40), torch.randn(3, 40))
    assert sum(len(node.output) for node in proto.graph.node) < 10 * 40


def test_a_very_long_graph_is_verified_without_the_runtimes_rewrites():
    result = torchferry.export(repeated(torch.sin, 17_000), torch.randn(3))
    assert result.verification.verified and "optimisations off" in str(result.verification)
