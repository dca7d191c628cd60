"""Functions of floats, for opsets that lack them and for float64, where ONNX Runtime has few kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchferry.graph import DType, Value
from torchferry.graph.elementary import erfc, expm1, log1p, polynomial, unit_sign
from torchferry.targets.onnx.lowerer import Lowerer, expands

_HUGE = 1e30  # Beyond this, 1 is nothing beside x, and x * x is still finite.


def _atan(g: Lowerer, x: Value) -> Value:
    """The float32 result, less the tangent of its error."""
    x = g.Clip(x, min=-_HUGE, max=_HUGE)
    guess = g.Atan(x.to(DType.float32)).to(x.dtype)
    sin, cos = g.Sin(guess), g.Cos(guess)
    return guess - (sin - x * cos) / (cos + x * sin)


def _cosh(g: Lowerer, x: Value) -> Value:
    root = g.Exp(g.Abs(x) * 0.5)  # exp(x) overflows before cosh(x) does.
    return root * 0.5 * root + 0.5 / root / root


def _asinh(g: Lowerer, x: Value) -> Value:
    size = g.Abs(x)
    moderate = log1p(size + x * x / (g.Sqrt(x * x + 1) + 1))
    return g.Where(size > _HUGE, g.Log(size) + math.log(2), moderate) * unit_sign(x)


def _erf(g: Lowerer, x: Value) -> Value:
    series = [(-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) for k in range(12)]
    return g.Where(g.Abs(x) > 0.5, 1 - erfc(x), polynomial(x * x, series) * x)


def _gelu(g: Lowerer, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (g.Tanh((x + g.Pow(x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5


_FORMULAS: dict[str, Callable[..., Value]] = {
    "Acos": lambda g, x: g.Atan(g.Sqrt((1 - x) / (1 + x))) * 2,
    "Acosh": lambda g, x: g.Where(x > _HUGE, g.Log(x) + math.log(2), log1p(x - 1 + g.Sqrt(x - 1) * g.Sqrt(x + 1))),
    "Asin": lambda g, x: g.Atan(x / g.Sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda g, x: (log1p(x) - log1p(-x)) * 0.5,
    "Celu": lambda g, x, alpha: g.Elu(x / alpha, alpha=1.0) * alpha,
    "Cosh": _cosh,
    "Elu": lambda g, x, alpha: g.Where(x > 0, x, expm1(x) * alpha),
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": lambda g, x, alpha, beta: g.Clip(x * alpha + beta, min=0, max=1),
    "HardSwish": lambda g, x: x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5),
    "LeakyRelu": lambda g, x, alpha: g.Where(x > 0, x, x * alpha),
    "Mish": lambda g, x: x * g.Tanh(g.Softplus(x)),
    "PRelu": lambda g, x, slope: g.Where(x > 0, x, x * slope),
    "Selu": lambda g, x, alpha, gamma: g.Elu(x, alpha=alpha) * gamma,
    "Sinh": lambda g, x: g.Tanh(x) * g.Cosh(x),
    "Softplus": lambda g, x: g.Relu(x) + log1p(g.Exp(-g.Abs(x))),
    "Tan": lambda g, x: g.Sin(x) / g.Cos(x),
}


@expands(*_FORMULAS)
def by_formula(g: Lowerer, x: Value, *others: Value, **attributes: Any) -> Value | None:
    # ONNX's float attributes are float32, so they would round the constants of a float64 node.
    if x.dtype is not DType.float64 and g.runs(g.node.op, DType.float32):
        return None
    return _FORMULAS[g.node.op](g, x, *others, **attributes)


def _sigmoid(g: Lowerer, x: Value) -> Value:
    """ONNX Runtime's kernel subtracts from 1, which leaves no digits in small results."""
    return g.Reciprocal(g.Exp(-x) + 1)


@expands("Sigmoid")
def precise_sigmoid(g: Lowerer, x: Value) -> Value | None:
    return _sigmoid(g, x) if x.dtype is DType.float64 else None


@expands("Log")
def log_of_sigmoid(g: Lowerer, x: Value) -> Value | None:
    return g.Log(_sigmoid(g, x.node.needs()[0])) if x.node.op == "Sigmoid" and x.dtype is DType.float32 else None
