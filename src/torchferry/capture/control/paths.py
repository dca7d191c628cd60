"""One side of a condition, or one run of a loop's body: a subgraph in the making."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from torchferry.capture.conditions import CaptureBuilder, Example
from torchferry.graph import Dim, dims
from torchferry.graph.ir import Scope
from torchferry.graph.witnesses import witnesses

_WITNESSES_TRIED = 3


class Path:
    """While it is open, nodes go into its scope and `holds` is taken as true.

    With an `example` of its own it is speculative: the real example does not come this way, so
    sizes are a witness's, and the real tensors are only stand-ins of those sizes.
    """

    def __init__(self, g: CaptureBuilder, holds: Dim = 1, example: Example | None = None) -> None:
        self.g, self.holds, self.example = g, holds, example or g.example
        self.scope = Scope(g.scope.depth + 1)
        self.pinned: dict[dims.Symbol, Dim] = {}
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> Path:
        g, undo = self.g, self._exit
        undo.callback(g.leave, g.enter(self.scope))
        for owner, name in [
            (g, "example"),
            (g, "assumed"),
            *itertools.product(dims.symbols_of(self.holds), ("low", "high")),
        ]:
            undo.callback(setattr, owner, name, getattr(owner, name))
        dims.narrow(self.holds)
        self.pinned = {symbol: int(symbol.low) for symbol in dims.symbols_of(self.holds) if symbol.low == symbol.high}
        g.example, g.assumed = self.example, (*g.assumed, self.holds, dims.substitute(self.holds, {}))
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()


def paths_where(g: CaptureBuilder, holds: Dim) -> Iterator[Path]:
    """Ways to run code under a condition, to try until one runs."""
    if g.example_of(holds):
        yield Path(g, holds)
        return
    sizes = g.example.sizes

    def consistent(trial: dict[dims.Symbol, int]) -> bool:
        return all(dims.value_at(c, trial) == 1 or dims.value_at(c, sizes) != 1 for c in g.assumed)

    if isinstance(holds, dims.Expr):
        for trial in itertools.islice(witnesses(holds, sizes, consistent), _WITNESSES_TRIED):
            yield Path(g, holds, Example(trial, speculative=True, lowest=g.example.lowest))
    yield Path(g, holds, Example(dict(sizes), speculative=True, lowest=g.example.lowest))
    # Code that the example skips often handles a selection that is empty for the example.
    filled = {symbol: size if symbol.name or symbol.is_condition else size or 1 for symbol, size in sizes.items()}
    yield Path(g, holds, Example(filled, speculative=True, lowest=1))
