"""The HTML page, driven in a real browser."""

import os
import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.viz.rendered import AWKWARD
from tinygrad_bp import Value, nn


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    stop = pytest.fail if os.environ.get("TINYGRAD_BP_FULL_TESTS") else pytest.skip
    if not (chromium and find_spec("playwright")):
        stop("needs playwright, and chromium on the PATH")
    from playwright.sync_api import Error, sync_playwright

    with sync_playwright() as playwright:
        try:  # Chromium crashes on a machine with no fonts, and Ubuntu's may be a stub that cannot start.
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page()
            page.set_content("<p>Any text, <code>翼长</code> too</p><button>Go</button><input>")
            page.screenshot()
        except Error as error:
            stop(f"this Chromium cannot show a page of plain text: {error}")
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    page, file = browser.new_page(), tmp_path / "graph.html"
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))

    def open_graph(y, **options):
        bp.draw(y, file, **options)
        page.goto(file.as_uri())
        return page

    yield open_graph
    page.close()
    assert complaints == []
    assert requests == [file.as_uri()]


def square_plus():
    x = Value(3.0, name="x")
    return x * x + x


def test_stepping_shows_each_formula_and_reveals_gradients_when_they_are_complete(visit):
    page = visit(square_plus())
    told, known = [], []
    for _ in range(4):
        page.keyboard.press("ArrowRight")
        told.append(page.inner_text("#step"))
        known.append([page.is_visible(f"#n{n} text:has-text('grad')") for n in range(3)])
    assert "Forward pass, step 1 of 2" in told[0] and "mul = x * x\n= 3 * 3\n= 9" in told[0]
    assert "Backward pass, step 2 of 2" in told[3] and "1 × 3 = 3" in told[3] and "add up to 7" in told[3]
    assert known == [[False] * 3, [False] * 3, [False, True, True], [True] * 3]
    page.click("#previous")
    assert page.inner_text("#step") == told[2]
    page.keyboard.press("Escape")
    assert page.locator(".later, .unknown, .current").count() == 0


def test_a_node_shows_its_details_by_click_or_by_keyboard(visit):
    page = visit(square_plus())
    page.click("#n0")
    details = page.inner_text("#details")
    assert "Gradient\n7.0" in details and "test_page.py:" in details and 'x = Value(3.0, name="x")' in details
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.inner_text("#details h2") == "mul"


def test_awkward_names_are_shown_and_found_as_typed(visit):
    page = visit(np.stack([Value(1.0, name=name) for name in AWKWARD]).sum())
    assert set(AWKWARD) <= set(page.locator("svg text").all_text_contents())
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search"
    for name in AWKWARD:
        page.fill("#search", name)
        assert page.inner_text("#details h2") == name
    page.fill("#search", "nothing like it")
    assert page.inner_text("#matches") == "No match"


def test_it_pans_and_zooms(visit):
    page = visit(square_plus())
    start = page.locator("#n0").bounding_box()
    page.mouse.move(300, 120)
    page.mouse.down()
    page.mouse.move(340, 150)
    page.mouse.up()
    page.keyboard.press("Shift+ArrowLeft")
    assert page.locator("#n0").bounding_box()["x"] == pytest.approx(start["x"] + 120, abs=1)
    page.keyboard.press("+")
    assert page.locator("#n0").bounding_box()["width"] == pytest.approx(1.3 * start["width"], rel=0.02)
    page.keyboard.press("0")
    assert page.locator("#n0").bounding_box() == pytest.approx(start, abs=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_finding_leads_to_its_node_and_folded_modules_can_be_stepped(visit):
    page = visit(np.log(-abs(nn.MLP([1, 3, 1])([1.0, 2.0]))).sum(), depth=0)
    page.click("#findings button")
    assert page.inner_text("#details h2") == "log"
    page.keyboard.press("End")
    assert "MLP" in page.inner_text("#step")
