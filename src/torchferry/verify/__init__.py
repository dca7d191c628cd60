"""Compare an exported file with the eager model, and find where they part."""

from torchferry.verify.verifier import Verification, Verifier

__all__ = ["Verification", "Verifier"]
