import copy
import dataclasses
import functools
import math
import runpy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import all_operators, assert_same, check, eager, exported, operators, run
from torch import nn

import torchferry

R, T = torch.randn, torch.tensor
ROWS = [R(4, 3), R(1, 3), R(2, 3), R(7, 3), R(12, 3)]
SIGNS = [R(2, 3).abs(), -R(2, 3).abs(), R(2, 3).abs() * 50, R(2, 3).abs() / 50]
either_example = pytest.mark.parametrize("first", [0, 1, 3])


def turned(inputs, first):
    return inputs[first:] + inputs[:first]


def doubled(n):
    return 2 * n if type(n) is int else 0


NUMBERS = {
    "len": lambda x: x.sum(0) / len(x),
    "int": lambda x: x[: int(x.shape[0] * 0.7)],
    "float": lambda x: x / float(x.shape[0]),
    "round": lambda x: x[: round(x.shape[0] / 2)],
    "min_max": lambda x: x[: min(x.shape[0], 3)] * max(x.shape[0], 5),
    "min_of_tensors": lambda x: x[max((x > 0).sum() - 4, 0) : min((x < 9).sum(), len(x))],
    "range": lambda x: x[:, 0] * torch.tensor(list(range(len(x)))) + torch.tensor(range(1, len(x) + 1)),
    "numel": lambda x: x / x.shape.numel(),
    "scale_factor": lambda x: [F.interpolate(x.t()[None], None, 15 / len(x), mode) for mode in ("nearest", "linear")],
    "sqrt": lambda x: x / math.sqrt(x.shape[0]),
    "power": lambda x: x * x.shape[0] ** -0.5,
    "ceil": lambda x: x[: math.ceil(x.shape[0] / 3)],
    "log2": lambda x: F.pad(x, (0, 0, 0, 2 ** math.ceil(math.log2(len(x))) - len(x))),
    "numpy": lambda x: x.reshape(int(np.prod(x.shape))) / np.sqrt(x.shape[0]),
    "divmod": lambda x: x * divmod(x.shape[0], 3)[1],
    "tensor": lambda x: x * torch.tensor(x.shape[0]) + torch.tensor([x.shape[0], 2, len(x)]),
    "tensor_of_shape": lambda x: torch.as_tensor(x.shape, dtype=torch.float32),
    "item": lambda x: x * x.max().item() + int(x.abs().sum()) - float(x[0, 0]),
    "tolist": lambda x: x * sum(x[0].tolist()),
    "dynamic_tolist": lambda x: torch.tensor(x[:, 0].tolist()) * max(x[:, 1].tolist()),
    "tensor_as_bound": lambda x: x[: (x[:, 0] > 0).sum()],
    "tensor_as_size": lambda x: torch.ones(2, (x > 0).sum()),
    "tensor_as_index": lambda x: x[x[:, 0].argmax()],
    "linspace": lambda x: x * torch.linspace(0, 1, x.shape[0])[:, None],
    "isinstance": lambda x: x * (len(x) if isinstance(x.shape[0], int) else 0),
    "type": lambda x: x * (2 if type(x.shape[0]) is int else 3),
    "type_in_a_helper": lambda x: x * doubled(x.shape[0]),
    "isqrt": lambda x: x[: math.isqrt(len(x))],
    "round_to_digits": lambda x: x * round(len(x) / 7, 2),
    "returned": lambda x: (len(x), x.shape[0] > 3, x.shape[0] / 4),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_stay_dynamic(name):
    assert "If" not in operators(check(NUMBERS[name], *ROWS))


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_sizes_in_a_warning_of_pytorch_stay_dynamic():
    check(F.mse_loss, (R(4, 3), R(4, 3)), (R(5, 3), R(1, 3)), (R(2, 3), R(2, 3)))


def test_text_that_a_branch_reads_is_no_message():
    def model(x):
        key = f"{x.shape[0]}"
        if key == "4":
            return x
        return -x

    with pytest.raises(torchferry.ExportError, match="made into text"):
        check(model, *ROWS)


def test_common_divisors():
    check(lambda x: x * math.gcd(len(x), 12) + math.lcm(4, len(x), int(x.sum() * 9)), ROWS[0] * 0, *ROWS)


def test_rounding_to_digits_breaks_near_ties_as_python_does():
    def model(x):
        return torch.tensor([round(x.item(), digits) for digits in (0, 1, 2, 5)], dtype=torch.float64)

    inputs = [T(x, dtype=torch.float64) for x in (1.15, 2.675, 0.25, 0.35, -1.15, 2.5, 1.005, 1e300, math.inf)]
    proto = exported(model, inputs[0])
    assert [run(proto, x)[0].tolist() for x in inputs] == [model(x).tolist() for x in inputs]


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


class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.table = 0, None

    def forward(self, x):
        if x.shape[0] > self.length:
            self.length = x.shape[0]
            self.table = torch.arange(self.length).float().cos()
        return x * self.table[: x.shape[0], None]


class KeyedTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def table(self, n):
        if n not in self.tables:
            self.tables[n] = torch.arange(n).float().cos()
        return self.tables[n]

    def forward(self, x):
        return x * self.table(x.shape[0])[:, None] + self.table(len(x)).sum()


@functools.lru_cache
def remembered(n):
    return torch.arange(n).float()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("kind", [GrowingTable, KeyedTable, lambda: lambda x: x * remembered(x.shape[0])[:, None]])
def test_a_cache_between_calls(kind, warm):
    model = kind()
    if warm:
        model(R(4, 3))
    before = repr(getattr(model, "__dict__", {}))
    exported(model, (ROWS[0],), dynamic_shapes=[{0: "n"}])
    assert repr(getattr(model, "__dict__", {})) == before
    check(model, *ROWS)


def test_torch_cond():
    def model(x):
        return torch.cond(x.sum() > 0, lambda a: (a.sin(), a * 2), lambda a: (a.cos(), a * 3), (x,))

    assert all_operators(check(model, *SIGNS).graph).count("If") == 1


def test_a_branch_that_changes_python_state_is_refused():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            if x.sum() > 0:
                self.calls += 1
            return x * self.calls

    model = Counting()
    with pytest.raises(
        torchferry.ExportError, match=r"(?s)test_branches.py.*if x.sum\(\) > 0.*Python state.*torch.where"
    ):
        torchferry.export(model, SIGNS[0], verify=False)
    assert model.calls == 0


@pytest.mark.parametrize("test", ["x.sum() > 0", "x.shape[0] > 100"])
def test_a_branch_without_source_is_refused(test):
    function = eval(f"lambda x: x * 2 if {test} else x")
    with pytest.raises(torchferry.ExportError, match="source code is not available"):
        torchferry.export(function, ROWS[0], dynamic_shapes=[{0: "n"}], verify=False)


@pytest.mark.parametrize("change", ["attribute", "list"])
def test_a_change_deep_in_the_model_is_seen(change):
    inner = nn.Sequential(nn.Sequential(nn.Identity()))

    def model(x):
        inner[0][0].scale, inner[0][0].log = 1, []
        log = inner[0][0].log
        if x.sum() > 0:
            log.append(x) if change == "list" else setattr(next(iter(inner[0])), "scale", 5)
        return x * inner[0][0].scale * len(inner[0][0].log)

    with pytest.raises(torchferry.ExportError, match="Python state"):
        exported(model, SIGNS[0])


class Slotted:
    __slots__ = ("scale",)
    shared = 1


def advances_an_iterator(x):
    scales = iter([1, 2, 3])
    return (x * next(scales) if x.sum() > 0 else x) * next(scales)


def advances_a_generator(x):
    scales = (n for n in (1, 2, 3))
    return (x * next(scales) if x.sum() > 0 else x) * next(scales)


def writes_to_an_array(x):
    scale = np.ones(1)
    if x.sum() > 0:
        scale[0] = 5
    return x * float(scale[0])


def sets_a_slot(x):
    (held := Slotted()).scale = 1
    if x.sum() > 0:
        held.scale = 5
    return x * held.scale


def sets_a_class_attribute(x):
    Slotted.shared = 1
    if x.sum() > 0:
        Slotted.shared = 5
    return x * Slotted.shared


def appends_through_a_bound_method(x):
    add = (parts := [x]).append
    if x.sum() > 0:
        add(x)
    return torch.cat(parts)


@pytest.mark.parametrize(
    "function",
    [
        advances_an_iterator,
        advances_a_generator,
        writes_to_an_array,
        sets_a_slot,
        sets_a_class_attribute,
        appends_through_a_bound_method,
    ],
)
def test_state_that_a_branch_cannot_put_back_is_refused(function):
    with pytest.raises(torchferry.ExportError, match="Python state"):
        exported(function, SIGNS[0])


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


class Settling(nn.Module):
    """Sets its own attributes and dtype in forward, as several library models do."""

    def __init__(self):
        super().__init__()
        self.window, self.layer = 6, nn.Linear(3, 3)

    def forward(self, x):
        if x.shape[0] <= self.window:
            self.window = torch.tensor(x.shape).min()
        self.layer = self.layer.to(x.dtype)
        self.layer.bias.data = self.layer.bias * 2
        return self.layer(x)[: self.window]


def test_a_model_that_sets_its_own_attributes():
    model = Settling()
    bias = model.layer.bias.clone()
    proto = exported(model, (ROWS[0],), dynamic_shapes=[{0: "n"}])
    assert model.window == 6
    assert torch.equal(model.layer.bias, bias)
    for x in ROWS:
        assert_same(run(proto, (x,)), eager(copy.deepcopy(model), (x,)))


def test_a_far_size_that_has_its_own_branch():
    def model(x):
        return x.reshape(-1, 3)[:1400].reshape(14, 100, 3).sum(1) if len(x) // 100 == 14 else x

    check(model, R(4, 3), R(1450, 3), R(1500, 3))
