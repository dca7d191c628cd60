"""Where in the user's code something happened, and what that code's syntax says of a condition."""

from __future__ import annotations

import ast
import dis
import itertools
import os
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from torchferry.capture.syntax import TRUTH_TESTS, instruction_at, path_to, remembered

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (
    _OURS,
    os.path.join(TORCH, "fx", "experimental"),
    os.path.join(os.path.dirname(os.__file__), "contextlib"),
)
_LIBRARIES = (TORCH, *_PLUMBING)
_CONVERTED = os.path.join(_OURS, "capture", "control", "higher_order.py")  # Ours, but treated as a model's code.
_REPORTING = ("logging", "warnings", "traceback", "pdb", "bdb", "_pytest")
_REPORTS = re.compile("print|warn|assert|check|^_?(log|debug|info|error|critical|exception|write)(_|$)")
_OPERATOR_ERRORS = re.compile(r"\b(RuntimeError|IndexError|Exception|BaseException)\b")
_PYTHON = tuple(os.path.join(os.path.dirname(os.__file__), name) for name in ("pprint", "reprlib", "dataclasses"))
_THEN_TRUTH = 16  # From Python 3.13, this bit makes a comparison also take the truth of its result.


def frames(top: FrameType | None) -> Iterator[FrameType]:
    """The model's frames, innermost first, up to the frame that called the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not top:
        file = frame.f_code.co_filename
        if (not file.startswith(_PLUMBING) or file == _CONVERTED) and not frame.f_code.co_qualname.startswith(
            "SymBool."
        ):
            yield frame
        frame = frame.f_back


def user_frame(top: FrameType | None) -> FrameType | None:
    """The innermost frame outside PyTorch, or else the outermost module's own."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None and frame is not top:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return frame
        if frame.f_code.co_name == "forward":
            fallback = fallback or frame
        frame = frame.f_back
    return fallback


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def in_torch(frame: FrameType | Step) -> bool:
    return frame.f_code.co_filename.startswith(TORCH)


def enclosing(frame: FrameType) -> list[Any]:
    return path_to(frame.f_code, frame.f_lasti)


def _raises(block: list[ast.stmt]) -> bool:
    exits = (node for s in block for node in ast.walk(s) if isinstance(node, ast.Return | ast.Break | ast.Continue))
    return bool(block) and isinstance(block[-1], ast.Raise) and not any(exits)


def may_catch(frame: FrameType) -> bool:
    """Whether an error raised at this frame's current line could be swallowed in the frame."""
    if in_torch(frame) or not frame.f_code.co_exceptiontable:
        return False
    tries = [node for node in enclosing(frame) if isinstance(node, ast.Try)]
    return not enclosing(frame) or any(not _raises(handler.body) for node in tries for handler in node.handlers)


def catches_operators(frame: FrameType) -> bool:
    """Whether the frame would carry on after an error of the kind that an operator raises for a size."""
    tries = [node for node in enclosing(frame) if isinstance(node, ast.Try)] if frame.f_code.co_exceptiontable else []
    handlers = (handler for node in tries for handler in node.handlers if not _raises(handler.body))
    return any(not handler.type or _OPERATOR_ERRORS.search(ast.unparse(handler.type)) for handler in handlers)


def type_tests(frame: FrameType) -> Iterator[Step]:
    """Where a frame's function, or one that it names, may ask `type(size) is int`. Only rewriting can answer that."""
    helpers = (x for x in map(frame.f_globals.get, frame.f_code.co_names) if type(x) is FunctionType)
    for code, scope in [(frame.f_code, frame.f_globals), *((x.__code__, x.__globals__) for x in helpers)]:
        yield from (Step(code, offset, scope) for offset in _type_tests(code))


@remembered
def _type_tests(code: CodeType) -> list[int]:
    if (
        "type" not in code.co_names
        or {"int", "float", "bool"}.isdisjoint(code.co_names)
        or code.co_filename.startswith(_LIBRARIES)
    ):
        return []
    loads = (
        step.offset for step in dis.get_instructions(code) if (step.opname, step.argval) == ("LOAD_GLOBAL", "type")
    )
    return [
        at
        for at in loads
        if any(isinstance(node, ast.Compare | ast.Assign | ast.Subscript) for node in path_to(code, at)[-3:])
    ]


def checked_test(frame: FrameType) -> ast.expr | None:
    """The test that the frame is evaluating, if all that it decides is whether to raise an error."""
    path = enclosing(frame)
    for statement, part in itertools.pairwise(path):
        if part is getattr(statement, "test", None):
            if isinstance(statement, ast.Assert):
                return statement.test
            if isinstance(statement, ast.If) and (_raises(statement.body) or _raises(statement.orelse)):
                return statement.test
    return None


