"""What folds into a matrix product or a convolution."""

from __future__ import annotations

from torchferry.graph import DType, Node, Value
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.patterns import op, rule


@rule(op.Gemm(node="gemm"), op.MatMul(node="gemm"))
def transpose_into_gemm(g: Rewriter, gemm: Node) -> Value | None:
    inputs, attrs = list(filter(None, gemm.inputs)), dict(gemm.attrs)
    if inputs[0].rank != 2 or inputs[1].rank != 2 or not inputs[0].dtype.is_float:
        return None
    for place, flag in enumerate(["transA", "transB"]):
        if inputs[place].node.op == "Transpose":
            inputs[place] = inputs[place].node.needs()[0]
            return g.Gemm(*inputs, **attrs | {flag: 1 - attrs.get(flag, 0)})
    return None


@rule(
    op.BatchNormalization(
        op.Conv("x", "w", "b", node="conv", sole=True), "scale", "shift", "mean", "variance", epsilon="epsilon"
    )
)
def batch_norm_into_conv(
    g: Rewriter,
    conv: Node,
    x: Value,
    w: Value,
    b: Value | None,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    epsilon: float,
) -> Value | None:
    if not g.foldable(w, b, scale, shift, mean, variance) or not g.has_one_user(w):
        return None
    if w.dtype is not DType.float32 and w.dtype is not DType.float64:
        return None  # Scaled weights could overflow 16 bits.
    gain = scale / g.Sqrt(variance + epsilon)
    bias = shift + (b - mean if b else -mean) * gain
    return g.Conv(x, w * gain.unsqueeze(*range(1, w.rank)), bias, **conv.attrs)
