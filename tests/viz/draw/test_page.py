"""The HTML page, opened from a file in a real browser, and judged by what is visible."""

import html
import json
import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.viz.draw import models
from tests.viz.rendered import AWKWARD, needs_graphviz
from tinygrad_bp import Value, nn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 750}
SIZES = [{"width": 360, "height": 640}, {"width": 667, "height": 375}, DESKTOP]
FIREFOX = shutil.which("firefox") or shutil.which("firefox-esr")
at_both_sizes = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
with_both_layouts = pytest.mark.parametrize("layout", ["dot", "bundled"], indirect=True)
# With no graphics card, Chromium would spend time emulating one.
LEAN = ["--disable-gpu", "--disable-software-rasterizer"]

# Whether all of an element can be seen: it is drawn, and neither the window nor its pane cuts it off.
IN_VIEW = """(element) => {
  const box = element.getBoundingClientRect();
  const pane = (element.closest("main, aside") ?? document.body).getBoundingClientRect();
  return element.checkVisibility({ opacityProperty: true, visibilityProperty: true })
    && box.left >= Math.max(0, pane.left) - 1 && box.right <= Math.min(innerWidth, pane.right) + 1
    && box.top >= Math.max(0, pane.top) - 1 && box.bottom <= Math.min(innerHeight, pane.bottom) + 1;
}"""
# For each step: its text, the words of the drawing that are in view, their least size, and any cropped text.
WALK = f"""async (openAll) => {{
  const inView = {IN_VIEW}, seen = [], opened = new Set(), next = document.getElementById("next");
  const isShown = (element) => element.checkVisibility({{ opacityProperty: true, visibilityProperty: true }});
  const overlaps = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  const [step, graph, panel] = ["#step", "main", "aside"].map((name) => document.querySelector(name));
  while (next.getAttribute("aria-disabled") !== "true") {{
    next.click();
    const open = document.getElementById("open"), text = step.innerText;
    if (openAll && !open.hidden && !opened.has(text)) opened.add(text), open.click();
    await null;
    const pane = graph.getBoundingClientRect(), room = panel.getBoundingClientRect().left + panel.clientWidth;
    const words = [...graph.querySelectorAll("text")]
      .filter((text) => isShown(text) && overlaps(text.getBoundingClientRect(), pane));
    const cropped = words.filter((text) => !inView(text)).map((text) => text.textContent);
    const walker = document.createTreeWalker(step, NodeFilter.SHOW_TEXT), range = new Range();
    while (walker.nextNode())
      for (const number of walker.currentNode.data.matchAll(/-?\\b\\d[\\d.]*(e-?\\d+)?/g)) {{
        range.setStart(walker.currentNode, number.index);
        range.setEnd(walker.currentNode, number.index + number[0].length);
        const lines = [...range.getClientRects()].filter((box) => box.width);
        if (lines.length > 1 || lines[0]?.right > room + 1) cropped.push(number[0]);
      }}
    const own = [...graph.querySelectorAll(".current text")]
      .filter((text) => text.checkVisibility({{ visibilityProperty: true }}));
    seen.push({{
      text: step.querySelector("div").innerText, cropped, isFramed: own.every(inView),
      words: words.map((text) => text.textContent.trim()),
      smallest: Math.min(...words.map((text) => text.getAttribute("font-size") * text.getScreenCTM().a)),
    }});
  }}
  return seen;
}}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    stop = pytest.fail if os.environ.get("TINYGRAD_BP_FULL_TESTS") else pytest.skip
    if not (chromium and find_spec("playwright")):
        stop("needs playwright, and chromium on the PATH")
    from playwright.sync_api import Error, sync_playwright

    with sync_playwright() as playwright:
        try:  # Chromium crashes on a machine with no fonts, and Ubuntu's may be a stub that cannot start.
            browser = playwright.chromium.launch(executable_path=chromium, args=LEAN)
            page = browser.new_page()
            page.set_content("<p>Any text, <code>翼长</code> too</p><button>Go</button><input>")
            page.screenshot()
            page.close()
        except Error as error:
            stop(f"this Chromium cannot show a page of plain text: {error}")
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since a new one takes longer than most of them."""
    page = browser.new_page(has_touch=True)
    page.complaints, page.requests_made = [], []
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(error))
    page.on("request", lambda request: page.requests_made.append(request.url))
    page.set_default_timeout(10_000)
    return page


