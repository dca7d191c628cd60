"""Patterns, and the table of rules indexed by root operator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torchferry.graph import Node, Value

if TYPE_CHECKING:
    from torchferry.optimize.engine import Rewriter

F = TypeVar("F", bound=Callable[..., Any])
Bindings = dict[str, Any]
_COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Max", "Min", "Equal"])


class Pattern:
    """`op.Add("x", op.Neg("y"))`. A string binds an input or an attribute to that name.

    A name used twice must bind the same thing. Any other attribute value must be equal. Inputs
    past those listed are not looked at. `node=` binds the node itself, and `sole=True` matches
    only a value that has no other user.
    """

    def __init__(self, op: str, *inputs: Pattern | str, node: str = "", sole: bool = False, **attrs: Any) -> None:
        self.op, self.inputs, self.name, self.sole, self.attrs = op, inputs, node, sole, attrs

    def match(self, g: Rewriter, node: Node, bound: Bindings) -> Iterator[Bindings]:
        bound = bound | {self.name: node} if self.name else dict(bound)
        for attribute, wanted in self.attrs.items():
            found = node.attrs.get(attribute)
            if (bound.setdefault(wanted, found) if isinstance(wanted, str) else wanted) != found:
                return
        yield from self._match_inputs(g, node.inputs, 0, bound)
        if self.op in _COMMUTATIVE:
            yield from self._match_inputs(g, node.inputs[::-1], 0, bound)

    def _match_inputs(
        self, g: Rewriter, values: tuple[Value | None, ...], place: int, bound: Bindings
    ) -> Iterator[Bindings]:
        if place == len(self.inputs):
            yield bound
            return
        wanted, value = self.inputs[place], values[place] if place < len(values) else None
        if isinstance(wanted, str):
            if bound.get(wanted, value) is value:
                yield from self._match_inputs(g, values, place + 1, bound | {wanted: value})
        elif value and value.node.op == wanted.op and value is value.node.outputs[0]:
            if wanted.sole and not g.has_one_user(value):
                return
            for inner in wanted.match(g, value.node, bound):
                yield from self._match_inputs(g, values, place + 1, inner)


class _Operators:
    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        return lambda *inputs, **attrs: Pattern(name, *inputs, **attrs)


op = _Operators()


def any_of(names: Iterable[str], *inputs: Pattern | str, **attrs: Any) -> list[Pattern]:
    """The same pattern for each of several root operators."""
    return [Pattern(name, *inputs, **attrs) for name in names]


class Rule(NamedTuple):
    pattern: Pattern
    replace: Callable[..., Any]
    feeders: frozenset[str]  # Operators that must be among the root's inputs: a quick first test.


RULES: defaultdict[str, list[Rule]] = defaultdict(list)
LOWERING_RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def rule(*patterns: Pattern, lowering: bool = False) -> Callable[[F], F]:
    """Register a function from a match's bindings to the replacement, or to None to decline.

    With `lowering`, it also tidies what a target's expansions emit. Such a rule must never make an
    operator whose expansion it would match again.
    """

    def register(replace: F) -> F:
        for pattern in patterns:
            feeders = frozenset(x.op for x in pattern.inputs if isinstance(x, Pattern))
            for table in (RULES, LOWERING_RULES) if lowering else (RULES,):
                table[pattern.op].append(Rule(pattern, replace, feeders))
        return replace

    return register
