"""What rewritten code calls, and where a condition finds the region that will take both its sides."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import TYPE_CHECKING, Any

import torch

from torchferry.capture import sites
from torchferry.capture.control import functions
from torchferry.capture.control.branches import Region
from torchferry.capture.control.joining import Unjoinable
from torchferry.capture.control.lists import DynamicList, Rows, Sparse, Steps
from torchferry.capture.control.loops import Loop
from torchferry.capture.control.plan import SHORT_LOOP, Plan, Retry, Site
from torchferry.capture.control.state import State
from torchferry.capture.numbers import SYMBOLIC, is_symbolic, size_of
from torchferry.errors import Unsupported
from torchferry.graph.dims import Expr

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

Block = Callable[..., Any]
_DEEPEST_LOOP = 8  # Each level runs its body several times.
_INDEXED = (list, tuple, torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)


class Control:
    forever = Steps(None, lambda index: index)

    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self.plan, self.recorder, self.g = plan, recorder, recorder.g
        self._regions: list[Region | None] = []  # None marks a Loop's body, which no fork can cross.
        self._states: list[State] = []
        self._installed = set(plan.regions)
        self._thread: int | None = threading.get_ident()
        self._own: Region | None = None

    @property
    def _capturing(self) -> bool:
        """Other threads run the rewritten code too, and it may outlive the run."""
        return threading.get_ident() == self._thread and bool(self.g.top)

    @property
    def _converting(self) -> bool:
        return self._capturing and not self.g.rehearsing

    def close(self) -> None:
        """Let go of the model. The garbage collector cannot see through the code that holds this object."""
        self._thread = None
        del self.plan, self.recorder, self.g

    def fork(self, holds: Expr) -> str | None:
        """Hand a condition to a running region. Otherwise plan one for the next run, and say why not now."""
        if threading.get_ident() != self._thread:
            return "it is asked in another thread"
        if region := self._own:
            self._own = None
            region.fork(holds, region.site)
            return None
        choices = self.plan.choices(sites.stack(self.g.top))
        if not choices:
            return "its source code is not available"
        asker = choices[0][1]
        if asker in self.plan.unexplorable:
            return self.plan.unexplorable[asker]
        reachable = list(itertools.takewhile(bool, reversed(self._regions)))
        for function, site in choices:
            if site in self.plan.declined:
                continue
            for region in reachable:
                # A region inside the chosen one that has forked must end first, so it takes this too.
                if region and (region.site == site or (region.open and any(x and x.site == site for x in reachable))):
                    region.fork(holds, asker)
                    return None
            if site not in self._installed:
                self.plan.want(function, site)
                break
        return self.plan.declined.get(asker, "its function cannot be rewritten")

    def frozen(self, stack: Sequence[sites.Step], value: int = 0) -> None:
        if self._capturing and self.plan.rewrite_innermost(stack) and value > SHORT_LOOP:
            self.plan.cut_short(stack)

    def watcher(self, kind: Any) -> Callable[[Any, str], Any]:
        """A `__getattribute__` that shows the running blocks each module that they touch."""

        def look_up(module: Any, name: str) -> Any:
            if self._states and name != "__class__" and threading.get_ident() == self._thread:
                self._touch(module)
            return super(kind, module).__getattribute__(name)

        return look_up

    def _touch(self, module: Any) -> None:
        states, self._states = self._states, []
        try:
            if (
                isinstance(module, torch.nn.Module)
                and not any(state.has_touched(module) for state in states)
                and vars(module)
            ):
                self.recorder.model.meet(module)
            for state in states:
                state.touch(module)
        finally:
            self._states = states

    @contextlib.contextmanager
    def _inside(self, state: State, region: Region | None) -> Iterator[None]:
        stacks: list[Any] = [self._states, self._regions, self.recorder.writes.journals]
        for stack, entry in zip(stacks, (state, region, state.journal), strict=True):
            stack.append(entry)
        try:
            yield
        finally:
            for stack in stacks:
                stack.pop()

    def region(self, site: Any, block: Block, *, state_of: Block | None = None) -> None:
        if not self._converting or Site(*site) in self.plan.declined:
            block()
            return
        region = Region(self.plan, Site(*site), State(self.recorder, state_of or block), block)
        with self._inside(region.state, region):
            region.run()

    def value(self, site: Any, expression: Block) -> Any:
        _ferry_result = None  # Under this name, failing to join it fails the region.

        def block() -> None:
            nonlocal _ferry_result
            _ferry_result = expression()

        self.region(site, block)
        return _ferry_result

    def chain(self, site: Any, first: Any, goes_on: bool, last: Block) -> Any:
        """The truth of `first and last()`, or with `goes_on` false, of `first or last()`."""
        _ferry_result = not goes_on

        def block() -> None:
            nonlocal _ferry_result
            _ferry_result = last()

        self.when(site, first if goes_on else self.untrue(first), block)
        return _ferry_result

    def when(self, site: Any, flag: Any, block: Block, *args: Any) -> None:
        """Run a block unless an earlier `return`, `break` or `continue` skips it."""
        if not isinstance(flag, SYMBOLIC) or not self._converting:
            if flag:
                block(*args)
            return
        site = Site(f"{site[0]}:when", site[1], wide=True)
        if why := self.plan.declined.get(site) or self.plan.unexplorable.get(site):
            raise Unsupported(
                f"What follows a dynamic return, break or continue cannot be converted: {why}.",
                "Give both ways the same kinds of value.",
            )

        def guarded() -> None:
            self._own = self._regions[-1]
            try:
                going = self.g.decide(size_of(flag))
            finally:
                self._own = None
            if going:
                block(*args)

        self.region(site, guarded, state_of=block)

    def loop(self, where: Any, items: Any, body: Block, flag: str) -> None:
        site, steps = Site(where[0], where[1], is_loop=True), functions.steps_of(items)
        cell, endless = _cell(body, flag), items is self.forever
        rollable = steps is not None and self._converting and site not in self.plan.declined
        if rollable and steps is not None and (is_symbolic(steps.count) or site in self.plan.loops):
            return self._roll(site, steps, body, flag)
        if self._converting and (why := self.plan.declined.get(site)):
            if endless:
                raise Unsupported(
                    f"This loop cannot become a Loop: {why}.",
                    "Carry only tensors and numbers of one kind between rounds.",
                )
            if steps is not None:
                self.g.freeze(
                    size_of(steps.count), f"is the length of a loop that cannot become a Loop: {why.rstrip('.')}"
                )
                items = map(steps.item, range(self.g.example_of(size_of(steps.count)) or 0))
        for item in itertools.count() if endless else items:
            if isinstance(cell.cell_contents, SYMBOLIC) and rollable:
                if endless and item == 0:
                    return self._roll(site, self.forever, body, flag)
                self.plan.loops.add(site)
                raise Retry
            self.when(where, cell.cell_contents, body, item)
            if cell.cell_contents is False or (not self._converting and not cell.cell_contents):
                break
        return None

    def _roll(self, site: Site, steps: Steps, body: Block, flag: str) -> None:
        if site in self.plan.peeled:
            whole = steps
            if not (_cell(body, flag).cell_contents and (whole.count is None or whole.count > 0)):
                return
            body(whole.item(0))
            steps = Steps(None if whole.count is None else whole.count - 1, lambda n: whole.item(n + 1))
        if self._regions.count(None) == _DEEPEST_LOOP:
            raise Unsupported(
                f"Loops of dynamic length nest more than {_DEEPEST_LOOP} deep here.", "Make an axis static."
            )
        state = State(self.recorder, body)
        if state.get(flag) is False or (isinstance(steps.count, int) and not steps.count):
            return
        try:
            with self._inside(state, None):
                Loop(self.plan, site, state, steps, body, flag).run()
        except Unjoinable as why:
            raise self.plan.decline(site, str(why)) from None

    def collect(self, site: Any, items: Any, one: Block, lazy: bool) -> Any:
        """A comprehension. `one` gives the list that one item adds."""
        if not functions.is_dynamic(items) and Site(*site) not in self._installed:
            made = itertools.chain.from_iterable(map(one, items))
            return made if lazy else list(made)
        collected: list[Any] = []
        going = True

        def body(item: Any) -> None:
            def block() -> None:
                nonlocal collected, going
                collected += one(item)

            self.region(site, block)

        self.loop(site, items, body, "going")
        return iter(collected) if lazy and not isinstance(collected, DynamicList) else collected

    truth = staticmethod(functions.truth)

    def untrue(self, flag: Any) -> Any:
        return flag.node.sym_not().wrapped() if isinstance(flag, SYMBOLIC) else not flag

    def callee(self, function: Any) -> Any:
        if not self._capturing:
            return function
        return self._map if function is map else functions.symbolic_form(function)

    def _map(self, function: Block, *columns: Any) -> Any:
        if len(columns) > 1 or not functions.is_dynamic(columns[0]):
            return map(function, *columns)
        step = sites.stack(self.g.top)[0]
        return self.collect(
            (step.f_code.co_filename, (step.f_code.co_firstlineno, step.f_lasti)),
            columns[0],
            lambda x: [function(x)],
            True,
        )

    def repeated(self, items: list[Any], count: Any) -> Any:
        """`[item] * count`."""
        if isinstance(count, torch.SymInt) and items[0] is None:
            return Sparse.blank(torch.sym_max(count, 0))
        if isinstance(count, torch.SymInt) and isinstance(items[0], (torch.Tensor, int, float, *SYMBOLIC)):
            one = DynamicList.of(items)
            return DynamicList(one.data.expand(torch.sym_max(count, 0), *one.item_shape()), numbers=one.numbers)
        return items * count

    def transposed(self, function: Any, rows: Any, **options: Any) -> Any:
        """`zip(*rows)`."""
        is_table = function is zip and isinstance(rows, Rows)
        return (column.copy() for column in rows.columns) if is_table else self.callee(function)(*rows, **options)

    def item(self, container: Any, key: Any) -> Any:
        if (
            self._capturing
            and isinstance(container, dict)
            and (found := functions.stored_key(container, key)) is not key
        ):
            return container[found if found in container else key]
        listed = isinstance(container, _INDEXED) and not isinstance(container, DynamicList)
        if listed and self._converting and isinstance(index := functions.number(key), torch.SymInt):
            return container[self.g.pick(size_of(index), -len(container), len(container) - 1)]
        return container[key]

    def members(self, container: Any) -> Any:
        return _Members(container) if self._capturing and isinstance(container, dict | set | frozenset) else container


def _cell(block: Any, name: str) -> CellType:
    return block.__closure__[block.__code__.co_freevars.index(name)]


class _Members:
    def __init__(self, table: Any) -> None:
        self.table = table

    def __contains__(self, key: Any) -> bool:
        return functions.stored_key(self.table, key) in self.table
