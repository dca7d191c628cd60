"""Interpolation and grid sampling.

An interpolation is one Resize where that puts the samples where PyTorch does, and gathers elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from torchferry.errors import Unsupported
from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.filters import Stretch, blend, clamped, either
from torchferry.graph.kernels import evaluate
from torchferry.ops.registry import translates
from torchferry.ops.windows import Sizes, require_filled

_NEAREST = [f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"]
_SMOOTH = {
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], "linear"),
    "_upsample_bilinear2d_aa": "linear",
    **dict.fromkeys(["upsample_bicubic2d", "_upsample_bicubic2d_aa"], "cubic"),
    "_upsample_lanczos2d_aa": "lanczos",
}
# Scales with these denominators multiply any size that fits in memory without rounding, in float32.
_DYADIC = (1, 2, 4, 8, 16)


def _floors_alike(rounded: float, exact: Fraction, bits: int) -> bool:
    """Whether integers times `rounded`, in floats of that many bits, have the floor of the exact product."""
    return -1 <= (Fraction(rounded) / exact - 1) * 2 ** (bits + 1) <= 2


def _scaled(g: Builder, size: Dim, factor: Any) -> Dim:
    ratio = None if isinstance(factor, Value) else Fraction(factor).limit_denominator(1024)
    if ratio and _floors_alike(factor, ratio, 53):
        return size * ratio.numerator // ratio.denominator
    return g.as_size((g.tensor(size, DType.float64) * factor).to(DType.int64), 0)


def _stretches(g: Builder, x: Value, sizes: Sizes | None, factors: Sequence[Any], corners: bool) -> list[Stretch]:
    """The `vec` overloads take sizes or a list of factors; the others take sizes, and maybe a factor each."""
    olds = require_filled(x, x.rank - 2).shape[2:]
    if len(factors) == 1 and not isinstance(factors[0], float | Value):
        factors = factors[0] or [None] * len(olds)
    news = sizes or [_scaled(g, old, factor) for old, factor in zip(olds, factors, strict=True)]
    for new in news:
        g.require(dims.ge(new, 1))
    factors = [factor if factor and factor > 0 and not corners else None for factor in factors]
    return [Stretch(*axis, corners) for axis in zip(olds, news, factors, strict=True)]


def _by_chance(g: Builder, axis: Stretch, multiple: int) -> Dim:
    """Whether the size grows by this multiple though the factor is another. Some kernels then drop the factor."""
    if axis.factor in (None, multiple):
        return 0
    if isinstance(axis.factor, Value):
        return dims.eq(axis.new, multiple * axis.old)
    excess = (axis.factor - multiple) * max(dims.interval(axis.old)[0], 2)
    if not 0 < excess < 1 and axis.new == _scaled(g, axis.old, axis.factor):
        return 0
    return dims.eq(axis.new, multiple * axis.old)


def _ratio(axis: Stretch) -> Fraction | None:
    """The ratio of the sizes, if it is a constant."""
    old, new = (size if isinstance(size, int) else size.ordered()[0][1] for size in (axis.old, axis.new))
    return Fraction(new, old) if axis.new * old == axis.old * new else None


def _scale(g: Builder, axis: Stretch) -> float | None:
    """What Resize can take as its scale for this axis."""
    if axis.factor is None:
        ratio = _ratio(axis)
        return float(ratio) if ratio and ratio.denominator in _DYADIC else None
    if isinstance(axis.factor, Value):
        return None
    scale = float(np.float32(axis.factor))
    if isinstance(axis.old, int):
        fits = axis.new == int(axis.old * scale) == int(np.float32(axis.old * scale))
    else:
        fits = Fraction(axis.factor).denominator in _DYADIC and axis.new == _scaled(g, axis.old, scale)
    return scale if fits and _by_chance(g, axis, 1) == 0 else None


def _target(g: Builder, x: Value, axes: list[Stretch]) -> dict[str, Any] | None:
    """Resize's scales or sizes. Scales come first, since they need no Shape node when the batch is dynamic."""
    axes = [a._replace(factor=None) if a.factor == float(_ratio(a) or 0) else a for a in axes]
    scales = [_scale(g, axis) for axis in axes]
    if all(scales):
        return {"scales": (1.0, 1.0, *scales)}
    return None if any(axis.factor for axis in axes) else {"sizes": (*x.shape[:2], *(axis.new for axis in axes))}


def _nearest_index(g: Builder, axis: Stretch, exact: bool, small: Dim, dtype: DType) -> Value:
    """PyTorch's choice of pixels. Its kernel for small images rounds differently from the general one."""
    place = g.arange(axis.new).to(DType.float32) + (0.5 if exact else 0)
    dropped = 0 if exact else small * (_by_chance(g, axis, 1) + _by_chance(g, axis, 2))
    position = place * axis.step(g, DType.float32, by_sizes=dropped)
    if exact or dtype is DType.float64:
        general = place.to(DType.float64) * axis.step(g, dtype).to(DType.float64)
        if exact:  # It takes the half off in a fused multiply-add, and then adds it again.
            general = (general - 0.5).to(dtype) + 0.5
        position = either(small, position, general.to(DType.float32))
    return g.Min(position, axis.old - 1).to(DType.int64)


