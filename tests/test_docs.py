"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.helpers import ROOT, needs_te, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def programs():
    for page in PAGES:
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            marks = [pytest.mark.te, needs_te(2)] if "pytorch as te" in code else []
            yield pytest.param(code, marks=marks, id=f"{page.stem}-{index}")


@pytest.mark.parametrize("program", list(programs()))
def test_code_runs(program, tmp_path):
    assert run_python(program, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_examples_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    scripts = [ROOT / path for path in re.findall(r"examples/\w+\.py", text)]
    assert [path for path in links + scripts if not path.exists()] == []
