"""Compiled training beside JAX's compiled loop, compile times, `compile="auto"`, and `bp.jit`."""

import time

import numpy as np
from harness import Row, race, report
from micrograd.engine import Value as MicrogradValue
from networks import Job, jax_fit, our_fit, torch_loop

import tinygrad_bp as bp
from tinygrad_bp.compiler import machine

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


def cold(make_run):
    """The best time of a first call, with no compiled code to reuse."""
    seconds = []
    for _ in range(3):
        run = make_run()
        machine.compiled.cache_clear()
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def per_step(job, target=None):
    """Whole calls of about a fifth of a second, once compiled; so ours include all of fit's bookkeeping."""
    weights = sum(p.size for p in job.model().parameters())
    epochs = max(2, int(0.2 / (job.batches * (5e-8 + weights * job.batch * 5e-11))))
    # The two must be doing the same work.
    np.testing.assert_allclose(our_fit(job, 2)()[0].weight.data, jax_fit(job, 2)()[0][0].T, atol=1e-4)
    ours, theirs = (
        t / epochs / job.batches for t in race(our_fit(job, epochs), jax_fit(job, epochs), rounds=3)
    )
    return Row(f"Compiled fit, per step: {job}", ours, "JAX", theirs, target=target)


def auto_rows():
    for job, epochs in [
        (NAMED[1], 10),
        (NAMED[1], 300),
        (NAMED[1], 100_000),
        (NAMED[2], 10),
        (NAMED[2], 300),
        (REPORTED[-1], 2),
        (REPORTED[-1], 200),
    ]:
        auto, *paths = (cold(lambda c=c, j=job, e=epochs: our_fit(j, e, c)) for c in ("auto", False, True))
        name = f'compile="auto", {epochs * job.batches:,} steps: {job}'
        yield Row(name, auto, "our better path", min(paths), target=1 / 1.2)


def scalar_network(weights, x):
    """A 2-16-16-1 ReLU network and its squared error, one scalar at a time, as micrograd writes it."""
    weights = iter(weights)
    for width in (16, 16, 1):
        x = [sum((next(weights) * xi for xi in x), next(weights)) for _ in range(width)]
        x = x if width == 1 else [xi.relu() for xi in x]
    return (x[0] - 1) ** 2


def scalar_gradient_row():
    weights, x = np.random.default_rng(0).uniform(-1, 1, 337), np.array([0.5, -1.5])
    compiled, values = bp.jit(bp.grad(scalar_network)), list(map(MicrogradValue, weights.tolist()))

    def micrograd():
        for value in values:
            value.grad = 0
        scalar_network(values, x.tolist()).backward()
        return [value.grad for value in values]

    np.testing.assert_allclose(compiled(weights, x), micrograd())
    ours, theirs = race(lambda: compiled(weights, x), micrograd)
    return Row("jit(grad) of a scalar 2-16-16-1 network", ours, "micrograd", theirs, target=100)


def rows():
    yield from (per_step(job, target=2) for job in NAMED + ODD)
    yield from map(per_step, REPORTED)
    for job in NAMED:
        ours, theirs = cold(lambda job=job: our_fit(job, 1)), cold(lambda job=job: jax_fit(job, 1))
        yield Row(f"Compile time: {job}", ours, "JAX", theirs, target=1)
    textbook, epoch = cold(lambda: our_fit(NAMED[0], 2000, "auto")), race(torch_loop(NAMED[0]))[0]
    yield Row(
        "The textbook's 42,000 updates, compiling included", textbook, "PyTorch", 2000 * epoch, target=20
    )
    yield from auto_rows()
    yield scalar_gradient_row()


if __name__ == "__main__":
    report(rows())