@pytest.fixture
def layout(request, monkeypatch):
    if request.param == "bundled":
        pytest.importorskip("pygraphviz")
        monkeypatch.setenv("PATH", "")
    elif not shutil.which("dot"):
        pytest.skip("needs dot on the PATH")


@pytest.fixture
def visit(tab, tmp_path):
    file = tmp_path / "graph.html"
    tab.complaints.clear(), tab.requests_made.clear()

    def open_graph(y, size=DESKTOP, **options):
        bp.draw(y, file, **options)
        tab.set_viewport_size(size)
        tab.goto(file.as_uri())
        return tab

    yield open_graph
    assert tab.complaints == []
    assert set(tab.requests_made) == {file.as_uri()}


def card(page, name):
    return page.get_by_role("button", name=name, exact=True)


def in_view(locator):
    return locator.count() > 0 and locator.evaluate_all(f"all => all.every({IN_VIEW})")


def visible_words(page):
    shown = "all => all.filter(t => t.checkVisibility({visibilityProperty: true})).map(t => t.textContent)"
    return [words.strip() for words in page.locator(".node text, .edge text").evaluate_all(shown)]


def square_plus():
    x = Value(3.0, name="x")
    y = x * x + x
    return y


def scalar_2_2_1():
    x1, x2 = Value(1.78), Value(1.14)
    h1 = (Value(0.1) * x1 + Value(0.2) * x2 + Value(0.1)).sigmoid()
    h2 = (Value(-0.3) * x1 + Value(0.4) * x2 + Value(0.2)).sigmoid()
    return ((Value(0.5) * h1 + Value(-0.6) * h2 + x1).sigmoid() - 0.9) ** 2


def layered_2_2_1():
    model = nn.Sequential(nn.Linear(2, 2, rng=0), nn.Sigmoid(), nn.Linear(2, 1, rng=0), nn.Sigmoid())
    return nn.sse_loss(model([[0.5, 1.0], [1.0, -1.0], [0, 1], [1, 1]]), [0, 1, 1, 0])


def small_recurrent():
    return nn.RNN(1, 2, rng=0)([[0.5], [-1.0]])[0].sum()


def sixty_terms(spoilt=None):
    values = [Value(np.nan if n == spoilt else n / 60, name=f"v{n}") for n in range(60)]
    return sum((v * v).tanh() for v in values)


@with_both_layouts
def test_nothing_shows_before_its_step(visit, layout):
    y = square_plus()
    y.backward(), y.backward()
    page = visit(y)
    assert {"9", "12", "grad 7", ".grad holds 14", "1 × 3 = 3"} <= set(visible_words(page))
    page.click("#next")
    assert "inputs" in page.inner_text("#step")
    before, news, told, details = set(visible_words(page)), [], [], []
    assert before == {"x", "3", "mul", "x * x", "y", "mul + x"}
    for _ in range(4):
        page.keyboard.press("ArrowRight")
        news.append(set(visible_words(page)) - before)
        before |= news[-1]
        told.append(page.inner_text("#step"))
        card(page, "x").click()
        details.append(page.inner_text("#details"))
    assert news == [{"9"}, {"12"}, {"grad 1", "1 × 1 = 1"}, {"grad 7", ".grad holds 14", "1 × 3 = 3"}]
    assert [("Gradient\n7.0" in text, "holds\n14.0" in text) for text in details[2:]] == [(0, 0), (1, 1)]
    assert "Forward pass, step 1 of 2" in told[0] and "mul = x * x\n= 3 * 3\n= 9" in told[0]
    assert "7" not in told[2] and "Backward pass, step 2 of 2" in told[3] and "total: 7" in told[3]
    assert page.is_disabled("#next")
    page.click("#previous")
    assert page.inner_text("#step") == told[2] and page.is_enabled("#next")


def assert_readable(steps):
    assert steps[0]["text"].startswith("The inputs") and len(steps) >= 10
    for step in steps:
        assert step["cropped"] == [] and step["isFramed"], step
        assert step["words"] and step["smallest"] >= 9, step


