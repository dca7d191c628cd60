import math

import pytest
import torch
from harness import check, operators

ops = pytest.importorskip("torchvision.ops")


def scored_boxes(count, dtype):
    """Whole coordinates and few scores make ties, overlaps at the threshold, and empty and reversed boxes."""
    low = torch.randint(0, 4, (count, 2))
    scores = torch.tensor([-math.inf, 0, 1, 2, math.nan])[torch.randint(0, 5, (count,))]
    return torch.cat([low, low + torch.randint(-1, 6, (count, 2))], 1).to(dtype), scores.to(dtype)


@pytest.mark.parametrize(("opset", "dtype"), [(9, torch.float32), (11, torch.float32), (20, torch.float64)])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5, 0.6, 1.5])
def test_nms(threshold, opset, dtype):
    inputs = [scored_boxes(count, dtype) for count in (20, 0, 1, 300)]
    proto = check(lambda boxes, scores: ops.nms(boxes, scores, threshold), *inputs, opset=opset)
    assert ("NonMaxSuppression" in operators(proto)) == (opset == 11)


def regions(count, channels=3):
    """Some are outside the image, smaller than a pixel, or empty."""
    low = torch.randn(count, 2) * 5 + 3
    high = low + torch.rand(count, 2) ** 2 * 12 * (torch.rand(count, 2) > 0.1)
    return torch.randn(2, channels, 6, 7 + count % 2), torch.cat([torch.randint(0, 2, (count, 1)), low, high], 1)


@pytest.mark.parametrize("opset", [9, 11, 16, 22])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [-1, 2])
def test_roi_align(samples, aligned, opset):
    def model(x, rois):
        return ops.roi_align(x, rois, (2, 3), 0.7, samples, aligned)

    proto = check(model, regions(5), regions(0), regions(40), opset=opset)
    assert ("RoiAlign" in operators(proto)) == (opset == 16 or (opset == 11 and not aligned))


@pytest.mark.parametrize("opset", [9, 16, 22])
@pytest.mark.parametrize("pool", ["roi_pool", "ps_roi_pool", "ps_roi_align"])
def test_other_region_pools(pool, opset):
    inputs = [regions(count, channels=12) for count in (5, 0, 40)]
    check(lambda x, rois: getattr(ops, pool)(x, rois, (2, 3), 0.7), *inputs, opset=opset)


@pytest.mark.parametrize("opset", [9, 13, 19, 22])
@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv(masked, opset):
    weight, bias = torch.randn(6, 2, 3, 2), torch.randn(6) if masked else None

    def model(x, offset, mask):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask if masked else None)

    def inputs(batch, height, width):
        places = (height + 1) // 2, width - 2
        return torch.randn(batch, 4, height, width), torch.randn(batch, 24, *places) * 2, torch.rand(batch, 12, *places)

    proto = check(model, inputs(2, 5, 6), inputs(1, 8, 4), opset=opset)
    assert ("DeformConv" in operators(proto)) == (opset >= 19)
