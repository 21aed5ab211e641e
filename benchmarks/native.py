"""Compiled training beside JAX's compiled loop, compile times, `compile="auto"`, and `bp.jit`."""

import numpy as np
import regularised
from harness import Contestant, Row, Task, compare, on_any_threads, ours, race
from networks import Job, jax_fit, our_fit, per_step, torch_loops

NAMED = [
    Job((1, 5, 1), 1, batches=21),
    Job((1, 5, 1), 21, batches=1),
    Job((8, 32, 32, 1), 32),
    Job((64, 128, 10), 32, np.float32),
]
ODD = [
    Job((3, 7, 2), 5),
    Job((13, 37, 19, 3), 23),
    Job((30, 50, 1), 64, np.float32),
    Job((100, 100, 1), 1),
    Job((50, 70, 7), 17, np.float32),
    Job((90, 90, 90, 4), 50, np.float32),
]
REPORTED = [
    *(job._replace(adam=True) for job in NAMED[1:]),
    NAMED[3]._replace(classify=True),
    Job((4, 16, 3), 16, adam=True, classify=True),
    Job((784, 256, 10), 128, np.float32, batches=8),
]
REGULARISED = [
    (Job((8, 32, 32, 1), 32), "BatchNorm1d"),
    (Job((8, 32, 32, 1), 32), "LayerNorm"),
    (Job((64, 128, 10), 32, np.float32), "BatchNorm1d"),
    (Job((64, 128, 10), 32, np.float32), "LayerNorm"),
]


def step_row(job, target=None):
    """Whole calls, once compiled, sized for a tenth of a second; so ours include all of fit's bookkeeping."""
    arithmetic = 5e-11 * job.batch * sum(array.size for array in job.weights().values())
    our_epochs, their_epochs = (
        max(2, int(0.1 / job.batches / (arithmetic + fixed))) for fixed in (1e-7, 3e-6)
    )
    peers = on_any_threads("JAX", per_step, jax_fit, job, their_epochs)
    us = ours(per_step, our_fit, job, our_epochs)
    return compare(f"Compiled fit, per step: {job}", us, *peers, target=target)


def regularised_row(job, norm):
    """JAX is tried with each of its two kinds of random generator."""
    peers = [
        peer
        for name, generator in {"JAX": "threefry2x32", "JAX, rbg": "rbg"}.items()
        for peer in on_any_threads(name, per_step, regularised.jax_fit, job, 50, norm, generator)
    ]
    us = ours(per_step, regularised.our_fit, job, 200, norm)
    return compare(f"Compiled fit, per step: {job}, {norm} and dropout", us, *peers, target=2)


def textbook_row():
    """PyTorch has nothing to compile, so its time is that of one epoch, multiplied."""
    (seconds,), peers = race(ours(our_fit, NAMED[0], 2000, "auto"), cold=True), torch_loops(NAMED[0])
    theirs = [42_000 * step for step in race(*peers)]
    job, best = "The textbook's 42,000 updates, compiling included", peers[np.argmin(theirs)]
    return Row(job, seconds, best.name, min(theirs), target=20, default=theirs[0])


def auto_rows():
    for job, epochs in [
        (NAMED[1], 10),
        (NAMED[1], 300),
        (NAMED[1], 30_000),
        (NAMED[2], 10),
        (NAMED[2], 300),
        (REPORTED[-1], 2),
        (REPORTED[-1], 100),
    ]:
        auto, *paths = race(*(ours(our_fit, job, epochs, way) for way in ("auto", False, True)), cold=True)
        name = f'compile="auto", {epochs * job.batches:,} steps: {job}'
        yield Row(name, auto, "our better path", min(paths), target=1 / 1.2)


def scalar_network(weights, x):
    """A 2-16-16-1 ReLU network and its squared error, one scalar at a time, as micrograd writes it."""
    weights = iter(weights)
    for width in (16, 16, 1):
        x = [sum((next(weights) * xi for xi in x), next(weights)) for _ in range(width)]
        x = x if width == 1 else [xi.relu() for xi in x]
    return (x[0] - 1) ** 2


def our_scalar_gradient(weights, x):
    from tinygrad_bp import grad, jit

    compiled = jit(grad(scalar_network))
    return Task(lambda: compiled(weights, x), lambda: compiled(weights, x))


def micrograd_scalar_gradient(weights, x):
    from micrograd.engine import Value

    values = list(map(Value, weights.tolist()))

    def run():
        for value in values:
            value.grad = 0
        scalar_network(values, x.tolist()).backward()

    return Task(run, lambda: np.array([value.grad for value in values]))


def rows():
    yield from (step_row(job, target=2) for job in NAMED + ODD)
    yield from map(step_row, REPORTED)
    yield from (regularised_row(*case) for case in REGULARISED)
    for job in NAMED:
        us, peer = ours(our_fit, job, 1), Contestant("JAX", jax_fit, job, 1)
        yield compare(f"Compile time: {job}", us, peer, target=1, cold=True)
    yield textbook_row()
    yield from auto_rows()
    point = np.random.default_rng(0).uniform(-1, 1, 337), np.array([0.5, -1.5])
    us, peer = ours(our_scalar_gradient, *point), Contestant("micrograd", micrograd_scalar_gradient, *point)
    yield compare("jit(grad) of a scalar 2-16-16-1 network", us, peer, target=100)
