"""Rewrite one function's syntax, so that `Control` can run its statements and loops.

Blocks become closures over the function's variables, which can be run again from a saved state.
`return`, `break` and `continue` become flags, which can be symbolic. On ordinary values the
rewritten function does what the original does.
"""

from __future__ import annotations

import ast
import copy
import dis
import itertools
import pickle
import sys
from collections.abc import Collection
from types import CodeType
from typing import Any

from torchferry.capture.control.plan import Site, binds_names, exits, is_choice, is_generator
from torchferry.capture.syntax import LONGEST_CHAIN, PREFIX, position_of

CONTROL = f"<{PREFIX}control>"  # A constant that stands for the Control object until the code is compiled.
BLOCK, ITEM, RESULT, RETURNED, RUNNING = (PREFIX + name for name in ("block", "item", "result", "returned", "running"))
_NAMING = ("id", "arg", "name", "asname", "rest")  # The fields of syntax that can name a variable.
Lines = tuple[int, int]


def _code(template: str, at: Any, **holes: Any) -> list[Any]:
    """Statements from text, placed at `at` in the source. `CONTROL` and the names of holes are filled in."""
    place = {name: getattr(at, name) for name in at._attributes}

    def filled(node: Any) -> Any:
        if isinstance(node, list):
            return [x for item in map(filled, node) for x in (item if isinstance(item, list) else [item])]
        if not isinstance(node, ast.AST):
            return node
        name = getattr(node.value if isinstance(node, ast.Expr) else node, "id", "")
        if isinstance(holes.get(name), list if isinstance(node, ast.Expr) else ast.AST):
            return holes[name]
        node = ast.Constant(CONTROL) if name == "CONTROL" else node
        vars(node).update(
            {field: filled(part) for field, part in vars(node).items()}, **place if node._attributes else {}
        )
        return node

    return filled(ast.parse(template).body)


def _expression(template: str, at: Any, **holes: Any) -> Any:
    return _code(template, at, **holes)[0].value


def _lines_of_names(function: ast.AST, always: Collection[str]) -> dict[str, Lines]:
    """The first and the last line on which each name stands."""
    spans: dict[str, Lines] = {}
    for node in ast.walk(function):
        for text in filter(None, map(vars(node).get, _NAMING)):
            if isinstance(text, str) and (name := text.partition(".")[0]) not in always:
                line = vars(node)["lineno"]
                first, last = spans.get(name, (line, line))
                spans[name] = min(first, line), max(last, line)
    return spans


