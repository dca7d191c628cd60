"""The builder used during capture. It knows the example's sizes, and notes each use made of them."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torchferry.capture import sites
from torchferry.errors import Blocker, Origin
from torchferry.graph import Builder, Dim, dims
from torchferry.graph.dims import Expr, Symbol


@dataclass(frozen=True)
class Condition:
    """Something that was so for the example, and that the recorded graph may rely on."""

    holds: Expr | None  # None if it is about a tensor's whole contents, or about a float.
    frozen: bool  # True if a number was taken as it was; False for a branch.
    blocker: Blocker

    @property
    def on_input_sizes(self) -> bool:
        return self.holds is not None and all(symbol.name for symbol in self.holds.symbols)


class CaptureBuilder(Builder):
    def __init__(self, example: dict[Symbol, int]) -> None:
        super().__init__()
        self.example = dict(example)
        self.conditions: dict[Any, Condition] = {}
        self.harmless: dict[Expr, None] = {}  # Conditions shown not to matter; verification tries both sides.
        self.top: FrameType | None = None  # The frame that calls the model, while it runs.
        self.modules = [""]
        self._examples: dict[Expr, int | None] = {}

    def example_of(self, size: Dim) -> int | None:
        """What a size is for the example, or None if a symbol of it was never seen in a result."""
        if isinstance(size, int):
            return size
        if self._examples.get(size) is None:
            value = dims.substitute(size, self.example)
            self._examples[size] = value if isinstance(value, int) else None
        return self._examples[size]

    def here(self) -> Origin:
        frame = sites.user_frame(self.top)
        if frame is None:
            return Origin(module=self.modules[-1])
        return Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname, self.modules[-1])

    def require(self, condition: Dim) -> None:
        # After a branch, this line may not run for inputs on the branch's other side.
        if not self.conditions:
            super().require(condition)

    def _seen(self, size: Expr) -> int:
        value = self.example_of(size)
        return super().fixed(size) if value is None else value

    def decide(self, condition: Dim) -> bool:
        if isinstance(condition, int):
            return bool(condition)
        answer = bool(self._seen(condition))
        holds = condition if answer else 1 - condition
        assert isinstance(holds, Expr)
        if all(symbol.name for symbol in holds.symbols):
            cause = f"What happens here depends on whether {describe(holds)}, as it is for the example."
            remedy = "Limit the axis with Dim(min=, max=), make it static, or write this line without the branch."
        else:
            cause, remedy = (
                "What happens here depends on a tensor's values.",
                "Compute both sides and choose with torch.where.",
            )
        self.depend(holds, cause, remedy, frozen=False)
        return answer

    def test(self, condition: Dim) -> bool:
        """Answer Python code that takes the truth of a condition."""
        if isinstance(condition, Expr) and self.top:
            condition = dims.substitute(condition, {})  # Ranges may have narrowed since it was made.
        if isinstance(condition, int) or not self.top:
            return bool(self.example_of(condition))
        stack = list(sites.frames(self.top))
        if stack and (answer := sites.settled_by_later_operand(stack[0])) is not None:
            self.harmless[condition] = None
            return answer
        for depth, frame in enumerate(stack):
            if (test := sites.checked_test(frame)) and not any(map(sites.may_catch, stack[depth:])):
                answer = bool(self._seen(condition))
                if depth == 0 and _is_one_condition(test):
                    self.require(condition if answer else 1 - condition)
                return answer
        return self.decide(condition)

    def fixed(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        value = self._seen(size)
        if isinstance(holds := dims.eq(size, value), Expr):
            if all(symbol.name for symbol in size.symbols):
                cause = f"The dynamic size {size} is used as a plain number here, which would freeze it at {value}."
                remedy = "Use x.shape[i] with tensor operations, or make that axis static."
            else:
                cause = f"A number that depends on a tensor's values is used here, which would freeze it at {value}."
                remedy = "Keep it a tensor."
            self.depend(holds, cause, remedy, frozen=True)
        return value

    def depend(self, holds: Expr | None, cause: str, remedy: str, *, frozen: bool = True) -> None:
        if self.top:
            origin = self.here()
            self.conditions.setdefault((holds, origin[:2]), Condition(holds, frozen, Blocker(cause, remedy, origin)))


def _is_one_condition(test: ast.expr) -> bool:
    while isinstance(test, ast.UnaryOp):
        test = test.operand
    simple = not any(isinstance(node, ast.Call | ast.BoolOp | ast.IfExp) for node in ast.walk(test))
    return simple and isinstance(test, ast.Compare | ast.Name)


def describe(condition: Expr) -> str:
    opposite = 1 - condition
    if isinstance(opposite, Expr) and opposite.atom:
        text = str(opposite)[1:-1]
        return text.replace(" >= ", " < ") if " >= " in text else text.replace(" == ", " != ")
    return str(condition)[1:-1] if condition.atom else f"{condition} is true"