def _picks_alike(axis: Stretch, index: Value, scale: float | None, exact: bool, centred: bool) -> bool:
    """Whether Resize picks these pixels: tried on each for fixed sizes, and proven for dynamic ones."""
    if index.static and isinstance(axis.old, int) and isinstance(axis.new, int):
        divisor = np.float32(scale or axis.new / axis.old)
        position = (np.arange(axis.new, dtype=np.float32) + np.float32(centred / 2)) / divisor
        # ONNX Runtime takes a centred position that is almost whole for a whole one.
        near_tie = centred and any((gap := abs(position - position.round())) * (gap < 1e-3))
        return not near_tie and np.array_equal(np.minimum(position.astype(int), axis.old - 1), evaluate(index))
    if not scale or centred or _by_chance(index.g, axis, 2) != 0:
        return False
    return scale.is_integer() if exact else _floors_alike(float(np.float32(1 / scale)), 1 / Fraction(scale), 24)


@translates(*_NEAREST)
def nearest(g: Builder, x: Value, sizes: Sizes | None, *factors: Any, op: str) -> Value:
    axes, exact = _stretches(g, x, sizes, factors, False), "exact" in op
    small = dims.le(sum(axis.new for axis in axes), 128) if x.rank == 4 else 0
    dtype = DType.float64 if x.dtype is DType.float64 else DType.float32
    indices = [_nearest_index(g, axis, exact, small, dtype) for axis in axes]
    if target := _target(g, x, axes):
        checks = list(zip(axes, indices, target.get("scales", [None] * x.rank)[2:], strict=True))
        for placing, rounding in [("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")][: 1 + exact]:
            if all(_picks_alike(*check, exact, placing == "half_pixel") for check in checks):
                return g.Resize(
                    x, mode="nearest", coordinate_transformation_mode=placing, nearest_mode=rounding, **target
                )
    for axis, index in reversed(list(enumerate(indices, 2))):
        x = g.Gather(x, index, axis=axis)
    return x


@translates(*_SMOOTH)
def smooth(g: Builder, x: Value, sizes: Sizes | None, corners: bool, *factors: Any, op: str) -> Value:
    axes, mode, antialias = _stretches(g, x, sizes, factors, corners), _SMOOTH[op], op.endswith("_aa")
    of_bytes = x.dtype is DType.uint8 and x.rank == 4
    if not (x.dtype.is_float or of_bytes):
        raise Unsupported(f"This interpolation of {x.dtype} has no exact form.", "Interpolate in float32.")
    copies = mode == "linear" or antialias or of_bytes  # These kernels skip an axis that keeps its size.
    axes = [axis._replace(factor=None) if copies and axis.old == axis.new else axis for axis in axes]
    # Resize holds its scales in float32, and has no Lanczos filter, nor PyTorch's way to antialias aligned corners.
    resizable = x.dtype.wide is DType.float32 and mode != "lanczos" and not (antialias and corners)
    if resizable and (target := _target(g, x, axes)):
        filtering = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5} if antialias else {}
        placing = "align_corners" if corners else "half_pixel"
        return g.Resize(x, mode=mode, coordinate_transformation_mode=placing, **filtering, **target)
    x = x.to(DType.float64 if of_bytes else x.dtype.wide)
    for place, axis in reversed(list(enumerate(axes, 2))):
        step = axis.step(g, x.dtype, by_sizes=copies * _by_chance(g, axis, 1))
        x = (_blend_bytes if of_bytes else blend)(x, place, *axis.taps(step, mode, antialias))
    return x


def _blend_bytes(x: Value, axis: int, index: Value, weights: Value) -> Value:
    """PyTorch resizes uint8 with one 16-bit weight for each pixel, and rounds after each axis."""
    g = x.g
    slots = index.select(0, 0) + g.arange(index.shape[0]).unsqueeze(1)
    weights = g.ReduceSum(g.Where(g.Equal(slots.unsqueeze(1), index), weights, 0), axes=[1], keepdims=0)
    units = g.tensor(2.0 ** np.arange(23))
    fitting = units * g.ReduceMax(weights, axes=[0, 1], keepdims=0) + 0.5 < 2**15
    unit = g.ReduceMax(g.Where(fitting, units, 1), axes=[0], keepdims=0)
    weights = g.Sign(weights) * g.Floor(g.Abs(weights) * unit + 0.5) / unit
    return clamped(g.Floor(blend(x, axis, g.Min(slots, x.shape[axis] - 1), weights) + 0.5), 256)


@translates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sample(g: Builder, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    return g.GridSample(
        require_filled(x, x.rank - 2),
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(corners),
    )


@translates("affine_grid_generator")
def affine_grid(g: Builder, theta: Value, shape: Sizes, corners: bool) -> Value:
    sizes, dtype = shape[2:], theta.dtype.wide
    count = len(sizes)
    columns = theta.to(dtype).unsqueeze(*range(1, count + 1))
    grid = columns.select(-1, count)
    for i, size in enumerate(sizes):
        line = (g.arange(size) * 2 + (1 - size)).to(dtype) / dims.maximum(size - corners, 1)
        grid = grid + line.unsqueeze(*range(1, count - i + 1)) * columns.select(-1, count - 1 - i)
    return grid
