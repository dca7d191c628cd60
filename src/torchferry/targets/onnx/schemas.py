"""What each opset's operators take, from the table that `scripts/update_schemas.py` generates."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import NamedTuple

from torchferry.graph import DType

_TABLE = json.loads(Path(__file__).with_suffix(".json").read_bytes())
IR_VERSIONS: dict[int, int] = {int(opset): ir for opset, ir in _TABLE["ir_versions"].items()}
OPSETS = range(min(IR_VERSIONS), max(IR_VERSIONS) + 1)


class Schema(NamedTuple):
    inputs: dict[str, str]  # Name to type parameter, in order. The last one may repeat.
    outputs: list[tuple[str, bool]]  # Type parameter, and whether it may be left out.
    attributes: dict[str, int]  # Name to AttributeProto's type.
    types: dict[str, frozenset[DType]]  # Type parameter to the dtypes that ONNX Runtime runs.


@functools.cache
def schema_of(op: str, opset: int) -> Schema | None:
    versions = [v for v in _TABLE["operators"].get(op, ()) if v["since"] <= opset]
    if not versions or "removed" in versions[-1]:
        return None
    entry = versions[-1]
    types = {dtype.name: frozenset([dtype]) for dtype in DType}
    types |= {name: frozenset(DType[t] for t in names) for name, names in entry["types"].items()}
    return Schema(dict(entry["inputs"]), entry["outputs"], entry["attributes"], types)
