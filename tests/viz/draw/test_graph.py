import re
import shutil
import sys

import graphviz
import numpy as np
import pytest

import tinygrad_bp as bp
from tests.viz.rendered import AWKWARD, boxes, groups, needs_graphviz, texts
from tinygrad_bp import Value, nn
from tinygrad_bp.autograd import array_ops
from tinygrad_bp.viz.draw.shades import SHADES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def svg(y, **options):
    return bp.draw(y, **options).pipe(format="svg")


def nested_loss():
    model = nn.Sequential(nn.MLP([2, 3, 2], rng=0), nn.Linear(2, 1, rng=0))
    return nn.mse_loss(model(np.ones((5, 2))), np.zeros(5))


@needs_graphviz
def test_names_are_shown_as_typed():
    y = sum(np.sin(Value(1.0, name=name)) for name in AWKWARD)
    assert {*AWKWARD, *(f"sin({name})" for name in AWKWARD)} <= set(texts(svg(y)))


@needs_graphviz
def test_names_of_ops_and_modules_are_text_too():
    holder = nn.Module()
    holder.parts = {"<b>\\N": nn.Linear(1, 1)}
    holder.forward = holder.parts["<b>\\N"]
    y = bp.Op("<i>&", abs, lambda g, y, x: g, slope="<{x}>")(holder([1.0, 2.0]))
    y.name = "tab\tnul\0"
    shown = texts(svg(y.sum()))
    assert {"parts.<b>\\N: Linear", "parts.<b>\\N.weight", "<i>&(linear)", "tab\\tnul\\x00"} <= set(shown)


