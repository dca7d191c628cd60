import runpy

import onnx
import pytest
import torch
from harness import all_operators, check, operators
from torch import nn
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan

import torchferry

R, T = torch.randn, torch.tensor
ROWS = [R(4, 3), R(1, 3), R(2, 3), R(7, 3), R(12, 3)]
CELL, LSTM_CELL = nn.Linear(3, 3), nn.LSTMCell(3, 4)


def recurrence(x):
    state, history = torch.zeros(3), []
    for t in range(x.shape[0]):
        state = torch.tanh(CELL(state) + x[t])
        history.append(state)
    return torch.stack(history, 1), state, history[-1], len(history)


def over_rows(x):
    total = 0
    for n, (row, other) in enumerate(zip(x, reversed(x.unbind(0)), strict=True)):
        total = total + row * other * n
    return total


def starts_with_none(x):
    best = None
    for row in x:
        best = row if best is None else torch.maximum(best, row) + 1
    return best


def fills_in_place(x):
    out = torch.zeros_like(x)
    for t in range(1, len(x)):
        out[t] = out[t - 1] * 0.5 + x[t]
    return out


def breaks_and_continues(x):
    total, count = x.new_zeros(3), 0
    for row in x:
        if row[0] < 0:
            continue
        total += row
        count += 1
        if count == 3:
            break
    else:
        total = -total
    return total, count


def returns_from_inside(x):
    for t in range(len(x)):
        if x[t].sum() > 1:
            return x[t] * t
    return x[0] - 9


def grows_by_concatenation(x):
    out = x[:1]
    for t in range(len(x)):
        out = torch.cat([out, out[-1:] + x[t]])
    return out


def nested(x):
    total = x.new_zeros(())
    for i in range(len(x)):
        for j in range(i, -1, -2):
            total = total + x[i] @ x[j]
    return total


def in_chunks(x):
    done = []
    for start in range(0, x.shape[0], 3):
        done.append(x[start : start + 3].softmax(0))
    return torch.cat(done)


def from_a_split(x):
    return torch.cat([part - part.mean(0) for part in x.split(3)]), torch.stack(
        [part.sum() for part in torch.split(x, 5)]
    )


def filtered(x):
    return torch.stack([x[0] * 0] + [row * 2 for row in x if row[0] > 0])


def generator_sum(x):
    return sum(row.exp() for row in x)


def keeps_the_last(x):
    for row in x:
        last = row * 2
    return last


def backwards(x):
    first, second, third, fourth = [], [], (), [x[0]] * len(x)
    for t in reversed(range(len(x))):
        first.insert(0, x[t] * t)
        second.append(x[t] + t)
        third += (x[t] * 2,)
        fourth[t] = fourth[t] - x[t]
    second.reverse()
    return torch.stack(first), torch.vstack(second), torch.hstack(third), torch.stack(fourth)


def table_of_pairs(x):
    return torch.stack([torch.stack([a @ b for b in x]) for a in x])


def asks_each_row(x):
    return torch.stack(list(map(torch.sin, x))) if any(row.sum() > 1 for row in x) else x


def with_a_cell(x):
    state, outputs = None, []
    for t in range(x.size(0)):
        state = LSTM_CELL(x[t : t + 1], state)
        outputs += [state[0]]
    return torch.cat(outputs), state


def fills_a_list_of_nones(x):
    rows = [None] * len(x)
    for t in reversed(range(len(x))):
        rows[t] = x[t] * t
    return torch.stack(rows)


def collects_tuples(x):
    found = [(row * 2, (row.sum(), n)) for n, row in enumerate(x)]
    rows, _ = zip(*found, strict=True)
    return torch.stack([row * total + n for row, (total, n) in found]), torch.cat(rows), found[-1][0]


def collects_in_a_dict(x):
    found = {"rows": [], "sums": []}
    for row in x:
        found["rows"].append(row * 2)
        found["sums"].append(row.sum())
    return {name: torch.stack(items) for name, items in found.items()}


