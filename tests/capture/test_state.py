"""What a branch stores outside itself: kept right, or refused."""

import copy
import functools

import numpy as np
import pytest
import torch
from harness import assert_same, check, eager, exported, run
from rows import ROWS, SIGNS, R
from torch import nn

import torchferry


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


def test_a_branch_that_changes_python_state_is_refused():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            if x.sum() > 0:
                self.calls += 1
            return x * self.calls

    model = Counting()
    with pytest.raises(torchferry.ExportError, match=r"(?s)test_state.py.*if x.sum\(\) > 0.*Python state.*torch.where"):
        torchferry.export(model, SIGNS[0], verify=False)
    assert model.calls == 0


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
