"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/export.md", "docs/control-flow.md"])
def test_the_first_example_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(re.search(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())[1])
    runpy.run_path(str(script))
    assert re.search("Verified on|= Loop", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!http|#)([\w./-]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
