"""The manual and the docstrings: examples run, every public name is covered, and links resolve."""

import doctest
import inspect
import re
from functools import reduce
from pathlib import Path

import pytest
import torch

import paddle_ops
from tools.public_names import public_objects, signature

pytestmark = pytest.mark.wiring

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The test extra has these, but a machine without a network may not.
OPTIONAL = {"accelerate", "lightning", "onnx", "onnxruntime", "torch_geometric", "transformers"}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


PUBLIC = public_objects()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
each_name = pytest.mark.parametrize("name", PUBLIC)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """Each fenced block, after blank lines that make its line numbers those of the page."""
    text = read(page)
    for block in FENCED.finditer(text):
        if block[1] == language:
            yield "\n" * text.count("\n", 0, block.start(2)) + block[2]


def prose(page):
    return FENCED.sub("", read(page))


def headings(page):
    return re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)


def anchors(page):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings(page)}


def signature_of(name):
    return signature(name, reduce(getattr, name.split("."), paddle_ops))


@pytest.fixture(autouse=True)
def _leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@each_page
def test_examples_run(page):
    """A page's blocks run in order, in one namespace."""
    namespace = {"__name__": "__main__"}
    for source in blocks(page, "python"):
        try:
            exec(compile(source, page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise
            pytest.skip(f"needs {error.name}")


@each_page
def test_signatures_are_current(page):
    for block in blocks(page, "text"):
        for name, arguments in re.findall(r"^([\w.]+)(\([^()]*\))$", block, re.MULTILINE):
            if name.partition(".")[0] in paddle_ops.__all__:
                assert name + " ".join(arguments.split()) == signature_of(name)


@each_page
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), link


@each_name
def test_the_reference_has_a_heading(name):
    assert any(f"`{name}`" in title for page in PAGES for title in headings(page))


@pytest.mark.parametrize("name", ["SelectedRows", "SparseMatrix"])
def test_the_reference_lists_every_member(name):
    (page,) = (page for page in PAGES if f"`{name}`" in headings(page))
    members = [member for member in vars(PUBLIC[name]) if not member.startswith("_")]
    assert [m for m in members if not re.search(rf"`{m}[`(]", prose(page))] == []


@each_name
def test_the_docstring_has_an_example_and_all_examples_run(name):
    """Those of a class's methods too. They may use torch, and the names of the defining module."""
    member = PUBLIC[name]
    assert ">>> " in (member.__doc__ or "")
    names = {"torch": torch, **vars(inspect.getmodule(member))}
    runner, report = doctest.DocTestRunner(verbose=False), []
    for test in doctest.DocTestFinder().find(member, name, module=False, globs=names):
        runner.run(test, out=report.append)
    assert runner.tries > 0 and runner.failures == 0, "".join(report)
