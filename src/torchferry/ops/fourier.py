"""torch.fft, and the short-time transform and its inverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph import Builder, Dim, DType, Value, dims
from torchferry.graph.elementary import wide
from torchferry.graph.indices import cropped, merged
from torchferry.ops.complex_math import divide, view_as_real
from torchferry.ops.joining import pad, padded
from torchferry.ops.registry import Ints, translates, translates_complex
from torchferry.ops.strided import unfold
from torchferry.ops.values import Complex, Held, each, from_parts, parts
from torchferry.ops.views import is_wild

# Which side of each transform holds half a spectrum, and whether it is an inverse.
_KINDS = {
    "fft": ("", False),
    "ifft": ("", True),
    "rfft": ("output", False),
    "ihfft": ("output", True),
    "hfft": ("input", False),
    "irfft": ("input", True),
}
_NORMS = ("backward", "ortho", "forward")  # By the power of sqrt(n) that divides a forward transform.


def _along(x: Held, axis: int, length: Dim, half: str, inverse: bool, norm: int) -> Held:
    """One transform, divided by sqrt(length) ** norm."""
    g = parts(x)[0].g
    g.require(dims.ge(length, 1))
    middle = length // 2 + 1
    kept = dims.minimum(x.shape[axis], middle if half == "input" else length)
    terms = [part.move(axis, -1).slice(-1, 0, kept) for part in parts(x)]
    if half == "input":  # Each bin also stands for its mirror image, but for those that are their own, and real.
        mirrored = ~g.Equal(g.arange(kept) * 2 % length, 0)
        counts = (mirrored.to(x.dtype) + 1, mirrored.to(x.dtype) * 2)
        terms = [part * count for part, count in zip(terms, counts, strict=False)]
    if inverse and len(terms) == 2:
        terms[1] = -terms[1]
    real, imag = g.Fourier(*terms, length=length, bins=middle if half == "output" else length, outputs=2)
    results = [real] if half == "input" else [real, -imag if inverse else imag]
    if norm:
        count = g.tensor(length, DType.float64)
        results = [part * (1 / (count if norm == 2 else g.Sqrt(count))).to(x.dtype) for part in results]
    return from_parts(*(part.move(-1, axis) for part in results))


def transform(x: Held, axes: Ints, lengths: Sequence[Dim], half: str, inverse: bool, norm: int) -> Held:
    """Only the last axis is halved. It comes first if the signal is the real side, and last otherwise."""
    steps = [(axis, length, "") for axis, length in zip(axes[:-1], lengths, strict=False)]
    if axes:
        steps.insert(len(steps) if half == "input" else 0, (axes[-1], lengths[-1], half))
    for step in steps:
        x = _along(x, *step, inverse, norm)
    return x


@translates_complex(*(f"fft_{kind}{rank}" for kind in _KINDS for rank in ("", "2", "n")))
@translates("fft_hfft", "fft_hfft2", "fft_hfftn", "fft_irfft", "fft_irfft2", "fft_irfftn")
def fft(g: Builder, x: Held, sizes: Any, axes: Ints | None, norm: str | None, *, op: str, result: DType) -> Held:
    half, inverse = _KINDS[op.removeprefix("fft_").rstrip("2n")]
    sizes = [sizes] if isinstance(sizes, Dim) else sizes
    axes = [axes] if isinstance(axes, int) else range(-(len(sizes) if sizes else x.rank), 0) if axes is None else axes
    whole = [x.shape[axis] for axis in axes]
    if half == "input":
        whole[-1] = 2 * (whole[-1] - 1)
    lengths = [dims.select(is_wild(size), default, size) for size, default in zip(sizes or whole, whole, strict=True)]
    power = _NORMS.index(norm or "backward")
    y = transform(
        each(x, lambda part: part.to(result.wide)), axes, lengths, half, inverse, 2 - power if inverse else power
    )
    return y if half == "input" else Complex.of(g, y, result)


@translates_complex("_fft_c2c")
def complex_to_complex(g: Builder, z: Complex, axes: Ints, norm: int, forward: bool) -> Held:
    return transform(z.map(wide), axes, [z.shape[axis] for axis in axes], "", not forward, norm)


@translates_complex("_fft_r2c")
def real_to_complex(g: Builder, x: Value, axes: Ints, norm: int, onesided: bool) -> Held:
    return transform(wide(x), axes, [x.shape[axis] for axis in axes], "output" * onesided, False, norm)


@translates_complex("_fft_c2r")
def complex_to_real(g: Builder, z: Complex, axes: Ints, norm: int, last: Dim) -> Held:
    return transform(z.map(wide), axes, [*(z.shape[axis] for axis in axes[:-1]), last], "input", True, norm)


@translates("fft_fftfreq", "fft_rfftfreq")
def frequencies(g: Builder, count: Dim, spacing: Any, *, op: str) -> Value:
    bins = g.arange(count // 2 + 1) if op == "fft_rfftfreq" else (g.arange(count) + count // 2) % count - count // 2
    return bins.to(DType.float64) / (g.tensor(count, DType.float64) * g.tensor(spacing, DType.float64))


def _centred_window(g: Builder, window: Held | None, length: Dim | None, size: Dim, dtype: DType) -> Held:
    window = window or g.full([size if length is None else length], 1, dtype)
    spare = size - window.shape[0]
    return each(window, lambda part: padded(part.to(dtype.wide), 0, spare // 2, spare - spare // 2))


def _times(a: Held, b: Held) -> Held:
    if isinstance(a, Complex):
        return a * b
    return b * a if isinstance(b, Complex) else a * b


@translates_complex("stft.default")
@translates("stft.default")
def stft(
    g: Builder, x: Held, size: Dim, hop: Dim | None, window_length: Dim | None, window: Held | None, *flags: bool
) -> Held:
    normalized, onesided, return_complex, align_to_window = flags
    hop, real = size // 4 if hop is None else hop, not any(isinstance(y, Complex) for y in (x, window))
    spare = size - window_length if align_to_window and window_length is not None else 0
    signal = each(x, lambda part: padded(wide(part), -1, spare // 2, spare - spare // 2))
    frames = each(signal, lambda part: unfold(g, part, x.rank - 1, size, hop))
    frames = _times(frames, _centred_window(g, window, window_length, size, x.dtype))
    half = "output" if (real if onesided is None else onesided) else ""
    spectrum = Complex(*(part.swap() for part in parts(_along(frames, -1, size, half, False, normalized))))
    return spectrum if (not real if return_complex is None else return_complex) else view_as_real(g, spectrum)


@translates_complex("stft.center")
@translates("stft.center")
def centred_stft(
    g: Builder, x: Held, size: Dim, hop: Any, length: Any, window: Any, center: bool, mode: str, *rest: Any
) -> Held:
    if center:
        x = each(x, lambda part: pad(g, part, [size // 2] * 2, mode))
    return stft(g, x, size, hop, length, window, *rest)


def _overlap_add(frames: Value, hop: int) -> Value:
    """Sum (..., count, size) frames that start `hop` apart.

    Row i holds every frame's i-th piece of `hop` samples. Reading the rows back one piece too short moves
    each a piece further than the one before, which is where it belongs.
    """
    g, (*batch, count, size) = frames.g, frames.shape
    pieces = dims.ceildiv(size, hop)
    span = (count + pieces - 1) * hop
    rows = padded(frames, -1, 0, pieces * hop - size).reshape(*batch, count, pieces, hop)
    rows = padded(rows.swap(-3, -2), -2, 0, pieces)
    rows = cropped(merged(rows, len(batch)), len(batch), pieces * span).reshape(*batch, pieces, span)
    return g.ReduceSum(rows, axes=[len(batch)], keepdims=0)


@translates_complex("istft")
def istft(
    g: Builder,
    z: Complex,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Held | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Dim | None,
    return_complex: bool,
) -> Held:
    hop, count = hop or size // 4, z.shape[-1]
    window = _centred_window(g, window, window_length, size, z.dtype)
    spectra = z.map(Value.swap).map(wide)
    frames = _times(_along(spectra, -1, size, "" if return_complex else "input", True, 2 - normalized), window)
    energy = _times(window, window)
    start, span = size // 2 * center, size + hop * (count - 1)
    kept = span - 2 * start if length is None else dims.minimum(length, span - start)

    def summed(x: Value) -> Value:
        whole = _overlap_add(x.expand(*x.shape[:-2], count, size), hop)
        return cropped(whole, whole.rank - 1, kept, start)

    signal, envelope = each(frames, summed), each(energy, summed)
    signal = divide(g, signal, envelope) if isinstance(signal, Complex) else signal / envelope
    return signal if length is None else each(signal, lambda part: padded(part, -1, 0, length - kept))
