"""`fit` in a process of its own: Ctrl-C and the progress bar."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.train.lines import descend, line

pty = pytest.importorskip("pty", reason="needs POSIX terminals and signals")
termios = pytest.importorskip("termios")

SETUP = """
import itertools
import signal
import itertools
import numpy as np
import itertools
import tinygrad_bp as bp
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
X = np.linspace(-1, 1, 20)
model = bp.nn.MLP([1, 5, 1], rng=0)
optimizer = bp.optim.SGD(model.parameters())
def fit(**settings):
    bp.fit(model, X, X * X, optimizer, batch_size=1, min_change=0, **settings)
"""


def test_ctrl_c_stops_the_script_and_leaves_a_trained_model(compile):
    script = f"""{SETUP}
try:
    fit(epochs=10**12, time_limit=60, progress=True, compile={compile})
    print("went on")
finally:
    history = model.history
    print(history.stop_reason, history.epochs, history.final_loss, bp.nn.mse_loss(model(X), X * X).item())
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        shown = ""
        while "loss" not in shown and (character := process.stderr.read(1)):  # Wait for training to start.
            shown += character
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    reason, epochs, final_loss, measured = output.split()
    assert process.returncode == -signal.SIGINT, errors
    assert reason == "interrupted"
    assert int(epochs) > 0
    assert float(final_loss) == pytest.approx(float(measured))


def shown_in_a_terminal(code):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    shown = b""
    with subprocess.Popen([sys.executable, "-c", SETUP + code], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


def test_a_long_run_shows_a_bar_in_a_terminal():
    shown = shown_in_a_terminal("fit(epochs=10**9, time_limit=1.3, compile=False)")
    assert "/1000000000" in shown
    assert "loss " in shown
    assert shown.endswith("\n")


def test_a_short_run_shows_nothing_in_a_terminal():
    assert shown_in_a_terminal("fit(epochs=2, compile=False)") == ""


@pytest.mark.parametrize(("progress", "shows"), [("auto", False), (False, False), (True, True)])
def test_a_log_file_gets_a_bar_only_on_request(progress, shows, compile, capsys, monkeypatch):
    monkeypatch.setattr(
        "time.perf_counter", itertools.count().__next__
    )  # Each look at the clock takes a second.
    descend(line(), epochs=5, progress=progress, compile=compile)
    printed = capsys.readouterr()
    assert ("5/5" in printed.err) == shows
    assert printed.out == ""
