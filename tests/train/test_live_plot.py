"""`progress="plot"`, with a stand-in for a notebook's display."""

import itertools
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.train.lines import X, Y, descend, line
from tinygrad_bp.train import History, progress
from tinygrad_bp.train.loss_curve import loss_curve


@pytest.fixture
def frames(monkeypatch):
    shown = []

    def update(bundle, raw):
        shown.append(ElementTree.fromstring(bundle["image/svg+xml"]))

    display = SimpleNamespace(display=lambda bundle, raw, display_id: SimpleNamespace(update=update))
    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    return shown


def texts(svg):
    return {x.text: x for x in svg.findall("{*}text")}


def curves(svg):
    lines = [x.get("points").split() for x in svg.findall("{*}polyline")]
    return [np.array([point.split(",") for point in points], float) for points in lines]


def test_the_last_frame_has_both_losses_and_the_reason_to_stop(frames, compile, capsys):
    history = descend(line(), epochs=30, validation=(X, Y + 0.1), progress="plot", compile=compile)
    shown = " ".join(texts(frames[-1]))
    assert f"Stopped at epoch {history.epochs}" in shown and f"training {history.loss[-1]:.4g}" in shown
    assert len(curves(frames[-1])) == 2 and not capsys.readouterr().err


def test_frames_come_during_the_run_but_not_for_each_epoch(frames, monkeypatch):
    clock = itertools.count(step=0.01)
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    descend(line(), lr=1e-4, epochs=100, progress="plot", compile=False)
    assert 3 < len(frames) < 10 and "Epoch 1 of 100" in texts(frames[0])


def test_a_run_that_diverges_says_so(frames):
    with pytest.raises(bp.DivergenceError):
        descend(line(), lr=1e3, progress="plot")
    assert "it diverged" in " ".join(texts(frames[-1]))


def test_outside_a_notebook_it_shows_the_bar(capsys):
    descend(line(), epochs=3, progress="plot")
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("losses", [[100, 1, 0.01], [0.5, -0.5, 1.5]])
def test_points_lie_at_their_labels(losses):
    svg = ElementTree.fromstring(loss_curve(History(loss=losses), 3))
    labels = {x.text: float(x.get("y")) for x in svg.findall("{*}text") if x.get("text-anchor") == "end"}
    heights = curves(svg)[0][::2, 1]
    assert heights == pytest.approx([labels[str(loss)] for loss in losses], abs=6)


def test_a_long_history_is_small_and_keeps_its_spike():
    losses = [1.0] * 100_000
    losses[54_321] = 2.0
    picture = loss_curve(History(loss=losses), 10**6)
    assert len(picture) < 30_000 and np.ptp(curves(ElementTree.fromstring(picture))[0][:, 1]) > 200


@pytest.mark.parametrize("losses", [[], [0.0], [3.0, 3.0], [1.0, np.nan, np.inf], [5e-324], [5e-324, 1e308]])
def test_any_losses_can_be_drawn(losses):
    svg = ElementTree.fromstring(loss_curve(History(loss=losses), 10))
    assert all(np.isfinite(curve).all() for curve in curves(svg))
