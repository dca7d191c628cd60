"""A TorchScript graph, written as a Python function."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchferry.capture.programs import scalars, torch_private
from torchferry.capture.programs.script_objects import Record, attribute, constant, has_type
from torchferry.capture.programs.source import Source, frames_in, users_frame
from torchferry.errors import Origin
from torchferry.model import UNREAD

_FOREVER = str(2**63 - 1)  # The trip count of a `while`.
_METHOD_CALL, _CALL_SITE, _FAST_PATH = "torchferry::method", "torchferry::site", "torchferry::fast_path"
_INERT_CONTEXTS = ("no_grad", "record_function")
# Nodes without a schema, in the notation of `scalars.BUILTINS`. {name} is the node's attribute.
_STRUCTURE = {
    "prim::ModuleContainerIndex": "{0}[{1}]",
    "prim::ListConstruct": "[{all}]",
    "prim::TupleIndex": "{0}[{1}]",
    "prim::tolist": "{0}.tolist()",
    "prim::Print": "None",
    "aten::warn": "None",
    "aten::format": "formatted({all})",
    "aten::wait": "{0}",
    "prim::CallMethod": "call_method({name}, {all})",
    _METHOD_CALL: "call_method({name}, {all})",
    _FAST_PATH: "torch.backends.mha.get_fastpath_enabled()",
}
_HOLD_BLOCKS = ("prim::If", "prim::Loop")
_RETURN_THEIR_LIST = ("aten::append", "aten::_set_item", "aten::add_")


def python_function(graph: Any, name: str, *, library: bool, calls: dict[str, Any]) -> Callable[..., Any]:
    """`calls` gives `call_method(name, module, *args)` and `call_python(function, *args)`."""
    writer = _Writer(_inlined(graph), name, calls)
    with writer.source.block(f"def forward({', '.join(map(writer.text, writer.graph.inputs()))})"):
        if writer.body(writer.graph):
            writer.source.write(f"return {', '.join(map(writer.text, writer.graph.outputs()))}")
    return writer.source.function(library=library)


def _inputs(node: Any) -> list[Any]:
    """PyTorch's iterators end with a C++ exception, which takes longer than all else that is done with a node."""
    return list(map(node.inputsAt, range(node.inputsSize())))


def _outputs(node: Any) -> list[Any]:
    return list(map(node.outputsAt, range(node.outputsSize())))


def _inlined(graph: Any) -> Any:
    """A copy without calls of functions, which Python cannot reach in a loaded file. Calls of modules stay."""
    graph = graph.copy()
    torch_private.inline_forks(graph)
    for call in [*graph.findAllNodes("prim::CallMethod"), *graph.findAllNodes("prim::CallFunction")]:
        callee = call.inputsAt(0).type()
        if torch_private.is_module_type(callee):
            twin = graph.create(_METHOD_CALL, _inputs(call)).s_("name", call.s("name"))
        elif re.fullmatch(r"__torch__\.torch\.backends\.mha\.(\w+\.)?get_fastpath_enabled", callee.annotation_str):
            twin = graph.create(_FAST_PATH)  # Scripting makes it a constant True.
        else:
            twin = graph.create(_CALL_SITE, 0)
        twin.insertBefore(call).copyMetadata(call)
        if twin.outputsSize():
            call.output().replaceAllUsesWith(twin.output().setType(call.output().type()))
            call.destroy()
    torch_private.inline_calls(graph)
    torch_private.inline_forks(graph)
    _drop_aliases(graph)
    return graph


def _drop_aliases(block: Any) -> None:
    """Leave each list one name. Only such a list can grow in a dynamic loop or branch."""
    for node in block.nodes():
        if (kind := node.kind()) not in (*_RETURN_THEIR_LIST, *_HOLD_BLOCKS):
            continue
        for inner in (blocks := list(node.blocks()) if kind in _HOLD_BLOCKS else []):
            _drop_aliases(inner)
        for place, value in enumerate(_outputs(node)):
            is_container = value.type().kind() in ("ListType", "DictType")
            if is_container and kind in _RETURN_THEIR_LIST:
                value.replaceAllUsesWith(node.inputsAt(0))
            elif kind == "prim::If":
                first, second = (inner.returnNode().inputsAt(place) for inner in blocks)
                if first.unique() == second.unique():
                    value.replaceAllUsesWith(first)
            elif kind == "prim::Loop":
                carried = blocks[0].paramNode().outputsAt(place + 1)
                if blocks[0].returnNode().inputsAt(place + 1).unique() == carried.unique():
                    for alias in (value, carried):
                        alias.replaceAllUsesWith(node.inputsAt(place + 2))


