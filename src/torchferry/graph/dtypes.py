"""Element types."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any

import numpy as np


class DType(enum.IntEnum):
    """Named as in numpy and torch, numbered as in ONNX's TensorProto."""

    float32 = 1
    uint8 = 2
    int8 = 3
    uint16 = 4
    int16 = 5
    int32 = 6
    int64 = 7
    bool = 9
    float16 = 10
    float64 = 11
    uint32 = 12
    uint64 = 13
    bfloat16 = 16

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    @staticmethod
    @functools.cache
    def of(dtype: np.dtype[Any]) -> DType:
        return DType[dtype.name]

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            import ml_dtypes  # Takes half a second to import.

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.name)

    @functools.cached_property
    def is_float(self) -> Any:
        return "float" in self.name

    @functools.cached_property
    def is_integer(self) -> Any:
        return "int" in self.name

    @property
    def lowest(self) -> float:
        """The value that no other is below: minus infinity for floats."""
        if self.is_integer:
            return int(np.iinfo(self.numpy).min)
        return -math.inf if self.is_float else False

    @property
    def highest(self) -> float:
        """The value that no other is above: infinity for floats."""
        if self.is_integer:
            return int(np.iinfo(self.numpy).max)
        return math.inf if self.is_float else True

    @property
    def wide(self) -> DType:
        """The type that PyTorch computes in: float32 for the 16-bit floats."""
        return DType.float32 if self in (DType.float16, DType.bfloat16) else self