def only_reports(top: FrameType | None) -> bool:
    """Whether the text that is being made goes into an error, a log or a print, and nowhere else."""
    stack = list(frames(top))
    if any(frame.f_globals.get("__name__", "").partition(".")[0] in _REPORTING for frame in stack):
        return True
    if any(frame.f_globals.get("__name__") == "torch._ops" for frame in stack[:2]):  # Why an overload does not fit.
        return True
    if any(isinstance(node, ast.Raise | ast.Assert) for frame in stack for node in enclosing(frame)):
        return True
    for frame in stack:
        if is_users(frame) and not frame.f_code.co_filename.startswith(_PYTHON):
            return _makes_report(enclosing(frame))
        if in_torch(frame) and any(isinstance(node, ast.Expr) and _is_report(node) for node in enclosing(frame)):
            return True
    return True


def _makes_report(path: list[Any]) -> bool:
    depth = max((n for n, node in enumerate(path) if isinstance(node, ast.stmt)), default=None)
    if depth is None:
        return False
    statement, inside = path[depth], path[depth + 1 :]
    if isinstance(statement, ast.Assign) and isinstance(name := statement.targets[0], ast.Name):
        function = next((node for node in path if isinstance(node, ast.FunctionDef)), path[0])
        return all(map(_builds_text, inside[:-1])) and not _is_used(function, name.id, statement)
    return _is_report(statement) and all(map(_builds_text, inside[1:-1]))


def _is_used(node: ast.AST, name: str, assignment: ast.stmt) -> bool:
    """Whether a variable is read under this node, other than by a report or by its own assignment."""
    if node is assignment or _is_report(node):
        return False
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Load)
    return any(_is_used(child, name, assignment) for child in ast.iter_child_nodes(node))


def _called_name(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _builds_text(node: ast.AST) -> bool:
    pieces = ast.JoinedStr | ast.FormattedValue | ast.BinOp | ast.keyword | ast.Tuple | ast.Name | ast.Attribute
    return isinstance(node, pieces) or _called_name(node) in ("str", "repr", "format", "join")


def _is_report(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Expr):
        return bool(_REPORTS.search(_called_name(statement.value)))
    return isinstance(statement, ast.Raise | ast.Assert)


def settled_by_later_operand(frame: FrameType) -> bool | None:
    """In `a and b`, where b is plainly false, `a` may be called true whatever it is; so for `or`."""
    path = enclosing(frame)
    if len(path) < 2 or not isinstance(chain := path[-2], ast.BoolOp) or not isinstance(path[-1], ast.Compare):
        return None
    name, argument = instruction_at(frame.f_code, frame.f_lasti)
    if not name.startswith(TRUTH_TESTS) and not (
        name == "COMPARE_OP" and sys.version_info >= (3, 13) and argument & _THEN_TRUTH
    ):
        return None
    goes_on = isinstance(chain.op, ast.And)
    for operand in chain.values[chain.values.index(path[-1]) + 1 :]:
        truth = _plain_truth(operand, ChainMap(frame.f_locals, frame.f_globals))
        if truth is not goes_on:
            return None if truth is None else goes_on
    return None


def _plain_truth(node: ast.expr, names: Mapping[str, Any]) -> bool | None:
    """The value of a bool variable or attribute, `is None`, a query such as `is_compiling()`, or `not` one."""
    match node:
        case ast.Name(id=name) if isinstance(names.get(name), bool):
            return bool(names[name])
        case ast.Attribute(value=ast.Name(id=name), attr=field):
            found = getattr(names.get(name), "__dict__", {}).get(field)
            return found if isinstance(found, bool) else None
        case ast.Call(func=ast.Name(id=name), args=[], keywords=[]) if name.startswith("is_") and name in names:
            return found if isinstance(found := names[name](), bool) else None
        case ast.UnaryOp(op=ast.Not(), operand=inner) if (truth := _plain_truth(inner, names)) is not None:
            return not truth
        case ast.Compare(
            left=ast.Name(id=name), ops=[ast.Is() | ast.IsNot() as test], comparators=[ast.Constant(value=None)]
        ) if name in names:
            return (names[name] is None) == isinstance(test, ast.Is)
    return None


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


class Step(NamedTuple):
    """Where a frame stood at some moment. It has the fields of a frame that say so."""

    f_code: CodeType
    f_lasti: int
    f_globals: dict[str, Any]


def stack(top: FrameType | None) -> list[Step]:
    return [Step(frame.f_code, frame.f_lasti, frame.f_globals) for frame in frames(top)]
