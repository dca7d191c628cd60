"""What a matrix product or a convolution can do in place of its neighbours."""

from __future__ import annotations

from torchferry.graph import Node, Shape, Value, dims
from torchferry.graph.reshaping import constant_target
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.facts import fits, never_empty
from torchferry.optimize.patterns import Pattern, op, rule


@rule(op.Gemm(node="gemm"), op.MatMul(node="gemm"), lowering=True)
def transpose_into_gemm(g: Rewriter, gemm: Node) -> Value | None:
    inputs, attrs = list(filter(None, gemm.inputs)), dict(gemm.attrs)
    if inputs[0].rank != 2 or inputs[1].rank != 2 or not inputs[0].dtype.is_float:
        return None
    for place, flag in enumerate(["transA", "transB"]):
        if inputs[place].node.op == "Transpose":
            inputs[place] = inputs[place].node.needs()[0]
            return g.Gemm(*inputs, **attrs | {flag: 1 - attrs.get(flag, 0)})
    return None


@rule(*(op.Add(Pattern(name, "a", "b", "c", node="product", sole=True), "bias") for name in ("MatMul", "Gemm")))
def bias_into_gemm(g: Rewriter, product: Node, a: Value, b: Value, c: Value | None, bias: Value) -> Value | None:
    plain = a.rank == b.rank == 2 and a.dtype.is_float and not c and "beta" not in product.attrs
    if not plain or bias.rank > 1 or not fits(bias, product.outputs[0].shape):
        return None
    return g.Gemm(a, b, bias, **product.attrs) if never_empty(a.shape[1 - product.attrs.get("transA", 0)]) else None


@rule(op.Add(op.MatMul(node="product"), "bias"))
def bias_as_vector(g: Rewriter, product: Node, bias: Value) -> Value | None:
    """Runtimes fuse MatMul with a bias only in this form."""
    (y,) = product.outputs
    if not (1 < bias.rank <= y.rank and set(bias.shape[:-1]) == {1} and g.owns(bias)):
        return None
    return y + bias.reshape(bias.shape[-1])


@rule(
    *(
        op.Reshape(Pattern(name, op.Reshape("x"), "w", "bias", node="product", sole=True), shape="shape")
        for name in ("MatMul", "Gemm")
    )
)
def multiply_without_flattening(
    g: Rewriter, product: Node, x: Value, w: Value, bias: Value | None, shape: Shape
) -> Value | None:
    flat, (y,) = product.needs()[0], product.outputs
    flipped = product.attrs.get("transB", 0)
    if flat.rank != 2 or w.rank != 2 or len(shape) < 3 or shape[-1] != y.shape[1] or set(product.attrs) - {"transB"}:
        return None
    rows = (*shape[:-1], flat.shape[1])
    if (bias and bias.rank > 1) or (flipped and not g.owns(w)) or not never_empty(*w.shape):
        return None
    if rows != x.shape and constant_target(x, rows) is None:
        return None
    result = x.reshape(*rows) @ (w.swap() if flipped else w)
    return result + bias if bias else result


@rule(op.Conv(op.Pad("x", node="pad"), "w", "b", node="conv"))
def pad_into_conv(g: Rewriter, conv: Node, pad: Node, x: Value, w: Value, b: Value | None) -> Value | None:
    pads = pad.attrs["pads"]
    if (len(pad.inputs), pad.attrs.get("mode", "constant"), pad.attrs.get("constant_value", 0)) != (1, "constant", 0):
        return None
    spatial = pads[2 : x.rank] + pads[x.rank + 2 :]
    if not dims.is_static(pads) or min(pads) < 0 or sum(pads) != sum(spatial):
        return None
    # Padding can make an empty image one that Conv takes.
    if any(size == 0 for size in x.shape[2:]):
        return None
    return g.Conv(x, w, b, **conv.attrs | {"pads": [a + b for a, b in zip(spatial, conv.attrs["pads"], strict=True)]})
