"""Compiling never changes what a program does: it gives what eager code gives, or it is refused."""

import bdb
import contextlib
import cProfile
import gc
import io
import itertools
import logging
import os
import random
import re
import signal
import sqlite3
import sys
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

pytest.importorskip("llvmlite")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 2))
Y = np.sin(X[:, :1])

# A program keeps its state in one of these places, and does one or two of these things with it at each call.
PLACES = {
    "an attribute": "self.{}",
    "a global": "{}",
    "a closure": "{}_cell",
    "a dict": "table['{}']",
    "a class": "Settings.{}",
    "an object in a list": "self.boxes[0].{}",
}
STARTS = {
    "n": "0",
    "log": "[]",
    "total": "np.zeros(1)",
    "stream": "(i % 3 for i in itertools.count())",
    "cycle": "itertools.cycle([1, 2])",
    "rng": "np.random.default_rng(0)",
    "dice": "random.Random(0)",
    "file": "io.StringIO()",
    "cache": "None",
    "peak": "np.float64(0)",
    "gain": "2.0",
}
PURE = [
    "x = x * {gain}",
    "if {cache} is None: {cache} = np.full(2, 0.5)\nx = x * {cache}",
    "x = x * np.random.default_rng(1).random()",
    "parts = []\nparts.append(x)\nx = parts[0]",
    "{gain} = 2.0",
]
IMPURE = [
    "{n} += 1\nx = x * (2 if {n} % 4 == 0 else 1)",
    "{log}.append(len(x))",
    "{total} += 1",
    "x = x * next({stream})",
    "x = x * next({cycle})",
    "x = x * (2 if {rng}.random() < 0.05 else 1)",
    "x = x + {dice}.gauss()",
    "print('call', file={file})",
    "{peak} = np.maximum({peak}, x.max())\nx = x / (1 + {peak})",
    "x = x * (time.perf_counter() > 0)",
    "other = threading.Thread(target={log}.append, args=[1])\nother.start()\nother.join()",
    "def body(c, row):\n    {log}.append(1)\n    return c, row * (1 if len({log}) < 50 else 2)\n"
    "x = bp.scan(body, 0.0, x)[1]",
]
WHEN = ["True", "True", "self.training", "not self.training", "len(x) == 3"]
PROGRAM = """
class Settings: pass
table = {{}}
def make():
    global {names}
    {cells} = None
    class Model(nn.Module):
        def __init__(self):
            global {names}
            nonlocal {cell_names}
            self.layer, self.boxes = nn.Linear(2, 1, rng=0), [types.SimpleNamespace()]
            {starts}
        def forward(self, x):
            global {names}
            nonlocal {used_cells}
            {body}
            return self.layer(x)
        def notes(self):
            return [{n}, {log}, {total}.tolist(), next({stream}), next({cycle}), {rng}.random(),
                    {dice}.random(), {file}.getvalue(), float({peak})]
    return Model()
"""


def random_program(seed):
    """A function that makes a fresh model, with its own globals; and whether that model is pure."""
    pick = random.Random(seed)
    where = {name: pick.choice(list(PLACES.values())).format(name) for name in STARTS}
    for name in ("stream", "cycle"):  # Containers are guarded whole, and an iterator in reach counts as used.
        where[name] = name if where[name].startswith("table") else where[name]
    actions = [pick.choice(PURE), (PURE + IMPURE)[seed % len(PURE + IMPURE)]]
    lines = []
    for action in actions:
        lines += [
            f"if {pick.choice(WHEN)}:",
            *("    " + line for line in action.format(**where).splitlines()),
        ]
    source = PROGRAM.format(
        names=", ".join(STARTS),
        cell_names=", ".join(f"{name}_cell" for name in STARTS),
        cells=" = ".join(f"{name}_cell" for name in STARTS),
        starts="; ".join(f"{where[name]} = {start}" for name, start in STARTS.items()),
        used_cells=", ".join({"n_cell", *re.findall(r"\w+_cell", " ".join(lines))}),
        body="\n            ".join(lines),
        **where,
    )

    def make():
        modules = {m.__name__: m for m in (io, itertools, random, threading, time, types)}
        exec(source, space := {"np": np, "bp": bp, "nn": nn, **modules})
        return space["make"]()

    return make, actions[1] in PURE


