"""Graph rewriting: the engine, its rules, and the folding of weights."""

from torchferry.optimize import rules
from torchferry.optimize.engine import Rewriter
from torchferry.optimize.folding import folded_nodes
from torchferry.optimize.passes import optimize
from torchferry.optimize.patterns import LOWERING_RULES, RULES

__all__ = ["LOWERING_RULES", "RULES", "Rewriter", "folded_nodes", "optimize", "rules"]
