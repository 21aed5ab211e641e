"""The same training job, written for us, PyTorch and JAX. Each answers with how far the weights moved."""

import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from harness import Task, flat, on_any_threads

RATE = 0.001


class Job(NamedTuple):
    """A tanh network on random data, taken in order in `batches` batches."""

    sizes: tuple[int, ...]
    batch: int
    dtype: type = np.float64
    batches: int = 32
    adam: bool = False
    classify: bool = False

    def __str__(self):
        notes = [f"batch {self.batch}", *["float32"] * (self.dtype is np.float32)]
        notes += ["Adam"] * self.adam + ["cross-entropy"] * self.classify
        return f"{'-'.join(map(str, self.sizes))}, {', '.join(notes)}"

    def data(self):
        rng, rows = np.random.default_rng(0), self.batch * self.batches
        x = rng.normal(size=(rows, self.sizes[0])).astype(self.dtype)
        if self.classify:
            return x, rng.integers(self.sizes[-1], size=rows)
        return x, rng.normal(size=(rows, self.sizes[-1])).astype(self.dtype)

    def weights(self):
        """The starting `state_dict`."""
        rng, state = np.random.default_rng(1), {}
        for i, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            for name, shape in (("weight", (outputs, inputs)), ("bias", outputs)):
                state[f"{2 * i}.{name}"] = (rng.uniform(-1, 1, shape) / inputs**0.5).astype(self.dtype)
        return state


def moved(start, state):
    return flat(np.asarray(state[name]) - start[name] for name in start)


def in_batches(x, y, size):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


def plain_loop(job, model, optimizer, loss, x, y):
    """One epoch of the loop that people write by hand, which reads the same for us and for PyTorch."""
    batches = in_batches(x, y, job.batch)

    def run():
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()

    return Task(run, lambda: moved(job.weights(), model.state_dict()), len(batches))


def our_model(job):
    from tinygrad_bp import nn

    model = nn.MLP(job.sizes).astype(job.dtype)
    model.load_state_dict(job.weights())
    return model


def our_optimizer_and_loss(job, model):
    from tinygrad_bp import nn, optim

    optimizer = (optim.Adam if job.adam else optim.SGD)(model.parameters(), lr=RATE)
    return optimizer, nn.cross_entropy if job.classify else nn.mse_loss


def our_loop(job):
    model = our_model(job)
    return plain_loop(job, model, *our_optimizer_and_loss(job, model), *job.data())


def our_fit(job, epochs, compile=True):
    from tinygrad_bp import fit

    start, (x, y) = our_model(job), job.data()
    options = {"batch_size": job.batch, "shuffle": False, "progress": False, "min_change": 0}

    def run(epochs=epochs):
        model = copy.deepcopy(start)
        history = fit(model, x, y, *our_optimizer_and_loss(job, model), epochs, compile=compile, **options)
        assert history.epochs == epochs
        return model

    return Task(run, lambda: moved(job.weights(), run(1).state_dict()))


def torch_model(job):
    import torch

    layers = [layer for pair in pairwise(job.sizes) for layer in (torch.nn.Linear(*pair), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers[:-1]).to(getattr(torch, np.dtype(job.dtype).name))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in job.weights().items()})
    return model


def torch_loop(job, options):
    import torch

    model, functional = torch_model(job), torch.nn.functional
    optimizer = (torch.optim.Adam if job.adam else torch.optim.SGD)(model.parameters(), lr=RATE, **options)
    loss = functional.cross_entropy if job.classify else functional.mse_loss
    return plain_loop(job, model, optimizer, loss, *map(torch.from_numpy, job.data()))


def torch_loops(job):
    """PyTorch's plain loop, with each of its optimisers' implementations."""
    settings = {"PyTorch": {}, "PyTorch, foreach": {"foreach": True}, "PyTorch, fused": {"fused": True}}
    return [each for name in settings for each in on_any_threads(name, torch_loop, job, settings[name])]


def per_step(fit, job, epochs, *options):
    return fit(job, epochs, *options)._replace(steps=epochs * job.batches)


def jax_fit(job, epochs):
    import in_jax

    loss = in_jax.cross_entropy if job.classify else in_jax.mse
    return in_jax.fit(in_jax.mlp, loss, job.weights(), *job.data(), job.batch, epochs, job.adam)
