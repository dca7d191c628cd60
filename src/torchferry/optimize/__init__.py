"""Graph rewriting: the engine, its rules, and the folding of weights."""

from torchferry.optimize import rules
from torchferry.optimize.engine import Rewriter, optimize
from torchferry.optimize.folding import folded_nodes
from torchferry.optimize.patterns import RULES

__all__ = ["RULES", "Rewriter", "folded_nodes", "optimize", "rules"]