class _Writer:
    def __init__(self, graph: Any, name: str, calls: dict[str, Any]) -> None:
        self.graph, self.name = graph, name
        self.source = Source(scalars.NAMES | calls | {"has_type": has_type, "attribute": attribute})
        self._texts: dict[int, str] = {}
        self._site: Any = None
        self._locals: list[str] = []  # The variables of the block that is being written.

    def text(self, value: Any) -> str:
        return self._texts.get(value.unique()) or f"v{value.unique()}"

    def body(self, block: Any) -> bool:
        """Write a block's nodes. False if it ends by raising an error."""
        for node in block.nodes():
            kind = node.kind()
            if kind == _CALL_SITE:
                self._site = node
                continue
            self.source.at(functools.partial(_origin, self.graph, node, self._site, self.name))
            inputs, outputs = list(map(self.text, _inputs(node))), list(map(self.text, _outputs(node)))
            if kind == "prim::RaiseException":
                self.source.write(f"raise RuntimeError({inputs[0]})")
                return False
            self._statement(node, kind, inputs, outputs)
        return True

    def _statement(self, node: Any, kind: str, inputs: list[str], outputs: list[str]) -> None:
        source = self.source
        match kind:
            case "prim::Constant":
                self._texts[node.output().unique()] = source.literal(constant(node))
            case "prim::Uninitialized":  # What a path leaves in a variable that only other paths read.
                self._texts[node.output().unique()] = source.literal(UNREAD)
            case "prim::unchecked_cast":
                self._texts[node.output().unique()] = inputs[0]
            case "prim::If":
                self._branch(node, inputs[0])
            case "prim::Loop":
                self._loop(node, *inputs[:2])
            case "prim::SetAttr":
                source.write(f"vars({inputs[0]})[{source.literal(node.s('name'))}] = {inputs[1]}")
            case "aten::_set_item":
                source.write("{}[{}] = {}".format(*inputs))
            case "prim::ListUnpack" | "prim::TupleUnpack":
                source.write(f"[{', '.join(outputs)}] = {inputs[0]}")
                self._locals += outputs
            case _:
                used = any(value.uses() for value in _outputs(node))
                source.write(f"{', '.join(outputs)} = " * used + self._expression(node, kind, inputs))
                self._locals += outputs * used

    def _assign(self, pairs: Iterable[tuple[str, Any]]) -> None:
        if changes := [(name, self.text(value)) for name, value in pairs if name not in ("", self.text(value))]:
            self.source.write(" = ".join(map(", ".join, zip(*changes, strict=True))))

    def _inner(self, block: Any, results: list[str]) -> None:
        """Write a branch or a loop's body. Its own variables end with it, so that none is carried out of it."""
        outer, self._locals = self._locals, []
        if self.body(block):
            self._assign(zip(results, block.outputs(), strict=True))
            if self._locals:
                self.source.write(f"del {', '.join(self._locals)}")
        self._locals = outer

    def _branch(self, node: Any, test: str) -> None:
        outputs = [self.text(value) if value.uses() else "" for value in node.outputs()]
        for head, block in zip((f"if {test}", "else"), node.blocks(), strict=True):
            with self.source.block(head):
                self._inner(block, outputs)
        self._locals += filter(None, outputs)

    def _loop(self, node: Any, trips: str, first_test: str) -> None:
        source, block = self.source, next(node.blocks())
        counter, *carried = block.inputs()
        next_test = next(block.outputs())
        count, going = self.text(counter), f"going{counter.unique()}"
        state = [self.text(x) if x.uses() or y.uses() else "" for x, y in zip(carried, node.outputs(), strict=True)]
        self._assign(zip(state, list(node.inputs())[2:], strict=True))
        counted = trips != _FOREVER
        tested = not counted or (first_test, next_test.toIValue()) != ("True", True)
        if tested:
            source.write(f"{going} = {first_test}")
        if not counted and counter.uses():
            source.write(f"{count} = 0")
        with source.block(f"for {count} in range({trips})" if counted else f"while {going}"):
            if counted and tested:
                with source.block(f"if not {going}"):
                    source.write("break")
            self._inner(block, [going * tested, *state])
            if not counted and counter.uses():
                source.write(f"{count} = {count} + 1")
        self._locals += filter(None, [going * tested, *state])
        self._texts |= {value.unique(): name for value, name in zip(node.outputs(), state, strict=True)}

    def _expression(self, node: Any, kind: str, inputs: list[str]) -> str:
        literal, listed = self.source.literal, ", ".join(inputs)
        if kind in _STRUCTURE:
            name = literal(node.s("name")) if node.hasAttribute("name") else ""
            return _STRUCTURE[kind].format(*inputs, all=listed, name=name)
        match kind:
            case "prim::TupleConstruct":
                if fields := _field_names(node.output().type()):
                    return f"{literal(collections.namedtuple('Fields', fields, rename=True))}({listed})"
                return f"({listed},)" if inputs else "()"
            case "prim::GetAttr":
                return f"attribute({inputs[0]}, {literal(node.s('name'))}, {literal(node.output().type())})"
            case "prim::TupleSlice":
                return f"{inputs[0]}[{node.i('beg')}:{node.i('end')}]"
            case "prim::DictConstruct":
                return "{" + ", ".join(map("{}: {}".format, inputs[::2], inputs[1::2])) + "}"
            case "prim::ConstantChunk":
                return f"{inputs[0]}.chunk({node.i('chunks')}, {node.i('dim')})"
            case "prim::CreateObject":
                return f"{literal(Record)}({literal(node.output().type().annotation_str)})"
            case "prim::isinstance" if any(map(node.input().type().isSubtypeOf, node.tys("types"))):
                return "True"
            case "prim::isinstance":
                return " or ".join(f"has_type({inputs[0]}, {literal(option)})" for option in node.tys("types"))
            case "prim::Enter" | "prim::Exit":
                context = node.input().type().annotation_str.rpartition(".")[2]
                return "None" if context in _INERT_CONTEXTS else f"refuse({literal(f'`with {context}`')})"
            case "prim::PythonOp":
                supplies = {"d": iter(inputs), "c": map(literal, node.scalar_args())}
                arguments = (next(supplies[way]) for way in node.cconv())
                return f"call_python({literal(node.pyobj())}, {', '.join(arguments)})"
        return self._operator(node, kind, inputs)

    def _operator(self, node: Any, kind: str, inputs: list[str]) -> str:
        literal, schema = self.source.literal, torch_private.schema_of(node)
        if "mkldnn" in kind.lower():
            return f"refuse({literal('MKLDNN layout, which optimize_for_inference adds,')})"
        if schema is None:
            return f"refuse({literal(kind)})"
        overload = schema.overload_name
        dispatched = torch_private.is_dispatched(f"{kind}.{overload}".rstrip("."))
        if form := scalars.python_form(kind, overload, inputs, dispatched=dispatched):
            is_float = node.outputsSize() == 1 and node.output().type().kind() == "FloatType"
            return f"as_float({form})" if is_float and not form.startswith("as_float") else form
        if not dispatched and any(a.is_write and a.type.kind() != "TensorType" for a in schema.arguments):
            return f"refuse({literal(kind)})"  # The interpreter would change only its own copy of the list.
        namespace, name = kind.split("::")
        function = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        keywords = {place: a.name for place, a in enumerate(schema.arguments) if a.kwarg_only}
        arguments = [x for place, x in enumerate(inputs) if place not in keywords]
        if keywords:
            arguments.append("**{" + ", ".join(f"{literal(key)}: {inputs[at]}" for at, key in keywords.items()) + "}")
        return f"{literal(function)}({', '.join(arguments)})"


def _field_names(kind: Any) -> list[str]:
    """A named tuple's, which show only in its type's text: `NamedTuple(a : Tensor, b : int[])`."""
    text, brackets = kind.str(), 1
    if not text.startswith("NamedTuple("):
        return []
    inside = text[len("NamedTuple(") : -1]
    while brackets:
        inside, brackets = re.subn(r"\([^()]*\)", "", inside)
    return re.findall(r"(\w+) : ", inside)


def _origin(graph: Any, node: Any, site: Any, function: str) -> Origin:
    """A node's own line or, if that is PyTorch's, the line that called it. The graph keeps the nodes alive."""
    frames = [frame for x in (node, site) if x is not None for frame in frames_in(x.sourceRange())]
    frame = users_frame(frames)
    return frame._replace(function=frame.function or function)
