import runpy
from pathlib import Path

import onnx
import onnxruntime
import pytest


@pytest.mark.skipif(
    not (onnx.__version__.startswith("1.24.") and onnxruntime.__version__.startswith("1.32.")),
    reason="the table describes the oldest releases that torchferry supports",
)
def test_the_table_is_what_its_script_generates():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "update_schemas.py"))
    assert script["TABLE"].read_text() == script["table_text"]()
