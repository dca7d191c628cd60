"""The options of `export`, checked before any work is done."""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torchferry.capture.custom.settings import Custom, table_problems
from torchferry.errors import Blocker, ExportError
from torchferry.targets.onnx import OPSETS

DEFAULT_OPSET = 20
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
    input_names: Sequence[str]
    output_names: Sequence[str]
    opset_version: int
    dynamic_shapes: Any
    dynamic_axes: Mapping[str, Mapping[int, str]]
    export_params: bool
    keep_initializers_as_inputs: bool
    do_constant_folding: bool
    optimize: bool
    external_data: bool | None
    verbose: bool | None
    verify: bool
    verify_inputs: Sequence[Any]
    source_lines: bool
    custom_translation_table: Mapping[Any, Any] | None = None
    custom_opsets: Mapping[str, int] | None = None
    custom_op_libraries: Sequence[str | os.PathLike[str]] | None = None
    operator_export_type: Any = None

    @property
    def custom(self) -> Custom:
        fallback = _export_type(self.operator_export_type) == "ONNX_ATEN_FALLBACK"
        return Custom.of(self.opset_version, self.custom_translation_table, self.custom_opsets, fallback)

    @property
    def overridable_weights(self) -> bool:
        return self.keep_initializers_as_inputs or not self.export_params


def checked_options(given: dict[str, Any], others: Mapping[str, Any]) -> Options:
    """Raise one ExportError that lists every problem."""
    given |= {name: given[name] or () for name in ("input_names", "output_names", "verify_inputs")}
    if problems := [*_other_problems(others), *_problems(given), *_custom_problems(given)]:
        raise ExportError(problems)
    axes = {
        name: spec
        if isinstance(spec, Mapping)
        else {axis: f"{name}_dynamic_axes_{n}" for n, axis in enumerate(spec, 1)}
        for name, spec in (given["dynamic_axes"] or {}).items()
    }
    given.update(dynamic_axes=axes, opset_version=checked_opset(given["opset_version"]))
    return Options(**given)


def checked_opset(opset: Any) -> int:
    if opset is None:
        return DEFAULT_OPSET
    if not hasattr(opset, "__index__") or opset not in OPSETS:
        raise ExportError(f"opset_version={opset!r} cannot be written. Pass an int from {OPSETS[0]} to {OPSETS[-1]}.")
    return operator.index(opset)


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1) or [name for name in known if name.startswith(word)]
    return f"Did you mean {close[0]!r}?" if close else ""


def _other_problems(others: Mapping[str, Any]) -> Iterator[Blocker]:
    for name, value in others.items():
        if name in _REFUSED:
            if getattr(value, "name", None) != "EVAL" and (value or hasattr(value, "name")):
                yield Blocker(f"{name}={value!r} is not supported.", _REFUSED[name])
        elif name not in _HARMLESS:
            known = [*(field.name for field in fields(Options)), "kwargs", "weights", *_HARMLESS, *_REFUSED]
            yield Blocker(f"export() has no option {name!r}.", suggestion(name, known))


def _problems(given: dict[str, Any]) -> Iterator[Blocker]:
    names: list[str] = []
    for option in ("input_names", "output_names"):
        listed = given[option]
        if isinstance(listed, list | tuple) and all(isinstance(name, str) and name for name in listed):
            names += listed
        else:
            yield Blocker(f"{option}={listed!r} must be a list of names that are not empty.")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        yield Blocker(f"{twice!r} stands twice in input_names and output_names.", "Give each its own name.")
    axes = given["dynamic_axes"]
    if axes and given["dynamic_shapes"] is not None:
        yield Blocker("dynamic_shapes and dynamic_axes are both given.", "Pass only one.")
    if axes and not (isinstance(axes, Mapping) and all(isinstance(x, Mapping | list | tuple) for x in axes.values())):
        yield Blocker(f"dynamic_axes={axes!r} must look like {{'input': {{0: 'batch'}}}}.")
    if not isinstance(given["verify_inputs"], list | tuple):
        yield Blocker("verify_inputs must be a list, each entry given like `args`.")
    elif given["verify_inputs"] and not given["verify"]:
        yield Blocker("verify_inputs is given, but verify=False.", "Leave out one of them.")
    for field in fields(Options):
        if str(field.type).startswith("bool") and given[field.name] not in (True, False, None):
            yield Blocker(f"{field.name}={given[field.name]!r} must be True or False.")


def _export_type(given: Any) -> Any:
    """A member of `torch.onnx.OperatorExportTypes`, or its name."""
    return getattr(given, "name", given) or "ONNX"


def _custom_problems(given: dict[str, Any]) -> Iterator[Blocker]:
    yield from table_problems(given.get("custom_translation_table") or {})
    if _export_type(kind := given.get("operator_export_type")) not in ("ONNX", "ONNX_ATEN_FALLBACK"):
        yield Blocker(f"operator_export_type={kind!r} is not supported.", "Use ONNX or ONNX_ATEN_FALLBACK.")
    versions = given.get("custom_opsets") or {}
    if not isinstance(versions, Mapping) or not all(
        isinstance(domain, str) and type(version) is int and version > 0 for domain, version in versions.items()
    ):
        yield Blocker(f"custom_opsets={versions!r} must look like {{'my.domain': 1}}.")
    elif not versions.keys().isdisjoint(["", "ai.onnx"]):
        yield Blocker("custom_opsets names the standard domain.", "Pass its version as opset_version=.")
    libraries = given.get("custom_op_libraries") or ()
    if not isinstance(libraries, list | tuple):
        yield Blocker(f"custom_op_libraries={libraries!r} must be a list of paths.")
    else:
        for path in libraries:
            if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
                yield Blocker(f"custom_op_libraries names {path!r}, which is not a file.")
