"""The code in the manual and the docstrings runs, and the manual's links lead somewhere."""

import doctest
import importlib
import inspect
import json
import os
import re
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest

import tinygrad_bp as bp
from tinygrad_bp.autograd import backward, value

ROOT = Path(__file__).parent.parent
MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")])
# test_lessons.py runs the code of the lessons.
PAGES = MANUAL + sorted([*ROOT.glob("docs/lessons/*.md"), *ROOT.glob("docs/lessons/*.ipynb")])
PACKAGE = Path(bp.__file__).parent
WITH_DOCTESTS = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>>" in path.read_text("utf-8")
)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


def skip_for_a_missing_extra(error):
    if isinstance(error, ImportError) and not os.environ.get("TINYGRAD_BP_FULL_TESTS"):
        pytest.skip(str(error))


def code_and_prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
        code, prose = (
            [source for kind, source in cells if kind == wanted] for wanted in ("code", "markdown")
        )
        return code, "\n".join(prose)
    code = [textwrap.dedent(block) for language, block in FENCE.findall(text) if language == "python"]
    return code, FENCE.sub("", text)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", code_and_prose(page)[1], re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def run_block(block, file, namespace):
    file.write_text(block, "utf-8")  # A real file, so that tracebacks and diagnose quote it.
    importlib.invalidate_caches()  # A block may import what an earlier one exported.
    try:
        exec(compile(block, file, "exec"), namespace)
    except ImportError as error:
        skip_for_a_missing_extra(error)
        raise


@pytest.mark.parametrize("page", [page for page in MANUAL if code_and_prose(page)[0]], ids=name_of)
def test_the_code_on_a_page_runs_in_order(page, tmp_path):
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_and_prose(page)[0], 1):
        run_block(block, tmp_path / f"block_{number}.py", namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_and_pictures_exist(page):
    prose = re.sub(r"`[^`\n]*`", "", code_and_prose(page)[1])
    for link in re.findall(r'(?:\]\(|(?:src|href)=")(?![a-z]+:)([^)" ]+)', prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), link


def test_the_source_walk_quotes_the_engine_whole():
    page = (ROOT / "docs/source-walk.md").read_text("utf-8")
    quoted = [block for language, block in FENCE.findall(page) if language == "py"]
    assert quoted == list(
        map(
            inspect.getsource,
            (value.apply, value.node, backward.input_grads, backward.propagate, backward.like_input),
        )
    )


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples_give_what_they_show(module):
    try:
        for example in doctest.DocTestFinder().find(importlib.import_module(module)):
            doctest.DebugRunner(verbose=False).run(example)
    except ImportError as error:
        skip_for_a_missing_extra(error)
        raise
    except doctest.UnexpectedException as failure:
        skip_for_a_missing_extra(failure.exc_info[1])
        raise failure.exc_info[1] from None
    except doctest.DocTestFailure as failure:
        pytest.fail(
            f"{failure.test.name}: {failure.example.source}gave\n{failure.got}not\n{failure.example.want}"
        )
