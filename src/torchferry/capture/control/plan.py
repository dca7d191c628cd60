"""What earlier runs have shown must be converted, and what could not be."""

from __future__ import annotations

import ast
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchferry.capture import sites
from torchferry.capture.sites import Step
from torchferry.capture.syntax import Position, path_to, position_of, remembered

FUNCTIONS = (ast.FunctionDef, ast.Lambda)
# Of PyTorch's own code, only layers and functional forms are a model's logic.
_TORCH_LOGIC = tuple(os.path.join(sites.TORCH, *parts) for parts in (["nn", ""], ["functional.py"], ["ao", ""]))
_TORCH_DISPATCH = tuple(os.path.join(sites.TORCH, "nn", "modules", name) for name in ("module.py", "container.py"))
_MOST_WIDENINGS = 16
_MOST_CUTS = 4
SHORT_LOOP = 4  # Rounds.


class Site(NamedTuple):
    """A piece of source. As a region, `wide` adds the statements after it in its block."""

    file: str
    position: Position
    wide: bool = False
    is_loop: bool = False


class Definition(NamedTuple):
    """A function to rewrite."""

    node: Any
    owner: str  # The class whose name its private names are mangled with.
    step: Step  # Where it was seen running.


Choice = tuple[Definition, Site]


class Retry(BaseException):
    """Abandon this run of the model: the plan has changed."""


@dataclass
class Plan:
    functions: dict[Site, Definition] = field(default_factory=dict)
    regions: set[Site] = field(default_factory=set)  # To run once for each side of their conditions.
    hoisted: set[Site] = field(default_factory=set)  # Regions whose test must be evaluated only once.
    loops: set[Site] = field(default_factory=set)  # Loops of fixed length that can stop early.
    peeled: set[Site] = field(default_factory=set)  # Loops whose first round differs from the rest.
    declined: dict[Site, str] = field(default_factory=dict)  # Regions and loops that failed, and why.
    unexplorable: dict[Site, str] = field(default_factory=dict)  # Statements whose other side would not run.
    autograd: bool = False
    # A long loop is not run through for the example's true results, until something goes wrong after one.
    hasty: bool = True
    skipped_a_loop: bool = False
    _cut_short: int = 0

    _wider: dict[Site, Choice] = field(default_factory=dict)

    def progress(self) -> tuple[int, ...]:
        parts = (self.functions, self.regions, self.hoisted, self.loops, self.peeled, self.declined, self.unexplorable)
        return (*map(len, parts), self.autograd)

    def doubt_values(self) -> bool:
        """Take more care in the next run, if made-up values could be what went wrong."""
        if doubtful := self.hasty and self.skipped_a_loop:
            self.hasty = False
            self.unexplorable.clear()
        return doubtful

    def cut_short(self, stack: Sequence[Step]) -> None:
        """Give up a run that is about to unroll a long loop, whose function the next run will have rewritten."""
        path = next((path_to(frame.f_code, frame.f_lasti) for frame in stack if not sites.in_torch(frame)), [])
        is_length = isinstance(path[-1] if path else None, ast.For) or any(
            isinstance(node, ast.For) and node.iter is part for node, part in itertools.pairwise(path)
        )
        if is_length and self._cut_short < _MOST_CUTS:
            self._cut_short += 1
            raise Retry

    def rewrite(self, function: Definition) -> None:
        self.functions.setdefault(Site(function.step.f_code.co_filename, position_of(function.node)), function)

    def want(self, function: Definition, region: Site) -> None:
        self.rewrite(function)
        self.regions.add(region)

    def choices(self, stack: Sequence[Step]) -> list[Choice]:
        """The regions that could take a condition here, each to be tried when the one before it fails."""
        found = list({site: (function, site) for function, site in regions_around(stack)}.values())[:_MOST_WIDENINGS]
        self._wider |= {site: wider for (_, site), wider in itertools.pairwise(found)}
        return found

    def check_lost(self, error: Exception, lost: Mapping[str, tuple[Site, str]]) -> None:
        """Retry with a wider region if the error is a read of a variable that a region could not join."""
        name = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
        if name and name[1] in lost:
            raise self.decline(*lost[name[1]])

    def decline(self, site: Site, why: str) -> Retry:
        if site.is_loop and site not in self.peeled:
            self.peeled.add(site)
        else:
            self.declined.setdefault(site, why)
            if site in self._wider:
                self.want(*self._wider[site])
        return Retry()

    def disentangle(self, site: Site, why: str) -> None:
        """A loop of dynamic length has no other form. If nothing reads the tensor in doubt, it is right as it is."""
        if not site.is_loop or site in self.loops or site not in self.peeled:
            self.decline(site, why)

    def rewrite_innermost(self, stack: Sequence[Step]) -> bool:
        """Let `len`, `int`, `range` and their kin stay symbolic where a number was frozen. True if that is new."""
        count = len(self.functions)
        for frame in filter(is_logic, stack):
            if function := _definition_around(frame):
                self.rewrite(function)
            if not sites.in_torch(frame):
                break
        return len(self.functions) > count


def is_logic(frame: Step) -> bool:
    file = frame.f_code.co_filename
    return not sites.in_torch(frame) or (file.startswith(_TORCH_LOGIC) and not file.startswith(_TORCH_DISPATCH))


def _definition_around(frame: Step) -> Definition | None:
    found, owner = None, ""
    for node in path_to(frame.f_code, frame.f_lasti):
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        found = Definition(node, owner, frame) if isinstance(node, FUNCTIONS) else found
    return found


def regions_around(stack: Sequence[Step]) -> Iterator[Choice]:
    """(function, region) pairs that could be run twice for a condition, the smallest first."""
    for frame in filter(is_logic, stack):
        function, path = _definition_around(frame), path_to(frame.f_code, frame.f_lasti)
        if function is None:
            return  # Code without source could do anything with the answer.
        if is_generator(function.node):
            continue
        for parent, node in reversed(list(itertools.pairwise(path[path.index(function.node) :]))):
            site = Site(frame.f_code.co_filename, position_of(node))
            if isinstance(node, ast.stmt):
                if not isinstance(node, ast.While) and (isinstance(node, ast.Return) or not exits(node)):
                    yield function, site
                yield function, site._replace(wide=True)
            elif isinstance(node, ast.ListComp | ast.GeneratorExp):
                if node.generators[0].iter not in path and not binds_names(node):
                    yield function, site
            elif (
                is_choice(node)
                or isinstance(parent, ast.Lambda)
                or (isinstance(parent, ast.While) and node is parent.test)
            ):
                yield function, site


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """What lies under a node, apart from the insides of functions and classes defined there."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*FUNCTIONS, ast.AsyncFunctionDef, ast.ClassDef)):
            yield from own_nodes(child)


@remembered
def is_generator(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in own_nodes(function))


def binds_names(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))


def is_choice(node: ast.AST) -> bool:
    return isinstance(node, ast.IfExp) and not binds_names(node)


@remembered
def exits(node: ast.AST, kinds: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)) -> bool:
    """Whether running a statement can leave the block that it stands in, other than by an error."""
    if isinstance(node, (*FUNCTIONS, ast.AsyncFunctionDef, ast.ClassDef, ast.expr)):
        return False
    if isinstance(node, ast.For | ast.While):
        outward = tuple(kind for kind in kinds if kind is ast.Return)
        return any(exits(inner, outward) for inner in node.body) or any(exits(inner, kinds) for inner in node.orelse)
    return isinstance(node, kinds) or any(exits(child, kinds) for child in ast.iter_child_nodes(node))
