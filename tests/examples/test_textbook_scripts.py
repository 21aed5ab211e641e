"""The two textbook examples, as their users run them."""

import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from examples import mosquito, sine_fit
from tinygrad_bp import nn

BOTH = pytest.mark.parametrize("example", [sine_fit, mosquito], ids=["sine_fit", "mosquito"])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in an empty folder, as if nothing that draws were installed. Returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    for module in ("matplotlib", "matplotlib.figure", "pygraphviz"):
        monkeypatch.setitem(sys.modules, module, None)

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["example.py", *map(str, arguments)])
        example.main()
        return capsys.readouterr().out

    return run


def numbers_after(label, printed):
    return np.array([line.split() for line in re.findall(rf"^{label}\s+(.*)", printed, re.MULTILINE)], float)


@BOTH
def test_a_script_writes_its_pictures_from_any_folder(example, tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("pygraphviz")
    command = [sys.executable, "-W", "error::RuntimeWarning", example.__file__, "--epochs", "100"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    name = example.__name__.removeprefix("examples.")
    pictures = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert set(pictures) == {f"{name}.png", f"{name}_graph.svg", f"{name}_network.svg"}
    assert pictures[f"{name}.png"].startswith(b"\x89PNG")
    assert b"sse_loss" in pictures[f"{name}_graph.svg"]


def test_sine_fit_prints_weights_that_give_the_printed_errors_and_ends_with_the_goal_met(run):
    printed = run(sine_fit)
    w1, t1, w2, t2 = (
        numbers_after(rf"{layer} {kind} \d", printed)
        for layer in ("hidden", "output")
        for kind in ("weight", "threshold")
    )
    outputs = (np.tanh(sine_fit.X[:, None, None] * w1 - t1) * w2).sum(1) - t2
    errors = ((outputs - sine_fit.Y[:, None]) ** 2).sum(0)
    assert errors == pytest.approx(numbers_after(r"error \(SSE\)", printed)[0], rel=1e-3, abs=1e-5)
    assert numbers_after("epochs used", printed)[0, 0] == 2000
    assert re.search("classic rule: goal missed.*\n  It is slow to cross plateaus", printed)
    assert re.search(r"sum of squared errors \(SSE\) below 0.0001.*threshold", printed.split("\n\n")[0], re.S)
    assert printed.splitlines()[-1].startswith("Levenberg-Marquardt: goal met")
    assert printed.count('pip install ".[plot]"') == 1


def test_gradient_descent_with_momentum_meets_the_goal():
    pytest.importorskip("llvmlite")
    model, history = sine_fit.with_momentum(0, sine_fit.MOMENTUM_EPOCHS)
    assert np.sum((model(sine_fit.X).data.ravel() - sine_fit.Y) ** 2) <= 1e-4
    assert "goal met" in sine_fit.verdict("SGD with momentum", history)


def test_momentum_that_runs_out_of_time_says_how_far_it_got_and_how_to_go_on(run, monkeypatch):
    monkeypatch.setattr(sine_fit, "MOMENTUM_SECONDS", 0)
    printed = run(sine_fit, "--optimizer", "momentum")
    assert re.search(r"momentum: goal missed, with SSE \S+ at epoch 1\.\n.*pass --epochs 1000000", printed)
    assert "at epoch 3." in run(sine_fit, "--optimizer", "momentum", "--epochs", 3)


def test_sine_fit_runs_one_optimiser_on_request(run):
    assert "momentum" not in run(sine_fit, "--optimizer", "both", "--epochs", 5)
    assert "Levenberg" not in run(sine_fit, "--optimizer", "classic", "--epochs", 5)
    assert "classic" not in run(sine_fit, "--optimizer", "lm")


@pytest.mark.parametrize("seed", range(10))
def test_levenberg_marquardt_meets_the_goal_from_any_seed(seed):
    model, _ = sine_fit.levenberg_marquardt(seed, 2000)
    assert nn.sse_loss(model(sine_fit.X), sine_fit.Y).item() < 1e-4


def test_a_stalled_start_is_replaced_openly_and_the_best_run_is_kept(monkeypatch, capsys):
    monkeypatch.setattr(sine_fit, "GOAL", 1e-12)  # more than five units can do
    _, history = sine_fit.levenberg_marquardt(0, 1000, starts=3)
    stalls = re.findall(r"SSE (\S+)\. Trying new starting weights", capsys.readouterr().out)
    assert len(stalls) == 3
    assert history.final_loss == pytest.approx(min(map(float, stalls)), rel=0.01)


def test_a_short_epoch_limit_is_no_stall(run):
    printed = run(sine_fit, "--optimizer", "lm", "--epochs", 2)
    assert "stalled" not in printed
    assert "goal missed" in printed.splitlines()[-1]


def test_a_rate_that_diverges_is_explained(run):
    with pytest.raises(SystemExit, match="lower --rate"):
        run(sine_fit, "--rate", 50)


def test_mosquito_prints_every_result_and_ends_with_equations(run):
    printed = run(mosquito, 2.1, 1.1, "--seed", 1, 1.2, 1.9)
    matrices = re.findall(r"W\d .*=\n((?:.+\n)+)", printed)
    model = mosquito.from_textbook(*(np.loadtxt(text.splitlines(), ndmin=2) for text in matrices))
    rows = np.array(re.findall(r"^ (\d\.\d\d) +(\S+) +(\S+) +Ap?f", printed, re.MULTILINE), float)
    assert len(rows) == 15 + 3 + 2
    assert model(rows[:, :2]).data.ravel() == pytest.approx(rows[:, 2], abs=1e-3)
    assert "0.9 for Apf and 0.1 for Af" in printed.split("\n\n")[0]
    assert "\nThe weights settled" in printed
    assert "predicted  actual" in printed
    assert "Our network: 15 of 15" in printed
    assert "reference network: 15 of 15 correct, SSE 0.1446" in printed
    assert (printed.count("borderline"), printed.count("do not trust")) == (3, 1)
    assert re.search(r"Leave-one-out.*: 1[45] of 15", printed)
    assert printed.count('pip install ".[plot]"') == 1
    assert re.search(r"as equations.*wing.*antenna.*sigmoid", printed.partition("pip install")[2], re.DOTALL)


def test_the_error_that_mosquito_plots_ends_at_the_one_that_it_prints():
    model = mosquito.network(np.random.default_rng(0))
    history = mosquito.train(model, mosquito.X, mosquito.Y, 20, 0.1)
    assert history.loss[-1] == pytest.approx(nn.sse_loss(model(mosquito.X), mosquito.Y).item())


def test_a_specimen_on_which_the_two_networks_disagree_is_borderline(capsys):
    always_af = mosquito.from_textbook(np.zeros((2, 3)), [[0.0, 0.0, 5.0]])
    mosquito.report(always_af, [(2.1, 1.1)])
    assert capsys.readouterr().out.endswith("borderline: the two networks disagree\n")


def test_mosquito_admits_that_the_lectures_147_epochs_are_too_few(run):
    printed = run(mosquito, "--epochs", 147)
    assert "not yet settled" in printed
    assert "Our network: 9 of 15" in printed


@pytest.mark.parametrize("seed", range(20))
def test_mosquito_classifies_all_15_from_any_seed(seed):
    if seed > 1 and not find_spec("llvmlite"):
        pytest.skip("slow without llvmlite")
    model = mosquito.network(np.random.default_rng(seed))
    assert mosquito.train(model, mosquito.X, mosquito.Y, 10_000, 0.1).stop_reason == "settled"
    assert mosquito.correct(model, mosquito.X, mosquito.Y) == 15


def test_leave_one_out_trains_a_new_network_without_each_specimen(monkeypatch):
    calls = []
    monkeypatch.setattr(mosquito, "train", lambda model, x, *rest: calls.append((model, x.tolist())))
    mosquito.leave_one_out(np.random.default_rng(0), 1, 0.1)
    assert [x for _, x in calls] == [np.delete(mosquito.X, row, 0).tolist() for row in range(15)]
    assert len({model for model, _ in calls}) == 15


@BOTH
@pytest.mark.parametrize(
    ("option", "setting"),
    [("--seed", -1), ("--epochs", 0), ("--epochs", 1.5), ("--rate", -1), ("--rate", "nan")],
)
def test_a_bad_option_is_named(example, option, setting, run, capsys):
    with pytest.raises(SystemExit):
        run(example, option, setting)
    assert option in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("lengths", [[1.8], [1.8, -1.2], [1.8, "nan"], ["long", 1.2]])
def test_a_bad_specimen_is_refused(lengths, run, capsys):
    with pytest.raises(SystemExit):
        run(mosquito, *lengths)
    assert "wing" in capsys.readouterr().err.splitlines()[-1].lower()


@BOTH
def test_a_file_in_place_of_the_folder_is_left_alone(example, run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="--out"):
        run(example, "--epochs", 1, "--out", "notes")
    assert (tmp_path / "notes").read_text() == "mine"
