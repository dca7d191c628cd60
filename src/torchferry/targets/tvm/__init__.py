"""Compile a graph with Apache TVM: a Relax function that calls loop nests written for the CPU."""

from torchferry.targets.tvm import operators  # noqa: F401  (fills the table)
from torchferry.targets.tvm.building import build, machine_of, runs_here, save, target_of, to_module

__all__ = ["build", "machine_of", "runs_here", "save", "target_of", "to_module"]
