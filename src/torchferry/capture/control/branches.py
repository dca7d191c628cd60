"""Run a block once for each side of the conditions that it meets, and join the results with If."""

from __future__ import annotations

import dis
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchferry.capture import sites
from torchferry.capture.conditions import CaptureBuilder, is_input_size
from torchferry.capture.control.joining import Join, LastingChange, Leaf, Unjoinable
from torchferry.capture.control.paths import Path, paths_where
from torchferry.capture.control.plan import Plan, Retry, Site
from torchferry.capture.control.state import Changes, State
from torchferry.capture.deferred import settle_deferred
from torchferry.capture.numbers import Integer, Truth, size_of
from torchferry.errors import Origin
from torchferry.graph import Dim, DType, Graph, Value, dims
from torchferry.graph.builder import LEAVES
from torchferry.graph.dims import Expr
from torchferry.graph.polynomial import Call

_MOST_PATHS = 600
_MOST_TERMS = 4  # A chain of choices doubles a polynomial each time. Past this, an If gives a new symbol.
_MOST_UNKNOWNS = 10
_DEEPEST = 24  # Protobuf reads messages nested 100 deep, and each subgraph takes three levels.


class Side(NamedTuple):
    path: Path
    changes: Changes
    error: Exception | None


class Region:
    def __init__(self, plan: Plan, site: Site, state: State, block: Callable[[], Any]) -> None:
        self.plan, self.site, self.state, self.block = plan, site, state, block
        self.g: CaptureBuilder = state.recorder.g
        self.open: list[tuple[Path, Site]] = []
        self._runs = 0
        self._unknowns: set[frozenset[dims.Symbol]] = set()
        self._origins: dict[Path, Origin] = {}

    def fork(self, holds: Expr, asker: Site) -> None:
        """Go on with `holds` true, as it is for the example. The other side is run when the block ends."""
        self._runs += 1
        # A test that makes an If, a Loop or a random number has new symbols in each run, and would ask for ever.
        self._unknowns.update([frozenset(holds.symbols)] if not is_input_size(holds) else [])
        most = _MOST_UNKNOWNS if self.site in self.plan.hoisted else _MOST_UNKNOWNS // 3
        if self._runs > _MOST_PATHS or len(self._unknowns) > most or self.g.scope.depth >= _DEEPEST:
            if self.site in self.plan.hoisted:
                self.plan.unexplorable.setdefault(asker, "it has too many paths")
            self.plan.hoisted.add(self.site)
            raise Retry
        self.open.append((Path(self.g, holds).__enter__(), asker))
        self.g.probed[holds] = None
        self._origins[self.open[-1][0]] = self.g.here()

    def run(self) -> None:
        if error := self._explore():
            raise error

    def _explore(self) -> Exception | None:
        """Leave the state as all paths from here leave it together. Returns the error if each raises."""
        floor = len(self.open)
        try:
            return self._explore_from(floor)
        finally:  # A run that is abandoned must not leave the axes narrowed for the next.
            while len(self.open) > floor:
                self.open.pop()[0].__exit__()

    def _explore_from(self, floor: int) -> Exception | None:
        try:
            self.block()
            settle_deferred(self.g)
            error = None
        except Exception as raised:
            self.plan.check_lost(raised, self.state.recorder.lost)
            error = raised
        while len(self.open) > floor:
            path, asker = self.open.pop()
            if error and not _is_deliberate(error):
                path.__exit__()
                continue
            taken = Side(path, self.state.take(), error)
            path.__exit__()
            error = self._join(taken, self._other_side(1 - path.holds, asker), asker)
        return error

    def _other_side(self, holds: Dim, asker: Site) -> Side:
        for path in paths_where(self.g, holds):
            with path:
                error = self._explore()
                side = Side(path, self.state.take(), error)
            if error is None or _is_deliberate(error):
                return side
        self.plan.unexplorable.setdefault(asker, f"its other side raises {type(error).__name__}: {error}")
        raise Retry

    def _join(self, taken: Side, other: Side, asker: Site) -> Exception | None:
        if self.state.journal.reshaped:
            raise self.plan.decline(self.site, "it changes a tensor's shape in place")
        if taken.error or other.error:
            if any(map(sites.may_catch, sites.frames(self.g.top))):
                raise self.plan.decline(self.site, "it raises an error that is caught")
            survivor = other if taken.error else taken
            self.g.example.adopt(survivor.path.example)
            self.g.absorb(survivor.path.scope)
            self.g.require(survivor.path.holds)
            self.state.apply(survivor.changes)
            return survivor.error
        try:
            join = Join(self.state, [taken.changes, other.changes], self.site)
        except Unjoinable as why:
            if isinstance(why, LastingChange) and self.site.wide:
                self.plan.unexplorable.setdefault(asker, str(why))
            raise self.plan.decline(self.site, str(why)) from None
        self._choose(
            join, [leaf for leaf in join.leaves if not self._selected(leaf, taken.path, other.path)], taken, other
        )
        join.entangle()
        self.state.apply(join.changes())
        return None

    def _selected(self, leaf: Leaf, taken: Path, other: Path) -> bool:
        """Join two sizes in the algebra, with no If, where both can be computed on either side."""
        if leaf.kind not in (int, bool):
            return False
        given = [value() for value in leaf.of]
        sizes = [size_of(value) for value in given if isinstance(value, int) or hasattr(value, "node")]
        if any(self.g.visible(size) is None or _divides(size) for size in sizes):
            return False
        size = _chosen(sizes[0], sizes[-1], taken, other)
        if isinstance(size, Expr) and len(size.terms) > _MOST_TERMS:
            return False
        leaf.joined = (
            leaf.kind(size)
            if isinstance(size, int)
            else (Truth if leaf.kind is bool else Integer)(self.g, size).wrapped()
        )
        return True

    def _choose(self, join: Join, leaves: list[Leaf], taken: Side, other: Side) -> None:
        g, readings = self.g, []
        for run, side in enumerate([taken, other]):
            with side.path:
                self.state.apply(side.changes)
                readings.append([join.read(leaf, run) for leaf in leaves])
                self.state.take()
        first, second = ([value for values, _ in reading for value in values] for reading in readings)
        graphs = [Graph((), first, taken.path.scope), Graph((), second, other.path.scope)]
        g.origin = self._origins[taken.path]
        results = _shared_results(g, graphs)
        if differing := [n for n, result in enumerate(results) if result is None]:
            graphs = [
                Graph((), [values[n] for n in differing], side.path.scope)
                for values, side in ((first, taken), (second, other))
            ]
            holds = taken.path.holds
            assert isinstance(holds, Expr)
            chosen = (
                g.branch(g.tensor(holds, DType.bool), *graphs)
                if holds.atom
                else g.branch(g.tensor(1 - holds, DType.bool), *graphs[::-1])
            )
            for n, value in zip(differing, chosen, strict=True):
                sizes = zip(value.shape, first[n].shape, second[n].shape, strict=True)
                results[n] = g.shaped(value, [_common_size(g, *three, taken.path, other.path) for three in sizes])
        supply = iter(results)
        for leaf, (values, example) in zip(leaves, readings[0], strict=True):
            join.bind(leaf, [next(supply) for _ in values], example)  # type: ignore[misc]