@needs_graphviz
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("net.svg", b"<?xml"),
        ("net.PNG", b"\x89PNG"),
        ("a b.pdf", b"%PDF"),
        ("net.dot", b"digraph"),
        ("n.html", b"<!DOC"),
    ],
)
def test_exactly_the_named_file_is_written(tmp_path, capfd, name, start):
    drawing = bp.draw(sum(Value(1.0, name=name) for name in AWKWARD), tmp_path / name)
    assert isinstance(drawing, graphviz.Digraph)
    assert [file.name for file in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes().startswith(start)
    assert capfd.readouterr() == ("", "")


@needs_graphviz
def test_equal_values_are_two_nodes_and_a_square_has_two_edges():
    assert len(groups(svg(Value(2.0) + Value(2.0)), "node")) == 3
    x = Value(3.0)
    assert groups(svg(x * x), "edge") == [("n0->n1", ["1 × 3 = 3"])] * 2


@needs_graphviz
def test_a_small_gradient_is_not_shown_as_zero():
    assert "grad 1e-5" in texts(svg(Value(1.0) * 1e-5))


@needs_graphviz
def test_parameters_are_named_tensors_summarised_and_modules_nested():
    picture = svg(nested_loss(), depth=None)
    assert {"0.0.weight", "(3, 2)", "1.bias", "data", "target"} <= set(texts(picture))
    frames = {lines[0]: title for title, lines in groups(picture, "cluster")}
    assert frames["0.1: Tanh"].startswith(frames["0: MLP"])
    assert frames["0: MLP"].startswith(frames["Sequential"])


@needs_graphviz
def test_modules_fold_to_a_depth():
    names = [[lines[0] for _, lines in groups(svg(nested_loss(), depth=depth), "node")] for depth in (0, 1)]
    assert sorted(names[0]) == ["Sequential", "data", "mse_loss", "target"]
    assert sorted(names[1]) == ["0: MLP", "1: Linear", "data", "mse_loss", "target"]


def test_a_fault_inside_a_folded_module_is_marked_on_it():
    model = nn.MLP([2, 3, 1])
    model[0].bias.data[0] = np.nan
    assert "NaN begins here" in bp.draw(model(np.ones((4, 2))).sum(), depth=0).source


@needs_graphviz
def test_jupyter_shows_it_inline():
    assert "x" in texts(bp.draw(Value(1.0, name="x"))._repr_mimebundle_()["image/svg+xml"])


@needs_graphviz
def test_a_big_graph_is_summarised_and_keeps_the_way_to_its_fault():
    y = np.log(Value(-1.0))
    for n in range(3000):
        y = np.stack([y, *map(Value, range(300))]).sum() if n == 2998 else np.sin(y)
    picture = svg(y)
    cards = dict(groups(picture, "node"))
    assert len(cards) < 40
    assert any(re.search(r"of 3,303 nodes; 3,2\d\d left out", line) for line in texts(picture))
    reached = {next(key for key, lines in cards.items() if "NaN begins here" in lines)}
    edges = [title.split("->") for title, _ in groups(picture, "edge")]
    for _ in edges:
        reached |= {head for tail, head in edges if tail in reached}
    assert "y" in [cards[key][0] for key in reached]


def test_a_fault_far_down_a_list_of_inputs_is_kept():
    y = np.stack([np.log(Value(900.0 - n)) for n in range(901)]).sum()
    source = bp.draw(y).source
    assert "inf begins here" in source and len(source) < 30_000


def test_many_constants_or_repeats_cannot_swell_a_drawing():
    x = Value(1.0)
    assert len(bp.draw(np.stack([x, 2.0] * 2000).sum()).source) < 10_000


def test_many_long_edges_are_drawn_straight_as_curving_them_takes_minutes():
    powers = [Value(1.0)]
    for _ in range(150):
        powers.append(powers[-1] * powers[0])
    assert "splines=line" in bp.draw(powers[-1]).source
    for _ in range(800):
        powers.append(powers[-1] * powers[0])
    assert "left out" in bp.draw(powers[-1], interactive=True).source
    assert "splines" not in bp.draw(powers[20]).source


def test_the_same_graph_gives_the_same_dot():
    loss = nested_loss()
    first = bp.draw(loss).source
    loss = nested_loss()
    loss.backward()
    assert bp.draw(loss).source == first


def test_inputs_parameters_constants_and_ops_look_different():
    source = bp.draw(nn.Linear(1, 1)(Value([1.0])) * Value(2.0, requires_grad=False)).source
    looks = re.findall(r"color=(\S+) fillcolor=\S+ id=\S+ penwidth=(\S+) style=(\S+)", source)
    assert len({look[1:] for look in looks}) == 4  # even without colour


def test_larger_gradients_are_darker():
    lightness = [sum(bytes.fromhex(shade[1:])) for shade in SHADES]
    assert lightness == sorted(lightness, reverse=True)
    source = bp.draw(Value(1.0) * 1e-4 + Value(1.0) * 1e4).source
    shade = {
        grad: SHADES.index(fill) for fill, grad in re.findall(r'bgcolor="(#\w+)"[^/]*>grad (\S+?)<', source)
    }
    assert shade["0.0001"] < shade["1"] < shade["1e4"]


def test_what_is_shown_stays_true_after_more_passes_and_a_step():
    w = Value(3.0, name="w")
    y = w * w
    y.backward(), y.backward()
    w.data -= 10
    source = bp.draw(y).source
    assert ">grad 6<" in source and ".grad holds 12" in source and ">3<" in source and "-7" not in source


def test_gradients_and_the_chain_rule_can_be_left_out():
    y = Value(2.0) * 5
    assert "grad" not in bp.draw(y, gradients=False).source
    assert "grad 5" in (bare := bp.draw(y, chain_rule=False).source) and "×" not in bare


def test_an_array_has_gradients_once_it_has_a_seed():
    y = Value([1.0, 2.0]) * 3
    assert "not one number" in bp.draw(y).source
    y.backward([1.0, 10.0])
    assert "grad [3, 30]" in bp.draw(y).source


@pytest.mark.parametrize(
    ("shape_a", "shape_b"),
    [
        ((5, 2), (2, 3)),
        ((2,), (2, 3)),
        ((5, 2), (2,)),
        ((2,), (2,)),
        ((6, 5, 2), (2, 3)),
        ((5, 2), (6, 2, 3)),
    ],
)
@pytest.mark.parametrize("product", [np.matmul, lambda a, b: array_ops.linear(a, b, 0.0)])
def test_formulas_on_a_products_edges_evaluate_to_the_gradients(product, shape_a, shape_b):
    rng = np.random.default_rng(0)
    if product is not np.matmul:
        shape_b = (3, 2)
    a, b = Value(rng.normal(size=shape_a), name="a"), Value(rng.normal(size=shape_b), name="b")
    y = product(a, b)
    y.backward(grad := rng.normal(size=y.shape))
    source = bp.draw(y).source
    for key, x in (("n0", a), ("n1", b)):
        formula, *summed = re.findall("> ([^<]+) <", re.search(rf"\t{key} -> .*", source)[0])
        names = {"a": a.data, "b": b.data, "grad": grad, "outer": np.outer}
        contribution = eval(formula.replace("ᵀ", ".mT").replace("×", "*"), names)
        np.testing.assert_allclose(contribution.sum(0) if summed else contribution, x.grad, strict=True)


@needs_graphviz
def test_edges_say_when_a_contribution_is_summed():
    y = nn.Linear(2, 3)(np.ones((5, 2))) * Value(np.ones((5, 1)), name="gain")
    labels = [lines for _, lines in groups(svg(y.sum()), "edge")]
    assert ["gradᵀ @ data"] in labels and ["grad × gain"] in labels
    assert ["grad", "summed over rows"] in labels and ["grad × linear", "summed over the broadcast"] in labels


@needs_graphviz
def test_a_small_matrix_and_its_gradient_are_shown_in_full():
    w = Value([[1, 2, 3], [4, 5, 6]], name="W")
    card = dict(groups(svg((w * w).sum()), "node"))["n0"]
    assert card == ["W", "(2, 3)", *"123456", "grad", "2", "4", "6", "8", "10", "12"]


def test_the_legend_does_not_guess_what_is_an_input():
    source = bp.draw(Value(1.0, name="w") * Value(2.0, name="x", requires_grad=False)).source
    assert "> variable <" in source and "> fixed <" in source
    assert "input" not in source and "constant" not in source


@needs_graphviz
def test_a_chain_is_compact_and_can_run_downwards():
    y = Value(0.3)
    for _ in range(10):
        y = np.sin(y)
    across, down = (boxes(bp.draw(y, rankdir=way)) for way in ("LR", "TB"))
    assert len(across) == len(down) == 11
    # Fonts set every size, so the gaps are measured in boxes.
    x, height, width, _ = across.T
    assert np.ptp(height) == 0 and 0 < np.diff(x).min() <= np.diff(x).max() < 2 * width.max()
    assert (np.diff(down[:, 1]) < 0).all() and np.ptp(down[:, 0]) < np.ptp(down[:, 1])


def test_render_needs_no_dot_and_writes_just_the_picture(tmp_path, monkeypatch):
    pytest.importorskip("pygraphviz")
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    drawing = bp.draw(Value(1.0))
    made = [drawing.render("a", format="svg"), drawing.render(outfile="b.png"), drawing.render("c")]
    assert made == sorted(file.name for file in tmp_path.iterdir()) == ["a.svg", "b.png", "c.pdf"]
    assert [(tmp_path / name).read_bytes()[1:4] for name in made] == [b"?xm", b"PNG", b"PDF"]


def test_with_no_graphviz_dot_files_work_and_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    bp.draw(Value(1.0), tmp_path / "y.dot")
    (tmp_path / "y.svg").write_text("old")
    with pytest.raises(ImportError, match=r'^[^\n]*pip install "\.\[plot\]"[^\n]*$'):
        bp.draw(Value(1.0), tmp_path / "y.svg")
    assert (tmp_path / "y.svg").read_text() == "old"


def test_without_dot_on_the_path_the_bundled_graphviz_draws(monkeypatch):
    pytest.importorskip("pygraphviz")
    monkeypatch.setenv("PATH", "")
    assert "x" in texts(svg(Value(1.0, name="x")))


@pytest.mark.skipif(not shutil.which("sh"), reason="the stand-in for dot is a shell script")
def test_dot_on_the_path_is_used_and_its_failure_leaves_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "dot").write_text("#!/bin/sh\necho half; echo out of memory >&2; exit 1\n")
    (tmp_path / "dot").chmod(0o755)
    (tmp_path / "y.svg").write_text("old")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="out of memory"):
        bp.draw(Value(1.0), tmp_path / "y.svg")
    assert (tmp_path / "y.svg").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ({"y": 1.5}, TypeError, "needs a Value"),
        ({"y": nn.Tanh()}, TypeError, "draw_network"),
        ({"path": "graph"}, ValueError, ".svg"),
        ({"path": "no/such/folder.svg"}, FileNotFoundError, "folder"),
        ({"rankdir": "down"}, ValueError, "TB"),
        ({"depth": -1}, ValueError, "depth"),
        ({"max_nodes": 0}, ValueError, "max_nodes"),
    ],
)
def test_bad_arguments_are_explained(arguments, error, says):
    with pytest.raises(error, match=says):
        bp.draw(**{"y": Value(1.0), **arguments})


@needs_graphviz
def test_joined_emoji_are_shown_as_typed_and_a_long_name_is_cut():
    assert "👩‍🔬 lab" in texts(svg(Value(1.0, name="👩‍🔬 lab")))
    w = Value([1.0, 2.0], name="start" + "w" * 300 + "end")
    shown = texts(svg((w * w).sum()))
    assert max(len(line) for line in shown if "www" in line) < 50
    assert any(line.startswith("start") and line.endswith("end") for line in shown)


@needs_graphviz
@pytest.mark.parametrize("interactive", [False, True])
def test_where_it_cannot_be_shown_a_drawing_says_how_to_see_it(interactive):
    bundle = bp.draw(Value(1.0), interactive=interactive)._repr_mimebundle_()
    assert "run this cell" in bundle["text/plain"] and bundle["text/plain"] in bundle["text/html"]


def test_with_no_graphviz_jupyter_shows_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert "pip install" in bp.draw(Value(1.0))._repr_mimebundle_()["text/plain"]
