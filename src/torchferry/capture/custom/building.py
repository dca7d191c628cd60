"""The builder that the user's translations get."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry.capture.conditions import CaptureBuilder
from torchferry.capture.custom.settings import Custom
from torchferry.errors import Unsupported
from torchferry.graph import Dim, DType, Value, dims
from torchferry.graph.foreign import Foreign
from torchferry.graph.ir import Type
from torchferry.graph.shapes import RULES
from torchferry.ops.values import Complex, array_of, dtype_of

Shapes = Sequence[Sequence[Dim | None]]
_STANDARD_DOMAINS = ("", "onnx", "ai.onnx")


class Untyped:
    """A result of `g.op` whose type was not given. Return it, or hand it to another `g.op`."""

    def __init__(self, value: Value) -> None:
        self.value = value


class CustomBuilder:
    """Everything that our own translations use, and `op` for any ONNX operator.

    `reals` are the results that PyTorch gave, and `find_shapes` tries to tell how their sizes vary.
    """

    def __init__(
        self, g: CaptureBuilder, custom: Custom, reals: Sequence[Any], find_shapes: Callable[[], Shapes | None]
    ) -> None:
        self.opset = custom.opset
        self._g, self._versions, self._find_shapes = g, custom.versions, find_shapes
        self._reals = [x for x in reals if x is not None]

    def __getattr__(self, name: str) -> Any:
        if name[0].isupper() and name not in RULES:
            raise AttributeError(f'the builder has no {name}; write g.op("{name}", ...)')
        return getattr(self._g, name)

    @functools.cached_property
    def results(self) -> list[Type]:
        """The type of each of the operator's results. A size of None is one that only the run can tell."""
        tensors = [torch.as_tensor(x) for x in self._reals]
        if any(x.is_complex() for x in tensors):
            raise Unsupported("ONNX has no operators for complex tensors.", "Return torch.view_as_real of it.")
        shapes = self._find_shapes()
        if shapes is None or list(map(len, shapes)) != [x.ndim for x in tensors]:
            shapes = [[None] * x.ndim for x in tensors]
        return [Type(dtype_of(x.dtype), shape) for x, shape in zip(tensors, shapes, strict=True)]

    def op(self, name: str, /, *inputs: Any, outputs: int | None = None, like: Any = None, **attributes: Any) -> Any:
        """Emit "Relu" or "my.domain::Fused" as the export's opset spells it. With `outputs`, give a tuple.

        `like` is a Value or Type that the result resembles, or a list of them for several results.
        Without it the results are Untyped.
        """
        types = like if isinstance(like, list) else like and [like] * (outputs or 1)
        results = self.node(name, inputs, attributes, types or outputs or 1)
        return tuple(results) if outputs or isinstance(like, list) else results[0]

    def node(
        self, name: str, inputs: Sequence[Any], attributes: dict[str, Any], types: Sequence[Any] | int, **details: Any
    ) -> list[Any]:
        """`types` may be only a count. `details` are further fields of Foreign."""
        domain, _, short = name.rpartition("::")
        domain = "" if domain in _STANDARD_DOMAINS else domain
        asked = details.pop("version", None)
        version = self._versions.get(domain, asked or 1)
        if domain and asked not in (None, version):
            raise Unsupported(
                f"{name} asks for version {asked}, but custom_opsets gives {version}.", "Make them agree."
            )
        given = {key: self._attribute(key, x) for key, x in attributes.items() if x is not None}
        call = Foreign(domain, short, given, version, **details)
        peer = next((x.dtype for x in inputs if isinstance(x, Value)), None)
        values = [self._input(x, peer) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        if isinstance(types, int):
            dummies = [Type(DType.float32, ())] * types
            return list(map(Untyped, self._g.add("Foreign", tuple(values), {"call": call}, dummies)))
        call.typed.update(range(len(types)))
        return list(self._g.add("Foreign", tuple(values), {"call": call}, types))

    def _input(self, x: Any, peer: DType | None) -> Value | None:
        """Integers become int64. Floats take the dtype of the first tensor, or else float32."""
        if x is None or isinstance(x, Value | Untyped):
            return x.value if isinstance(x, Untyped) else x
        if isinstance(x, Complex):
            raise Unsupported("ONNX has no operators for complex tensors.", "Use its .real and .imag.")
        if isinstance(x, torch.Tensor | np.ndarray | np.generic):
            return self._g.constant(array_of(x) if isinstance(x, torch.Tensor) else np.asarray(x))
        items = x if isinstance(x, list | tuple) else [x]
        if not all(isinstance(item, numbers.Real | dims.Expr) for item in items):
            raise TypeError(f"{x!r} cannot be the input of a node")
        if any(isinstance(item, float) for item in items):
            return self._g.tensor(x, peer if peer and peer.is_float else DType.float32)
        return self._g.tensor(x, None if items else DType.int64)

    def _attribute(self, name: str, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(self._attribute(name, item) for item in x)
        if isinstance(x, torch.Tensor | np.ndarray | Value):
            value = self._input(x, None)
            if value is None or not value.static:
                raise Unsupported(f"The attribute {name} is known only at run time.", "Pass it as an input.")
            return value
        if isinstance(x, torch.dtype):
            return int(dtype_of(x))
        if isinstance(x, dims.Expr | numbers.Integral):
            return self._g.fixed(x if isinstance(x, dims.Expr) else int(x))
        if isinstance(x, numbers.Real | str):
            return x if isinstance(x, str) else float(x)
        raise TypeError(f"{x!r} cannot be the attribute {name}")

    def run(self, owner: str, translate: Callable[[], Any]) -> Any:
        """Call the user's code, and give one typed value for each of the real results."""
        try:
            returned = translate()
        except Unsupported:
            raise
        except Exception as error:
            remedy = "Give g.op a `like=` to compute with its result." if "Untyped" in str(error) else "Correct it."
            raise Unsupported(f"{owner} raised {type(error).__name__}: {error}.", remedy) from error
        if returned is NotImplemented:
            return returned
        held = [x for x in (returned if isinstance(returned, list | tuple) else [returned]) if x is not None]
        if len(held) != len(self._reals):
            raise Unsupported(f"{owner} gave {len(held)} results, but PyTorch gives {len(self._reals)}.", "Correct it.")
        return [self._typed(owner, x, place) for place, x in enumerate(held)]

    def _typed(self, owner: str, x: Any, place: int) -> Any:
        real = torch.as_tensor(self._reals[place])
        if isinstance(x, Untyped):
            value, node = x.value, x.value.node
            value.dtype, shape = self.results[place]
            node.attrs["call"].typed.add(node.outputs.index(value))
            return self._g.shaped(value, [dims.Symbol().expr if size is None else size for size in shape])
        if isinstance(x, Value | Complex):
            sizes = zip(map(self._g.example_of, x.shape), real.shape, strict=False)
            if x.rank == real.ndim and (self._g.example.speculative or all(a in (None, b) for a, b in sizes)):
                return x
        raise Unsupported(f"{owner} gave {x!r}, but PyTorch gives the shape {list(real.shape)}.", "Correct it.")
