"""Rewrite one function's syntax, so that `Control` can run its statements and loops.

Blocks become closures over the function's variables, which can be run again from a saved state.
`return`, `break` and `continue` become flags, which can be symbolic. On ordinary values the
rewritten function does what the original does.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection
from typing import Any

from torchferry.capture.control.plan import Plan, Site, binds_names, exits, is_choice, is_generator
from torchferry.capture.sites import position_of

PREFIX = "_ferry_"
CONTROL = f"<{PREFIX}control>"  # A constant that stands for the Control object until the code is compiled.
BLOCK, ITEM, RESULT, RETURNED, RUNNING = (PREFIX + name for name in ("block", "item", "result", "returned", "running"))


def _code(template: str, at: Any, **holes: Any) -> list[Any]:
    """Statements from text, placed at `at` in the source. `CONTROL` and the names of holes are filled in."""

    class Filler(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            name = node.value if isinstance(node, ast.Expr) else node
            if isinstance(name, ast.Name) and isinstance(
                hole := holes.get(name.id), list if node is not name else ast.AST
            ):
                return hole
            if isinstance(node, ast.Name) and node.id == "CONTROL":
                node = ast.Constant(CONTROL)
            return self.generic_visit(ast.copy_location(node, at))

    return [Filler().visit(statement) for statement in ast.parse(template).body]


def _expression(template: str, at: Any, **holes: Any) -> Any:
    return _code(template, at, **holes)[0].value


def _take_first_call(node: Any, name: str) -> ast.Call | None:
    """If a branch starts by making a call, put a name in the call's place, and return the call."""
    fields = {ast.If: "test", ast.IfExp: "test", ast.UnaryOp: "operand", ast.Compare: "left", ast.BinOp: "left"}
    first = node.values[0] if isinstance(node, ast.BoolOp) else getattr(node, fields.get(type(node), ""), None)
    if not isinstance(first, ast.Call):
        return _take_first_call(first, name) if first else None
    if isinstance(node, ast.BoolOp):
        node.values[0] = _expression(name, first)
    else:
        setattr(node, fields[type(node)], _expression(name, first))
    return first


class Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, plan: Plan, local_names: Collection[str]) -> None:
        self.file, self.regions, self.hoisted = file, plan.regions, plan.hoisted
        self.shared = [*local_names, RESULT, RETURNED, RUNNING]
        self.global_names: list[str] = []
        self.outer_names: list[str] = []
        self.loops: list[str] = []  # The flag prefix of each loop around the current statement.
        self.depth = 0  # How many regions and loops are around it. Inside one, every branch is a region.
        self.first_argument = ""

    def rewritten(self, function: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
        function = copy.deepcopy(function)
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
        ending = [] if isinstance(function.body[-1], ast.Return) else _code("return", function.body[-1])
        body = self._block([*function.body, *ending])
        # Names are declared last, since loops add their flags as they are met.
        declared = [node for statement in body for node in ast.walk(statement) if getattr(node, "name", "") == BLOCK]
        globals_ = f"global {', '.join(self.global_names)}\n" if self.global_names else ""
        for block in declared:
            block.body[:0] = _code(f"{globals_}nonlocal {', '.join(self.shared)}", block)  # type: ignore[attr-defined]
        own = [name for name in self.shared if name not in self.outer_names]
        start = globals_ + "".join(f"nonlocal {name}\n" for name in self.outer_names)
        start += f"if False: {' = '.join(own)} = None\n{RETURNED}, {RUNNING} = False, True"
        return [*_code(start, function), *body, *_code(f"return {RESULT}", function.body[-1])]

    def _site(self, node: ast.AST, wide: bool = False) -> Site:
        return Site(self.file, position_of(node), wide)

    def _called(self, call: str, body: list[ast.stmt], at: Any, parameter: str = "", **holes: Any) -> list[ast.stmt]:
        return _code(f"def {BLOCK}({parameter}): BODY\nCONTROL.{call}", at, BODY=body, **holes)

    def _region(self, site: Site, statements: list[ast.stmt]) -> list[ast.stmt]:
        before = []
        if site in self.hoisted and (
            call := _take_first_call(statements[0], name := f"{PREFIX}first_{site.position[0]}")
        ):
            self.shared.append(name)
            before = _code(f"{name} = CALL", call, CALL=self.visit(call))
        self.depth += 1
        body = self._block(statements, first_is_open=True)
        self.depth -= 1
        return before + self._called(f"region({tuple(site)!r}, {BLOCK})", body, statements[0])

    def _guarded(self, flag: str, body: list[ast.stmt], at: Any) -> list[ast.stmt]:
        return self._called(f"when({tuple(self._site(at))!r}, {flag}, {BLOCK})", body, at) if body else []

    def _block(self, statements: list[ast.stmt], first_is_open: bool = False) -> list[ast.stmt]:
        block: list[ast.stmt] = []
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
                return block + self._guarded(RUNNING, self._block(rest), rest[0])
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
                setattr(
                    node, name, self._guarded(RUNNING, block, part[0]) if name == "orelse" and skips_else else block
                )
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
            items, call = _expression("CONTROL.forever", node), f"region({tuple(self._site(node.test))!r}, {BLOCK})"
            test = _code(f"{loop}go = CONTROL.truth(TEST)", node.test, TEST=self.visit(node.test))
            start += self._called(call, copy.deepcopy(test), node.test)
            again = self._called(call, test, node.test)
            body += self._guarded(f"{loop}go", again, node.test) if breaks or returns else again
        body = [*_code(f"{RUNNING} = True", node), *body, *_code(f"{RUNNING} = True", node)]
        at = node.iter if isinstance(node, ast.For) else node.test
        run = self._called(f"loop({tuple(site)!r}, ITEMS, {BLOCK}, '{loop}go')", body, at, ITEM, ITEMS=items)
        after = _code(f"{RUNNING} = CONTROL.untrue({RETURNED})", node) if returns else []
        endless = isinstance(at, ast.Constant) and isinstance(node, ast.While) and at.value
        if endless and not breaks:
            after = _code(f"{RETURNED}, {RUNNING} = True, False", node)
        return [
            *start,
            *run,
            *after,
            *self._guarded(f"{loop}whole", self._block(node.orelse), (node.orelse or [node])[0]),
        ]

    def _chosen(self, node: ast.expr) -> ast.expr:
        site = self._site(node)
        call = _take_first_call(node, ITEM) if site in self.hoisted else None
        first = self.visit(call) if call else _expression("None", node)
        value = self.generic_visit(node) if is_choice(node) else self.visit(node)
        if site not in self.regions or binds_names(node):
            return value  # type: ignore[return-value]
        return _expression(
            f"CONTROL.value({tuple(site)!r}, lambda {ITEM}=FIRST: VALUE)", node, VALUE=value, FIRST=first
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self._chosen(node) if is_choice(node) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            return _expression(f"super(__class__, {self.first_argument})", node)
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
