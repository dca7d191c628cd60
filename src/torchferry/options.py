"""The options of `export`, checked before any work is done."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torchferry.capture.custom.settings import Custom, table_problems
from torchferry.errors import Blocker, WrongArgument, repeated, suggestion
from torchferry.targets.onnx import OPSETS

# Arguments of torch.onnx.export that choose how it works, and so mean nothing here.
_HARMLESS = ("dynamo", "fallback", "autograd_inlining", "artifacts_dir")
# Those that are fine only when off, and what to do instead.
_REFUSED = {
    "report": "Print the result, and its `verification`.",
    "profile": "Run the export under cProfile.",
    "dump_exported_program": "No ExportedProgram is made; print the result to see the graph.",
    "export_modules_as_functions": "Node names show each node's module instead.",
    "training": "Models are exported as in eval mode.",
}


@dataclass(frozen=True)
class Options:
    """`export` says what each means."""

    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    opset_version: int = 20
    dynamic_shapes: Any = None
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    export_params: bool = True
    keep_initializers_as_inputs: bool = False
    do_constant_folding: bool = True
    optimize: bool = True
    external_data: bool | None = None
    verbose: bool = False
    verify: bool = True
    verify_inputs: Sequence[Any] = ()
    source_lines: bool = False
    custom_translation_table: Mapping[Any, Any] = field(default_factory=dict)
    custom_opsets: Mapping[str, int] = field(default_factory=dict)
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    operator_export_type: Any = None

    @property
    def custom(self) -> Custom:
        fallback = _export_type(self.operator_export_type) == "ONNX_ATEN_FALLBACK"
        return Custom.of(self.opset_version, self.custom_translation_table, self.custom_opsets, fallback)

    @property
    def overridable_weights(self) -> bool:
        return self.keep_initializers_as_inputs or not self.export_params


def checked_options(arguments: Mapping[str, Any], /, **others: Any) -> Options:
    """The options among a function's `arguments`, where None means the default. One error lists every problem."""
    options = Options(**{x.name: arguments[x.name] for x in fields(Options) if arguments.get(x.name) is not None})
    if problems := [*_other_problems(others), *_problems(options), *_custom_problems(options)]:
        raise WrongArgument(problems)
    axes = {
        name: spec
        if isinstance(spec, Mapping)
        else {axis: f"{name}_dynamic_axes_{n}" for n, axis in enumerate(spec, 1)}
        for name, spec in options.dynamic_axes.items()
    }
    return replace(options, dynamic_axes=axes, opset_version=checked_opset(options.opset_version))


def checked_opset(opset: Any) -> int:
    if not hasattr(opset, "__index__") or opset not in OPSETS:
        raise WrongArgument(f"opset_version={opset!r} cannot be written. Pass an int from {OPSETS[0]} to {OPSETS[-1]}.")
    return operator.index(opset)


def _other_problems(others: Mapping[str, Any]) -> Iterator[Blocker]:
    for name, value in others.items():
        if name in _REFUSED:
            if getattr(value, "name", None) != "EVAL" and (value or hasattr(value, "name")):
                yield Blocker(f"{name}={value!r} is not supported.", _REFUSED[name])
        elif name not in _HARMLESS:
            known = [*(x.name for x in fields(Options)), "kwargs", "weights", *_HARMLESS, *_REFUSED]
            yield Blocker(f"export() has no option {name!r}.", suggestion(name, known))


def _problems(options: Options) -> Iterator[Blocker]:
    names: list[str] = []
    for option, listed in (("input_names", options.input_names), ("output_names", options.output_names)):
        if _is_list_of(listed, str) and all(listed):
            names += listed
        else:
            yield Blocker(f"{option}={listed!r} must be a list of names that are not empty.")
    if twice := repeated(names):
        yield Blocker(f"{twice!r} stands twice in input_names and output_names.", "Give each its own name.")
    axes = options.dynamic_axes
    if not (isinstance(axes, Mapping) and all(isinstance(x, Mapping) or _is_list_of(x, int) for x in axes.values())):
        yield Blocker(f"dynamic_axes={axes!r} must look like {{'input': {{0: 'batch'}}}}.")
    elif axes and options.dynamic_shapes is not None:
        yield Blocker("dynamic_shapes and dynamic_axes are both given.", "Pass only one.")
    if not _is_list_of(options.verify_inputs, object):
        yield Blocker("verify_inputs must be a list, each entry given like `args`.")
    elif options.verify_inputs and not options.verify:
        yield Blocker("verify_inputs is given, but verify=False.", "Leave out one of them.")
    for name in (x.name for x in fields(Options) if str(x.type).startswith("bool")):
        if getattr(options, name) not in (True, False, None):
            yield Blocker(f"{name}={getattr(options, name)!r} must be True or False.")


def _is_list_of(given: Any, kind: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(x, kind) for x in given)


def _export_type(given: Any) -> Any:
    """A member of `torch.onnx.OperatorExportTypes`, or its name."""
    return getattr(given, "name", given) or "ONNX"


def _custom_problems(options: Options) -> Iterator[Blocker]:
    yield from table_problems(options.custom_translation_table)
    if _export_type(kind := options.operator_export_type) not in ("ONNX", "ONNX_ATEN_FALLBACK"):
        yield Blocker(f"operator_export_type={kind!r} is not supported.", "Use ONNX or ONNX_ATEN_FALLBACK.")
    versions = options.custom_opsets
    if not isinstance(versions, Mapping) or not all(
        isinstance(domain, str) and type(version) is int and version > 0 for domain, version in versions.items()
    ):
        yield Blocker(f"custom_opsets={versions!r} must look like {{'my.domain': 1}}.")
    elif not versions.keys().isdisjoint(["", "ai.onnx"]):
        yield Blocker("custom_opsets names the standard domain.", "Pass its version as opset_version=.")
    if not _is_list_of(libraries := options.custom_op_libraries, str | os.PathLike):
        yield Blocker(f"custom_op_libraries={libraries!r} must be a list of paths.")
    elif missing := [path for path in libraries if not os.path.isfile(path)]:
        yield Blocker(f"custom_op_libraries names {missing[0]!r}, which is not a file.")
