"""Interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, Value
from torchferry.ops.registry import translates


def _target(x: Value, sizes: Sequence[Dim] | None, scales: Sequence[float] | None) -> dict[str, Any] | None:
    if sizes:
        return {"sizes": (*x.shape[:2], *sizes)}
    return {"scales": (1.0, 1.0, *scales)} if scales and all(scale == int(scale) for scale in scales) else None


@translates("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def nearest(g: Builder, x: Value, sizes: Sequence[Dim] | None, scales: Sequence[float] | None) -> Value:
    if not (target := _target(x, sizes, scales)):
        return NotImplemented
    return g.Resize(x, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor", **target)


@translates("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
def linear(
    g: Builder, x: Value, sizes: Sequence[Dim] | None, align_corners: bool, scales: Sequence[float] | None
) -> Value:
    if not (target := _target(x, sizes, scales)):
        return NotImplemented
    return g.Resize(
        x, mode="linear", coordinate_transformation_mode="align_corners" if align_corners else "half_pixel", **target
    )
