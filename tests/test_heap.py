import gc
import weakref

import pytest
import torch
from torch import nn

import torchferry


@pytest.mark.parametrize("keep_result", [False, True])
def test_earlier_models_are_freed_without_the_users_help(keep_result):
    thresholds, weights, results = gc.get_threshold(), [], []
    for _ in range(40):
        model = nn.Linear(1024, 1024)
        weights.append(weakref.ref(model.weight))
        results[:] = [torchferry.export(model, torch.randn(2, 1024), verify=False)] * keep_result
        assert sum(weight() is not None for weight in weights) <= 12
    assert gc.get_threshold() == thresholds
