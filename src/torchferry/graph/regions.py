"""What the operators on regions of interest share. A region is (image, left, top, right, bottom)."""

from __future__ import annotations

from collections.abc import Callable

from torchferry.graph.dims import Dim, Shape
from torchferry.graph.dtypes import DType
from torchferry.graph.ir import Value


def for_each(count: Dim, x: Value, compute: Callable[[Value], Value]) -> Value:
    """Stack a function's results for each index. The state is idle: the oldest Loop needs one."""
    return x.g.loop(count, [x.g.tensor(0)], lambda index, idle: [idle, compute(index)])[1]


def pool_regions(x: Value, rois: Value, scale: float, bins: Shape, extra: int, pool: Callable[..., Value]) -> Value:
    """Call `pool(image, rows, columns)` for each region, with masks [bin, pixel] of what its bins cover.

    The corners are rounded to whole pixels, and then the region is `extra` pixels larger.
    """
    g = x.g
    images, scaled = rois.select(1, 0).to(DType.int64), rois.slice(1, 1) * scale
    corners = g.Sign(scaled) * g.Floor(g.Abs(scaled) + 0.5)

    def covered(k: Value, axis: int) -> Value:
        start, end = (g.Gather(corners.select(1, column - axis), k, axis=0) for column in (1, 3))
        edges = g.arange(bins[axis] + 1).to(x.dtype).unsqueeze(1) * (g.Max(end - start + extra, 1) / bins[axis])
        pixels = g.arange(x.shape[2 + axis]).to(x.dtype) - start
        return (pixels >= g.Floor(edges.slice(0, 0, -1))) & (pixels < g.Ceil(edges.slice(0, 1)))

    def region(k: Value) -> Value:
        return pool(g.Gather(x, g.Gather(images, k, axis=0), axis=0), covered(k, 0), covered(k, 1))

    return for_each(rois.shape[0], x, region)
