"""A training step of small convolutional networks, compiled and in a plain loop, beside PyTorch."""

import numpy as np
from course import WARM_UP, stepping, warmed_up
from harness import compare, on_any_threads, ours

# Each is a batch's shape, then (channels, kernel, stride, padding, pooling) for each layer.
NETWORKS = {
    "two 5×5 layers (8, 16), 28×28": ((32, 1, 28, 28), [(8, 5, 1, 0, 2), (16, 5, 1, 0, 2)]),
    "two 3×3 layers (16, 32), 8×8": ((16, 1, 8, 8), [(16, 3, 1, 1, 1), (32, 3, 1, 1, 2)]),
    "two strided 3×3 layers (12, 24), 32×32": ((50, 3, 32, 32), [(12, 3, 2, 1, 1), (24, 3, 2, 1, 1)]),
    "three 3×3 layers (16, 32, 32), 32×32": (
        (32, 3, 32, 32),
        [(16, 3, 1, 1, 2), (32, 3, 1, 1, 2), (32, 3, 1, 1, 2)],
    ),
    "two 3×3 layers (32, 32), pooled last, 32×32": ((64, 3, 32, 32), [(32, 3, 1, 0, 1), (32, 3, 1, 0, 2)]),
}


def network(nn, name):
    """The same words build it in both libraries."""
    (_, channels, side, _), plan = NETWORKS[name]
    layers = []
    for outputs, kernel, stride, padding, pool in plan:
        layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), nn.ReLU()]
        layers += [nn.MaxPool2d(pool)] * (pool > 1)
        channels, side = outputs, ((side + 2 * padding - kernel) // stride + 1) // pool
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side**2, 10))


def numbers(name, model):
    """A batch, its labels, and starting weights."""
    rng, shape = np.random.default_rng(0), NETWORKS[name][0]
    state = {
        key: rng.standard_normal(tuple(w.shape), np.float32) / 20 for key, w in model.state_dict().items()
    }
    return rng.standard_normal(shape, np.float32), rng.integers(10, size=shape[0]), state


def our_step(name, compiled):
    import tinygrad_bp as bp

    model = network(bp.nn, name).astype(np.float32)
    x, y, state = numbers(name, model)
    model.load_state_dict(state)
    step = stepping(model, bp.optim.SGD(model.parameters(), 1e-3), bp.nn.cross_entropy)
    return warmed_up(bp.jit(step) if compiled else step, x, y, model, WARM_UP)


def torch_step(name, channels_last):
    import torch

    model = network(torch.nn, name)
    x, y, state = numbers(name, model)
    model.load_state_dict({key: torch.from_numpy(w) for key, w in state.items()})
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model, x, y = (
        model.to(memory_format=layout),
        torch.from_numpy(x).to(memory_format=layout),
        torch.from_numpy(y),
    )
    step = stepping(model, torch.optim.SGD(model.parameters(), 1e-3), torch.nn.functional.cross_entropy)
    return warmed_up(step, x, y, model, WARM_UP)


def rows():
    for name, (shape, _) in NETWORKS.items():
        peers = on_any_threads("PyTorch", torch_step, name, False)
        peers += on_any_threads("PyTorch, channels last", torch_step, name, True)
        job = f"{name}, batch {shape[0]}"
        compiled = compare(f"Compiled step: {job}", ours(our_step, name, True), *peers, target=1.2)
        yield compiled
        eager = ours(our_step, name, False).timed()[0]
        yield compiled._replace(job=f"Plain loop: {job}", ours=eager, target=1 / 3)
