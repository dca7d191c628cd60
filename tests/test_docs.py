"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from command import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = """
import torch, torchferry
model, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU()).eval(), torch.randn(2, 3)
"""
CUSTOM_OPERATOR = """
library = torch.library.Library("mylib", "FRAGMENT")
library.define("soft_clip(Tensor x, float limit) -> Tensor")
"""
PROGRAMS = """
torch.jit.script(model).save("model.pt")
torch.export.save(torch.export.export(model, (x,)), "model.pt2")
"""
LANGUAGE_MODEL = """
import torch, torchferry, transformers, types
from command import run
config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2)
(model := transformers.GPT2LMHeadModel(config).eval()).save_pretrained("checkpoint")
input_ids = prompt = torch.randint(30, (1, 3))
next_ids, tokenizer = prompt[:, :2], lambda text: types.SimpleNamespace(input_ids=[1, 2, 3])
"""
# What a page's examples take for granted, and then what must hold after them.
AROUND = {
    "contributing.md": ("import torch\nimport torch.nn.functional as F\nfrom harness import check", ""),
    "custom-operators.md": (
        SMALL + CUSTOM_OPERATOR,
        "import onnx\nassert onnx.load('model.onnx').graph.node[-1].domain == 'com.microsoft'",
    ),
    "hub-models.md": (LANGUAGE_MODEL + "run('export', 'checkpoint', '-o', 'm.onnx')", "assert len(tokens) == 43"),
    "large-models.md": (LANGUAGE_MODEL, "assert result.verification.inputs"),
    "other-models.md": (SMALL + PROGRAMS, ""),
    "runtimes.md": (
        SMALL + "torchferry.export(model, x, 'm.onnx', input_names=['x'])\nwant = model(x)",
        "torch.testing.assert_close(torch.from_numpy(y), want)",
    ),
}


def examples(page):
    """Without translations and rules: those show one that the source has, and cannot be registered twice."""
    return [code for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text()) if not code.startswith("@")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = AROUND.get(page.name, ("", ""))
    (script := tmp_path / "example.py").write_text("\n".join([before, *examples(page), after]))
    runpy.run_path(str(script))


def test_the_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my model.py").write_text("import torch\ndef build(): return torch.nn.Linear(3, 2)")
    commands = re.findall(r"(?m)^torchferry ((?!.*hf:).*)", (ROOT / "docs" / "command.md").read_text())
    assert len(commands) > 3 and all(run(*shlex.split(command)).out for command in commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!http|#)([\w./-]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
