"""`to_tvm`: the same capture, optimiser and verifier as `export`, with Apache TVM as the target."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchferry import files, trees
from torchferry.checkpoints import Source
from torchferry.errors import ExportError
from torchferry.graph import Graph
from torchferry.options import checked_options
from torchferry.pipeline import Pipeline, captured
from torchferry.verify import Verification
from torchferry.verify.runtime import Runner, Tensors, as_real

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_ALIGNMENT = 64  # Bytes. TVM's kernels count on it.


class Compiled:
    """A model compiled by TVM. Call it with the model's arguments, as torch tensors or numpy arrays.

    Attributes:
        module: The Relax `IRModule`. Its `main` takes the input tensors, and returns a tuple.
        target: TVM's `Target`.
        verification: What verification found, or None.
    """

    def __init__(self, pipeline: Pipeline, target: Any, graph: Graph | None = None) -> None:
        from torchferry.targets import tvm

        self._pipeline, self._graph, self._backend = pipeline, graph or pipeline.graph, tvm
        self.target = tvm.target_of(target)
        self.module = tvm.to_module(self._graph, self.target)
        self.input_names, self.output_names = list(pipeline.input_names), list(pipeline.output_names)
        self.verification: Verification | None = None
        self._executable = tvm.build(self.module, self.target)
        call = pipeline.call
        flat = [path[0] for path in call.paths if len(path) == 1] == list(call.arguments)
        self._dtypes = [x.dtype for x in call.tensors] if flat and call.positional == len(call.tensors) else None

    def save(self, f: files.Destination) -> None:
        """Write a shared library, weights included, that TVM's runtime loads by itself. This needs a C++ compiler."""
        with files.staged(f) as draft:
            self._backend.save(self._executable, self.module, draft)

    @functools.cached_property
    def _machine(self) -> Callable[[Tensors], Sequence[Any]]:
        if not self._backend.runs_here(self.target):
            raise ExportError(f"This CPU cannot run code for {self.target}. Save the library, and run it there.")
        return self._backend.machine_of(self._executable)

    def _run(self, inputs: Tensors) -> list[torch.Tensor]:
        dense = (as_real(x).cpu().contiguous() for x in inputs)
        results = self._machine([x.clone() if x.data_ptr() % _ALIGNMENT else x for x in dense])
        return list(map(torch.utils.dlpack.from_dlpack, results))

    def runner(self, graph: Graph | None = None) -> Runner:
        """For the verifier. Code for another CPU is stood in for by the same graph, compiled for this one."""
        if graph is None and self._backend.runs_here(self.target):
            return self._run
        return Compiled(self._pipeline, None, graph or self._graph)._run

    def __call__(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        # To take arguments apart can last longer than a small model runs. The compiled code checks the sizes too.
        if not kwargs and [isinstance(x, torch.Tensor) and x.dtype for x in args] == self._dtypes:
            with contextlib.suppress(Exception):  # The long way words the error.
                return self._run(args)
        return self._run(self._pipeline.tensors_of("The call", *trees.map_leaves(_as_tensor, (args, kwargs))))

    def __repr__(self) -> str:
        return f"<Compiled from {self.input_names} to {self.output_names} for {self.target}>"


def _as_tensor(_: trees.Path, leaf: Any) -> Any:
    is_array = isinstance(leaf, np.ndarray | np.generic) and not isinstance(leaf, float | str)
    return torch.from_numpy(np.require(leaf, requirements=["C", "W"])) if is_array else leaf


def to_tvm(
    model: Callable[..., Any] | ExportedProgram,
    args: Any = (),
    f: files.Destination = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    target: Any = None,
    verify: bool = True,
    verify_inputs: Sequence[Any] | None = None,
    weights: Source | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any] | None] | None = None,
) -> Compiled:
    """Compile a module or a function with Apache TVM, once for every size that it declares.

    Args:
        f: Where to write the shared library. With None, nothing is written.
        target: A TVM target for a CPU, such as `{"kind": "llvm", "mcpu": "haswell"}`. By default, this CPU.

    The other arguments are those of `export`.

    Raises:
        ExportError: With every blocker, its line and its remedy. An existing file stays as it was.
    """
    options = checked_options(locals())
    if importlib.util.find_spec("tvm") is None:
        raise ExportError("to_tvm needs Apache TVM. Install it with: pip install 'torchferry[tvm]'")
    from torchferry.targets.tvm import runs_here, target_of

    files.path_of(f)
    target = target_of(target)
    with captured(model, args, kwargs, weights, options) as pipeline:
        program, found = pipeline.deliver(
            lambda: contextlib.nullcontext(Compiled(pipeline, target)), verify=options.verify
        )
    if found and not runs_here(target):
        found.notes.append("This CPU cannot run the target's code, so the same graph was verified as compiled for it.")
    program.verification = found
    if f is not None:
        program.save(f)
    return program
