"""A lowered graph with everything named: what the file will hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchferry.errors import Origin
from torchferry.graph import DType, Graph, Node, Value, dims
from torchferry.graph.builder import LEAVES
from torchferry.graph.foreign import Foreign
from torchferry.optimize.folding import main_sources


@dataclass(frozen=True)
class Interface:
    """What the user chose to call things."""

    output_names: Sequence[str]
    output_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    store_weights: bool = True  # If not, overridable weights are only inputs.


class Port(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...]
    is_sequence: bool = False  # Then the dtype and shape are its items'.


class Step(NamedTuple):
    op: str  # With its domain, if that is not the standard one: "my.domain::Name".
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, tuple[int, Any]]  # AttributeProto's type, and the value or Body.
    origin: Origin
    stated: Sequence[Port] = ()  # Results whose types no schema can tell.


class Body(NamedTuple):
    inputs: list[Port]
    steps: list[Step]
    outputs: list[Port]


class Program:
    def __init__(self, graph: Graph, folded: set[Node], opset: int, interface: Interface) -> None:
        self.opset = opset
        self.initializers: dict[str, Value] = {}
        self.foreign: list[Foreign] = []
        self._folded = folded
        self._names = {value: value.node.attrs["name"] for value in graph.inputs}
        self._taken = {*self._names.values(), *interface.output_names}
        self._counts: Counter[str] = Counter()
        # Axes that have one label are said to be equal, so a label that we make up must be no other size's.
        symbols = dims.symbols_of(*(size for value in graph.inputs for size in value.shape))
        self._labels: dict[object, str] = {symbol.expr: symbol.name for symbol in symbols}
        chosen = (label for labels in interface.output_axes.values() for label in labels.values())
        self._taken_labels = {*self._labels.values(), *chosen}
        self._used = set(graph.outputs)
        for node in graph.walk():
            if node not in folded and node.op not in LEAVES:
                self._used.update(node.spelling.inputs, *(subgraph.outputs for subgraph in node.subgraphs()))
        weights = self._name_initializers(graph)
        self.body = self._body(graph, interface.output_names)
        self.body.inputs.extend(self._port(value) for value in weights)
        left_out = [] if interface.store_weights else [self._names[value] for value in weights]
        self.weight_inputs = {name: self.initializers.pop(name) for name in left_out}
        for place, port in enumerate(self.body.outputs):
            labels = interface.output_axes.get(port.name, {})
            shape = [labels.get(axis, size) for axis, size in enumerate(port.shape)]
            named = (
                self._label((place, axis), f"{port.name}_dim{axis}") if size is None and not port.is_sequence else size
                for axis, size in enumerate(shape)
            )
            self.body.outputs[place] = port._replace(shape=tuple(named))

    @property
    def domains(self) -> dict[str, int]:
        """The version of each domain that is used."""
        custom = sorted((call.domain, call.version) for call in self.foreign if call.domain)
        return {"": self.opset} | dict(custom)

    def _fresh(self, stem: str, *, numbered: bool = True) -> str:
        name = stem
        while name in self._taken or (numbered and name == stem):
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def _label(self, size: object, label: str) -> str:
        if size not in self._labels:
            while label in self._taken_labels:
                label += "_"
            self._labels[size] = label
            self._taken_labels.add(label)
        return self._labels[size]

    def _name_initializers(self, graph: Graph) -> list[Value]:
        """A folded weight takes the name of its main source. Returns the overridable ones."""
        nodes = list(graph.walk())
        stored = [node for node in nodes if node.op in LEAVES] + [node for node in nodes if node in self._folded]
        sources = main_sources(stored)
        overridable = []
        for node in stored:
            for value in filter(self._used.__contains__, node.outputs):
                stem = node in sources and sources[node].node.attrs["weight"].name
                name = self._fresh(stem, numbered=False) if stem else self._fresh("const")
                self._names[value], self.initializers[name] = name, value
                if not value.static:
                    overridable.append(value)
        return overridable

    def _port(self, value: Value, name: str = "") -> Port:
        def label(size: dims.Dim) -> int | str | None:
            if isinstance(size, int):
                return size
            return self._label(size, str(size)) if all(symbol.name for symbol in size.symbols) else None

        return Port(
            name or self._names[value], value.dtype, tuple(map(label, value.shape)), value.node.op == "SplitToSequence"
        )

    def _body(self, graph: Graph, output_names: Sequence[str]) -> Body:
        nodes = [node for node in graph.nodes if node.op not in LEAVES and node not in self._folded]
        computed = set(nodes)
        for value in graph.inputs:
            if value not in self._names:
                self._names[value] = self._fresh("state")
        outputs = list(zip(graph.outputs, output_names, strict=True))
        for value, name in outputs:
            if value.node in computed:
                self._names.setdefault(value, name)
        steps = list(map(self._step, nodes))
        # An output needs a node of its own graph, under its own name.
        for value, name in outputs:
            if self._names[value] != name:
                steps.append(Step("Identity", self._fresh("/Identity"), [self._names[value]], [name], {}, Origin()))
        return Body(list(map(self._port, graph.inputs)), steps, [self._port(*output) for output in outputs])

    def _step(self, node: Node) -> Step:
        inputs, attributes, schema = node.spelling
        call = node.attrs["call"] if node.op == "Foreign" else None
        op = call.name if call else node.op
        outputs = []
        for place, value in enumerate(node.outputs):
            optional = schema.outputs[min(place, len(schema.outputs) - 1)][1]
            if value not in self._names:
                self._names[value] = "" if optional and value not in self._used else self._fresh(op.lower())
            outputs.append(self._names[value])
        while not outputs[-1]:
            outputs.pop()
        typed = {}
        for name, attr in sorted(attributes.items()):
            if isinstance(attr, Graph):
                attr = self._body(attr, [self._fresh("result") for _ in attr.outputs])
            typed[name] = (schema.attributes[name], attr)
        path = "/".join(["", *filter(None, node.origin.module.split(".")), op])
        names = [self._names[value] if value else "" for value in inputs]
        self.foreign += [call] if call else []
        stated = [self._port(node.outputs[place]) for place in sorted(call.typed)] if call and call.domain else []
        return Step(str(call or op), self._fresh(path, numbered=False), names, outputs, typed, node.origin, stated)