@pytest.mark.parametrize("seed", range(34))
def test_default_fit_equals_eager_fit_with_all_side_effects(seed):
    (make, is_pure), outcomes = random_program(seed), []
    for compile in (False, "auto"):
        model = make()
        options = {"batch_size": 4, "validation": (X[:5], Y[:5]), "rng": 0, "compile": compile}
        optimizer = optim.SGD(model.parameters(), 0.01)
        history = bp.fit(model, X, Y, optimizer, epochs=10**4, callback=lambda h: h.epochs == 8, **options)
        outcomes.append((history.loss + history.val_loss, model.notes()))
    assert_allclose(outcomes[0][0], outcomes[1][0], 1e-9)
    assert outcomes[0][1] == outcomes[1][1]
    assert history.compiled or not is_pure, history.compile_reason


@pytest.mark.parametrize("seed", range(34, 68))
def test_jit_equals_eager_code_or_raises(seed):
    make, is_pure = random_program(seed)

    def outcome(wrap):
        model = make()
        optimizer = optim.SGD(model.parameters(), 0.01)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            (loss := nn.mse_loss(model(x), y)).backward()
            optimizer.step()
            return loss.data

        return [step(X[:rows], Y[:rows]) for rows in [4] * 20 + [3] * 5], model.notes()

    losses, notes = outcome(lambda f: f)
    try:
        compiled = outcome(bp.jit)
    except bp.TraceError:
        assert not is_pure
    else:
        assert_allclose(compiled[0], losses, 1e-9)
        assert compiled[1] == notes


def test_the_error_names_the_variable_its_line_and_a_remedy():
    n, losses = 0, []

    def counting(x):
        nonlocal n
        n += 1
        return x * (n % 4 == 0)

    def noting(x):
        losses.append(x)
        return x

    for f, words in {
        counting: r"`n` at .*:\d+ \(n \+= 1\).*Value",
        noting: r"`losses` .*losses\.append",
    }.items():
        with pytest.raises(bp.TraceError, match=words):
            bp.jit(f)(1.0)
    with pytest.raises(bp.TraceError, match=r"clock at .*time\.time\(\)"):
        bp.jit(lambda x: x * (time.time() > 0))(1.0)


@pytest.mark.parametrize("transform", [bp.jit, lambda f: lambda x: bp.vmap(f)(x[None])])
def test_a_counter_in_a_traced_scan_is_refused(transform):
    def f(xs):
        t = 0

        def body(c, x):
            nonlocal t
            t += 1
            return c + (1.0 if t > 5 else 0.0), None

        return bp.scan(body, 0.0, xs)[0]

    assert f(np.ones(10)) == 5
    with pytest.raises(bp.TraceError, match="changes `t`"):
        transform(f)(np.ones(10))


def test_what_a_library_does_for_the_function_is_seen_too():
    database, frame = sqlite3.connect(":memory:"), pytest.importorskip("pandas").DataFrame(X)
    with contextlib.closing(database), pytest.raises(bp.TraceError, match="file"):
        bp.jit(lambda x: x * database.execute("select 1").fetchone()[0])(1.0)
    with pytest.raises(bp.TraceError, match="random"):
        bp.jit(lambda x: x * len(frame.sample(2)))(1.0)


def test_a_test_for_a_number_goes_the_same_way():
    def f(x, k):
        return x * k if isinstance(k, int | float) and np.isscalar(x.sum()) else x

    assert_allclose(bp.jit(f)(X, 2.0), 2 * X)


def test_a_first_call_that_computes_something_else_is_refused():
    calls = set()

    def f(x):
        factor = 1 if calls else 2
        calls.add("one")
        return x * factor

    with pytest.raises(bp.TraceError, match="first call"):
        bp.jit(f)(1.0)


def test_debugging_output_an_import_and_a_file_read_once_are_allowed(tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "late_import.py").write_text("gain = 2")
    (tmp_path / "offset").write_text("3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late_import", raising=False)
    cache = {}

    @bp.jit
    def f(x):
        import late_import

        if not cache:
            cache["offset"] = float((tmp_path / "offset").read_text())
        print("printed")
        sys.stdout.write("written")
        logging.getLogger("user").warning("logged")
        return x * late_import.gain + cache["offset"]

    assert [f(1.0), f(2.0)] == [5, 7]
    assert "printed" in capsys.readouterr().out and "logged" in caplog.text
    sys.modules["late_import"].gain = 4
    assert f(1.0) == 7


