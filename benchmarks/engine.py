"""The engine: how its cost grows, scalar graphs beside micrograd, and derivatives beside HIPS autograd."""

import gc
import importlib
import tracemalloc

import numpy as np
from harness import Contestant, Row, Task, compare, flat, on_any_threads, ours, race


def chain(length):
    from tinygrad_bp import Value

    def run():
        x = y = Value(1.0)
        for _ in range(length):
            y = y + x
        y.backward()
        return y

    return Task(run)


def picks(length):
    from tinygrad_bp import Value

    def run():
        y = sum(Value(np.ones(length)))
        y.backward()
        return y

    return Task(run)


def bytes_per_node(length):
    task = chain(length)
    tracemalloc.start()
    task.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / length


def growth():
    for name, build in (("scalar chain", chain), ("picks one by one", picks)):
        large, small = race(ours(build, 1_000_000), ours(build, 100_000), cold=True, turns=1)
        yield Row(f"{name}: 1,000,000 long", large, "10 × 100,000", 10 * small)
    peak = ours(bytes_per_node, 100_000).result()
    yield Row("chain of 100,000: peak memory per node", peak, "limit", 600, "bytes", 1)


def expression(Value):
    def step():
        a, b = Value(-1.5), Value(2.0)
        c = a * b + b**3
        d = (c - 2 * a).relu() + (a - b).relu()
        e = (d * d + c) / 2.0
        e.backward()
        return a.grad

    return step


def scalar_network(Value):
    """One training step's gradient for a 2-16-16-1 network, with a Value for each weight."""
    rng = np.random.default_rng(0)
    layers = [rng.uniform(-1, 1, shape).tolist() for shape in ((16, 3), (16, 17), (1, 17))]
    layers = [[list(map(Value, neuron)) for neuron in layer] for layer in layers]
    rows = rng.uniform(-1, 1, (10, 3)).tolist()

    def step():
        loss = 0
        for *x, target in rows:
            for layer in layers:
                x = [sum((w * xi for w, xi in zip(neuron, x)), neuron[-1]) for neuron in layer]
                x = x if layer is layers[-1] else [total.relu() for total in x]
            loss = loss + (x[0] - target) ** 2
        loss.backward()
        return loss.data

    return step


def scalar_task(engine, program, collecting):
    step = program(importlib.import_module(engine).Value)
    if not collecting:
        gc.disable()
    return Task(step, lambda: np.float64(step()))


def scalar_graphs():
    programs = {"scalar expression, forward and backward": expression}
    programs["scalar 2-16-16-1 network, 10 rows"] = scalar_network
    for job, program in programs.items():
        for collecting, note, target in ((True, "", 1), (False, ", garbage collector off", None)):
            us = ours(scalar_task, "tinygrad_bp", program, collecting)
            peer = Contestant("micrograd", scalar_task, "micrograd.engine", program, collecting)
            # Long rounds, so that each pays its own share of garbage collection.
            yield compare(job + note, us, peer, target=target, least=0.4 if collecting else 0.1)


def derivatives():
    """Each is a transform, a name, a function of (NumPy or its stand-in, x), an x and a target."""
    rng = np.random.default_rng(0)
    X, Y, A = rng.normal(size=(1000, 200)), rng.normal(size=(1000, 10)), rng.normal(size=(200, 200)) / 15
    t = np.linspace(0, 1, 500)

    def rosenbrock(np, x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def network(np, w):
        return np.mean((np.tanh(X @ w[0]) @ w[1] - Y) ** 2)

    def logistic(np, w):
        return np.mean(np.log1p(np.exp(-Y[:, 0] * (X @ w))))

    weights = [rng.normal(size=shape) / 15 for shape in ((200, 256), (256, 10))]
    small, large = rng.normal(size=4), rng.normal(size=200) / 15
    return [
        ("grad", "a scalar formula", lambda np, x: np.tanh(x) * np.exp(-x * x) + x, 0.5, 2),
        ("grad", "Rosenbrock, 4 inputs", rosenbrock, small, 2),
        ("jacobian", "4 by 4", lambda np, x: np.tanh(A[:4, :4] @ x) * x, small, 2),
        ("hessian", "Rosenbrock, 4 inputs", rosenbrock, small, 2),
        ("grad", "200-256-10 network, 1000 rows", network, weights, 1),
        ("jacobian", "200 by 200", lambda np, x: np.tanh(A @ np.sin(A @ x)), large, 1),
        ("jacobian", "500 by 4", lambda np, p: p[0] * np.exp(p[1] * t) + np.sin(p[2] * t + p[3]), small, 1),
        ("hessian", "logistic regression, 200 inputs", logistic, large, 1),
    ]


def derivative_task(derivative, x):
    return Task(lambda: derivative(x), lambda: flat(derivative(x) if type(x) is list else [derivative(x)]))


def our_derivative(index):
    import tinygrad_bp as bp

    kind, _, f, x, _ = derivatives()[index]
    return derivative_task(getattr(bp, kind)(lambda x: f(np, x)), x)


def hips_derivative(index, forward=False):
    import autograd.numpy

    kind, _, f, x, _ = derivatives()[index]

    def function(x):
        return f(autograd.numpy, x)

    def by_columns(x):
        return np.stack([autograd.make_jvp(function)(x)(unit)[1] for unit in np.eye(len(x))], -1)

    return derivative_task(by_columns if forward else getattr(autograd, kind)(function), x)


def rows():
    yield from scalar_graphs()
    for index, (kind, name, _, _, target) in enumerate(derivatives()):
        peers = on_any_threads("HIPS autograd", hips_derivative, index)
        if kind == "jacobian":
            peers += on_any_threads("HIPS autograd, forward mode", hips_derivative, index, True)
        yield compare(f"{kind}: {name}", ours(our_derivative, index), *peers, target=target)
    yield from growth()