@pytest.mark.parametrize(
    ("network", "layout"),
    [(scalar_2_2_1, "bundled"), (layered_2_2_1, "dot"), (small_recurrent, "bundled")],
    indirect=["layout"],
)
def test_at_each_step_and_size_no_number_is_cropped_and_the_text_can_be_read(visit, layout, network):
    page = visit(network())
    for size in SIZES:
        page.set_viewport_size(size)
        page.keyboard.press("Escape")
        assert in_view(page.locator("header button, header input"))
        assert_readable(steps := page.evaluate(WALK, True))
    for step in steps[1:]:  # A large screen has room for the inputs too. A layer's weights have no cards.
        sent_to = re.findall(r"^to ([^,\n]+)", step["text"], re.MULTILINE)
        assert set(sent_to) <= set(step["words"]) or network is small_recurrent, step
    page.click("#all")
    assert in_view(page.locator("svg text"))


@needs_graphviz
@pytest.mark.skipif(not FIREFOX, reason="needs firefox on the PATH")
def test_in_firefox_too(tmp_path):
    """Playwright cannot drive a stock Firefox, so a page walks through its frames and prints the result."""
    pages = [bp.draw(make(), interactive=True).page() for make in (layered_2_2_1, small_recurrent)]
    frames = [
        f'<iframe width={size["width"]} height={size["height"]} srcdoc="{html.escape(page)}"></iframe>'
        for page in pages
        for size in SIZES
    ]
    script = f"""onload = async () => {{
      for (const frame of document.querySelectorAll("iframe"))
        dump(`steps ${{JSON.stringify(await frame.contentWindow.eval({json.dumps(WALK)})(true))}}\\n`);
    }}"""
    file = tmp_path / "frames.html"
    file.write_text(f'<meta charset="utf-8">{"".join(frames)}<script>{script}</script>', encoding="utf-8")
    (tmp_path / "user.js").write_text('user_pref("browser.dom.window.dump.enabled", true);')
    options = ["--headless", "--profile", tmp_path, "--screenshot", tmp_path / "frames.png"]
    done = subprocess.run([FIREFOX, *options, file.as_uri()], capture_output=True, timeout=120)
    if not (tmp_path / "frames.png").exists():
        pytest.skip(f"this Firefox cannot show a page: {done.stderr[-200:]}")
    walks = re.findall(rb"^steps (.*)", done.stdout, re.MULTILINE)
    assert len(walks) == len(frames)
    for steps in walks:
        assert_readable(json.loads(steps))


def test_a_layer_opens_into_its_time_steps_and_stepping_goes_on_outside_it(visit):
    page = visit(small_recurrent())
    page.keyboard.press("End")
    assert page.inner_text("#place") == "RNN" and "to weight_hh_l0, 2 uses in here" in page.inner_text(
        "#step"
    )
    page.keyboard.press("o"), page.keyboard.press("ArrowRight")
    assert page.inner_text("#place") == "RNN, time step 2 of 2"
    assert "use 2 of 2, running sum" in page.inner_text("#step")
    page.click("#open")
    assert "h_2 = tanh(" in page.inner_text("#step")
    while page.inner_text("#place").endswith("2 of 2"):
        page.keyboard.press("ArrowRight")
    assert page.inner_text("#place") == "RNN, time step 1 of 2" and page.is_visible("#open")
    page.keyboard.press("Escape")
    assert page.inner_text("#place") == "RNN" and page.is_hidden("#close")


def test_search_finds_layers(visit):
    page = visit(layered_2_2_1())
    page.fill("#search", "2: lin")
    assert page.inner_text("#details h2") == "linear_2" and "2: Linear starts here" in page.inner_text(
        "#matches"
    )


def test_the_keyboards_focus_is_always_in_view(visit):
    page = visit(small_recurrent(), SIZES[0])
    focused = page.locator(":focus")
    page.focus("#next")
    for key in ["End", "Enter", "o", "ArrowRight", "o", *["Tab"] * 12, "ArrowRight", "Home", *["Tab"] * 3]:
        page.keyboard.press(key)
        assert in_view(focused), key
    page.focus("#close")
    for key in ["Enter", "Enter", "/", "R", "N", "Escape"]:
        page.keyboard.press(key)
        assert in_view(focused), key
    assert focused.get_attribute("aria-label") == "RNN" and page.is_hidden("#matches")


def test_a_node_shows_its_details_by_click_or_by_keyboard(visit):
    page = visit(square_plus())
    card(page, "x").click()
    details = page.inner_text("#details")
    assert "Gradient\n7.0" in details and "test_page.py:" in details and 'x = Value(3.0, name="x")' in details
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.inner_text("#details h2") == "mul"


