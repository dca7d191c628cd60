"""Installed outside the checkout, the package runs the command. The build fetches its backend."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.download


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_command(source, tmp_path):
    pip, site = (sys.executable, "-m", "pip"), tmp_path / "site"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package)
    assert (site / "torchferry" / "py.typed").is_file()

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import torchferry; print(torchferry.__file__)", **outside).startswith(str(site))
    (tmp_path / "net.py").write_text("import torch\nmodel = torch.nn.Linear(3, 4)\n")
    arguments = ["export", "net.py:model", "--input", "x:float32[batch=2,3]", "-o", "m.onnx"]
    assert "Verified" in run(site / "bin" / "torchferry", *arguments, **outside)
    assert "float32[batch, 4]" in run(sys.executable, "-m", "torchferry", "inspect", "m.onnx", **outside)
