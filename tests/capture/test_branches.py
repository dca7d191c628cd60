"""Branches on sizes and values become If."""

import dataclasses
import functools
import math
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import all_operators, check, exported, operators
from rows import ROWS, SIGNS, R, either_example, turned
from torch import nn

import torchferry


def three_ways(x):
    if x.shape[0] > 6:
        y = x[5:] * 2
    elif x.shape[0] % 2 == 0:
        y = x.reshape(-1, 2, 3).sum(1)
    else:
        y = x.expand(2, 3) if len(x) == 1 else x
    return y + 1


def early_returns(x):
    if len(x) == 1:
        return x * 3
    y = x[1:]
    if y.shape[0] > 3 and not y.shape[0] > 8:
        return y[3:]
    y = y.relu()
    return y - 1


def changes_numbers(x):
    scale, count, flag = 1.0, 1, False
    if x.shape[0] < 3 or x.shape[0] > 10:
        scale, count, flag = 0.5, x.shape[0], True
    return (x * scale)[:count] * (2 if flag else 3)


def differs_in_kind(x):
    mode, extra = "none", None
    if x.shape[0] > 3:
        mode, extra = "tanh", x[3]
    y = F.gelu(x, approximate=mode)
    return y if extra is None else y + extra


def differs_in_rank(x):
    y = x.sum(1, keepdim=True).squeeze()
    return y.reshape(-1) * 2


def helper_of_caller(x):
    def mask(n):
        return torch.ones(n, 1) * 2 if n > 3 else None

    weights = mask(x.shape[0])
    return x if weights is None else x * weights


def writes_in_place(x):
    y = x.clone()
    row = y[0]
    if x.shape[0] > 2:
        y[:2] += 5
    else:
        row.mul_(-1)
    return y, row * 1


def writes_to_an_alias(x):
    base = x * 1
    y = base if x.shape[0] > 2 else base + 1
    y.mul_(2)
    return base, y


def appends(x):
    parts, named = [x[:1]], {"y": x}
    if x.shape[0] > 2:
        parts.append(x[2:])
        named["y"] = x * 2
    return torch.cat(parts), named["y"]


def looks_up(x):
    return x * {1: 2.0, 7: 3.0}.get(x.shape[0], 5.0) + (x.shape[0] in {2, 12})


class Outputs(dict):
    def __getitem__(self, key):
        return tuple(self.values())[key]


def slices_a_dict(x):
    return Outputs(a=x, b=x * 2 if len(x) > 3 else x)[1:]


def returns_from_a_fixed_loop(x):
    for scale in (2.0, 3.0, 4.0):
        x = x * scale
        if x.shape[0] < scale:
            return x - 1
        x = x + 1
    return x


def passes_a_flag(x):
    return F.scaled_dot_product_attention(x, x, x, scale=1 / math.sqrt(len(x)), is_causal=len(x) > 3)


def returns_its_containers(x):
    parts, named = [x[0]], {"parts": [x[0]]}
    if len(x) > 3:
        parts.append(x[1])
        if len(x) > 6:
            return parts, named
        named["parts"].append(x[2])
        return parts, named
    parts.append(x[0] * 2)
    return parts, named


def loops_on_one_side(x):
    if len(x) > 3:
        best = None
        for row in x:
            best = row if best is None else best + row
        return best
    return x[0] * 7


def warns(x):
    if len(x) > 5:
        warnings.warn("long", stacklevel=1)
        x = x * 2
    return x


def with_and_try(x):
    with torch.no_grad():
        try:
            if x.shape[0] > 3:
                return x.sin()
        finally:
            x = x + 1
    return x.cos()


@either_example
@pytest.mark.filterwarnings("ignore:long")
@pytest.mark.parametrize(
    "function",
    [
        *(
            passes_a_flag,
            returns_its_containers,
            loops_on_one_side,
            warns,
            three_ways,
            early_returns,
            changes_numbers,
            differs_in_kind,
            differs_in_rank,
            helper_of_caller,
        ),
        *(
            slices_a_dict,
            writes_in_place,
            writes_to_an_alias,
            appends,
            looks_up,
            returns_from_a_fixed_loop,
            with_and_try,
        ),
    ],
)
def test_branch_on_a_size(function, first):
    check(function, *turned(ROWS, first))


@pytest.mark.parametrize("opset", [9, 11, 13, 23])
def test_if_at_each_opset(opset):
    assert "If" in operators(check(early_returns, *ROWS, opset=opset))


def test_branches_of_different_fixed_sizes_need_opset_11():
    with pytest.raises(torchferry.ExportError, match="needs opset 11"):
        check(three_ways, *ROWS, opset=10)


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def nested_values(x):
    if x.sum() > 0:
        pair = Pair(x * 2, x) if x.max() > 10 or x.max() < 0.1 else Pair(x, x * 3)
    else:
        pair = Pair(-x, x.relu())
    return pair.low - pair.high


def guards_an_empty_selection(x):
    chosen = x[x > 0.2]
    if chosen.numel() == 0:
        return x.new_zeros(())
    return chosen.max() + chosen[0]


def picks_from_a_list(x):
    return [torch.sin, torch.cos, torch.tanh][int((x.mean() > 0).long() + (x.mean() > 5).long())](x)


def asks_a_helper(x):
    def usable(y):
        if y.max() < 0:
            return False
        return bool((y * 2).sum() < 50)

    if not usable(x):
        return x * 0
    return x + 1


def leans(y):
    if y[0, 0] > 0.5:
        y = -y
    return y.sum()


