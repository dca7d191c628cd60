"""The builder used during capture. It knows the example's sizes, and answers for each use made of them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch

from torchferry.capture import sites
from torchferry.errors import Blocker, Origin
from torchferry.graph import Builder, Dim, Node, Shape, Value, dims
from torchferry.graph.dims import Expr, Symbol

_MUST_AGREE: dict[str, Callable[..., tuple[Dim, Dim]]] = {
    "MatMul": lambda a, b: (a.shape[-1], b.shape[-min(b.rank, 2)]),
    "Gemm": lambda a, b, transA=0, transB=0, **_: (a.shape[1 - transA], b.shape[transB]),
    "Conv": lambda x, w, group, **_: (x.shape[1], w.shape[1] * group),
}
_MOST_CASES = 8  # A number with no more values than this may be tried at each.
_MOST_KEYS = 256


@dataclass(frozen=True)
class Condition:
    """Something that was so for the example, and that the recorded graph may rely on."""

    holds: Expr | None  # None if it is about a tensor's whole contents, or about a float.
    frozen: bool  # True if a number was taken as it was; False for a branch.
    blocker: Blocker

    @property
    def on_input_sizes(self) -> bool:
        return self.holds is not None and is_input_size(self.holds)


def is_input_size(size: Dim) -> bool:
    return all(symbol.name for symbol in dims.symbols_of(size))


@dataclass(eq=False)
class Example:
    """A value for each symbol. A speculative one is not the user's, so real tensors need not fit it."""

    sizes: dict[Symbol, int]
    speculative: bool = False
    lowest: int = 0  # What a new symbol's value is raised to if it would be zero.
    stand_ins: dict[Any, torch.Tensor] = field(default_factory=dict)
    cache: dict[Expr, int | None] = field(default_factory=dict)

    def adopt(self, other: Example) -> None:
        for symbol, size in other.sizes.items():
            self.sizes.setdefault(symbol, size)


class Place(NamedTuple):
    stack: list[sites.Step]
    origin: Origin


class Converter(Protocol):
    def fork(self, holds: Expr) -> str | None:
        """Take both sides of a condition, or say why that cannot be done in this run."""

    def frozen(self, stack: Sequence[sites.Step], value: int = 0) -> None:
        """Try to keep symbolic, in the next run, the number that is being frozen."""


