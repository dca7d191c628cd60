"""A range must hold every element, whatever the inputs."""

import math
import random

import numpy as np
import pytest

from torchferry.graph import Builder, DType, dims
from torchferry.graph.indices import progression
from torchferry.graph.kernels import run_kernel
from torchferry.graph.ranges import is_nonnegative, size_range, value_range

STEPS = [
    *(lambda g, x, y, op=op: g.emit(op, x, y) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")),
    lambda g, x, y: g.Mod(x, y, fmod=1),
    lambda g, x, y: g.Where(x < y, x, y),
    lambda g, x, y: g.Concat(x, y, axis=0).slice(0, 2, 6),
    lambda g, x, y: g.CumSum(x, axis=0, exclusive=1),
    lambda g, x, y: g.ReduceSum(x, axes=[0], keepdims=1).expand(4),
    *(lambda g, x, y, to=to: x.to(to).to(x.dtype) for to in (DType.bool, DType.int8, DType.uint8, DType.float32)),
]


@pytest.mark.parametrize("dtype", [DType.int8, DType.uint8, DType.int64, DType.float32], ids=str)
def test_random_arithmetic_stays_in_its_range(dtype):
    rng = random.Random(0)
    for _ in range(150):
        g = Builder()
        byte = g.input(DType.uint8, [4])
        values = [(byte % 5).to(dtype), byte.to(dtype), g.tensor([1, 2, 3, 7], dtype), g.tensor([-2, 1, 3, 9], dtype)]
        for _ in range(6):
            values.append(rng.choice(STEPS)(g, rng.choice(values), rng.choice(values)))
        arrays = {byte: np.array([0, 255, rng.randrange(256), 4], "uint8")}

        def computed(x, arrays=arrays):
            if x.known is None and x not in arrays:
                (arrays[x],) = run_kernel(x.node, [computed(operand) for operand in x.node.inputs])
            return arrays.get(x, x.known)

        for x in values:
            low, high = value_range(x)
            assert not ((computed(x) < low) | (computed(x) > high)).any(), x.node.op


def test_positions_are_not_negative_unless_they_may_wrap_around():
    g, n = Builder(), dims.Symbol("n").expr
    scores = g.input(DType.float32, [n, 8])
    chosen = g.TopK(scores, K=2, axis=1, outputs=2)[1]
    assert size_range(chosen) == (0, 7)
    assert size_range(g.arange(n)) == (0, math.inf)
    assert size_range(scores.to(DType.int64)) == (-math.inf, math.inf)
    assert is_nonnegative(g.arange(n).unsqueeze(1) * 8 + chosen + n)
    assert not is_nonnegative(g.arange(n) * 2**62)


def test_a_long_chain_needs_no_recursion():
    g, n = Builder(), dims.Symbol("n").expr
    g.input(DType.float32, [n])
    index = g.arange(n)
    for _ in range(3000):
        index = index + 1
    assert value_range(index)[0] == 3000
    assert progression(index) in (None, (3000, 1))
