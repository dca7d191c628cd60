import pytest
import torch
from harness import check

TABLE = torch.arange(42.0).reshape(6, 7)


def written(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def through_a_view(x, n):
    x = x.clone()
    x[:, x.shape[1] - 1].mul_(2)
    x[n.item()][:n] += 1
    return x


MODELS = {
    "a size as an index": lambda x, n: (x[x.shape[0] - 1], x[None, ..., -x.shape[1]], TABLE[1:, x.shape[0]]),
    "an item as an index": lambda x, n: (x[:, n.item()], x[n.item(), x[0] > 0], x[x > 0, None][:, n.item() * 0]),
    "tensors bound a slice": lambda x, n: (x[:n], x[..., n : n + 2], TABLE[n:, :: n * n + 1]),
    "assign under a mask": lambda x, n: written(x, x > 0, -x[x > 0]),
    "assign rows": lambda x, n: written(x, (x[:, 0] > 0, slice(1, None)), x[x[:, 0] > 0][None, :, :-1]),
    "assign a slice": lambda x, n: written(x, slice((x[:, 0] > 0).sum()), x[x[:, 0] > 0]),
    "assign a column": lambda x, n: written(x, (..., slice(n, None)), x[None, :, :1]),
    "assign a number": lambda x, n: written(x.long(), (x.shape[0] - 1, n), 2.5),
    "lists": lambda x, n: (x[[0, x.shape[0] - 1]], written(y := x[x[:, 0] > 0], (..., [1, 0]), y[:, :2])),
    "through a view": through_a_view,
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("name", MODELS)
def test_subscripts_stay_dynamic(name, opset):
    cases = [(torch.randn(3, 4), 1), (torch.randn(5, 3), -2), (torch.rand(1, 2), 0), (-torch.rand(4, 4), 2)]
    check(MODELS[name], *((x, torch.tensor(n)) for x, n in cases), opset=opset)
