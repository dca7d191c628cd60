"""Run a block once for each side of the conditions that it meets, and join the results with If."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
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

_STAY_INSIDE = (*LEAVES, "If", "Loop", "Missing", "Foreign", "AsSize")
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
        self._joining = False  # True between runs of the block, when no condition can be taken.
        self._unknowns: set[frozenset[dims.Symbol]] = set()
        self._origins: dict[Path, Origin] = {}

    def fork(self, holds: Expr, asker: Site) -> None:
        """Go on with `holds` true, as it is for the example. The other side is run when the block ends."""
        if self._joining:
            self.plan.unexplorable.setdefault(asker, "it leaves Python state that cannot be joined")
            raise Retry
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
        self._joining = False
        try:
            self.block()
            settle_deferred(self.g)
            error = None
        except Exception as raised:
            self.plan.check_lost(raised, self.state.recorder.lost)
            error = raised
        self._joining = True
        while len(self.open) > floor:
            path, asker = self.open.pop()
            if error and not _is_deliberate(error):
                path.__exit__()
                continue
            taken = Side(path, self.state.take(), error)
            path.__exit__()
            if self.state.spoiled:  # The other side would not start where this one did.
                raise self.plan.decline(self.site, self.state.spoiled)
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
        if self.state.spoiled:
            raise self.plan.decline(self.site, self.state.spoiled)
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
            with side.path, self.state.applied(side.changes):
                readings.append([join.read(leaf, run) for leaf in leaves])
        first, second = ([value for values, _ in reading for value in values] for reading in readings)
        g.origin = self._origins[taken.path]
        outside = list(zip(_outside(g, first, taken.path), _outside(g, second, other.path), strict=True))
        # A statement that is run again should meet the same If, so that its conditions are the same too.
        keys = [(taken.path.holds, a, b) if a and b else None for a, b in outside]
        results = [a if a is b else g.choices.get(key) for (a, b), key in zip(outside, keys, strict=True)]
        if differing := [n for n, result in enumerate(results) if result is None]:
            chosen = _branch(g, taken.path, other.path, [(first[n], second[n]) for n in differing])
            for n, value in zip(differing, chosen, strict=True):
                results[n] = value
                if keys[n]:
                    g.learn(g.choices, keys[n], value)
        supply = iter(results)
        for leaf, (values, example) in zip(leaves, readings[0], strict=True):
            join.bind(leaf, [next(supply) for _ in values], example)  # type: ignore[misc]


def _branch(g: CaptureBuilder, taken: Path, other: Path, pairs: list[tuple[Value, Value]]) -> Iterator[Value]:
    sides = [
        (path.holds, Graph((), values, path.scope))
        for path, values in zip((taken, other), zip(*pairs, strict=True), strict=True)
    ]
    is_plain = isinstance(taken.holds, Expr) and taken.holds.atom  # Otherwise its opposite needs no Not.
    (holds, if_true), (_, if_false) = sides if is_plain else sides[::-1]
    for value, (a, b) in zip(g.branch(g.tensor(holds, DType.bool), if_true, if_false), pairs, strict=True):
        sizes = zip(value.shape, a.shape, b.shape, strict=True)
        yield g.shaped(value, [_common_size(g, *three, taken, other) for three in sizes])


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


def _outside(g: CaptureBuilder, values: list[Value], path: Path) -> list[Value | None]:
    """The same values, computed outside the branch where that can be. The builder shares equal nodes."""
    graph = Graph((), values, path.scope)
    copies: dict[Value | None, Value | None] = {value: value for value in (None, *graph.captured)}
    for node in graph.nodes:
        attrs = (x for attr in node.attrs.values() for x in (attr if isinstance(attr, tuple) else [attr]))
        if (
            node.op not in _STAY_INSIDE
            and all(x in copies for x in node.needs())
            and dims.symbols_of(*attrs) <= g.sources.keys()
        ):
            results = g.emit(node.op, *map(copies.get, node.inputs), **node.attrs, outputs=len(node.outputs))
            copies.update(zip(node.outputs, results, strict=True))
    return list(map(copies.get, values))


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or `assert` made it. An operator's error may come from a stand-in instead."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    frame = last.tb_frame
    return not sites.is_ours(frame) and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
