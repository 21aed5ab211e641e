"""Users' own code, compiled: Modules under default `fit`, a step under `bp.jit`, `scan` and `vmap`."""

import copy
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import Contestant, Row, Task, compare, flat, on_any_threads, ours, race
from networks import Job, in_batches, moved, our_model, our_optimizer_and_loss, torch_loops

BATCHES = 16
JAX_SECONDS = 2  # so that a run at our target takes a second or more


class Case(NamedTuple):
    module: str  # in own_modules.py
    twin: str  # in in_jax.py
    batch_shape: tuple[int, ...]

    def data(self):
        rng, rows = np.random.default_rng(0), BATCHES * self.batch_shape[0]
        shape = rows, *self.batch_shape[1:]
        if self.module == "NextToken":
            return rng.integers(27, size=shape), rng.integers(27, size=rows)
        if self.module == "Poisson":
            x = rng.random(shape, np.float32)
            return x, np.sin(np.pi * x)
        return rng.standard_normal(shape, np.float32), rng.standard_normal((rows, 1), np.float32)


CASES = {
    "embedding 27 by 10, 200 tanh units": Case("NextToken", "next_token", (32, 3)),
    "3 gated residual blocks, width 32": Case("GatedResidual", "gated_residual", (32, 8)),
    "RNN by scan, 32 units, 50 steps": Case("Recurrent", "recurrent", (16, 50, 4)),
    "RNN by scan, 32 units, 500 steps": Case("Recurrent", "recurrent", (16, 500, 4)),
    "attention, width 32, 16 tokens": Case("Attention", "attention", (16, 16, 32)),
    "physics-informed 1-32-32-1, second derivative": Case("Poisson", "poisson", (64, 1)),
}


def our_module(case):
    import own_modules

    from tinygrad_bp import manual_seed

    manual_seed(0)
    return getattr(own_modules, case.module)().astype(np.float32)


def our_default_fit(case, epochs):
    from tinygrad_bp import fit, nn

    start, (x, y) = our_module(case), case.data()
    loss = nn.cross_entropy if y.dtype.kind == "i" else nn.mse_loss

    def run(epochs=epochs, **options):
        model = copy.deepcopy(start)
        history = fit(model, x, y, None, loss, epochs, None, case.batch_shape[0], shuffle=False, **options)
        assert history.epochs == epochs
        return model, history

    def answer():  # One epoch would not be compiled by default, and it is the compiled code that is timed.
        return moved(start.state_dict(), run(1, compile=True)[0].state_dict())

    return Task(run, answer)


def jax_twin_fit(case, epochs, state, options):
    import in_jax

    x, y = case.data()
    loss = in_jax.cross_entropy if y.dtype.kind == "i" else in_jax.mse
    model = partial(getattr(in_jax, case.twin), **options)
    return in_jax.fit(model, loss, state, x, y, case.batch_shape[0], epochs, adam=True)


def jax_twins(case, epochs):
    state = our_module(case).state_dict()
    peers = on_any_threads("JAX", jax_twin_fit, case, epochs, state, {})
    if case.module == "Recurrent":
        peers += on_any_threads("JAX, unroll=5", jax_twin_fit, case, epochs, state, {"unroll": 5})
    return peers


def module_row(name, case):
    trials = jax_twins(case, 2)
    seconds = race(*trials, turns=1)
    epochs, best = int(float(f"{2 * JAX_SECONDS / min(seconds):.2g}")), np.argmin(seconds)
    peers = [peer for i, peer in enumerate(jax_twins(case, epochs)) if i in (0, best)]
    job = f"Default fit, {epochs * BATCHES:,} steps: {name}, batch {case.batch_shape[0]}"
    row = compare(job, ours(our_default_fit, case, epochs), *peers, target=2, cold=True, turns=1)
    return row._replace(default=row.default or row.theirs)


def our_stepping(job):
    import tinygrad_bp as bp

    model, batches = our_model(job), in_batches(*job.data(), job.batch)
    optimizer, error = our_optimizer_and_loss(job, model)

    @bp.jit
    def step(x, y):
        optimizer.zero_grad()
        loss = error(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def run():
        for x, y in batches:
            step(x, y)

    return Task(run, lambda: moved(job.weights(), model.state_dict()), len(batches))


def jax_stepping(job, tuned=False):
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", not tuned)  # Read once, as the process starts.
    import in_jax

    return in_jax.stepping(job, donate=tuned)


def step_rows(job):
    name, us = f"A step under jit, called from Python: {job}", ours(our_stepping, job)
    yield compare(name, us, *torch_loops(job), target=8)
    tuned = on_any_threads("JAX (synchronous), donating", jax_stepping, job, True)
    yield compare(name, us, *on_any_threads("JAX", jax_stepping, job), *tuned, target=1)


def toolkit(library, dtype):
    """The transforms, `scan`, the array functions, and how to put arrays where the library wants them."""
    if library == "JAX":
        import jax

        jax.config.update("jax_enable_x64", dtype is np.float64)
        return jax, jax.lax.scan, jax.numpy, lambda arrays: jax.block_until_ready(jax.device_put(arrays))
    import tinygrad_bp as bp

    return bp, bp.scan, np, lambda arrays: arrays


def scan_gradient(library, length):
    transforms, scan, xp, place = toolkit(library, np.float64)
    rng = np.random.default_rng(0)
    w, xs = place([rng.normal(size=(8, 8)) / 8, rng.normal(size=(length, 8))])

    def final_size(w, xs):
        h, _ = scan(lambda h, x: (xp.tanh(w @ h + x), None), xp.zeros(8), xs)
        return (h**2).sum()

    gradient = transforms.jit(transforms.grad(final_size))
    return Task(lambda: np.asarray(gradient(w, xs)), lambda: flat([gradient(w, xs)]))


def scan_rows():
    long, job = ours(scan_gradient, "ours", 5000), "First call of jit(grad) through a scan of 5,000 steps"
    yield compare(job, long, Contestant("JAX", scan_gradient, "JAX", 5000), cold=True)
    (slow,), (quick,) = (race(us, cold=True, turns=3) for us in (long, ours(scan_gradient, "ours", 50)))
    yield Row(job, slow, "ours with 50 steps", quick, target=1 / 1.2)


def per_sample_gradients(library, job):
    transforms, _, xp, place = toolkit(library, job.dtype)
    weights, x, y = place([list(job.weights().values()), *job.data()])

    def loss(weights, h, target):
        for weight, bias in zip(weights[:-2:2], weights[1:-2:2]):
            h = xp.tanh(weight @ h + bias)
        return ((weights[-2] @ h + weights[-1] - target) ** 2).mean()

    gradients = transforms.jit(transforms.vmap(transforms.grad(loss), in_axes=(None, 0, 0)))
    finished = transforms.block_until_ready if library == "JAX" else lambda arrays: arrays
    return Task(lambda: finished(gradients(weights, x, y)), lambda: flat(gradients(weights, x, y)))


def per_sample_row(job):
    us, peers = (
        ours(per_sample_gradients, "ours", job),
        on_any_threads("JAX", per_sample_gradients, "JAX", job),
    )
    return compare(f"Per-sample gradients by jit(vmap(grad)): {job}", us, *peers, target=1)


def rows():
    for name, case in CASES.items():
        yield module_row(name, case)
    for job in (Job((1, 5, 1), 1), Job((1, 5, 1), 21), Job((8, 32, 32, 1), 32)):
        yield from step_rows(job)
    yield from scan_rows()
    yield per_sample_row(Job((8, 32, 32, 1), 32, batches=1))
    yield per_sample_row(Job((64, 128, 10), 128, np.float32, batches=1))
