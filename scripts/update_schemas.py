"""Regenerate the table of ONNX operators from `onnx.defs` and ONNX Runtime's CPU kernels.

The product reads this table, since importing onnx takes longer than most exports, and so that a
file's bytes do not depend on which runtime is installed.
"""

import json
from collections import defaultdict
from pathlib import Path

import onnx
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from torchferry.graph import DType

TABLE = Path(__file__).parents[1] / "src/torchferry/targets/onnx/schemas.json"
OPSETS = range(9, 29)  # The newest is the newest that ONNX Runtime loads.
DTYPES = {f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})": dtype.name for dtype in DType}
OPTION = onnx.defs.OpSchema.FormalParameterOption


def runnable_types(schema, kernels):
    """For each type parameter, the dtypes that both the standard and ONNX Runtime allow."""
    since = schema.since_version
    # A kernel without a last version serves only the version that it starts at.
    matching = [
        k for k in kernels if k.version_range[0] == since or k.version_range[0] < since <= k.version_range[1] < 1000
    ]
    types = {}
    for constraint in schema.type_constraints:
        name, allowed = constraint.type_param_str, set(constraint.allowed_type_strs)
        built = {t for kernel in matching for t in kernel.type_constraints.get(name, allowed)}
        # A function body may be naive: that of ReduceLogSumExp overflows where its older kernel does not.
        if not kernels and schema.has_function:
            built = {"tensor(float)"}
        if "tensor(float)" in built:
            built.add("tensor(float16)")  # ONNX Runtime inserts these casts itself.
        types[name] = sorted(DTYPES[t] for t in allowed & built if t in DTYPES)
    return types


def describe(schema, kernels):
    return {
        "since": schema.since_version,
        "inputs": [[formal.name, DTYPES.get(formal.type_str, formal.type_str)] for formal in schema.inputs],
        "outputs": [[DTYPES.get(f.type_str, f.type_str), f.option == OPTION.Optional] for f in schema.outputs],
        "attributes": {name: int(attribute.type) for name, attribute in sorted(schema.attributes.items())},
        "types": runnable_types(schema, kernels),
    }


def table_text():
    kernels = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            kernels[kernel.op_name].append(kernel)
    entries = []
    for name in sorted({s.name for s in onnx.defs.get_all_schemas() if not s.domain}):
        schemas = [onnx.defs.get_schema(name, opset) for opset in OPSETS if onnx.defs.has(name, opset)]
        versions = {s.since_version: None if s.deprecated else describe(s, kernels[name]) for s in schemas}
        lines = [json.dumps(v or {"since": since, "removed": True}) for since, v in versions.items()]
        if lines:
            entries.append(f'"{name}": [\n  ' + ",\n  ".join(lines) + "]")
    ir_versions = {o: onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", o)]) for o in OPSETS}
    return f'{{"ir_versions": {json.dumps(ir_versions)},\n"operators": {{\n' + ",\n".join(entries) + "}}\n"


if __name__ == "__main__":
    TABLE.write_text(table_text())