def writes_and_rebinds(x):
    state = x[0] * 1
    for row in x:
        state += row
        state = state.tanh()
    return state


def counts_down(x):
    n = x.shape[0]
    while n > 1:
        n //= 2
        x = x[:n] + x[n : 2 * n]
    return x


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "function",
    [
        *(fills_a_list_of_nones, collects_tuples, collects_in_a_dict, writes_and_rebinds),
        *(backwards, table_of_pairs, asks_each_row, with_a_cell),
        *(recurrence, over_rows, starts_with_none, fills_in_place, breaks_and_continues, returns_from_inside),
        *(
            grows_by_concatenation,
            nested,
            in_chunks,
            from_a_split,
            filtered,
            generator_sum,
            keeps_the_last,
            counts_down,
        ),
    ],
)
def test_loop_over_a_dynamic_axis(function, first):
    assert "Loop" in all_operators(check(function, *ROWS[first:], *ROWS[:first]).graph)


@pytest.mark.parametrize("opset", [9, 11, 13, 23])
@pytest.mark.parametrize("function", [recurrence, in_chunks, breaks_and_continues])
def test_loop_at_each_opset(function, opset):
    check(function, *ROWS, opset=opset)


def test_a_list_of_equal_tensors_is_a_scan_output():
    (loop,) = (node for node in check(recurrence, *ROWS).graph.node if node.op_type == "Loop")
    assert "Concat" not in all_operators(loop.attribute[0].g)


def test_reading_an_item_that_may_be_none_is_refused():
    def model(x):
        rows = [None] * len(x)
        for t in range(len(x)):
            rows[t] = x[t] if rows[t - 1] is None else rows[t - 1] + x[t]
        return torch.stack(rows)

    with pytest.raises(torchferry.ExportError, match="starts as Nones"):
        check(model, *ROWS)


def test_a_loop_over_a_selection_that_is_empty_for_the_example():
    def model(x):
        total = torch.zeros(())
        for value in x[x > 0]:
            total = total * 0.5 + value
        return total

    check(model, -torch.ones(5), R(5), R(9))


def test_loops_that_nest_too_deep_are_refused(tmp_path):
    heads = "".join(f"{' ' * level}for _ in x:\n" for level in range(1, 10))
    (file := tmp_path / "nest.py").write_text(f"def model(x):\n y = x\n{heads}{' ' * 10}y = y + 1\n return y\n")
    with pytest.raises(torchferry.ExportError, match="nest more than 8 deep"):
        check(runpy.run_path(str(file))["model"], R(1), R(2))


def test_a_long_loop_whose_result_is_checked():
    def model(x):
        count, kept = 0, x[:0]
        for row in x:
            count, kept = count + 1, torch.cat([kept, row[None] * 2])
        assert count == len(x)
        return kept + x

    check(model, ROWS[4], *ROWS)


def test_after_no_round_the_result_is_the_start():
    def model(x):
        start = total = torch.ones(3)
        for row in x:
            total = total + row
        total.add_(1)
        return start, total

    check(model, *ROWS, R(0, 3))


def test_a_fixed_loop_is_unrolled():
    assert operators(check(lambda x: torch.stack([x * n for n in range(2, 4)]), *ROWS))[-1] == "Concat"


def halves(x):
    steps = 0
    while x.abs().max() > 1:
        x, steps = x / 2, steps + 1
    return x, steps


def until_stop(x):
    seen = []
    for _ in range(50):
        x = x / 3
        seen.append(x.abs().max().item())
        if seen[-1] < 0.5:
            break
    return torch.tensor(seen)


def forever(x):
    while True:
        x = x * 0.5
        if x.abs().sum() < 1:
            return x


def with_while_loop(x):
    return torch.while_loop(lambda n, v: v.abs().max() > 1, lambda n, v: (n + 1, v / 2), (T(0), x))


