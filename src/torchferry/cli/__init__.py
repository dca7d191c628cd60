"""The `torchferry` command. Nothing here imports torch until a subcommand needs a model."""

from torchferry.cli.app import main

__all__ = ["main"]
