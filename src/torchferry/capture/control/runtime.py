"""What rewritten code calls, and where a condition finds the region that will take both its sides."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchferry.capture import sites
from torchferry.capture.control import functions
from torchferry.capture.control.branches import Region
from torchferry.capture.control.joining import Unjoinable
from torchferry.capture.control.lists import DynamicList, Steps
from torchferry.capture.control.loops import Loop
from torchferry.capture.control.plan import Plan, Retry, Site
from torchferry.capture.control.rewriting import BLOCK
from torchferry.capture.control.state import State
from torchferry.capture.numbers import SYMBOLIC, is_symbolic, size_of
from torchferry.errors import Unsupported
from torchferry.graph.dims import Expr

if TYPE_CHECKING:
    from torchferry.capture.recorder import Recorder

Block = Callable[..., Any]
_INDEXED = (list, tuple, torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)


class Control:
    forever = Steps(None, lambda index: index)

    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self.plan, self.recorder, self.g = plan, recorder, recorder.g
        self._regions: list[Region | None] = []  # None marks a Loop's body, which no fork can cross.
        self._installed = set(plan.regions)
        self._thread = threading.get_ident()
        self._own: Region | None = None

    @property
    def _converting(self) -> bool:
        return bool(self.g.top) and not self.g.rehearsing and threading.get_ident() == self._thread

    def fork(self, holds: Expr) -> str | None:
        """Hand a condition to a running region. Otherwise plan one for the next run, and say why not now."""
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

    def frozen(self, stack: Sequence[sites.Step]) -> None:
        self.plan.rewrite_innermost(stack)

    def _state(self, block: Block) -> State:
        frame = next(f for f in sites.frames(self.g.top) if f.f_code.co_name != BLOCK)
        code = frame.f_code
        return State(
            self.recorder, block, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
        )

    @contextlib.contextmanager
    def _inside(self, region: Region | None) -> Iterator[None]:
        self._regions.append(region)
        try:
            yield
        finally:
            self._regions.pop()

    def region(self, site: Any, block: Block, *, state_of: Block | None = None) -> None:
        if not self._converting or Site(*site) in self.plan.declined:
            block()
            return
        region = Region(self.plan, Site(*site), self._state(state_of or block), block)
        with self._inside(region):
            region.run()

    def value(self, site: Any, expression: Block) -> Any:
        _ferry_result = None  # Under this name, failing to join it fails the region.

        def block() -> None:
            nonlocal _ferry_result
            _ferry_result = expression()

        self.region(site, block)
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
        cell = body.__closure__[body.__code__.co_freevars.index(flag)]  # type: ignore[index]
        endless = items is self.forever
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
                self.g.freeze(size_of(steps.count), f"is the length of a loop that cannot become a Loop: {why}")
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
        state = self._state(body)
        if site in self.plan.peeled:
            whole, first = steps, state.get(flag)
            some = True if whole.count is None else functions.truth(whole.count > 0)
            if not (first and some):
                return
            body(whole.item(0))
            steps = Steps(None if whole.count is None else whole.count - 1, lambda n: whole.item(n + 1))
            state = self._state(body)
        if state.get(flag) is False or (isinstance(steps.count, int) and not steps.count):
            return
        try:
            with self._inside(None):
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
        if function is map:
            return self._map
        return functions.symbolic_form(function) if self.g.top else function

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
        if isinstance(count, torch.SymInt) and isinstance(items[0], (torch.Tensor, int, float, *SYMBOLIC)):
            one = DynamicList.of(items)
            return DynamicList(one.data.expand(torch.sym_max(count, 0), *one.item_shape()), numbers=one.numbers)
        return items * count

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(container, dict) and (found := functions.stored_key(container, key)) is not key:
            return container[found if found in container else key]
        listed = isinstance(container, _INDEXED) and not isinstance(container, DynamicList)
        if listed and self._converting and isinstance(index := functions.number(key), torch.SymInt):
            return container[self.g.pick(size_of(index), -len(container), len(container) - 1)]
        return container[key]

    def members(self, container: Any) -> Any:
        return _Members(container) if isinstance(container, dict | set | frozenset) else container


class _Members:
    def __init__(self, table: Any) -> None:
        self.table = table

    def __contains__(self, key: Any) -> bool:
        return functions.stored_key(self.table, key) in self.table