def test_the_garbage_collectors_callbacks_are_not_the_functions_doing():
    def note(phase, info):
        time.time()

    gc.callbacks.append(note)
    try:
        assert bp.jit(lambda x: x * len([[] for _ in range(10_000)]))(1.0) == 10_000
    finally:
        gc.callbacks.remove(note)
    assert gc.isenabled()


def test_fits_in_other_threads_keep_their_results():
    class Study:
        def __init__(self):
            self.results = {}

        def loss(self, prediction, target):
            return nn.mse_loss(prediction, target)

        def run(self, i):
            model = nn.Linear(2, 1)
            self.results[i] = bp.fit(model, X, Y, optim.SGD(model.parameters()), self.loss, batch_size=23)

    study = Study()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(study.run, range(12)))
    assert [study.results[i].compiled for i in range(12)] == [True] * 12


class Residual(nn.Module):
    def __init__(self):
        self.inner, self.norm, self.gain = nn.MLP([2, 3, 2]), nn.BatchNorm1d(2), 0.5

    def forward(self, x):
        self.norm.eval()
        return self.norm(x + self.gain * self.inner(x))[:, :1]


def under_a_profiler(f):
    profile = cProfile.Profile()
    result = profile.runcall(lambda: (f(), sorted([]))[0])
    assert any("sorted" in str(entry.code) for entry in profile.getstats())  # It has gone on.
    return result


def under_a_debugger(f):
    class Stepping(bdb.Bdb):
        def user_line(self, frame):
            self.set_next(frame)

    return Stepping().runcall(f)


def at_a_debuggers_prompt(f):
    results = []

    class Prompt(bdb.Bdb):
        def user_line(self, frame):
            results.append(f())
            self.set_continue()

    Prompt().runcall(lambda: None)
    return results[0]


@pytest.mark.parametrize("run", [lambda f: f(), under_a_profiler, under_a_debugger, at_a_debuggers_prompt])
def test_tools_neither_stop_compiling_nor_blind_the_guards(run):
    model, tracer = Residual(), sys.gettrace()
    fast = bp.jit(model)
    try:
        history = run(lambda: bp.fit(model, X, Y, epochs=400, batch_size=4))
        run(lambda: fast(X))
    finally:
        sys.settrace(tracer)
    assert history.compiled
    model.gain = 2.0
    assert_allclose(fast(X).data, model(X).data)


def test_a_new_integer_at_each_call_gets_a_warning_and_the_right_answers():
    f = bp.jit(lambda i: Value(X)[i % 23].data.sum() * i)
    with pytest.warns(RuntimeWarning, match="integer argument"):
        assert_allclose([f(i) for i in range(46)], np.tile(X.sum(1), 2) * np.arange(46))


@pytest.mark.filterwarnings("ignore:.*had to be traced")
def test_the_memory_of_old_versions_is_bounded():

    f, x = bp.jit(lambda x: (x + 1).sum()), np.broadcast_to(1.0, 13_000_000)  # 104 MB a version
    tracemalloc.start()
    for extra in range(7):
        f(x[extra:])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 5 * x.nbytes


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_is_in_the_call():
    inside, forked, parent = threading.Lock(), threading.Lock(), [True]
    inside.acquire(), forked.acquire()

    @bp.jit
    def f(x):
        if parent[0]:
            inside.release()
            forked.acquire()
        return 2 * x

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(f, 1.0)
        inside.acquire()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            parent[0] = False
            try:
                os._exit(int(f(2.0)))
            finally:
                os._exit(1)
        forked.release()
    assert (call.result(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == (2, 4)


def test_a_model_that_keeps_notes_is_exported_and_gets_no_tracers(tmp_path):
    class Noting(nn.Module):
        def __init__(self):
            self.layer, self.seen = nn.Linear(2, 1), []

        def forward(self, x):
            self.seen.append(self.layer(x))
            return self.seen[-1]

    model = Noting()
    for name in ("net.py", "net.c"):
        bp.export(model, tmp_path / name, example=X)
    bp.fit(model, np.tile(X, (200, 1)), np.tile(Y, (200, 1)), epochs=1)
    assert all(np.isfinite(y.data).all() for y in model.seen)
