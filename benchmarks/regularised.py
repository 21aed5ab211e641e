"""A Job whose hidden layers are Linear, normalisation, tanh and dropout, for us and for JAX.

The libraries draw different masks, so their answers are compared with dropout off.
"""

import copy
from functools import partial

import numpy as np
from harness import Task
from networks import moved, our_model, our_optimizer_and_loss

DROPPED = 0.2


def our_fit(job, epochs, norm):
    from tinygrad_bp import fit, nn

    x, y = job.data()
    options = {"batch_size": job.batch, "shuffle": False, "progress": False, "min_change": 0, "compile": True}
    start = our_model(job)

    def run(epochs=epochs, p=DROPPED):
        plain = copy.deepcopy(start)
        *hidden, last = list(plain)[::2]
        blocks = [(each, getattr(nn, norm)(each.out_features), nn.Tanh(), nn.Dropout(p)) for each in hidden]
        model = nn.Sequential(*(layer for block in blocks for layer in block), last).astype(job.dtype)
        assert fit(model, x, y, *our_optimizer_and_loss(job, model), epochs, **options).epochs == epochs
        return plain.state_dict()

    return Task(run, lambda: moved(job.weights(), run(1, p=0)))


def jax_fit(job, epochs, norm, generator):
    import in_jax
    import jax
    import jax.numpy as jnp

    start = in_jax.on_device(job.weights())
    *hidden, last = range(0, len(start), 2)
    averages = {}
    for i, width in zip(hidden, job.sizes[1:]):
        start[f"{i}.scale"], start[f"{i}.shift"] = jnp.ones(width, job.dtype), jnp.zeros(width, job.dtype)
        if norm == "BatchNorm1d":
            averages[i] = jnp.zeros(width, job.dtype), jnp.ones(width, job.dtype)
    x, y = jax.block_until_ready([jnp.asarray(a.reshape(job.batches, job.batch, -1)) for a in job.data()])

    def loss(w, averages, h, target, key, p):
        averages, axis = dict(averages), int(norm == "LayerNorm")
        for i, own_key in zip(hidden, jax.random.split(key, len(hidden))):
            h = in_jax.linear(w, i, h)
            mean, variance = h.mean(axis, keepdims=True), h.var(axis, keepdims=True)
            if i in averages:
                new = mean[0], variance[0] * (len(h) / (len(h) - 1))
                averages[i] = tuple(0.9 * old + 0.1 * now for old, now in zip(averages[i], new))
            h = jnp.tanh((h - mean) * jax.lax.rsqrt(variance + 1e-5) * w[f"{i}.scale"] + w[f"{i}.shift"])
            h = jnp.where(jax.random.uniform(own_key, h.shape, np.float32) >= p, h / (1 - p), 0)
        return in_jax.mse(in_jax.linear(w, last, h), target), averages

    @partial(jax.jit, static_argnums=(3, 4))
    def train(weights, x, y, epochs, p):
        def step(i, carried):
            key = jax.random.fold_in(jax.random.key(0, impl=generator), i)
            batch = x[i % job.batches], y[i % job.batches]
            gradients, averages = jax.grad(loss, has_aux=True)(*carried, *batch, key, p)
            return in_jax.descended(carried[0], gradients), averages

        return jax.lax.fori_loop(0, epochs * job.batches, step, (weights, averages))

    def run(epochs=epochs, p=DROPPED):
        return jax.block_until_ready(train(start, x, y, epochs, p))[0]

    return Task(run, lambda: moved(job.weights(), in_jax.transposed(run(1, p=0))))
