"""Swap rewritten code into the live function objects for one run."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import gc
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torchferry.capture.control.plan import FUNCTIONS, Plan, Site, file_syntax
from torchferry.capture.control.rewriting import CONTROL, ITEM, Rewriter
from torchferry.capture.sites import contains, position_of


class Installer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.control: object = None
        self._functions: dict[FunctionType, None] = {}
        self._searched: set[str] = set()
        self._definitions: dict[Site, tuple[Any, str]] = {}

    @contextlib.contextmanager
    def installed(self, control: object) -> Iterator[None]:
        self.control = control
        self._find_functions()
        with contextlib.ExitStack() as restore:
            for function in self._functions:
                if (code := self._converted(function.__code__)) is not function.__code__:
                    restore.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = code
            yield

    def _find_functions(self) -> None:
        """A frame does not say which function it runs. Search the heap only for those that no name reaches."""
        hidden = set()
        for site, step in self.plan.functions.items():
            if site.file not in self._searched:
                named = [
                    f for f in _named(step.f_globals, step.f_code.co_qualname) if self._is_code_of(site, f.__code__)
                ]
                self._functions.update(dict.fromkeys(named))
                hidden |= set() if named else {site.file}
        if hidden:
            found = (x for x in gc.get_objects() if type(x) is FunctionType and x.__code__.co_filename in hidden)
            self._functions.update(dict.fromkeys(found))
            self._searched |= hidden

    def _converted(self, code: CodeType) -> CodeType:
        """Functions that are defined while the model runs are constants of their parent's code."""
        sites = [site for site in self.plan.functions if site.file == code.co_filename]
        own = [site for site in sites if self._is_code_of(site, code)]
        if own:
            code = self._rewritten(code, max(own, key=lambda site: site.position))
        constants = [self._converted(x) if isinstance(x, CodeType) else x for x in code.co_consts]
        changed = any(a is not b for a, b in zip(constants, code.co_consts, strict=True))
        return code.replace(co_consts=tuple(constants)) if changed else code

    def _definition(self, site: Site) -> tuple[Any, str]:
        """A function's syntax, and the class whose name its private names are mangled with."""
        if site not in self._definitions:
            pending: list[tuple[Any, str]] = [(file_syntax(site.file), "")]
            while not (isinstance(pending[-1][0], FUNCTIONS) and position_of(pending[-1][0]) == site.position):
                node, owner = pending.pop()
                owner = node.name if isinstance(node, ast.ClassDef) else owner
                pending += ((child, owner) for child in ast.iter_child_nodes(node))
            self._definitions[site] = pending[-1]
        return self._definitions[site]

    def _is_code_of(self, site: Site, code: CodeType) -> bool:
        if not site.position[0] - 64 <= code.co_firstlineno <= site.position[0] or ITEM in code.co_varnames:
            return False
        node, _ = self._definition(site)
        first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if (getattr(node, "name", "<lambda>"), first_line) != (code.co_name, code.co_firstlineno):
            return False
        if not isinstance(node, ast.Lambda):
            return True
        # Several lambdas can share a line. A return has no reliable position.
        steps = (step.positions for step in dis.get_instructions(code) if step.opname != "RETURN_VALUE")
        spans = [position_of(at) for at in steps if at and at.end_col_offset]
        inner = [position_of(x.body) for x in ast.walk(node.body) if isinstance(x, ast.Lambda)]
        return any(
            contains(position_of(node.body), span) and not any(contains(x, span) for x in inner) for span in spans
        )

    def _rewritten(self, code: CodeType, site: Site) -> CodeType:
        node, owner = self._definition(site)
        if not _matches_source(code, self._compiled(code, node, owner)):
            return code
        names = [name for name in dict.fromkeys(code.co_varnames + code.co_cellvars) if name.isidentifier()]
        function = Rewriter(site.file, self.plan, names).rewritten(node)
        return self._finished(self._compiled(code, function, owner), code).replace(co_name=code.co_name)

    def _compiled(self, original: CodeType, function: Any, owner: str) -> CodeType:
        """Compile inside a function that binds the original's free variables, so that its closure fits."""
        holder: Any = ast.parse(f"def outer({', '.join(original.co_freevars)}):\n class {owner or '_'}: pass")
        holder.body[0].body[0].body = [function if isinstance(function, ast.stmt) else ast.Expr(function)]
        flags = original.co_flags & __future__.annotations.compiler_flag
        code = compile(ast.fix_missing_locations(holder), original.co_filename, "exec", flags, dont_inherit=True)
        for _ in range(3):
            code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
        return code

    def _finished(self, code: CodeType, original: CodeType) -> CodeType:
        def filled(constant: Any) -> Any:
            if isinstance(constant, CodeType):
                return self._finished(constant, original)
            return self.control if isinstance(constant, str) and constant == CONTROL else constant

        return code.replace(co_consts=tuple(map(filled, code.co_consts)), co_qualname=original.co_qualname)


def _named(scope: dict[str, Any], qualified_name: str) -> Iterator[FunctionType]:
    """What a name stands for, and what its decorators wrap."""
    found: Any = None
    for name in qualified_name.split("."):
        found = scope.get(name)
        scope = getattr(found, "__dict__", {})
    while found is not None:
        if isinstance(found, FunctionType):
            yield found
        found = getattr(found, "__wrapped__", None)


def _matches_source(running: CodeType, fresh: CodeType) -> bool:
    """False if the file was edited after it was imported. Import hooks add names that no source can."""

    def summary(code: CodeType) -> tuple[Any, ...]:
        numbers = {constant for constant in code.co_consts if isinstance(constant, int | float)}
        return set(code.co_names), numbers, code.co_freevars

    hooked = any(not name.isidentifier() and name[0] == "@" for name in running.co_names + running.co_varnames)
    return running.co_freevars == fresh.co_freevars if hooked else summary(running) == summary(fresh)
