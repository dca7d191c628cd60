"""Fourier transforms as DFT nodes, or as matrix products."""

from __future__ import annotations

import math

from torchferry.graph import Dim, DType, Value, dims
from torchferry.graph.kernels import evaluate
from torchferry.targets.onnx.lowerer import Lowerer, expands

_FASTER_AS_PRODUCT = 512  # Up to this length a product beats ONNX Runtime's DFT, except at powers of two.
_LONGEST_PRODUCT = 1024  # A longer transform is split, where it can be, and its matrix is not stored.


@expands("Fourier")
def fourier(g: Lowerer, real: Value, imag: Value | None = None, *, length: Dim, bins: Dim) -> tuple[Value, Value]:
    fixed = length if isinstance(length, int) else 0
    power_of_two = fixed.bit_count() == 1
    if g.runs("DFT", real.dtype) and (power_of_two or not 0 < fixed <= _FASTER_AS_PRODUCT):
        # At other lengths ONNX Runtime's error grows with the length: 2e-3 at 1000 in float32.
        re, im = _dft(g, real, imag, length, bins, real.dtype if power_of_two else DType.float64)
    elif fixed > _LONGEST_PRODUCT and (factors := [n for n in range(2, math.isqrt(fixed) + 1) if fixed % n == 0]):
        re, im = _in_two_steps(g, real, imag, factors[-1], fixed // factors[-1], bins)
    else:
        cos, sin = g.UnitRoots(rows=real.shape[-1], columns=bins, length=length, dtype=real.dtype, outputs=2)
        return (real @ cos - imag @ sin, real @ sin + imag @ cos) if imag else (real @ cos, real @ sin)
    # A real signal's first and middle bins are real. Rounding noise there would flip `angle` between pi and -pi.
    return re, im if imag else g.Where(g.Equal(g.arange(bins) * 2 % length, 0), 0, im)


def _padded(x: Value, length: Dim) -> Value:
    return x.g.Pad(x, pads=[*[0] * (2 * x.rank - 1), length - x.shape[-1]])


def _dft(g: Lowerer, real: Value, imag: Value | None, length: Dim, bins: Dim, dtype: DType) -> tuple[Value, Value]:
    signal = g.Concat(*(_padded(x, length).unsqueeze(-1) for x in (real, imag) if x), axis=real.rank)
    signal = signal.unsqueeze(0) if real.rank == 1 else signal
    onesided = imag is None and bins == length // 2 + 1
    spectrum = g.DFT(signal.to(dtype), axis=signal.rank - 2, onesided=1 if onesided else None).to(real.dtype)
    spectrum = spectrum if onesided or bins == length else spectrum.slice(-2, 0, bins)
    spectrum = spectrum.squeeze(0) if real.rank == 1 else spectrum
    return spectrum.select(-1, 0), spectrum.select(-1, 1)


def _in_two_steps(g: Lowerer, real: Value, imag: Value | None, a: int, b: int, bins: Dim) -> tuple[Value, Value]:
    """Cooley and Tukey's split of a transform of length a * b into b of length a, then a of length b."""
    batch = real.shape[:-1]
    columns = (_padded(x, a * b).reshape(*batch, a, b).swap() for x in (real, imag) if x)
    re, im = g.Fourier(*columns, length=a, bins=a, outputs=2)
    cos, sin = g.UnitRoots(rows=b, columns=a, length=a * b, dtype=real.dtype, outputs=2)
    needed = dims.ceildiv(bins, a)
    re, im = g.Fourier((re * cos - im * sin).swap(), (re * sin + im * cos).swap(), length=b, bins=needed, outputs=2)
    re, im = (x.swap().reshape(*batch, needed * a).slice(-1, 0, bins) for x in (re, im))
    return re, im


@expands("UnitRoots")
def unit_roots(g: Lowerer, *, rows: Dim, columns: Dim, length: Dim, dtype: DType) -> list[Value]:
    # Turns are counted in integers, so that the angle's error does not grow with the length.
    turns = (g.arange(rows).unsqueeze(1) * g.arange(columns)) % length
    angles = g.arange(length).to(DType.float64) * (-2 * math.pi) / length
    tables = [g.emit(op, angles) for op in ("Cos", "Sin")]
    # The zeros on the axes stay exact: their sign decides `angle`, and the branch of `log` and `sqrt`.
    matrices = [g.Gather(g.Where(g.Abs(x) < 1e-14, 0, x).to(dtype), turns, axis=0) for x in tables]
    stored = matrices[0].static and g.fixed(rows * columns) <= _LONGEST_PRODUCT**2
    return [g.constant(evaluate(x)) for x in matrices] if stored else matrices
