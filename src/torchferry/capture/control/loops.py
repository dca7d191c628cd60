"""Turn the rest of a Python loop into a Loop node."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torchferry.capture.conditions import CaptureBuilder
from torchferry.capture.control.joining import Join, Unjoinable
from torchferry.capture.control.lists import Steps
from torchferry.capture.control.paths import Path, paths_where
from torchferry.capture.control.plan import SHORT_LOOP, Plan, Site
from torchferry.capture.control.state import Changes, State
from torchferry.capture.deferred import settle_deferred
from torchferry.capture.numbers import Integer, size_of
from torchferry.graph import Dim, DType, Graph, Value, dims
from torchferry.graph.ir import Type
from torchferry.graph.polynomial import Call

_MOST_TRIALS = 8
_LONGEST_SPECULATION = 64  # Rounds. On stand-in tensors a `while` may never end.


def _without_floor(count: Dim | None) -> Dim | None:
    """An index that is under max(n, 0) is under n."""
    atom = count.atom if isinstance(count, dims.Expr) else None
    return atom.args[1] if isinstance(atom, Call) and atom.function == "max" and atom.args[0] == 0 else count


class Loop:
    """The body runs on symbolic state until the form of that state stops changing.

    `flag` names the variable that says whether to go on. `steps.count` is None for a `while`.
    """

    def __init__(
        self, plan: Plan, site: Site, state: State, steps: Steps, body: Callable[[Any], None], flag: str
    ) -> None:
        self.plan, self.site, self.state, self.steps, self.body, self.flag = plan, site, state, steps, body, flag
        self.g: CaptureBuilder = state.recorder.g
        self._changes: Changes = {}
        self.count = None if steps.count is None else size_of(steps.count)

    def run(self) -> None:
        """Raises Unjoinable, with the state as it was, if the rounds have no one form."""
        self.g.probed.update(dict.fromkeys([dims.ge(self.count, 2)] if self.count is not None else []))
        error: Exception | None = None
        first_round = size_of(self.state.get(self.flag)) * (1 if self.count is None else dims.gt(self.count, 0))
        for way in paths_where(self.g, first_round):
            try:
                self._convert(way)
                return
            except Unjoinable:
                raise
            except Exception as raised:
                error = error or raised  # Later ways are further from what the body can take.
        for name, (site, why) in self.state.recorder.lost.items():
            if site == self.site and isinstance(error, NameError) and repr(name) in str(error):
                raise Unjoinable(why)
        assert error is not None
        raise error

    def _convert(self, way: Path) -> None:
        g, state = self.g, self.state
        runs: list[Changes] = [{}]
        join = Join(state, runs, self.site)
        starts: list[tuple[list[Value], Any]] = []
        for _ in range(_MOST_TRIALS):
            before = join
            with Path(g, 1, way.example) as path:
                inputs = self._round(before, starts)
                runs.append(self._changes)
            if state.spoiled:
                raise Unjoinable(state.spoiled)
            join = Join(state, runs, self.site)
            starts = [join.read(leaf, 0) for leaf in join.leaves]
            with path, state.applied(runs[-1]):  # Reading also shows which tensors the next round may get.
                flag = size_of(state.get(self.flag))
                going, readings = g.tensor(flag, DType.bool), [join.read(leaf, len(runs) - 1) for leaf in join.leaves]
            if join.outline() == before.outline():
                break
        else:
            raise Unjoinable("its state changes form in every round")
        g.probed.update(dict.fromkeys([flag] if isinstance(flag, dims.Expr) else []))
        ends, examples = [value for values, _ in readings for value in values], [example for _, example in readings]
        results = iter(self._node(path, inputs, [value for values, _ in starts for value in values], going, ends))
        examples = self._true_results(join, runs) or examples
        for leaf, example in zip(join.leaves, examples, strict=True):
            join.bind(leaf, [next(results) for _ in leaf.types], example)
        join.entangle()
        state.apply(join.changes())

    def _round(self, join: Join, starts: list[tuple[list[Value], Any]]) -> list[Value]:
        """Run the body once, on inputs of the form found so far."""
        g = self.g
        inputs = [g.input(DType.int64, ()), g.input(DType.bool, ())]
        index = g.as_size(inputs[0], 0)
        symbol = next(iter(dims.symbols_of(index)))
        symbol.below, g.example.sizes[symbol] = _without_floor(self.count), 0
        for leaf, (_, example) in zip(join.leaves, starts, strict=True):
            first = g.input(*leaf.types[0])
            inputs += (values := [first, *(g.input(first.dtype, first.shape) for _ in leaf.types[1:])])
            join.bind(leaf, values, example)
        try:
            join.entangle()
            self.state.apply(join.changes() | {self.flag: True})
            self.body(self.steps.item(Integer(g, index).wrapped()))
            settle_deferred(self.g)
        finally:
            self._changes = self.state.take()
        return inputs

    def _true_results(self, join: Join, runs: list[Changes]) -> list[Any] | None:
        """Run the loop as Python would, for what the example gives each leaf. Its nodes are thrown away."""
        g, state = self.g, self.state
        count = None if self.count is None else g.example_of(self.count)
        if self.plan.hasty and isinstance(self.count, dims.Expr) and (count or 0) > SHORT_LOOP:
            self.plan.skipped_a_loop = True
            return None
        g.rehearsing = True
        try:
            with Path(g) as rehearsal:
                for index in itertools.count() if count is None else range(count):
                    if not state.get(self.flag) or (g.example.speculative and index >= _LONGEST_SPECULATION):
                        break
                    self.body(self.steps.item(index))
                changes = state.take()
            final = Join(state, [*runs, changes], self.site)
            if final.outline() != join.outline():
                return None
            with rehearsal, state.applied(changes):
                return [final.read(leaf, len(runs))[1] for leaf in final.leaves]
        finally:
            g.rehearsing = False
            state.take()

    def _node(
        self, path: Path, inputs: list[Value], starts: list[Value], going: Value, ends: list[Value]
    ) -> list[Value]:
        """State that only gains a row in each round becomes a scan output, which is not copied each time."""
        g, (index, went, *carried) = self.g, inputs
        uses = [x for node in Graph(inputs, [going, *ends], path.scope).nodes for x in node.needs()] + ends
        rows = {}
        for n, (old, new) in enumerate(zip(carried, ends, strict=True)):
            pieces = new.node.inputs if new.node.op == "Concat" and new.node.attrs["axis"] == 0 else ()
            if (
                len(pieces) == 2
                and pieces[0] is old
                and pieces[1]
                and pieces[1].shape[0] == 1
                and uses.count(old) == uses.count(new) == 1
            ):
                with path:
                    rows[n] = pieces[1].squeeze(0)
        rows = {n: row for n, row in rows.items() if all(g.visible(size) is not None for size in row.shape)}
        kept = [n for n in range(len(carried)) if n not in rows]
        endless = going.scalar is True
        body = Graph(
            [index, went, *(carried[n] for n in kept)],
            [went if endless else going, *(ends[n] for n in kept), *rows.values()],
            path.scope,
        )
        first = g.tensor(size_of(self.state.get(self.flag)), DType.bool)
        rounds: Dim | None = (
            dims.maximum(self.count, 0) if endless and first.scalar and self.count is not None else None
        )
        types = [Type(carried[n].dtype, list(map(g.visible, carried[n].shape))) for n in kept]
        # After no round at all, a runtime cannot know a row's dynamic sizes, so they are restated below.
        types += [Type(r.dtype, [rounds, *(s if isinstance(s, int) else None for s in r.shape)]) for r in rows.values()]
        limit = None if self.count is None else g.tensor(self.count, DType.int64)
        outputs = g.add("Loop", (limit, first, *(starts[n] for n in kept)), {"body": body}, types) if types else ()
        results = dict(zip([*kept, *rows], outputs, strict=True))
        for n, row in rows.items():
            stack = results[n].reshape(results[n].shape[0], *row.shape)
            results[n] = stack if starts[n].shape[0] == 0 else g.Concat(starts[n], stack, axis=0)
        return [results[n] for n in range(len(carried))]