def test_the_current_the_open_and_the_focused_node_look_different(visit):
    page = visit(square_plus())
    page.keyboard.press("End")
    card(page, "y").click()
    page.keyboard.press("Shift+Tab"), page.keyboard.press("Shift+Tab")
    looks = """node => [...node.querySelectorAll("rect")].map((rect) => getComputedStyle(rect))
        .filter((s) => s.visibility == "visible")
        .map((s) => `${s.fill} ${s.stroke} ${s.strokeDasharray}`).join()"""
    found = {card(page, name).evaluate(looks) for name in ("x", "mul", "y")}
    assert len(found) == 3 and all(found)


@with_both_layouts
def test_awkward_names_and_fixed_inputs_are_found_as_typed(visit, layout):
    long = "a" + "long" * 75
    page = visit(nn.mse_loss(np.stack([Value(1.0, name=name) for name in [*AWKWARD, long]]), np.arange(14.0)))
    assert set(AWKWARD) <= set(page.locator("svg text").all_text_contents())
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search"
    for name in [*AWKWARD, long, "target"]:
        page.fill("#search", f"{name} ")
        assert page.inner_text("#details h2") == name
    assert "13" in page.inner_text("#details")
    page.fill("#search", "nothing like it")
    assert page.inner_text("#matches") == "No match" and page.is_hidden("#details")


def test_a_graph_of_240_nodes_is_kept_whole(visit):
    page = visit(sixty_terms())
    page.fill("#search", "v0")
    assert in_view(card(page, "v0")) and "left out" not in page.inner_text("body")
    assert page.locator(".node").count() >= 240


def test_the_panel_and_the_search_say_what_is_left_out_and_a_findings_node_is_kept(visit):
    page = visit(sixty_terms(spoilt=0), max_nodes=100)
    assert "Showing 100 of 240 nodes; 140 left out" in page.inner_text("aside")
    page.click("#findings button")
    assert in_view(card(page, "v0"))
    page.fill("#search", "v30")
    assert page.inner_text("#matches") == "v30 left out" and page.is_hidden("#details")


def test_it_pans_and_zooms(visit):
    page = visit(square_plus())
    start = card(page, "x").bounding_box()
    page.mouse.move(300, 120)
    page.mouse.down()
    page.mouse.move(340, 150)
    page.mouse.up()
    page.keyboard.press("Shift+ArrowLeft")
    assert card(page, "x").bounding_box()["x"] == pytest.approx(start["x"] + 120, abs=1)
    page.keyboard.press("+")
    assert card(page, "x").bounding_box()["width"] == pytest.approx(1.3 * start["width"], rel=0.02)
    page.keyboard.press("0")
    assert card(page, "x").bounding_box() == pytest.approx(start, abs=1)


def test_on_a_phone_pinching_zooms_and_the_panel_shows_what_was_asked_for(visit):
    page = visit(layered_2_2_1(), PHONE)
    start, touch = card(page, "0.weight").bounding_box(), page.context.new_cdp_session(page)
    for kind, gap in [("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", None)]:
        fingers = [{"x": 195 + side * gap, "y": 200} for side in (-1, 1)] if gap else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    page.evaluate("new Promise(requestAnimationFrame)")
    assert card(page, "0.weight").bounding_box()["width"] == pytest.approx(2 * start["width"], rel=0.05)
    page.keyboard.press("End")
    card(page, "0.weight").tap()
    assert in_view(page.locator("#details h2, #details dd:has-text('[[')").first)
    assert not in_view(page.locator("#step"))
    page.click("#previous")
    assert in_view(page.locator("#step"))


@at_both_sizes
def test_a_finding_quotes_where_the_fault_began_and_keeps_its_remedy_in_view(visit, size):
    scores = Value(np.ones((30, 30)))
    scores.data[12, 7] = 800
    powers = np.exp(scores)
    page = visit((powers / powers.sum()).sum(), size)
    page.click("#findings button")
    assert in_view(page.locator("#findings button").first.get_by_text("powers = np.exp(scores)"))
    assert in_view(page.get_by_text("Use softmax, logsumexp")) and in_view(card(page, "powers"))
    assert "1 of 900 infinite, at [12, 7]" in page.inner_text("#details")
    page.keyboard.press("Home")
    assert page.is_hidden("#findings") and "inf begins here" not in visible_words(page)


