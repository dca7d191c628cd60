"""From a graph to a Relax module, and from that to machine code that is run or saved."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.support import cc
from tvm.target import codegen
from tvm.tirx import compilation_pipeline

from torchferry.errors import ExportError
from torchferry.graph import Graph
from torchferry.targets.tvm.emitter import Emitter
from torchferry.targets.tvm.kernel import Processor
from torchferry.targets.tvm.lowering import lower

_LONGEST_TARGET = 2000  # Characters.
_ROOM = bytes(2**16)  # More than the code of a kernel takes.
_SHAPES_KEPT = 16  # TVM keeps freed memory for tensors of the same size. After this many shapes, it is given back.
# LLVM's features also hold hints for tuning, which any CPU can follow.
_INSTRUCTION_SETS = (
    *("avx", "sse", "ssse", "fma", "f16c", "bmi", "lzcnt", "movbe", "gfni", "xop", "tbm", "egpr"),
    *("sve", "sme", "fullfp16", "bf16", "dotprod", "v8", "v9"),
)


def target_of(given: Any = None) -> Any:
    """TVM's Target for anything that names one. By default, this CPU."""
    if isinstance(given, str) and len(given) > _LONGEST_TARGET:  # TVM's parser crashes on deep nesting.
        raise ExportError(f"target has {len(given)} characters, and may have {_LONGEST_TARGET}.")
    try:
        target = tvm.target.Target(given or {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())})
    except Exception as error:
        raise ExportError(f"TVM does not know target={given!r}: {error}") from None
    if target.kind.name != "llvm":
        raise ExportError(f"target={given!r} is not supported: the kernels are for CPUs. Pass an 'llvm' target.")
    # LLVM would crash on an unknown architecture, and take an unknown CPU for the oldest.
    cpu, triple = target.attrs.get("mcpu", "generic"), target.attrs.get("mtriple", codegen.llvm_get_system_triple())
    if not codegen.llvm_is_valid_cpu(cpu, triple):
        raise ExportError(f"LLVM has no CPU {str(cpu)!r} for {str(triple)!r}. Check the target's mcpu and mtriple.")
    return target


def runs_here(target: Any) -> bool:
    """Whether this CPU has every instruction that code for the target may use."""
    system = codegen.llvm_get_system_triple()
    if str(target.attrs.get("mtriple", system)).split("-")[0] != system.split("-")[0]:
        return False
    lacking = set(codegen.llvm_get_cpu_features(target)) - set(codegen.llvm_get_cpu_features(target_of()))
    return not any(feature.startswith(_INSTRUCTION_SETS) for feature in lacking)


def _processor(target: Any) -> Processor:
    features = set(codegen.llvm_get_cpu_features(target))
    if "avx512f" in features:
        return Processor(vector_bytes=64, registers=32)
    if "avx" in features:
        return Processor(vector_bytes=32, registers=16)
    return Processor(vector_bytes=16, registers=32 if "fp-armv8" in features else 16)


def to_module(graph: Graph, target: Any) -> Any:
    lowered, folded = lower(graph)
    emitter = Emitter(_processor(target), folded)
    return emitter.main(lowered).with_attr("weight_bytes", emitter.weight_bytes)


def _few_passes() -> tuple[Any, Any, Any]:
    """Kernels are written in their final form. TVM's simplifier would take seconds, and assume that none meets NaN."""
    passes = [tirx.transform.MakePackedAPI()]
    finalize = compilation_pipeline.finalize_host_passes, compilation_pipeline.finalize_device_passes
    return tvm.ir.transform.Sequential(passes), *finalize


tirx.register_tir_pipeline("torchferry", _few_passes)


def build(module: Any, target: Any) -> Any:
    return tvm.compile(module, target, tir_pipeline="torchferry")


def save(executable: Any, module: Any, path: Path) -> None:
    """Write a shared library, or object files if the name ends in .tar."""
    if path.suffix != ".tar" and not shutil.which(cc.get_cc() or "clang"):
        raise ExportError("No C++ compiler was found to link the library. Install one, or save to a .tar of objects.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # LLVM ends the process if one of its writes fails, so first see that there is room.
        with tempfile.TemporaryFile(dir=folder) as trial:
            for _ in range(int(module.attrs["weight_bytes"]) // len(_ROOM) + 1 + len(module.functions)):
                trial.write(_ROOM)
        library = Path(folder, "library.tar" if path.suffix == ".tar" else "library.so")
        try:
            executable.export_library(str(library), workspace_dir=folder)
        except (RuntimeError, ValueError) as error:
            remedy = "For another architecture, save to a .tar of objects and link those with its toolchain."
            raise ExportError(f"The library cannot be linked. {remedy}\n{error}") from error
        library.replace(path)


def machine_of(executable: Any) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function from aligned, dense tensors to tensors, all with the DLPack protocol. Threads take turns in it."""
    main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
    turn, shapes = threading.Lock(), set[tuple[Any, ...]]()

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        with turn:
            shapes.add(tuple(x.shape for x in inputs))
            if len(shapes) > _SHAPES_KEPT:
                shapes.clear()
                tvm.get_global_func("vm.builtin.memory_manager.clear")()
            return main(*map(tvm.runtime.from_dlpack, inputs))

    return run
