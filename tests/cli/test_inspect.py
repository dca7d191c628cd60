import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from command import refusal, run
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import torchferry
from torchferry.cli import onnx_file

SOURCE = os.environ | {"PYTHONPATH": os.path.dirname(torchferry.__path__[0])}


def port(name, shape=("batch", 3, None), dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model(name="x", weight=None, depth=1):
    weight = weight or numpy_helper.from_array(np.ones((3, 400), np.float32), "w")
    node = helper.make_node("Gelu", ["sum"], ["y"], domain="com.example")
    for _ in range(depth):
        node = helper.make_node("If", ["flag"], ["y"], then_branch=helper.make_graph([node], "inner", [], []))
    nodes = [helper.make_node("Add", [name, "w"], ["sum"]), node]
    inputs = [port(name), port("flag", (), TensorProto.BOOL), port("w", (3, 400))]
    graph = helper.make_graph(nodes, "main", inputs, [port("y", None)], [weight])
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.example", 1)]
    return helper.make_model(graph, opset_imports=opsets, producer_name="someone", ir_version=8)


def written(path, proto):
    path.write_bytes(proto.SerializeToString())
    return path


def stored_at(location, length=4800):
    weight = TensorProto(name="w", dims=[3, 400], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value=location)
    weight.external_data.add(key="length", value=str(length))
    return weight


def test_it_reports_what_the_file_says(tmp_path):
    path = written(tmp_path / "m.onnx", model())
    assert run("inspect", path, "--json").report == {
        "status": "ok",
        "path": str(path),
        "size": path.stat().st_size,
        "data_files": {},
        "producer": "someone",
        "ir_version": 8,
        "opset": 13,
        "opsets": {"ai.onnx": 13, "com.example": 1},
        "inputs": [
            {"name": "x", "dtype": "float32", "shape": ["batch", 3, None]},
            {"name": "flag", "dtype": "bool", "shape": []},
        ],
        "outputs": [{"name": "y", "dtype": "float32", "shape": None}],
        "parameters": 1200,
        "nodes": 3,
        "operators": {"Add": 1, "If": 1, "com.example::Gelu": 1},
    }
    shown = " ".join(run("inspect", path).out.split())
    assert all(part in shown for part in ("Opset 13", "x float32[batch, 3, ?]", "Add 1", "1,200"))


def test_names_stay_text(tmp_path):
    name = '[/bold] "é" :smile: \x1b[2J'
    path = written(tmp_path / "it's [red]名.onnx", model(name))
    assert run("inspect", path, "--json").report["inputs"][0]["name"] == name
    shown = run("inspect", path).out
    assert '[/bold] "é" :smile: \\x1b[2J' in shown and str(path) in shown and "\x1b" not in shown
    assert "[/red]" in refusal("inspect", "[/red].onnx") and "[/red]" in refusal("inspect", path, "--[/red]")


def test_weights_are_not_loaded(tmp_path):
    path = written(tmp_path / "m.onnx", model(weight=numpy_helper.from_array(np.zeros(2**23, np.float32), "w")))
    tracemalloc.start()
    found, peak = onnx_file.read(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.parameters == 2**23 and peak < 2**20


def test_help_and_inspect_do_without_torch(tmp_path):
    for arguments in (["export", "--help"], ["inspect", written(tmp_path / "m.onnx", model())]):
        command = [sys.executable, "-X", "importtime", "-m", "torchferry", *arguments]
        ran = subprocess.run(command, capture_output=True, text=True, env=SOURCE, check=True)
        imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
        assert "typer" in imported and not imported & {"torch", "numpy", "onnx"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_report_that_cannot_be_written(tmp_path, options):
    command = [sys.executable, "-m", "torchferry", "inspect", written(tmp_path / "m.onnx", model()), *options]
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        ran = [subprocess.run(command, stdout=x, stderr=subprocess.PIPE, text=True, env=SOURCE) for x in (full, closed)]
    assert [(x.returncode, x.stderr) for x in ran] == [
        (2, "Error: Cannot write the report: No space left on device.\n"),
        (0, ""),
    ]


def test_external_data_is_counted_and_checked(tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(model(), path, save_as_external_data=True, location=data.name)
    assert run("inspect", path, "--json").report["size"] == path.stat().st_size + 4800
    data.write_bytes(bytes(100))
    assert "'m.data' is cut short" in refusal("inspect", path)
    data.unlink()
    assert "missing" in run("inspect", path).out
    assert "not beside it" in refusal("verify", "any.py:model", path)


@pytest.mark.parametrize("location", ["../w", "a/../../w", "..\\w", "C:\\w", "{absolute}", "link", ""])
def test_external_data_must_stay_in_the_folder(tmp_path, location):
    (tmp_path / "w").write_bytes(bytes(4800))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "w")
    weight = stored_at(location.format(absolute=tmp_path / "w"))
    in_a_node = model()
    in_a_node.graph.node[1].attribute[0].g.node.append(helper.make_node("Constant", [], ["c"], value=weight))
    for proto in (model(weight=weight), in_a_node):
        assert "outside its folder" in refusal("verify", "any.py:model", written(folder / "m.onnx", proto))


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (blobs / "2").write_bytes(bytes(4800))
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "m.onnx").symlink_to(written(blobs / "1", model(weight=stored_at("m.data"))))
    (snapshot / "m.data").symlink_to(blobs / "2")
    assert onnx_file.read(snapshot / "m.onnx").data_files == {"m.data": 4800}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04", "PyTorch or numpy"),
        (b"<html></html>", "not a valid ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (model().SerializeToString()[:2000], "cut short"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(tmp_path, content, cause):
    (path := tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal("inspect", path)
    assert cause in run("inspect", path, "--json", code=2).report["message"]


def test_folders_and_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    assert "not a regular file" in refusal("inspect", tmp_path)
    os.truncate(path := written(tmp_path / "large.onnx", model()), 2**31 + 1)
    assert "over 2 GB" in refusal("inspect", path)
    monkeypatch.setattr(onnx_file, "_MOST_FIELDS", 100)
    path.write_bytes(b"\x08\x01" * 200)
    assert "over 100 entries" in refusal("inspect", path)
    deep = model(depth=0)
    graph = deep.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "inner"
    assert "nest over 32 deep" in refusal("inspect", written(path, deep))


@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path, data):
    content = bytearray(model(weight=stored_at("m.data")).SerializeToString())
    for place in data.draw(st.lists(st.integers(0, len(content) - 1), max_size=4)):
        content[place] = data.draw(st.integers(0, 255))
    (path := tmp_path / "m.onnx").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        assert onnx_file.read(path).opsets
    except torchferry.ExportError as error:
        assert str(path) in str(error)
