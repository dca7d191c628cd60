"""Where in the user's code something happened, and what that code's syntax says of a condition."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import os
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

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
_PYTHON = tuple(os.path.join(os.path.dirname(os.__file__), name) for name in ("pprint", "reprlib", "dataclasses"))
_TRUTH_TESTS = ("JUMP_IF", "POP_JUMP", "TO_BOOL")
Position = tuple[int, int, int, int]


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


def position_of(node: Any) -> Position:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def contains(outer: Position, inner: Position) -> bool:
    return outer[:2] <= inner[:2] and inner[2:] <= outer[2:]


@functools.lru_cache(maxsize=256)
def _syntax(code: CodeType, file: str) -> ast.AST | None:
    """A function's syntax tree, at its own lines and columns. Parsing only it saves much time."""
    lines = linecache.getlines(file)
    last = max(end for _, end, _, _ in code.co_positions() if end)
    own = lines[code.co_firstlineno - 1 : last]
    indented = bool(own) and own[0][0].isspace()
    padding = "\n" * (code.co_firstlineno - 1 - indented) + "if 1:\n" * indented
    whole = code.co_name != code.co_qualname.rpartition(".")[2]  # A block of a rewritten function.
    for text in (padding + "".join(own), "".join(lines))[whole:]:
        try:
            return ast.parse(text) if lines else None
        except SyntaxError:
            continue
    return None


@functools.lru_cache(maxsize=1024)
def _position(code: CodeType, file: str, offset: int) -> Any:
    """Where the instruction at `offset` stands in the source. For a jump, where what it tests does."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    while len(steps) > 1 and steps[-1].opname.startswith((*_TRUTH_TESTS, "COPY", "EXTENDED_ARG")):
        steps.pop()
    at = steps[-1].positions
    return None if at is None or None in at else position_of(at)


def path_to(tree: ast.AST | None, code: CodeType, offset: int) -> list[Any]:
    """The syntax around an instruction, outermost first."""
    at = _position(code, code.co_filename, offset)
    path: list[Any] = [tree]
    while tree and at and (inner := next((x for x in _placed(path[-1]) if contains(position_of(x), at)), None)):
        path.append(inner)
    return path[1:]


def _placed(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from getattr(child, "decorator_list", ())  # These stand before their function's position.
        yield from [child] if hasattr(child, "lineno") else _placed(child)


@functools.lru_cache(maxsize=1024)
def _enclosing(code: CodeType, file: str, offset: int) -> list[Any]:
    return path_to(_syntax(code, file), code, offset)


def enclosing(frame: FrameType) -> list[Any]:
    return _enclosing(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def _raises(block: list[ast.stmt]) -> bool:
    leaves_early = any(isinstance(n, ast.Return | ast.Break | ast.Continue) for s in block for n in ast.walk(s))
    return bool(block) and isinstance(block[-1], ast.Raise) and not leaves_early


def may_catch(frame: FrameType) -> bool:
    """Whether an error raised at this frame's current line could be swallowed in the frame."""
    if in_torch(frame) or not frame.f_code.co_exceptiontable:
        return False
    tries = [node for node in enclosing(frame) if isinstance(node, ast.Try)]
    return not enclosing(frame) or any(not _raises(handler.body) for node in tries for handler in node.handlers)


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
    frame = next(
        (frame for frame in stack if is_users(frame) and not frame.f_code.co_filename.startswith(_PYTHON)), None
    )
    if frame is None or any(isinstance(node, ast.Raise | ast.Assert) for inner in stack for node in enclosing(inner)):
        return True
    path = enclosing(frame)
    depth = max((n for n, node in enumerate(path) if isinstance(node, ast.stmt)), default=None)
    if depth is None:
        return False
    statement, inside = path[depth], path[depth + 1 :]
    if isinstance(statement, ast.Assign) and isinstance(name := statement.targets[0], ast.Name):
        statements = (node for node in ast.walk(path[0]) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
        readers = [node for node in statements if node is not statement and _mentions(node, name.id)]
        return all(map(_builds_text, inside[:-1])) and all(map(_is_report, readers))
    return _is_report(statement) and all(map(_builds_text, inside[1:-1]))


def _called_name(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _builds_text(node: ast.AST) -> bool:
    pieces = ast.JoinedStr | ast.FormattedValue | ast.BinOp | ast.keyword | ast.Tuple | ast.Name | ast.Attribute
    return isinstance(node, pieces) or _called_name(node) in ("str", "repr", "format", "join")


def _is_report(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):
        return bool(_REPORTS.search(_called_name(statement.value)))
    return isinstance(statement, ast.Raise | ast.Assert)


def _mentions(statement: ast.stmt, name: str) -> bool:
    return any(isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Load) for x in ast.walk(statement))


def settled_by_later_operand(frame: FrameType) -> bool | None:
    """In `a and b`, where b is plainly false, `a` may be called true whatever it is; so for `or`."""
    path = enclosing(frame)
    if len(path) < 2 or not isinstance(chain := path[-2], ast.BoolOp) or not isinstance(path[-1], ast.Compare):
        return None
    if not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_TRUTH_TESTS):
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
