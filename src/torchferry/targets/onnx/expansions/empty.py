"""Empty tensors, where an old opset misreads a size of 0 or ONNX Runtime's kernels do not survive one."""

from __future__ import annotations

from typing import Any

from torchferry.graph import Dim, Shape, Value, dims
from torchferry.graph.indices import cropped, merged
from torchferry.graph.reshaping import constant_target, zeros_that_miscopy
from torchferry.targets.onnx.lowerer import Lowerer, expands

_POOLS = ("AveragePool", "GlobalAveragePool")


def _may_vanish(size: Dim) -> bool:
    """Whether a size can be 0 though no input is empty, as a count of detections can.

    An empty input alone does not earn a detour, since common models would all take it. See docs/limits.md.
    """
    filled = {s: dims.Symbol(s.name, 1, s.high).expr for s in dims.symbols_of(size) if s.name and s.low == 0}
    return not dims.nonnegative(size - 1) and not dims.nonnegative(dims.substitute(size, filled) - 1)


@expands(*_POOLS, "ConvTranspose", "TopK")
def no_elements(g: Lowerer, *inputs: Value | None, **_: Any) -> list[Value] | None:
    results = g.node.outputs
    return [g.full(y.shape, 0, y.dtype) for y in results] if 0 in results[0].shape else None


@expands(*_POOLS)
def channels_as_batch(g: Lowerer, x: Value, **attrs: Any) -> Value | None:
    """Only the batch may be empty."""
    if dims.nonnegative(x.shape[1] - 1):
        return None
    y: Value = g.emit(g.node.op, merged(x, 0, 2).unsqueeze(1), **attrs)
    return y.reshape(*x.shape[:2], *y.shape[2:])


@expands("Reshape", below=14)
def reshape_to_empty(g: Lowerer, x: Value, *, shape: Shape) -> Value | None:
    """Before `allowzero`, a 0 in the target copies the input's size, so that must be 0 too."""
    if constant_target(x, shape) is not None:
        return None
    if 0 in shape:
        return g.full(shape, 0, x.dtype)
    if not zeros_that_miscopy(x, shape) or not any(map(_may_vanish, shape)):
        return None
    # Go by way of a shape whose every size is 0 when there are no elements.
    count = dims.prod(shape)
    flat = g.shaped(g.Flatten(x, axis=0), (1, count)).squeeze(0)
    return flat.expand(*[dims.minimum(count, 1)] * (len(shape) - 1), count).reshape(*shape)


@expands("Expand")
def expand_to_empty(g: Lowerer, x: Value, *, shape: Shape) -> Value | None:
    """ONNX Runtime drops an Expand whose fixed sizes are all below 2, even one that turns 1 into 0."""
    emptied = [axis for axis in range(-x.rank, 0) if shape[axis] == 0 != x.shape[axis]]
    return x.slice(emptied[0], 0, 0).expand(*shape) if emptied else None


@expands("GRU", "LSTM")
def one_row_at_least(g: Lowerer, *inputs: Any, **attrs: Any) -> list[Value] | None:
    """ONNX Runtime aborts the process on an empty batch."""
    batch, count, is_packed = inputs[0].shape[1], len(g.node.outputs), any(inputs[4:5])
    if is_packed or not _may_vanish(batch):
        return None
    pads = [0, 0, 0, 0, dims.maximum(batch, 1) - batch, 0]
    padded = [g.Pad(x, pads=pads) if x and place in (0, 5, 6) else x for place, x in enumerate(inputs)]
    return [cropped(y, y.rank - 2, batch) for y in g.emit(g.node.op, *padded, **attrs, outputs=count)]
