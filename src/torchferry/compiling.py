"""`to_tvm`: the same capture, optimiser and verifier as `export`, with Apache TVM as the target."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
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
from torchferry.verify.runtime import as_real

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from torchferry.verify.runtime import Runner

_ALIGNMENT = 64  # Bytes. TVM's kernels count on it.
_SHAPES_KEPT = 16  # TVM keeps freed memory for tensors of the same size. After this many shapes, it is given back.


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
        self._turn = threading.Lock()  # A virtual machine runs one call at a time.
        self._shapes: set[tuple[torch.Size, ...]] = set()

    def save(self, f: files.Destination) -> None:
        """Write a shared library, weights included, that TVM's runtime loads by itself. This needs a C++ compiler."""
        with files.staged(f) as draft:
            self._write(draft)

    def _write(self, path: Path) -> None:
        library = path.with_name("library.tar" if path.suffix == ".tar" else "library.so")
        try:
            self._executable.export_library(str(library))
        except (RuntimeError, ValueError) as error:
            remedy = "Install a C++ compiler, or save to a .tar file of objects and link those for the target."
            raise ExportError(f"The library cannot be linked. {remedy}\n{error}") from error
        library.replace(path)

    @functools.cached_property
    def _main(self) -> Callable[..., Any]:
        import tvm

        if not self._backend.runs_here(self.target):
            raise ExportError(f"This CPU cannot run code for {self.target}. Save the library, and run it there.")
        return tvm.relax.VirtualMachine(self._executable, tvm.cpu())["main"]

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        import tvm

        self._shapes.add(tuple(x.shape for x in inputs))
        if len(self._shapes) > _SHAPES_KEPT:
            self._shapes.clear()
            tvm.get_global_func("vm.builtin.memory_manager.clear")()
        dense = (as_real(x).cpu().contiguous() for x in inputs)
        tensors = [tvm.runtime.from_dlpack(x.clone() if x.data_ptr() % _ALIGNMENT else x) for x in dense]
        with self._turn:
            results = self._main(*tensors)
        return [torch.utils.dlpack.from_dlpack(result) for result in results]

    def runner(self, graph: Graph | None = None) -> Runner:
        """For the verifier. Code for another CPU is stood in for by the same graph, compiled for this one."""
        if graph is None and self._backend.runs_here(self.target):
            return self._run
        return Compiled(self._pipeline, None, graph or self._graph)._run

    def __call__(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        def as_tensor(_: Any, leaf: Any) -> Any:
            return torch.from_numpy(np.require(leaf, requirements=["C", "W"])) if isinstance(leaf, np.ndarray) else leaf

        return self._run(self._pipeline.tensors_of("The call", *trees.map_leaves(as_tensor, (args, kwargs))))

    def __repr__(self) -> str:
        return f"<Compiled from {self.input_names} to {self.output_names} for {self.target}>"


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
