"""Every Python block of the README and the docs runs, a page's blocks in one namespace."""

import re
from pathlib import Path

import pytest

import jaxpca

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_code_blocks_execute(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        exec(compile(block, page.name, "exec"), namespace)


@every_page
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_reference_lists_every_public_name():
    api_reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in jaxpca.__all__ if f"`{name}" not in api_reference] == []
