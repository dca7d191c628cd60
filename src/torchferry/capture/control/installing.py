"""Swap rewritten code into the live function objects for one run."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import gc
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torchferry.capture.control.plan import Definition, Plan, Site
from torchferry.capture.control.rewriting import CONTROL, ITEM, Rewriter
from torchferry.capture.patching import assigned, with_constant
from torchferry.capture.syntax import contains, position_of, remembered

_COMPREHENSIONS = re.compile(r"\.<locals>(\.<(listcomp|setcomp|dictcomp|genexpr)>)+$")


class Installer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._functions: dict[FunctionType, None] = {}
        self._searched: set[str] = set()
        self._starts: dict[tuple[str, int], list[Definition]] = {}  # By file and first line.

    @contextlib.contextmanager
    def installed(self, control: object) -> Iterator[None]:
        self._find_functions()
        with contextlib.ExitStack() as restore:
            for function in self._functions:
                if (code := self._converted(function.__code__)) is not function.__code__:
                    restore.enter_context(assigned(function, "__code__", with_constant(code, CONTROL, control)))
            yield

    def _find_functions(self) -> None:
        """A frame does not say which function it runs. Search the heap only for those that no name reaches."""
        hidden, self._starts = set(), {}
        for definition in self.plan.functions.values():
            node, _, (code, _, scope) = definition
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            self._starts.setdefault((code.co_filename, first_line), []).append(definition)
            if code.co_filename not in self._searched:
                named = [f for f in _named(scope, code.co_qualname) if self._definition_of(f.__code__) is definition]
                self._functions.update(dict.fromkeys(named))
                hidden |= set() if named else {code.co_filename}
        if hidden:
            found = (x for x in gc.get_objects() if type(x) is FunctionType and x.__code__.co_filename in hidden)
            self._functions.update(dict.fromkeys(found))
            self._searched |= hidden

    def _definition_of(self, code: CodeType) -> Definition | None:
        candidates = self._starts.get((code.co_filename, code.co_firstlineno), ())
        found = (definition for definition in candidates if _is_code_of(definition.node, code))
        return max(found, key=lambda definition: position_of(definition.node), default=None)

    def _converted(self, code: CodeType) -> CodeType:
        """Functions that are defined while the model runs are constants of their parent's code."""
        if definition := self._definition_of(code):
            node, owner, _ = definition
            here = Site(code.co_filename, position_of(node))
            code = _rewritten(code, node, owner, _inside(here, self.plan.regions), _inside(here, self.plan.hoisted))
        constants = [self._converted(x) if isinstance(x, CodeType) else x for x in code.co_consts]
        changed = any(a is not b for a, b in zip(constants, code.co_consts, strict=True))
        return code.replace(co_consts=tuple(constants)) if changed else code


def _inside(function: Site, sites: set[Site]) -> frozenset[Site]:
    return frozenset(x for x in sites if x.file == function.file and contains(function.position, x.position))


@remembered
def _rewritten(code: CodeType, node: Any, owner: str, regions: frozenset[Site], hoisted: frozenset[Site]) -> CodeType:
    with contextlib.suppress(RecursionError):  # An expression of hundreds of terms.
        if fresh := _compiled_afresh(code, node, owner):
            made = _compiled(code, Rewriter(fresh, regions, hoisted).rewritten(node), owner)
            return _renamed(made, code.co_qualname).replace(co_name=code.co_name)
    return code


def _is_code_of(node: Any, code: CodeType) -> bool:
    if getattr(node, "name", "<lambda>") != code.co_name or ITEM in code.co_varnames:
        return False
    if not isinstance(node, ast.Lambda):
        return True
    # Several lambdas can share a line. A return has no reliable position.
    steps = (step.positions for step in dis.get_instructions(code) if not step.opname.startswith("RETURN"))
    spans = [position_of(at) for at in steps if at and at.end_col_offset]
    inner = [position_of(x.body) for x in ast.walk(node.body) if isinstance(x, ast.Lambda)]
    return any(contains(position_of(node.body), span) and not any(contains(x, span) for x in inner) for span in spans)


def _compiled(original: CodeType, function: Any, owner: str) -> CodeType:
    """Compile inside a function that binds the original's free variables, so that its closure fits."""
    holder: Any = ast.parse(f"def outer({', '.join(original.co_freevars)}):\n class {owner or '_'}: pass")
    statement = function if isinstance(function, ast.stmt) else ast.copy_location(ast.Expr(function), function)
    holder.body[0].body[0].body = [statement]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code = compile(holder, original.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(4 if getattr(function, "type_params", None) else 3):
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code


def _renamed(code: CodeType, qualified_name: str) -> CodeType:
    """Errors name the user's function, and not our blocks."""
    constants = (_renamed(x, qualified_name) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_consts=tuple(constants), co_qualname=qualified_name)


def _named(scope: dict[str, Any], qualified_name: str) -> Iterator[FunctionType]:
    """What a name stands for, and what its decorators wrap."""
    found: Any = None
    for name in _COMPREHENSIONS.sub("", qualified_name).split("."):
        found = scope.get(name)
        scope = getattr(found, "__dict__", {})
    while found is not None:
        if isinstance(found, FunctionType):
            yield found
        found = getattr(found, "__wrapped__", None)


@remembered
def _compiled_afresh(running: CodeType, node: Any, owner: str) -> CodeType | None:
    """None if the file was edited after it was imported. Import hooks add names that no source can."""
    fresh = _compiled(running, node, owner)

    def summary(code: CodeType) -> tuple[Any, ...]:
        numbers = {constant for constant in code.co_consts if type(constant) in (int, float)}
        steps = zip(code.co_code[::2], code.co_code[1::2], strict=True)
        operators = {step for step in steps if dis.opname[step[0]] in ("BINARY_OP", "COMPARE_OP", "LOAD_SMALL_INT")}
        return set(code.co_names), numbers, operators, code.co_freevars

    hooked = any(not name.isidentifier() and name[0] == "@" for name in running.co_names + running.co_varnames)
    matches = running.co_freevars == fresh.co_freevars if hooked else summary(running) == summary(fresh)
    return fresh if matches else None