class CaptureBuilder(Builder):
    converter: Converter

    def __init__(self, example: dict[Symbol, int], original: Callable[[Origin], Origin]) -> None:
        """`original` maps a line of generated source to the user's."""
        super().__init__()
        self.original = original
        self.example = Example(dict(example))
        self.conditions: dict[Any, Condition] = {}
        self.probed: dict[Dim, None] = {}  # Settled conditions, whose two sides verification tries.
        self.assumed: tuple[Dim, ...] = ()  # The conditions of the branches being recorded.
        self.choices: dict[Any, Value] = {}  # The results of Ifs, by their condition and their two sides.
        self.autograd = False  # True if the model takes gradients.
        self.rehearsing = False  # True while only the example's results are wanted, and no graph.
        self.top: FrameType | None = None  # The frame that calls the model, while it runs.
        self.modules = [""]
        self._reviewed: dict[object, object] = {}  # Instructions and functions, by their identity.
        # Numbers that C++ took as plain ones, and where. The operator that it then calls may get them back.
        self.deferred: list[tuple[Any, Place]] = []

    def example_of(self, size: Dim) -> int | None:
        """What a size is for the example, or None if a symbol of it was never seen in a result."""
        if isinstance(size, int):
            return size
        cache = self.example.cache
        if cache.get(size) is None:
            cache[size] = dims.value_at(size, self.example.sizes)
        return cache[size]

    def example_shape(self, shape: Shape, real: Sequence[int]) -> tuple[int, ...]:
        sizes = zip(map(self.example_of, shape), real, strict=True)
        return tuple(actual if size is None else max(size, 0) for size, actual in sizes)

    def note_sizes(self, value: Value, real: tuple[int, ...]) -> None:
        """Learn the example's value of each symbol that first appears in this shape."""
        for size, actual in zip(value.shape, real, strict=False):
            if isinstance(size, Expr) and isinstance(size.atom, Symbol):
                self.example.sizes.setdefault(size.atom, actual or self.example.lowest)

    def here(self) -> Origin:
        frame = sites.user_frame(self.top)
        if frame is None:
            return Origin(module=self.modules[-1])
        if self.example.sizes and self.top and (spot := (id(frame.f_code), frame.f_lasti)) not in self._reviewed:
            self._review(spot)
        return self.original(
            Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname, self.modules[-1])
        )

    def _review(self, spot: tuple[int, int]) -> None:
        """Look at the running code for uses of a size that capture gets no call for."""
        self._reviewed[spot] = True
        stack = list(filter(sites.is_users, sites.frames(self.top)))
        for frame in stack:
            if id(frame.f_code) not in self._reviewed:
                self._reviewed[id(frame.f_code)] = frame.f_code
                for step in sites.type_tests(frame):
                    self.converter.frozen([step])
        if any(map(sites.catches_operators, stack)):
            for symbol, size in list(self.example.sizes.items()):
                if symbol.name and isinstance(holds := dims.eq(symbol.expr, size), Expr):
                    cause = f"This stands in a `try`, and whether it fails depends on the size {symbol}."
                    self.depend(holds, cause, "Test the size with an `if` instead.", frozen=False)

    def place(self) -> Place:
        return Place(sites.stack(self.top), self.here())

    def require(self, condition: Dim) -> None:
        # After a branch that was only followed, this line may not run for inputs on its other side.
        certain = isinstance(condition, Expr) and not self.conditions and not self.scope.depth
        if certain and not any(map(sites.may_catch, sites.frames(self.top))):
            super().require(condition)

    def finish(self, node: Node) -> tuple[Value, ...]:
        """Note the sizes that a weight dictates."""
        if node.op in _MUST_AGREE and self.example.sizes:
            a, b = _MUST_AGREE[node.op](*node.inputs[:2], **node.attrs)
            if isinstance(a, int) != isinstance(b, int):
                self.require(dims.eq(a, b))
        return super().finish(node)

    def _seen(self, size: Dim) -> int:
        value = self.example_of(size)
        return super().fixed(size) if value is None else value

    def _known(self, condition: Dim) -> bool | None:
        """The answer, if nothing need be noted about it."""
        if not self.top or self.rehearsing:
            return bool(self._seen(condition))
        for form in (condition, dims.substitute(condition, {})):  # Ranges may have narrowed since it was made.
            if isinstance(form, int):
                return bool(form)
            if form in self.assumed or 1 - form in self.assumed:
                return form in self.assumed
        return None

    def decide(self, condition: Dim, obstacle: str | None = None) -> bool:
        if (answer := bool(condition) if isinstance(condition, int) else self._known(condition)) is not None:
            return answer
        answer = bool(self._seen(condition))
        holds = condition if answer else 1 - condition
        assert isinstance(holds, Expr)
        if obstacle := obstacle or self.converter.fork(holds):
            subject = f"whether {describe(holds)}" if is_input_size(holds) else "a tensor's values"
            cause = f"What happens here depends on {subject}, and cannot become an If: {obstacle.rstrip('.')}."
            remedy = (
                "Limit the axis with Dim(min=, max=), or make it static."
                if is_input_size(holds)
                else "Compute both sides, and choose with torch.where."
            )
            self.depend(holds, cause, remedy, frozen=False)
        return answer

    def test(self, condition: Dim) -> bool:
        """Answer Python code that takes the truth of a condition."""
        if (answer := self._known(condition)) is not None:
            return answer
        stack = list(sites.frames(self.top))
        if stack and (answer := sites.settled_by_later_operand(stack[0])) is not None:
            self.probed[condition] = None
            return answer
        for depth, frame in enumerate(() if self.example.speculative else stack):
            if (test := sites.checked_test(frame)) and not any(map(sites.may_catch, stack[depth:])):
                answer = bool(self._seen(condition))
                if depth == 0 and _is_one_condition(test):
                    self.require(condition if answer else 1 - condition)
                return answer
        return self.decide(condition)

    def pick(self, size: Dim, low: int, high: int) -> int:
        """Branch on a number, in halves, until it is known. Outside these bounds the model would fail."""
        known_low, known_high = dims.interval(size)
        low, high = int(max(low, known_low)), int(min(high, known_high))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.decide(dims.ge(size, middle)) else (low, middle - 1)
        return low

    def by_cases(self, size: Dim, most: int = _MOST_CASES) -> int | None:
        """A size's value, by branching, if it has only a few."""
        if isinstance(size, int) or not self.top or self.rehearsing:
            return self._seen(size)
        low, high = dims.interval(size)
        switches = {atom: atom.expr for atom in size.atoms()}
        if low == high or (len(switches) <= 3 and all(dims.interval(x) == (0, 1) for x in switches.values())):
            chosen = {atom: int(self.decide(x)) for atom, x in switches.items()} if low < high else {}
            return self._seen(size.map(chosen.__getitem__)) if chosen else int(low)
        return self.pick(size, int(low), int(high)) if high - low < most else None

    def fixed(self, size: Dim) -> int:
        value = self.by_cases(size)
        return self.freeze(size) if value is None else value

    def written(self, size: Dim) -> int:
        """A size that is made into text. Unless that is only a message, it may be a key such as f"expert_{n}"."""
        if isinstance(size, int) or not self.top or sites.only_reports(self.top):
            return self._seen(size)
        value = self.by_cases(size, _MOST_KEYS)
        return self.freeze(size, "is made into text here") if value is None else value

    def freeze(self, size: Dim, obstacle: str = "is used as a plain number here", place: Place | None = None) -> int:
        value = self._seen(size)
        if isinstance(holds := dims.eq(size, value), Expr) and self._known(holds) is None:
            subject = (
                f"The dynamic size {size}" if is_input_size(size) else "A number that depends on a tensor's values"
            )
            remedy = "Make that axis static, or use tensor operations." if is_input_size(size) else "Keep it a tensor."
            if not place:
                self.converter.frozen(sites.stack(self.top), value)
            self.depend(holds, f"{subject} {obstacle}. That would freeze it at {value}.", remedy, place=place)
        return value

    def depend(
        self, holds: Expr | None, cause: str, remedy: str, *, frozen: bool = True, place: Place | None = None
    ) -> None:
        if not self.top or self.rehearsing:
            return
        stack, origin = place or self.place()
        if frozen:
            self.converter.frozen(stack)
        if holds is not None and self.example.speculative:  # It matters only on the way that led here.
            way = self.assumed[::2]
            tractable = len(way) <= _MOST_CASES and all(map(is_input_size, way))
            holds = overall if tractable and isinstance(overall := 1 - dims.prod(way) * (1 - holds), Expr) else None
        self.conditions.setdefault((holds, origin[:2]), Condition(holds, frozen, Blocker(cause, remedy, origin)))


def _is_one_condition(test: ast.expr) -> bool:
    while isinstance(test, ast.UnaryOp):
        test = test.operand
    simple = not any(isinstance(node, ast.Call | ast.BoolOp | ast.IfExp) for node in ast.walk(test))
    return simple and (isinstance(test, ast.Name) or (isinstance(test, ast.Compare) and _compares_numbers(test)))


def _compares_numbers(test: ast.Compare) -> bool:
    """Not `in`, a chain, or tuples: there one comparison's answer need not decide the whole."""
    ordering = isinstance(test.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    number = any(isinstance(side, ast.Constant) for side in (test.left, *test.comparators))
    return len(test.ops) == 1 and not isinstance(test.ops[0], ast.In | ast.NotIn) and (ordering or number)


def describe(condition: Expr) -> str:
    opposite = 1 - condition
    if isinstance(opposite, Expr) and opposite.atom:
        text = str(opposite)[1:-1]
        return text.replace(" >= ", " < ") if " >= " in text else text.replace(" == ", " != ")
    return str(condition)[1:-1] if condition.atom else f"{condition} is true"
