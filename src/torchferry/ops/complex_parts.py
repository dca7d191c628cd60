"""Complex operators that are their real translation, applied to the real and imaginary parts."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry.graph import Builder, Value
from torchferry.ops.complex_math import magnitude
from torchferry.ops.registry import COMPLEX_TRANSLATIONS, Arguments, Translation
from torchferry.ops.values import Complex, parts

# The places of the arguments that an operator is linear in: all together (addends), and one by one (factors).
_LINEAR: dict[tuple[tuple[int, ...], tuple[int, ...]], str] = {
    ((0,), ()): """
        alias detach clone contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg positive neg view.default
        reshape _unsafe_view _reshape_alias view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose
        swapaxes swapdims t numpy_T expand expand_as broadcast_to broadcast_tensors slice narrow select split
        split_with_sizes unsafe_split unsafe_split_with_sizes tensor_split hsplit vsplit dsplit chunk unsafe_chunk
        unbind meshgrid as_strided unfold diagonal diag diag_embed diagflat block_diag tril triu cat concat
        concatenate stack repeat tile repeat_interleave.self_int repeat_interleave.self_Tensor flip roll
        index _unsafe_index index_select gather take take_along_dim embedding masked_select
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im sum mean cumsum scalar_tensor
    """,
    ((), ()): "zeros zeros_like zero new_zeros empty empty_like empty_strided new_empty new_empty_strided",
    ((1,), ()): "full full_like fill",
    ((2,), ()): "new_full",
    ((0, 1), ()): "copy slice_scatter select_scatter diagonal_scatter as_strided_scatter",
    ((0, 2), ()): "masked_fill masked_scatter index_put _unsafe_index_put put constant_pad_nd pad_sequence",
    ((0, 3), ()): "pad index_fill index_add index_copy scatter.src scatter.value scatter_add",
    ((0, 3, 4), ()): "diff",
    ((1, 2), ()): "where.self where.ScalarSelf where.ScalarOther where.Scalar",
    ((), (0, 1)): "mul matmul linalg_matmul mm bmm mv dot inner outer ger kron tensordot cross linalg_cross",
    ((), (1,)): "einsum",
    ((0,), (1, 2)): "addmm addmv baddbmm addbmm addr addcmul",
    ((2,), (0, 1)): "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
}


class ByParts(Translation):
    """Multiplies out the factors' parts. The addends go with the first real and the first imaginary term."""

    def __init__(self, op: str, addends: Sequence[int], factors: Sequence[int]) -> None:
        super().__init__(None, op)
        self.addends, self.factors = addends, factors

    def apply_complex(
        self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype, real: Translation
    ) -> Any:
        others = {key: x for key, x in arguments.items() if key not in (*self.addends, *self.factors)}
        if (result is torch.bool and self.addends) or any(isinstance(x, complex) for x in others.values()):
            return NotImplemented
        others = {key: _part(x, 0) for key, x in others.items()}  # These give only a shape or a dtype.
        sums: dict[int, Any] = {}
        for power, factors in self._terms(arguments):
            side = power % 2
            addends = {key: _part(arguments[key], None if side in sums else side) for key in self.addends}
            chosen = others | addends | factors
            term = real.apply(g, {key: chosen[key] for key in arguments}, reals, result.to_real())
            if term is NotImplemented or not result.is_complex:  # A cast to a real dtype keeps the real part.
                return term
            sums[side] = term if side not in sums else sums[side] - term if power % 4 > 1 else sums[side] + term
        return Complex(sums[0], sums[1]) if isinstance(sums[0], Value) else list(map(Complex, sums[0], sums[1]))

    def _terms(self, arguments: Arguments) -> Iterator[tuple[int, Arguments]]:
        """Each choice of one part per factor, with the power of i that it carries. The lowest come first."""
        listed = [x if isinstance(x := arguments[key], list) else [x] for key in self.factors]
        sides = [range(1 + isinstance(x, Complex | complex)) for group in listed for x in group]
        choices = sorted(itertools.product(*sides), key=sum)
        if len(choices) == 1:
            for side in range(2):
                yield side, {key: _part(arguments[key], side if key == self.factors[0] else 0) for key in self.factors}
            return
        for choice in choices:
            supply = iter(choice)
            groups = zip(self.factors, ([_part(x, next(supply)) for x in group] for group in listed), strict=True)
            yield sum(choice), {key: xs if isinstance(arguments[key], list) else xs[0] for key, xs in groups}


class Merged(Translation):
    """Applies the real translation to each reading of the first `count` arguments, and merges the results."""

    def __init__(
        self, op: str, count: int, readings: Sequence[Callable[[Any], Any]], merge: Callable[..., Any]
    ) -> None:
        super().__init__(None, op)
        self.count, self.readings, self.merge = count, readings, merge

    def apply_complex(
        self, g: Builder, arguments: Arguments, reals: Arguments, result: torch.dtype, real: Translation
    ) -> Any:
        results = [
            real.apply(g, arguments | {key: read(arguments[key]) for key in range(self.count)}, reals, result.to_real())
            for read in self.readings
        ]
        merged = NotImplemented if results[0] is NotImplemented else self.merge(*results)
        return results[0] if isinstance(merged, Complex) and not result.is_complex else merged


def _part(x: Any, side: int | None) -> Any:
    """The real part for side 0, the imaginary part for 1, and zeros for None."""
    if isinstance(x, list):
        return [_part(item, side) for item in x]
    if isinstance(x, Complex | complex) and side is not None:
        return x.imag if side else x.real
    if x is None or side == 0:
        return x
    return parts(x)[0].g.full(x.shape, 0, x.dtype) if isinstance(x, Value | Complex) else 0


_REAL, _IMAG = (functools.partial(_part, side=side) for side in range(2))
_MAGNITUDE = (lambda x: magnitude(x) if isinstance(x, Complex) else x,)
_MERGED: dict[str, tuple[Any, ...]] = {
    "isnan isinf": (1, (_REAL, _IMAG), operator.or_),
    "isfinite": (1, (_REAL, _IMAG), operator.and_),
    "eq equal": (2, (_REAL, _IMAG), operator.and_),
    "ne": (2, (_REAL, _IMAG), operator.or_),
    "var": (1, (_REAL, _IMAG), operator.add),
    "std": (1, (_REAL, _IMAG), lambda a, b: magnitude(Complex(a, b))),
    "any all nonzero logical_not linalg_vector_norm": (1, _MAGNITUDE, lambda x: x),
    "logical_and logical_or logical_xor": (2, _MAGNITUDE, lambda x: x),
    "ones ones_like new_ones eye": (1, (_REAL,), lambda x: Complex.of(x.g, x, x.dtype)),
    "rand rand_like": (1, (_REAL, _REAL), Complex),
    "randn randn_like": (1, (_REAL, _REAL), lambda a, b: Complex(a, b) * math.sqrt(0.5)),
}

for _kind, _rows in ((ByParts, [(names, places) for places, names in _LINEAR.items()]), (Merged, _MERGED.items())):
    COMPLEX_TRANSLATIONS.update(
        (name, _kind(name.partition(".")[0], *how)) for names, how in _rows for name in names.split()
    )