def asks_helpers_in_turn(x):
    while x.abs().max() < 3 and not leans(x) > 99:
        x = x * 4
    if x.max() > 10 or -9 < leans(x) < 1:
        x = x + 1
    return x * 2 if x.min() < 0 and leans(x) < 0 else x


def writes_to_an_alias_of_an_alias(x):
    a = x * 1
    b = a if x.sum() > 0 else a + 1
    c = b if x.max() > 10 else b + 1
    c.add_(1)
    return a


def chained(x):
    return [row + 1 if 0 < row[0].item() < 5 else row for row in x]


@either_example
@pytest.mark.parametrize(
    "function",
    [
        nested_values,
        guards_an_empty_selection,
        picks_from_a_list,
        asks_a_helper,
        chained,
        asks_helpers_in_turn,
        writes_to_an_alias_of_an_alias,
    ],
)
def test_branch_on_a_value(function, first):
    assert "If" in operators(check(function, *turned(SIGNS, first)))


def raising(x):
    assert x.shape[0] > 0 and torch.isfinite(x).all(), "bad input"
    if x.shape[0] > 100:
        raise ValueError("too long")
    if x.abs().max() < 1e6:
        y = x * 2
    else:
        message = "too large"
        raise ValueError(message)
    if x.shape[0] <= 50:
        return y + 1
    raise ValueError("long")


def same_on_both_sides(x):
    note = "long" if x.shape[0] > 3 else "short"
    y = x * 2 if x.sum() > 0 else x * 2
    del note
    return y + 1


@pytest.mark.parametrize("function", [raising, same_on_both_sides])
def test_no_if_where_nothing_is_chosen(function):
    assert operators(check(function, *ROWS)) == ["Mul", "Add"]


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.__gain = 3.0
        self.long, self.short = nn.Linear(3, 3), nn.Linear(3, 3)
        self.short.register_forward_hook(lambda module, args, y: y * 2 if y.sum() > 0 else y)

    @torch.no_grad()
    def forward(self, x, *, limit: int = 3):
        y: torch.Tensor = self.long(x) if len(x) > limit else self.short(x)
        return super().forward(y) * self.__gain


def test_methods_hooks_and_decorators():
    model, code = Derived(), Derived.forward.__wrapped__.__code__
    check(model, *ROWS, -ROWS[1], -ROWS[2])
    assert Derived.forward.__wrapped__.__code__ is code


def test_torch_cond():
    def model(x):
        return torch.cond(x.sum() > 0, lambda a: (a.sin(), a * 2), lambda a: (a.cos(), a * 3), (x,))

    assert all_operators(check(model, *SIGNS).graph).count("If") == 1


@pytest.mark.parametrize("test", ["x.sum() > 0", "x.shape[0] > 100"])
def test_a_branch_without_source_is_refused(test):
    function = eval(f"lambda x: x * 2 if {test} else x")
    with pytest.raises(torchferry.ExportError, match="source code is not available"):
        torchferry.export(function, ROWS[0], dynamic_shapes=[{0: "n"}], verify=False)


@pytest.mark.parametrize("example", ROWS[:2])
def test_an_operator_that_is_tried_and_fails_at_some_sizes_is_refused(example):
    def model(x, rows=2):
        try:
            return x.reshape(rows, -1).sum(1)
        except RuntimeError:
            return x[0, :2]

    with pytest.raises(torchferry.ExportError, match=r"(?s)x.reshape.*in a `try`"):
        exported(model, example, dynamic_shapes=[{0: "n"}])
    check(functools.partial(model, rows=3), *ROWS)


@pytest.mark.parametrize("test", ["x.sum() < {n} - 15", "len(x) == {n}"])
@pytest.mark.parametrize(
    ("word", "action"),
    [("if", "x = x + {n}"), ("elif", "x = x + {n}"), ("if", "return x + {n}"), ("elif", "return x + {n}")],
)
def test_a_long_row_of_branches(tmp_path, test, word, action):
    links = (f"    {word if n else 'if'} {test}:\n        {action}\n".format(n=n) for n in range(30))
    (file := tmp_path / "row.py").write_text(
        f"def model(x):\n{''.join(links)}    else:\n        x = -x\n    return x * 2\n"
    )
    check(runpy.run_path(str(file))["model"], *ROWS, R(29, 3), R(40, 3) + 1)


def test_a_result_whose_rank_depends_on_a_size_is_refused():
    with pytest.raises(
        torchferry.ExportError, match=r"whether n != 1.*rank 1 or a float32 tensor of rank 0.*Dim\(min="
    ):
        torchferry.export(lambda x: x.sum(1).squeeze(), ROWS[0], dynamic_shapes=[{0: "n"}], verify=False)
    check(lambda x: x.sum(1).squeeze(), ROWS[0], ROWS[2], dynamic_shapes=[{0: torch.export.Dim("n", min=2)}])


def test_gradients_and_custom_functions():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, slope):
            return slope * 2 * context.saved_tensors[0]

    layer = nn.Linear(3, 5)

    def forces(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_(True)
            energy = Doubled.apply(layer(x).tanh().reshape(-1)).sum()
            return energy.detach(), torch.autograd.grad(energy, x)[0]

    check(Doubled.apply, *ROWS)
    check(forces, *ROWS)


def test_a_far_size_that_has_its_own_branch():
    def model(x):
        return x.reshape(-1, 3)[:1400].reshape(14, 100, 3).sum(1) if len(x) // 100 == 14 else x

    check(model, R(4, 3), R(1450, 3), R(1500, 3))
