"""From a graph to a Relax module, and from that to machine code."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx
from tvm.target import codegen
from tvm.tirx import compilation_pipeline

from torchferry.errors import ExportError
from torchferry.graph import Graph
from torchferry.targets.tvm.emitter import Emitter
from torchferry.targets.tvm.kernel import Processor
from torchferry.targets.tvm.lowering import lower

# LLVM's features also hold hints for tuning, which any CPU can follow.
_INSTRUCTION_SETS = (
    *("avx", "sse", "ssse", "fma", "f16c", "bmi", "lzcnt", "movbe", "gfni", "xop", "tbm", "egpr"),
    *("sve", "sme", "fullfp16", "bf16", "dotprod", "v8", "v9"),
)


def target_of(given: Any = None) -> Any:
    """TVM's Target for anything that names one. By default, this CPU."""
    try:
        target = tvm.target.Target(given or {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())})
    except Exception as error:
        raise ExportError(f"TVM does not know target={given!r}: {error}") from None
    if target.kind.name != "llvm":
        raise ExportError(f"target={given!r} is not supported: the kernels are for CPUs. Pass an 'llvm' target.")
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
    return Emitter(_processor(target), folded).main(lowered)


def _few_passes() -> tuple[Any, Any, Any]:
    """Kernels are written in their final form. TVM's simplifier would take seconds, and assume that none meets NaN."""
    passes = [tirx.transform.MakePackedAPI()]
    finalize = compilation_pipeline.finalize_host_passes, compilation_pipeline.finalize_device_passes
    return tvm.ir.transform.Sequential(passes), *finalize


tirx.register_tir_pipeline("torchferry", _few_passes)


def build(module: Any, target: Any) -> Any:
    return tvm.compile(module, target, tir_pipeline="torchferry")
