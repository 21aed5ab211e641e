"""Compiled code and `backward()` among a program's other threads, its forks and its shutdown."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import atexit, itertools, os, signal, threading
import numpy as np, tinygrad_bp as bp
from tinygrad_bp.compiler import threads

threads.usable_cores = lambda: 3
x = np.random.default_rng(0).normal(size=(256, 128))

def train():
    bp.manual_seed(0)
    model = bp.nn.MLP([128, 128, 1])
    sgd = bp.optim.SGD(model.parameters(), 1e-4)
    history = bp.fit(model, x, x[:, 0], sgd, epochs=3, batch_size=128, compile=True)
    print(history.compiled and history.loss[-1] < history.loss[0], flush=True)
"""


def output_of(script):
    pytest.importorskip("llvmlite")
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.split()


def test_a_compiled_fit_runs_after_the_script_has_ended():
    script = """
atexit.register(train)
threading.Thread(target=lambda: (threading.main_thread().join(), train())).start()
"""
    assert output_of(script) == ["True", "True"]


def test_a_compiled_fit_runs_when_no_thread_can_be_started():
    script = """
def refuse(thread):
    raise RuntimeError("can't start new thread")

threading.Thread.start = refuse
atexit.register(train)
"""
    assert output_of(script) == ["True"]


WORK = {
    "backward": """
w = bp.Value(np.ones(500_000))
def work(i):
    w.sum().backward()
    return w.grad is not None
""",
    "compiling": """
def work(i):
    return np.isclose(bp.jit(lambda t: np.tanh(t) + i)(0.0), i)
""",
    "a compiled call": """
rows = np.tile(x, (8, 1))
def work(i, compiled={}):
    f = compiled.setdefault(os.getpid(), bp.jit(lambda t: np.tanh(t).sum(1)))
    return np.allclose(f(rows)[:9], np.tanh(x[:9]).sum(1))
""",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("work", WORK)
def test_a_forked_child_can_do_what_another_thread_was_in_the_middle_of(work):
    script = """
started, stop = threading.Event(), threading.Event()

def keep_working():
    for i in itertools.takewhile(lambda i: not stop.is_set(), itertools.count(1)):
        work(i)
        started.set()

threading.Thread(target=keep_working).start()
started.wait()
for _ in range(8):
    stop.wait(0.005)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(0 if work(-1) else 1)
    print(status := os.waitpid(child, 0)[1], flush=True)
    if status:
        break
stop.set()
"""
    assert output_of(WORK[work] + script) == ["0"] * 8