@pytest.mark.parametrize("scales", [(9, 0.01, 300), (0.01, 9, 300)])
@pytest.mark.parametrize("function", [halves, until_stop, forever, with_while_loop])
def test_loop_that_ends_on_a_value(function, scales):
    assert all_operators(check(function, *(R(5) * scale for scale in scales)).graph).count("Loop") == 1


def test_scan_and_map():
    def model(x):
        carry, ys = scan(lambda c, row: (c * 0.5 + row, c.sum() * row), torch.zeros(3), x, reverse=True)
        return carry, ys, torch_map(lambda row, w: row @ w, x, torch.ones(3, 2))

    assert operators(check(model, *ROWS)).count("Loop") == 2


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(40))

    def forward(self, x):
        for layer in self.layers:
            x = x * 0.7 + layer(x) * 0.01
            if x.abs().max() < 0.5:
                break
        return x


def test_leaving_a_list_of_layers_early():
    check(EarlyExit(), R(3), R(3) * 100, R(3) * 1e9, R(3) / 100)


class Experts(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.experts, self.style = nn.ModuleList(nn.Linear(5, 5) for _ in range(5)), style
        self.stacked = nn.Parameter(R(5, 5, 5))

    def forward(self, x):
        choice, out = x.argmax(-1), torch.zeros_like(x)
        for e in {"all": range(5), "list": choice.unique().tolist()}.get(self.style, choice.unique()):
            (rows,) = torch.where(choice == e)
            if len(rows) == 0:
                continue
            out.index_add_(0, rows, x[rows] @ self.stacked[e] if self.style == "stacked" else self.experts[e](x[rows]))
        return out


def test_experts_that_are_found_by_name():
    named = nn.ModuleDict({f"expert_{n}": nn.Linear(12, 2) for n in range(12)})

    def model(x):
        out = x.new_zeros(len(x), 2)
        for (e,) in (x.sum(0) > 0).nonzero():
            y = named[f"expert_{e}"](x)
            out.add_(y)
        return out

    check(model, R(3, 12), R(1, 12), R(4, 12).abs(), -R(2, 12).abs())


@pytest.mark.parametrize("style", ["all", "list", "tensor", "stacked"])
def test_experts_that_the_example_leaves_idle(style):
    picks = ([0, 1, 1], [4, 2, 3, 4], [2], [0, 1, 2, 3, 4])
    check(Experts(style), *(torch.eye(5)[pick] * 5 + torch.rand(len(pick), 5) for pick in picks))


def test_a_loop_that_changes_python_state_is_refused():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.log = []

        def forward(self, x):
            for row in x:
                self.log.append(row)
            return x * len(self.log)

    model = Logging()
    with pytest.raises(torchferry.ExportError, match=r"(?s)for row in x.*cannot become a Loop.*Python state"):
        torchferry.export(model, ROWS[0], dynamic_shapes=[{0: "n"}], verify=False)
    assert model.log == []


@pytest.mark.parametrize("opset", [11, 20])
def test_a_returned_list_of_dynamic_length_is_a_sequence(opset):
    def model(x):
        return [row * 2 for row in x], x.split(3), [x[: n + 1].sum(1) for n in range(len(x))], x + 1

    result = torchferry.export(model, ROWS[0], dynamic_shapes=[{0: "n"}], opset_version=opset)
    onnx.checker.check_model(result.model_proto, full_check=True)
    assert [port.type.HasField("sequence_type") for port in result.graph.output] == [True, True, True, False]
    for x in ROWS:
        torch.testing.assert_close(result(x), model(x))


def test_a_long_chain_of_choices_between_numbers():
    def model(x, ends):
        out, start = torch.zeros_like(x), 0
        for n, end in enumerate(ends.tolist()):
            if start == end:
                continue
            out[start:end] = x[start:end] * n
            start = end
        return out

    check(model, *((R(12, 2), torch.randint(13, (12,)).sort()[0]) for _ in range(3)))
