"""The syntax of running code: which piece of source an instruction comes from."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dis
import functools
import itertools
import linecache
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

PREFIX = "_ferry_"  # Of the names that we add to the user's code.
LONGEST_CHAIN = 16  # More `elif`s or early exits than this are laid side by side, since subgraphs cannot nest far.
TRUTH_TESTS = ("JUMP_IF", "POP_JUMP", "TO_BOOL")
Position = tuple[int, int, int, int]
F = TypeVar("F", bound=Callable[..., Any])

_known: dict[Any, Any] = {}


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """What is read lasts for one capture: files change, and rewritten code holds on to the model."""
    try:
        yield
    finally:
        _known.clear()


def remembered(function: F) -> F:
    """Cache by the identity of the first argument. Hashing a code object would read all of it."""

    @functools.wraps(function)
    def cached(subject: Any, *rest: Any) -> Any:
        key = (function, id(subject), *rest)
        if key not in _known:
            _known[key] = (subject, function(subject, *rest))
        return _known[key][1]

    return cached  # type: ignore[return-value]


def position_of(node: Any) -> Position:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def contains(outer: Position, inner: Position) -> bool:
    return outer[:2] <= inner[:2] and inner[2:] <= outer[2:]


@remembered
def _tree(code: CodeType) -> ast.Module | None:
    """That of the top-level function or class around some code, at its own lines. The whole file takes long."""
    lines = linecache.getlines(code.co_filename)
    marks = _definition_lines(lines)
    last = max((end for _, end, _, _ in _instructions(code)[1] if end), default=0)
    start = marks[bisect.bisect_left(marks, code.co_firstlineno) - 1]
    end = marks[min(bisect.bisect_left(marks, last), len(marks) - 1)]
    return _parsed(lines, start, end) or _parsed(lines, 0, len(lines))


@remembered
def _definition_lines(lines: list[str]) -> list[int]:
    heads = [n for n, line in enumerate(lines) if line.startswith(("def ", "async def ", "class ", "@"))]
    return [0, *heads[:1], *(n for last, n in itertools.pairwise(heads) if lines[last][0] != "@"), len(lines)]


@remembered
def _parsed(lines: list[str], start: int, end: int) -> ast.Module | None:
    source = "\n" * start + "".join(lines[start:end])
    try:
        tree = ast.parse(source) if source else None
    except (SyntaxError, RecursionError):
        return None
    if tree and source.count("elif") >= LONGEST_CHAIN:
        _lay_flat(tree)
    return tree


def _lay_flat(node: Any) -> None:
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        if block := getattr(node, name, None):
            block[:] = itertools.chain.from_iterable(map(_unchained, block))
            for statement in block:
                _lay_flat(statement)


def _unchained(statement: Any) -> list[ast.stmt]:
    """A long `elif` chain as a row of statements, each of which runs if none before it was chosen."""
    links = [statement]
    while isinstance(statement, ast.If) and len(rest := links[-1].orelse) == 1 and isinstance(rest[0], ast.If):
        links.append(rest[0])
    if len(links) <= LONGEST_CHAIN:
        return [statement]
    flag = f"{PREFIX}pending_{statement.lineno}"

    def placed(text: str, line: int, column: int) -> Any:
        (made,) = ast.parse(text).body
        for node in ast.walk(made):
            vars(node).update(lineno=line, col_offset=column, end_lineno=line, end_col_offset=column + 1)
        return made

    def guarded(block: list[Any]) -> ast.stmt:
        """It stands in the indentation before the block."""
        guard = placed(f"if {flag}: pass", block[0].lineno, block[0].col_offset - 1)
        guard.body, (guard.end_lineno, guard.end_col_offset) = block, position_of(block[-1])[2:]
        return guard

    otherwise = links[-1].orelse
    for link in links:
        link.orelse, (link.end_lineno, link.end_col_offset) = [], position_of(link.body[-1])[2:]
        link.body.insert(0, placed(f"{flag} = False", *position_of(link.test)[2:]))
    blocks = [[link] for link in links] + [otherwise] * bool(otherwise)
    return [placed(f"{flag} = True", statement.lineno - 1, 0), *map(guarded, blocks)]


@remembered
def _instructions(code: CodeType) -> tuple[bytes, list[Any]]:
    return code.co_code, list(code.co_positions())


def instruction_at(code: CodeType, offset: int) -> tuple[str, int]:
    """Its name and the last byte of its argument."""
    bytecode = _instructions(code)[0]
    return dis.opname[bytecode[offset]], bytecode[offset + 1]


def _position(code: CodeType, offset: int) -> Any:
    """Where the instruction at `offset` stands in the source. For a jump, where what it tests does."""
    while offset and instruction_at(code, offset)[0].startswith((*TRUTH_TESTS, "COPY", "EXTENDED_ARG", "CACHE")):
        offset -= 2
    line, end_line, column, end_column = at = _instructions(code)[1][offset // 2]
    return None if None in at else (line, column, end_line, end_column)


@remembered
def _children(node: ast.AST) -> list[Any]:
    """In the order in which they end."""
    children: list[Any] = []
    for child in ast.iter_child_nodes(node):
        children += getattr(child, "decorator_list", ())  # These stand before their function's position.
        children += [child] if hasattr(child, "lineno") else _children(child)
    return sorted(children, key=_end)


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


@remembered
def path_to(code: CodeType, offset: int) -> list[Any]:
    """The syntax around an instruction, outermost first."""
    at, node, path = _position(code, offset), _tree(code), []
    while node and at:
        children = _children(node)
        places = range(bisect.bisect_left(children, at[2:], key=_end), len(children))
        node = next((children[n] for n in places if contains(position_of(children[n]), at)), None)
        path += [node] if node else []
    return path
