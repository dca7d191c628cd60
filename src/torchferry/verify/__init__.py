"""Compare an exported file with the eager model, and find where they part."""

from torchferry.verify.checker import Checker, Mismatch, Verification
from torchferry.verify.verifier import Verifier

__all__ = ["Checker", "Mismatch", "Verification", "Verifier"]