def _variables(code: CodeType) -> list[str]:
    """From Python 3.12 the code also lists those of its comprehensions, which may be named like outer ones."""
    names = {name for name in code.co_varnames + code.co_cellvars if name.isidentifier()} - set(code.co_freevars)
    if not names.isdisjoint(code.co_names):
        names -= {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return sorted(names)


class Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, regions: Collection[Site], hoisted: Collection[Site]) -> None:
        self.file, self.regions, self.hoisted, self.code = code.co_filename, regions, hoisted, code
        self.shared = [*_variables(code), RESULT, RETURNED, RUNNING]
        self.spans: dict[str, Lines] = {}
        self.blocks: list[tuple[Any, Lines]] = []  # Each closure, and the lines that may run while it is watched.
        self.repeated_lines: Lines | None = None  # Those of the outermost loop around the current statement.
        self.global_names: list[str] = []
        self.outer_names: list[str] = []
        self.loops: list[str] = []  # The flag prefix of each loop around the current statement.
        self.depth = 0  # How many regions and loops are around it. Inside one, every branch is a region.
        self.first_argument = ""

    def rewritten(self, function: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
        function = pickle.loads(pickle.dumps(function))  # Many times as fast as deepcopy.
        arguments = function.args
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        self.first_argument = next((a.arg for a in (*arguments.posonlyargs, *arguments.args)), "")
        if isinstance(function, ast.Lambda):
            body = _code("return VALUE", function.body, VALUE=self._chosen(function.body))
        elif is_generator(function):
            body = [self.visit(statement) for statement in function.body]
        else:
            body = self._function_body(function)
        (result,) = _code("def function(): BODY", function, BODY=body)
        result.args = arguments
        return result

    def _function_body(self, function: ast.FunctionDef) -> list[ast.stmt]:
        self.spans = _lines_of_names(function, self.code.co_cellvars + self.code.co_freevars)
        ending = [] if isinstance(function.body[-1], ast.Return) else _code("return", function.body[-1])
        body = self._block([*function.body, *ending])
        # Names are declared last, since loops add their flags as they are met.
        globals_ = f"global {', '.join(self.global_names)}\n" if self.global_names else ""
        spans = [(name, self.spans.get(name, (0, sys.maxsize))) for name in self.shared]
        for block, (start, end) in self.blocks:  # A block gets only the variables that are in use around it.
            names = [name for name, (first, last) in spans if first <= end and start <= last]
            block.body[:0] = _code(f"{globals_}nonlocal {', '.join(names)}", block)
        own = [name for name in self.shared if name not in self.outer_names]
        head = globals_ + "".join(f"nonlocal {name}\n" for name in self.outer_names)
        head += f"if False: {' = '.join(own)} = None\n{RETURNED}, {RUNNING} = False, True"
        return [*_code(head, function), *body, *_code(f"return {RESULT}", function.body[-1])]

    def _site(self, node: ast.AST, wide: bool = False) -> Site:
        return Site(self.file, position_of(node), wide)

    def _called(
        self, call: str, body: list[ast.stmt], source: list[Any], parameter: str = "", **holes: Any
    ) -> list[ast.stmt]:
        made = _code(f"def {BLOCK}({parameter}): BODY\nCONTROL.{call}", source[0], BODY=body, **holes)
        self.blocks.append((made[0], self.repeated_lines or (source[0].lineno, source[-1].end_lineno)))
        return made

    def _region(self, site: Site, statements: list[ast.stmt]) -> list[ast.stmt]:
        before, branch = [], statements[0]
        if site in self.hoisted and isinstance(branch, ast.If) and not binds_names(branch.test):
            self.shared.append(name := f"{PREFIX}test_{site.position[0]}")
            before = _code(f"{name} = TEST", branch.test, TEST=self._truth(site, branch.test))
            branch.test = _expression(name, branch.test)
        self.depth += 1
        body = self._block(statements, first_is_open=True)
        self.depth -= 1
        return before + self._called(f"region({tuple(site)!r}, {BLOCK})", body, statements)

    def _guarded(self, flag: str, body: list[ast.stmt], source: list[Any]) -> list[ast.stmt]:
        return self._called(f"when({tuple(self._site(source[0]))!r}, {flag}, {BLOCK})", body, source) if body else []

    def _block(self, statements: list[ast.stmt], first_is_open: bool = False) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        ends = [place + 1 for place, statement in enumerate(statements) if exits(statement)]
        if len(ends) > LONGEST_CHAIN:  # What follows an exit nests inside it, so these go in a row of short groups.
            first, *groups = (statements[a:b] for a, b in itertools.pairwise([0, *ends[1:-1:2], None]))
            self.depth += 1
            block = self._block(first, first_is_open)
            block += [x for group in groups for x in self._guarded(RUNNING, self._block(group), group)]
            self.depth -= 1
            return block
        for place, statement in enumerate(statements):
            fresh = place or not first_is_open
            leaves = exits(statement)
            likely = self.depth and isinstance(statement, ast.If)
            if fresh and (self._site(statement, wide=True) in self.regions or (likely and leaves)):
                return block + self._region(self._site(statement, wide=True), statements[place:])
            if (fresh or len(statements) > 1) and (self._site(statement) in self.regions or (likely and not leaves)):
                block += self._region(self._site(statement), [statement])
            else:
                block += self._statement(statement)
            if leaves and (rest := statements[place + 1 :]):
                return block + self._guarded(RUNNING, self._block(rest), rest)
        return block

    def _statement(self, node: Any) -> list[ast.stmt]:
        match node:
            case ast.Global() | ast.Nonlocal():
                (self.global_names if isinstance(node, ast.Global) else self.outer_names).extend(node.names)
                self.shared += node.names if isinstance(node, ast.Nonlocal) else []
                return _code("pass", node)
            case ast.AnnAssign(value=None):
                return _code("pass", node)
            case ast.AnnAssign(value=ast.expr() as value):
                return [self.visit(ast.copy_location(ast.Assign([node.target], value), node))]
            case ast.Return():
                value = self.visit(node.value) if node.value else _expression("None", node)
                stops = "".join(f"{loop}go = {loop}whole = " for loop in self.loops)
                return _code(f"{RESULT} = VALUE\n{RETURNED} = True\n{stops}{RUNNING} = False", node, VALUE=value)
            case ast.Break():
                return _code(f"{self.loops[-1]}go = {self.loops[-1]}whole = {RUNNING} = False", node)
            case ast.Continue():
                return _code(f"{RUNNING} = False", node)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.If() | ast.With() | ast.Try() | ast.Match():
                return [self._compound(node)]
        return [self.visit(node)]

    def _compound(self, node: Any) -> Any:
        skips_else = isinstance(node, ast.Try) and node.orelse and any(map(exits, node.body))
        for name, part in ast.iter_fields(node):
            if name in ("body", "orelse", "finalbody"):
                block = self._block(part)
                setattr(node, name, self._guarded(RUNNING, block, part) if name == "orelse" and skips_else else block)
            elif name in ("handlers", "cases"):
                setattr(node, name, list(map(self._compound, part)))
            elif name in ("test", "subject", "guard") and part:
                setattr(node, name, self.visit(part))
            elif name == "items":
                node.items = list(map(self.visit, part))
        return node

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        loop = f"{PREFIX}{node.lineno}_{node.col_offset}_"
        self.shared += [f"{loop}go", f"{loop}whole"]
        outer, self.repeated_lines = self.repeated_lines, self.repeated_lines or (node.lineno, node.end_lineno or 0)
        self.spans |= dict.fromkeys(self.shared[-2:], self.repeated_lines)
        site, returns = self._site(node), exits(node, (ast.Return,))
        breaks = any(exits(statement, (ast.Break,)) for statement in node.body)
        self.loops.append(loop)
        self.depth += 1
        body = self._block(node.body)
        self.depth -= 1
        self.loops.pop()
        start = _code(f"{loop}go = {loop}whole = True", node)
        if isinstance(node, ast.For):
            items = self.visit(node.iter)
            body[:0] = [ast.copy_location(ast.Assign([node.target], _expression(ITEM, node)), node)]
        else:
            items, place = _expression("CONTROL.forever", node), self._site(node.test)
            call = f"region({tuple(place)!r}, {BLOCK})"
            asks = (
                self._truth(place, node.test)
                if place in self.hoisted and not binds_names(node.test)
                else self.visit(node.test)
            )
            test = _code(f"{loop}go = CONTROL.truth(TEST)", node.test, TEST=asks)
            start += self._called(call, copy.deepcopy(test), [node.test])
            again = self._called(call, test, [node.test])
            body += self._guarded(f"{loop}go", again, [node.test]) if breaks or returns else again
        body = [*_code(f"{RUNNING} = True", node), *body, *_code(f"{RUNNING} = True", node)]
        at = node.iter if isinstance(node, ast.For) else node.test
        run = self._called(f"loop({tuple(site)!r}, ITEMS, {BLOCK}, '{loop}go')", body, [at], ITEM, ITEMS=items)
        self.repeated_lines = outer
        after = _code(f"{RUNNING} = CONTROL.untrue({RETURNED})", node) if returns else []
        endless = isinstance(at, ast.Constant) and isinstance(node, ast.While) and at.value
        if endless and not breaks:
            after = _code(f"{RETURNED}, {RUNNING} = True, False", node)
        return [
            *start,
            *run,
            *after,
            *self._guarded(f"{loop}whole", self._block(node.orelse), node.orelse),
        ]

    def _truth(self, site: Site, test: Any) -> Any:
        """An expression for a test's truth, symbolic if need be, that evaluates each part of the test only once."""

        def alone(part: ast.expr) -> Any:
            return _expression(f"CONTROL.value({tuple(site)!r}, lambda: PART)", part, PART=self.visit(part))

        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return _expression("CONTROL.untrue(TRUTH)", test, TRUTH=self._truth(site, operand))
            case ast.BoolOp(op, [*earlier, last]):
                first = self._truth(
                    site, ast.copy_location(ast.BoolOp(op, earlier), test) if earlier[1:] else earlier[0]
                )
                call = f"CONTROL.chain({tuple(self._site(last))!r}, FIRST, {isinstance(op, ast.And)}, lambda: LAST)"
                return _expression(call, test, FIRST=first, LAST=self._truth(site, last))
            case ast.Compare(left, _, [right, *rest]):
                holes, parameters = {"A": alone(left), "B": alone(right)}, f"{ITEM}=A, {RESULT}=B"
                test.left, test.comparators = _expression(ITEM, left), [_expression(RESULT, right), *rest]
            case _:
                holes, parameters = {}, ""
        call = f"CONTROL.value({tuple(site)!r}, lambda {parameters}: CONTROL.truth(TEST))"
        return _expression(call, test, TEST=self.visit(test), **holes)

    def _chosen(self, node: Any) -> Any:
        site, first = self._site(node), _expression("None", node)
        if site in self.hoisted and is_choice(node):
            first, node.test = self._truth(site, node.test), _expression(ITEM, node.test)
        value = self.generic_visit(node) if is_choice(node) else self.visit(node)
        if site not in self.regions or binds_names(node):
            return value
        return _expression(
            f"CONTROL.value({tuple(site)!r}, lambda {ITEM}=FIRST: VALUE)", node, VALUE=value, FIRST=first
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self._chosen(node) if is_choice(node) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("super"), []):
                return _expression(f"super(__class__, {self.first_argument})", node)
            case ast.Call(ast.Name("zip"), [ast.Starred(rows)], [] | [ast.keyword("strict")]):
                node.func, node.args = _expression("CONTROL.transposed", node), [node.func, rows]
                return node
        node.func = _expression("CONTROL.callee(FUNCTION)", node.func, FUNCTION=node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        return _expression("CONTROL.item(CONTAINER, KEY)", node, CONTAINER=node.value, KEY=node.slice)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        match node:
            case ast.BinOp(ast.List([item]) as items, ast.Mult(), count) if not isinstance(item, ast.Starred):
                return _expression("CONTROL.repeated(ITEMS, COUNT)", node, ITEMS=items, COUNT=count)
        return node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if isinstance(node.ops[-1], ast.In | ast.NotIn):
            node.comparators[-1] = _expression("CONTROL.members(CONTAINER)", node, CONTAINER=node.comparators[-1])
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        if binds_names(node):
            return node
        self.generic_visit(node)
        first, lazy = node.generators[0], isinstance(node, ast.GeneratorExp)
        items, first.iter = first.iter, _expression(f"[{ITEM}]", node)
        one = ast.copy_location(ast.ListComp(node.elt, node.generators), node)
        call = f"CONTROL.collect({tuple(self._site(node))!r}, ITEMS, lambda {ITEM}: ONE, {lazy})"
        return _expression(call, node, ITEMS=items, ONE=one)

    visit_GeneratorExp = visit_ListComp

    def _untouched(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = _untouched
