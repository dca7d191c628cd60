"""Graphs made with the builder, run before and after optimising."""

import io
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness import all_operators, run

from torchferry.graph import Builder, DType, Graph, dims
from torchferry.graph.ir import Weight
from torchferry.optimize import Rewriter, optimize
from torchferry.targets.onnx import Interface, Program, lower, writer


def written(graph, opset, optimized):
    graph = optimize(graph) if optimized else graph
    lowered = lower(graph, opset, optimize=optimized, fold_weights=optimized)
    program = Program(*lowered, opset, Interface([f"y{n}" for n, _ in enumerate(graph.outputs)]))
    writer.write(writer.Layout(program, source_lines=False).model, file := io.BytesIO())
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def built(function, shape):
    g = Builder()
    x = g.input(DType.float32, (dims.Symbol("n").expr, *shape), "x")
    return Graph([x], function(g, x), g.scope)


def compared(graph, inputs, opset=20):
    before, after = (written(graph, opset, optimized) for optimized in (False, True))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    reference = onnxruntime.InferenceSession(before.SerializeToString(), options)
    for x in inputs:
        for got, want in zip(run(after, (x,)), reference.run(None, {"x": x.numpy()}), strict=True):
            torch.testing.assert_close(got, torch.from_numpy(want), rtol=1e-4, atol=1e-4, equal_nan=True)
    return after


def weight(g, array):
    return g.weight(Weight("w", lambda: array), DType.of(array.dtype), array.shape)