def _chosen(a: Dim, b: Dim, taken: Path, other: Path) -> Dim:
    """Where one side fixes a size, the other side's formula may cover it too."""
    for special, general in ((taken, b), (other, a)):
        if dims.substitute(a - b, special.pinned) == 0:
            return general
    return dims.select(taken.holds, a, b)


def _common_size(g: CaptureBuilder, fresh: Dim, a: Dim, b: Dim, taken: Path, other: Path) -> Dim:
    """An If's result size in terms of outer sizes, so that conditions on it can still be proven."""
    if any(g.visible(size) is None or _divides(size) for size in (a, b)):
        return fresh
    size = _chosen(a, b, taken, other)
    return size if size in (a, b) else fresh


def _divides(size: Dim) -> bool:
    """Whether computing it could divide by zero."""
    calls = [atom for atom in size.atoms() if isinstance(atom, Call)] if isinstance(size, Expr) else []
    return any((c.function == "floordiv" and isinstance(c.args[1], Expr)) or any(map(_divides, c.args)) for c in calls)


def _shared_results(g: CaptureBuilder, graphs: Sequence[Graph]) -> list[Value | None]:
    """The outputs that both sides compute alike, computed outside. The builder shares equal nodes."""
    outputs = []
    for graph in graphs:
        copies: dict[Value | None, Value | None] = {value: value for value in (None, *graph.captured)}
        for node in graph.nodes:
            if node.op not in (*LEAVES, "If", "Loop", "Missing", "Foreign", "AsSize") and all(
                x in copies for x in node.needs()
            ):
                symbols = (
                    dims.symbols_of(*a) if isinstance(a, tuple) else dims.symbols_of(a) for a in node.attrs.values()
                )
                if all(found <= g.sources.keys() for found in symbols):
                    results = g.emit(node.op, *map(copies.get, node.inputs), **node.attrs, outputs=len(node.outputs))
                    copies.update(zip(node.outputs, results, strict=True))
        outputs.append([copies.get(value) for value in graph.outputs])
    return [a if a is b else None for a, b in zip(*outputs, strict=True)]


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or `assert` made it. An operator's error may come from a stand-in instead."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    frame = last.tb_frame
    return not sites.is_ours(frame) and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
