"""Levenberg-Marquardt on networks, beside pyrenn and a step written by hand in NumPy."""

import contextlib
import io
import runpy
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from harness import Contestant, Row, Task, compare, on_any_threads, ours, race, seconds_for
from networks import Job

ROOT = Path(__file__).parents[1]


def our_curve(x, y, goal, seed):
    from tinygrad_bp import fit, nn, optim

    model = nn.MLP([1, 5, 1], rng=seed)
    fit(model, x, y, optim.LevenbergMarquardt(model.parameters()), nn.sse_loss, goal=goal)


def pyrenn_curve(x, y, goal, seed):
    import pyrenn

    np.random.seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        pyrenn.train_LM(x, y, pyrenn.CreateNN([1, 5, 1]), k_max=1000, E_stop=goal)


def median_seconds(train, *problem):
    return np.median([seconds_for(partial(train, *problem, seed)) for seed in range(25)])


def textbook_curve():
    example = runpy.run_path(str(ROOT / "examples" / "sine_fit.py"))
    problem = [example[name] for name in ("X", "Y", "GOAL")]
    seconds = ours(median_seconds, our_curve, *problem).result()
    theirs = Contestant("pyrenn", median_seconds, pyrenn_curve, *problem).result()
    return Row("1-5-1 to SSE 1e-4, median of 25 starts", seconds, "pyrenn", theirs, target=20)


def step_by_hand(x, y, weights):
    """The Jacobian from its formulas, one damped solve, and the trial that decides on the step."""
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1.T + b1)
    errors = hidden @ w2[0] + b2 - y
    slopes = (1 - hidden * hidden) * w2
    by_w1 = np.einsum("ni,nj->nij", slopes, x).reshape(len(x), -1)
    jacobian = np.concatenate([by_w1, slopes, hidden, np.ones((len(x), 1))], axis=1)
    step = np.linalg.solve(jacobian.T @ jacobian + 10 * np.eye(jacobian.shape[1]), -(errors @ jacobian))
    parts = np.split(step, np.cumsum([w.size for w in weights]))
    w1, b1, w2, b2 = (w + part.reshape(w.shape) for w, part in zip(weights, parts))
    errors = np.tanh(x @ w1.T + b1) @ w2[0] + b2 - y
    return errors @ errors


def table(rows):
    x = np.random.default_rng(0).uniform(-1, 1, (rows, 8))
    return x, np.sin(x.sum(1))


def steps_by_hand(rows, count):
    x, y = table(rows)
    weights = list(Job((8, 20, 1), rows).weights().values())
    return Task(lambda: [step_by_hand(x, y, weights) for _ in range(count)], steps=count)


def our_steps(rows, count):
    from tinygrad_bp import fit, nn, optim

    x, y = table(rows)

    def run():
        model = nn.MLP([8, 20, 1], rng=0)
        fit(model, x, y, optim.LevenbergMarquardt(model.parameters()), epochs=count, progress=False)

    return Task(run, steps=count)


def megabytes_for_a_step(rows):
    task = our_steps(rows, 1)
    tracemalloc.start()
    task.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def large_tables():
    us, peers = ours(our_steps, 10_000, 10), on_any_threads("NumPy by hand", steps_by_hand, 10_000, 10)
    yield compare("LM step, 8-20-1, 10,000 rows", us, *peers, target=1 / 1.5)
    whole, tenth = race(ours(our_steps, 1_000_000, 1), ours(our_steps, 100_000, 1), turns=1)
    yield Row("LM step, 8-20-1, 1,000,000 rows", whole, "10 × 100,000 rows", 10 * tenth, target=10 / 12)
    peak = ours(megabytes_for_a_step, 1_000_000).result()
    yield Row("LM step, 1,000,000 rows, memory beyond the data", peak, "the limit", 500, "MB", target=1)


def rows():
    yield textbook_curve()
    yield from large_tables()
