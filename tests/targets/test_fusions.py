import pytest
import torch
import torch.nn.functional as F
from harness import check, operators


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    ("residual", "options", "summed"),
    [
        (lambda x: x + x.sin(), {}, True),
        (lambda x: x + x.sin(), {"optimize": False}, False),
        (lambda x: x + x[:, :1], {}, False),
        (lambda x: x.half() + x.sin().half(), {}, False),
    ],
)
def test_residual_before_a_norm(residual, options, summed, opset):
    cases = (torch.randn(batch, 3, 8) for batch in (2, 5, 0))
    proto = check(lambda x: F.layer_norm(residual(x), [8]), *cases, opset=opset, **options)
    assert ("Sum" in operators(proto)) == summed
