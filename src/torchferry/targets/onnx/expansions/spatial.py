"""Pooling and resampling at old opsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.errors import Unsupported
from torchferry.graph import DType, Shape, Value, dims
from torchferry.graph.shapes.spatial import window_counts
from torchferry.targets.onnx.lowerer import Lowerer, expands

Ints = Sequence[int]


@expands("MaxPool", below=22)
def max_pool_ceil_mode(
    g: Lowerer, x: Value, *, pads: Ints, ceil_mode: int = 0, **window: Any
) -> Sequence[Value] | None:
    """Rounding up is the same as more padding at the end, which a maximum never picks.

    Opset 9 lacks `ceil_mode`, and until 22 its shape inference keeps a window that starts in the padding.
    """
    if not ceil_mode:
        return None
    count = x.rank - 2
    reaches = [(k - 1) * d + 1 for k, d in zip(window["kernel_shape"], window["dilations"], strict=True)]
    ends = [min(pads[count + i] + window["strides"][i] - 1, reaches[i] - 1) for i in range(count)]
    if g.opset >= 10 and all(ends[i] == pads[count + i] + window["strides"][i] - 1 for i in range(count)):
        return None
    if any(end >= kernel for end, kernel in zip(ends, window["kernel_shape"], strict=True)):
        return None
    return g.MaxPool(x, pads=[*pads[:count], *ends], **window, outputs=len(g.node.outputs))


@expands("MaxPool")
def max_pool_by_gather(
    g: Lowerer, x: Value, *, kernel_shape: Ints, dilations: Ints, **window: Any
) -> Sequence[Value] | None:
    """Dilation at opset 9: gather each window's elements side by side, and pool those."""
    if g.opset >= 10 or (set(dilations) == {1} and not window.get("ceil_mode")):
        return None
    counts = window_counts(x.shape[2:], tuple(kernel_shape), dilations=dilations, **window)
    taps, places = x, g.arange(x.numel).reshape(*x.shape)
    for i, (count, kernel, dilation) in enumerate(zip(counts, kernel_shape, dilations, strict=True)):
        starts = (g.arange(count) * window["strides"][i] - window["pads"][i]).unsqueeze(1)
        index = starts + g.arange(kernel) * dilation
        # A tap in the padding repeats the window's first real one, which changes no maximum.
        first = starts + (g.Max(-starts, 0) + (dilation - 1)) / dilation * dilation
        index = g.Where((index < 0) | (index >= x.shape[2 + i]), first, index).reshape(count * kernel)
        taps, places = g.Gather(taps, index, axis=2 + i), g.Gather(places, index, axis=2 + i)
    plain = {"pads": [0] * 2 * len(counts), "dilations": [1] * len(counts)}
    values, chosen = g.MaxPool(taps, kernel_shape=kernel_shape, strides=kernel_shape, **plain, outputs=2)
    return values, g.Gather(places.reshape(places.numel), chosen, axis=0)


@expands("Resize", below=11)
def resize_by_gather(
    g: Lowerer,
    x: Value,
    *,
    mode: str,
    coordinate_transformation_mode: str = "",
    sizes: Shape = (),
    scales: Sequence[float] = (),
    **_: Any,
) -> Value | None:
    """Until opset 11 there are only scales, and one way to place the samples."""
    placing, shape = coordinate_transformation_mode, g.node.outputs[0].shape
    if not placing:
        return None
    if mode == "nearest" and placing == "asymmetric" and scales:
        return g.emit("Upsample" if g.opset == 9 else "Resize", x, mode=mode, scales=scales)
    if mode == "cubic":
        raise Unsupported(f"Opset {g.opset} has no cubic Resize.")
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old == new:
            continue
        corners = int(placing == "align_corners")
        step = g.tensor(old - corners, DType.float32) / g.tensor(dims.maximum(new - corners, 1), DType.float32)
        place = g.arange(new).to(DType.float32)
        place = g.Max((place + 0.5) * step - 0.5, 0) if placing == "half_pixel" else place * step
        left = g.Min(place.to(DType.int64), old - 1)
        near = g.Gather(x, left, axis=axis)
        if mode == "linear":
            share = (place - left.to(DType.float32)).to(x.dtype).unsqueeze(*range(1, x.rank - axis))
            near = near * (1 - share) + g.Gather(x, g.Min(left + 1, old - 1), axis=axis) * share
        x = near
    return x
