"""JAX's side: its compiled loop, its jitted step, and the twins of the Modules in `own_modules.py`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import Task, flat
from networks import RATE, in_batches, moved


def on_device(state):
    """A `state_dict` with its weights stored (in, out), as JAX prefers. It also sets JAX's precision."""
    jax.config.update("jax_enable_x64", next(iter(state.values())).dtype == np.float64)
    return transposed(state, jnp.asarray)


def transposed(state, convert=np.asarray):
    return {name: convert(array.T if name.endswith("weight") else array) for name, array in state.items()}


def mse(prediction, target):
    return ((prediction - target) ** 2).mean()


def cross_entropy(scores, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[:, None], 1).mean()


def descended(weights, gradients):
    return jax.tree.map(lambda p, g: p - RATE * g, weights, gradients)


def fit(model, loss, state, x, y, batch, epochs, adam):
    """`jit` over `fori_loop`, with the data already on the device."""
    start, batches, dtype = on_device(state), len(x) // batch, next(iter(state.values())).dtype
    x, y = jax.block_until_ready([jnp.asarray(a.reshape(batches, batch, *a.shape[1:])) for a in (x, y)])

    @partial(jax.jit, static_argnums=3)
    def train(weights, x, y, epochs):
        def step(i, carried):
            weights, means, squares = carried
            gradients = jax.grad(lambda w: loss(model(w, x[i % batches]), y[i % batches]))(weights)
            if adam:
                t = (i + 1).astype(dtype)
                means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
                squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
                gradients = jax.tree.map(
                    lambda m, v: m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), means, squares
                )
            return descended(weights, gradients), means, squares

        zeros = jax.tree.map(jnp.zeros_like, weights) if adam else None
        return jax.lax.fori_loop(0, epochs * batches, step, (weights, zeros, zeros))[0]

    def run(epochs=epochs):
        return jax.block_until_ready(train(start, x, y, epochs))

    return Task(run, lambda: moved(state, transposed(run(1))))


def stepping(job, donate):
    """One epoch of a jitted step, called from Python."""
    weights = on_device(job.weights())
    batches = jax.device_put(in_batches(*job.data(), job.batch))

    @partial(jax.jit, donate_argnums=(0,) * donate)
    def step(weights, x, y):
        loss, gradients = jax.value_and_grad(lambda w: mse(mlp(w, x), y))(weights)
        return descended(weights, gradients), loss

    def run():
        nonlocal weights
        for x, y in batches:
            weights, _ = step(weights, x, y)
        jax.block_until_ready(weights)

    return Task(run, lambda: moved(job.weights(), transposed(weights)), len(batches))


def adamw_step(model, state, x, y):
    """A jitted step of AdamW on one batch, which donates its weights and moments."""
    weights = {name: jnp.asarray(w.T if name.endswith("weight") else w) for name, w in state.items()}
    carried = weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), 0.0
    x, y = jax.block_until_ready(jax.device_put((x, y)))

    @partial(jax.jit, donate_argnums=0)
    def step(carried, x, y):
        weights, means, squares, t = carried
        gradients, t = jax.grad(lambda w: cross_entropy(model(w, x), y))(weights), t + 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)

        def updated(p, m, v):
            return p - 1e-4 * (0.01 * p + m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8))

        return jax.tree.map(updated, weights, means, squares), means, squares, t

    def run():
        nonlocal carried
        carried = jax.block_until_ready(step(carried, x, y))

    def first_gradients():
        return flat(transposed(carried[1])[name] * np.float32(10) for name in state)

    return Task(run, first_gradients)


def linear(w, name, x):
    product = x @ w[f"{name}.weight"]
    return product + w[f"{name}.bias"] if f"{name}.bias" in w else product


def mlp(w, x, prefix="", activation=jnp.tanh):
    *hidden, last = range(0, len(w), 2)
    for i in hidden:
        x = activation(linear(w, f"{prefix}{i}", x))
    return linear(w, f"{prefix}{last}", x)


def layer_norm(w, name, x):
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * w[f"{name}.weight"] + w[f"{name}.bias"]


def gpt(w, ids, blocks=4, heads=4):
    x = w["token.weight"].T[ids] + w["position.weight"].T
    for name in (f"blocks.{i}" for i in range(blocks)):
        qkv = linear(w, f"{name}.qkv", layer_norm(w, f"{name}.norm", x))
        q, k, v = (part.reshape(*ids.shape, heads, -1) for part in jnp.split(qkv, 3, -1))
        x += linear(w, f"{name}.mix", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = linear(w, f"{name}.mlp.1", layer_norm(w, f"{name}.mlp.0", x))
        x += linear(w, f"{name}.mlp.3", jax.nn.gelu(hidden, approximate=False))
    return linear(w, "out", layer_norm(w, f"blocks.{blocks}", x)).reshape(ids.size, -1)


def next_token(w, ids):
    return linear(w, "out", jnp.tanh(linear(w, "hidden", w["table"][ids].reshape(len(ids), -1))))


def gated_residual(w, x):
    h = linear(w, "first", x)
    for i in range(3):
        h = h + jax.nn.sigmoid(linear(w, f"gates.{i}", h)) * jnp.tanh(linear(w, f"updates.{i}", h))
    return linear(w, "out", h)


def recurrent(w, x, unroll=1):
    def step(h, x_t):
        return jnp.tanh(linear(w, "read", x_t) + linear(w, "recur", h)), None

    h, _ = jax.lax.scan(step, jnp.zeros((len(x), 32), x.dtype), x.transpose(1, 0, 2), unroll=unroll)
    return linear(w, "out", h)


def attention(w, x):
    q, k, v = (linear(w, name, x) for name in ("query", "key", "value"))
    x = x + linear(w, "mix", jax.nn.softmax(q @ k.transpose(0, 2, 1) / 32**0.5) @ v)
    return linear(w, "out", x.mean(1))


def poisson(w, x):
    def u(x):
        return x * (1 - x) * mlp(w, x.reshape(1), "net.")[0]

    return jax.vmap(jax.grad(jax.grad(u)))(x[:, 0])[:, None]