def test_matrices_do_not_wrap_in_the_middle_of_a_row(visit):
    w = Value(np.random.default_rng(0).normal(size=(4, 9)))
    page = visit((w[:, :4] / 7).sum(), PHONE)
    lines = """all => all.map((element) =>
      new Set([...element.querySelectorAll(".number")].map((n) => n.getBoundingClientRect().top)).size)"""
    page.fill("#search", "w")
    assert page.locator("#details .numbers").evaluate_all(lines) == [4, 4]
    for _ in range(3):
        page.click("#next")
    assert page.locator("#step .row").evaluate_all(lines) == [1] * 8


def test_without_gradients_there_is_no_backward_pass(visit):
    for y, gradients in [(square_plus(), False), (-Value([1, 2]), True)]:
        page = visit(y, gradients=gradients)
        assert "backward" not in page.inner_text("aside").lower()
        assert all(step["text"].startswith("Forward") for step in page.evaluate(WALK)[1:])


def test_folded_modules_can_be_stepped_and_searched_into(visit):
    page = visit(nn.MLP([1, 3, 1], rng=0)([1.0, 2.0]).sum(), depth=0)
    page.keyboard.press("End")
    assert "MLP" in page.inner_text("#step")
    page.fill("#search", "2.bias")
    assert page.inner_text("#details h2") == "MLP" and "2.bias is in this box" in page.inner_text("#matches")


def test_jupyter_gets_a_page_that_works_beside_another(tab, tmp_path):
    y = square_plus()
    drawings = bp.draw(y, interactive=True), bp.draw(y, tmp_path / "graph.html")
    tab.set_viewport_size(DESKTOP)
    frames = "".join(drawing._repr_mimebundle_()["text/html"] for drawing in drawings)
    tab.set_content(f"<div hidden>{frames}</div>")  # as a cell that is not on screen yet
    tab.evaluate("document.querySelector('div').hidden = false")
    first, second = (tab.frame_locator("iframe").nth(n) for n in range(2))
    for frame in (first, second):
        frame.locator("#step h2", has_text="Graph of y").wait_for()
    first.locator("#next").dblclick()
    assert in_view(card(first, "x").locator("text").first) and in_view(
        card(first, "mul").locator("text").first
    )
    assert "step 1 of 2" in first.locator("#step").inner_text()
    assert "Graph of y" in second.locator("#step").inner_text()


def test_jupyter_shrinks_a_wide_picture_to_the_cell_and_leaves_a_small_one(tab):
    wide, small = nn.MLP([2, 4, 4, 1], rng=0)(np.ones((5, 2))).sum(), Value(1.0)
    images = "".join(bp.draw(y)._repr_mimebundle_()["text/html"] for y in (wide, small))
    tab.set_content(f'<div style="width: 700px">{images}</div>')
    wide, small = tab.evaluate("[...document.images].map((image) => [image.width, image.naturalWidth])")
    assert wide[0] == 700 < wide[1] and 0 < small[0] == small[1] < 700


def test_all_views_share_one_scale_that_round_off_does_not_stretch(visit):
    x = models.numbers(5, 2, 8)
    page = visit((nn.MultiheadAttention(8, 2, rng=0)(x, x, x)[0] ** 2).mean())
    legend = page.locator("svg text")
    outside = re.search(r"from((?:\|[^|]+){5})", "|".join(legend.all_text_contents()))[1]
    card(page, "MultiheadAttention").dblclick()
    assert page.is_visible("#close")
    assert outside in "|".join(legend.all_text_contents())
    assert float(outside.split("|")[1]) > 1e-8


def test_a_double_click_opens_a_layer_though_the_first_click_zooms_to_it(visit):
    page = visit(nn.Sequential(nn.LayerNorm(2), *(nn.Tanh() for _ in range(12)))([1.0, 2.0]).sum())
    card(page, "0: LayerNorm").dblclick()
    assert page.inner_text("#step h2") == "Inside 0: LayerNorm"


def test_search_finds_a_time_step_in_a_closed_layer(visit):
    page = visit(nn.GRU(1, 2, rng=0)(np.ones((4, 1)))[0].sum())
    page.fill("#search", "time step 3")
    assert page.inner_text("#matches") == "1 of 1, time step 3 of 4 is in this box"
    assert page.inner_text("#details h2") == "GRU"


def test_enter_goes_through_the_matches_from_the_first(visit):
    page = visit(layered_2_2_1())
    page.fill("#search", "weight")
    for expected in ["1 of 2", "2 of 2", "1 of 2"]:
        page.keyboard.press("Enter")
        assert page.inner_text("#matches") == expected