def random_step(g, rng, x, earlier):
    def numbers(*shape):
        return weight(g, np.random.default_rng(rng.getrandbits(32)).normal(size=shape).astype("float32"))

    axis = rng.randrange(x.rank)
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    peer = rng.choice([y for y in earlier if y.shape == x.shape])
    small = dims.substitute(x.numel, dict.fromkeys(dims.symbols_of(*x.shape), 4)) < 2000
    fixed = isinstance(size, int) and size > 0
    cut = rng.choice([1, 2, -1])
    channel = [s if isinstance(s, int) and rng.random() < 0.4 else 1 for s in x.shape[axis:]]
    steps = [
        lambda: x.permute(*rng.sample(range(x.rank), x.rank)),
        lambda: x.swap(axis, -1),
        lambda: x.rank < 5 and x.unsqueeze(axis),
        lambda: x.rank > 1 and size == 1 and x.squeeze(axis),
        lambda: after and x.reshape(*before, size * after[0], *after[1:]),
        lambda: fixed and size % 2 == 0 and x.rank < 5 and x.reshape(*before, size // 2, 2, *after),
        lambda: small and size == 1 and x.expand(*before, 3, *after),
        lambda: small and x.rank < 5 and x.unsqueeze(axis).expand(*before, 2, size, *after),
        lambda: x.slice(axis, rng.choice([0, 1, -2]), rng.choice([dims.END, 3, -1]), rng.choice([1, 1, 2])),
        lambda: fixed and x.rank > 1 and x.select(axis, rng.randrange(-size, size)),
        lambda: small and g.Concat(x, peer, axis=axis),
        lambda: fixed and g.Concat(x.slice(axis, cut), x.slice(axis, 0, cut), axis=axis),
        lambda: fixed and size > 1 and rng.choice(g.Split(x, axis=axis, split=[1, size - 1], outputs=2)),
        lambda: g.emit(rng.choice(["Neg", "Relu", "Abs", "Sigmoid"]), x),
        lambda: g.emit(rng.choice(["Add", "Mul", "Sub"]), x, peer),
        lambda: g.emit(rng.choice(["Add", "Mul", "Sub"]), x, numbers(*channel)),
        lambda: g.emit(rng.choice(["Add", "Mul"]), x, rng.choice([0, 1, 0.5, -3])),
        lambda: x / rng.choice([1, -3]),
        lambda: g.Softmax(x, axis=x.rank - 1),
        lambda: g.Where(~g.IsNaN(peer), x, 2),
        lambda: x.to(DType.float64).swap(axis, 0).to(DType.float32),
        lambda: isinstance(x.shape[-1], int) and 0 not in x.shape and x @ numbers(x.shape[-1], 4),
    ]
    return rng.choice(steps)() or x


@pytest.mark.parametrize("seed", range(150))
def test_random_graph(seed):
    rng = random.Random(seed)

    def function(g, x):
        values = [x]
        for _ in range(24):
            values.append(random_step(g, rng, rng.choice(values[-1:] * 7 + values[-3:]), values))
        return [values[-1], rng.choice(values)]

    special = torch.randn(3, 4, 6)
    special.view(-1)[torch.randperm(72)[:3]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    compared(built(function, (4, 6)), [torch.randn(1, 4, 6), special, torch.randn(0, 4, 6)], rng.choice([14, 20]))


def test_work_is_linear_in_the_graph(monkeypatch):
    made = []
    finish = Rewriter.finish
    monkeypatch.setattr(Rewriter, "finish", lambda self, node: made.append(node) or finish(self, node))

    def work(length):
        def chain(g, x):
            for _ in range(length):
                x = g.Relu(x.swap()).swap().unsqueeze(0).squeeze(0) * 3 + 1
            return [x]

        made.clear()
        optimize(built(chain, (4, 6)))
        return len(made)

    assert work(800) < 8.2 * work(100)


INPUTS = [torch.tensor([[1.0, 2.0], [0.0, 3.0], [4.0, 5.0]]), torch.tensor([[-1.0, 0.0]])]
OPSETS = pytest.mark.parametrize("opset", [9, 13, 20])


def positive(g, x):
    return g.ReduceSum(x, axes=[0, 1], keepdims=0) > 0


def branch(g, condition, if_true, if_false):
    return g.branch(condition, g.subgraph(if_true), g.subgraph(if_false))


@OPSETS
@pytest.mark.parametrize("truth", [True, False])
def test_if_on_a_constant_is_inlined(truth, opset):
    def function(g, x):
        (y,) = branch(g, g.tensor(truth), lambda: [g.Concat(x, x, axis=0)], lambda: [-x])
        return [y, g.tensor(y.shape[0])]

    found = all_operators(compared(built(function, (2,)), INPUTS, opset).graph)
    assert "If" not in found
    assert ("Neg" in found) != truth


@OPSETS
def test_if_keeps_only_results_that_are_used_and_differ(opset):
    def function(g, x):
        _, y, same, sized = branch(
            g, positive(g, x), lambda: [g.Exp(x), -x, x, x.slice(0, 1)], lambda: [g.Exp(-x), g.Abs(x), x, x]
        )
        return [y + same, g.tensor(sized.shape[0])]

    proto = compared(built(function, (2,)), INPUTS, opset)
    assert "Exp" not in all_operators(proto.graph)
    assert [len(node.output) for node in proto.graph.node if node.op_type == "If"] == [2]


@OPSETS
def test_loop_keeps_only_state_that_matters(opset):
    def function(g, x):
        def step(index, used, feeds, unused, unchanged):
            return [used + feeds * unchanged, -feeds, g.Exp(unused), unchanged, g.Sin(used), g.Abs(used)]

        results = g.loop(x.shape[0], [x, x + 1, x, x * 2], step)
        return [results[0], results[5]]

    proto = compared(built(function, (2,)), INPUTS, opset)
    assert not {"Exp", "Sin"} & set(all_operators(proto.graph))
    assert [len(node.output) for node in proto.graph.node if node.op_type == "Loop"] == [3]


@OPSETS
def test_loop_keeps_the_state_of_its_condition(opset):
    def function(g, x):
        step = lambda index, left, y: [left > 1, left - 1, y * 2]  # noqa: E731
        return g.loop(None, [g.tensor(3), x], step, proceed=positive(g, x))[1:]

    assert "Sub" in all_operators(compared(built(function, (2,)), INPUTS, opset).graph)


@OPSETS
def test_loop_that_is_left_without_state(opset):
    def function(g, x):
        return g.loop(x.shape[0], [x], lambda index, unused: [-unused, g.Gather(x, index, axis=0)])[1:]

    assert "Neg" not in all_operators(compared(built(function, (2,)), INPUTS, opset).graph)


def test_rules_and_folding_work_inside_a_branch():
    def function(g, x):
        w = weight(g, np.arange(6, dtype="float32").reshape(3, 2))
        return branch(
            g,
            positive(g, x),
            lambda: [x.swap().swap() @ g.Sqrt(w).swap() * 3],
            lambda: [g.Concat(x, x.slice(1, 1), axis=1)],
        )

    proto = compared(built(function, (2,)), INPUTS)
    assert not {"Sqrt", "Transpose", "Mul"} & set(all_operators(proto.graph))
    assert [tensor.name for tensor in proto.graph.initializer if len(tensor.dims) == 2] == ["w"]


def test_work_outside_a_loop_stays_outside():
    def function(g, x):
        product = x @ weight(g, np.ones((2, 2), "float32"))
        return g.loop(3, [x], lambda index, y: [y + product * 3])

    assert "MatMul" in [node.op_type for node in compared(built(function, (2,)), INPUTS).graph.node]


def test_index_out_of_range_in_a_branch_that_is_not_taken():
    def function(g, x):
        table = weight(g, np.ones((3, 2), "float32"))
        return branch(g, g.tensor(dims.gt(x.shape[0], 9), DType.bool), lambda: [x + table.select(0, 5)], lambda: [-x])

    compared(built(function, (2,)), INPUTS)


def test_random_values_are_neither_shared_nor_folded():
    def function(g, x):
        zeros = g.full((64,), 0, DType.float32)
        draw = lambda index: [g.RandomUniformLike(zeros) - g.RandomUniformLike(zeros)]  # noqa: E731
        return g.loop(x.shape[0], [], draw)

    (rows,) = run(written(built(function, (2,)), 20, True), (INPUTS[0],))
    assert rows.any()
    assert not rows[0].equal(rows[1])
