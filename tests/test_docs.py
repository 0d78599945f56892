"""The manual's code runs, and its links lead somewhere."""

import importlib
import inspect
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


@pytest.fixture(scope="module")
def api():
    pytest.importorskip("docstring_parser")
    return importlib.import_module("docs.write_api")


def test_the_api_reference_is_current(api):
    assert api.PAGE.read_text() == api.page(), "run python docs/write_api.py"


def test_every_exported_name_gives_its_arguments_and_result(api):
    for name, value in (each for module in api.MODULES for each in api.exported(module)):
        if not callable(value):
            continue
        doc = api.parsed(value)
        described = {each.arg_name.strip("*") for each in doc.params if each.args[0] == "param"}
        assert doc.short_description, name
        assert described == {each.name for each in api.parameters_of(value) or ()}, name
        if not inspect.isclass(value):
            assert bool(doc.returns) == (value.__annotations__["return"] is not None), name
