"""A training step of a course's models, in the plain loop and compiled, beside PyTorch."""

import sys
from functools import partial
from itertools import pairwise

import numpy as np
from harness import OURS, Contestant, Row, Task, compare, end_processes, flat, on_any_threads, ours

WARM_UP = 5  # steps; a plain loop has compiled its heavy layers by then
VOCABULARY = 65


class Ours:
    """What the models below need that the two libraries spell differently."""

    def __init__(self):
        from tinygrad_bp import nn, softmax

        self.nn, self.softmax, self.where, self.array = nn, softmax, np.where, np.asarray


class Theirs:
    def __init__(self):
        import torch

        self.nn, self.softmax, self.where, self.array = torch.nn, torch.softmax, torch.where, torch.from_numpy


def dense(lib, rng, sizes=(784, 256, 128, 10), batch=64):
    nn, layers = lib.nn, []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return (
        nn.Sequential(*layers[:-1]),
        rng.standard_normal((batch, sizes[0]), "f"),
        rng.integers(10, size=batch),
    )


def gpt(lib, rng, blocks=4, width=128, heads=4, tokens=64, batch=12):
    nn, positions, earlier = lib.nn, lib.array(np.arange(tokens)), lib.array(np.tri(tokens, dtype=bool))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
            self.mix = nn.Linear(width, width)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        def attend(self, q, k, v):
            if isinstance(lib, Theirs):  # Its fused kernel is its best form.
                return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            scores = q @ k.swapaxes(2, 3) * (width // heads) ** -0.5
            return lib.softmax(lib.where(earlier, scores, -np.inf), -1) @ v

        def forward(self, x):
            qkv = self.qkv(self.norm(x))
            parts = [qkv[..., i * width : (i + 1) * width] for i in range(3)]
            q, k, v = (part.reshape(batch, tokens, heads, -1).swapaxes(1, 2) for part in parts)
            x = x + self.mix(self.attend(q, k, v).swapaxes(1, 2).reshape(batch, tokens, width))
            return x + self.mlp(x)

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(tokens, width)
            self.blocks = nn.Sequential(*[Block() for _ in range(blocks)], nn.LayerNorm(width))
            self.out = nn.Linear(width, VOCABULARY)

        def forward(self, ids):
            return self.out(self.blocks(self.token(ids) + self.position(positions))).reshape(-1, VOCABULARY)

    return (
        GPT(),
        rng.integers(VOCABULARY, size=(batch, tokens)),
        rng.integers(VOCABULARY, size=batch * tokens),
    )


def resnet(lib, rng, channels=(16, 32, 64), side=32, batch=32):
    nn = lib.nn

    def convolution(inputs, outputs, kernel, stride):
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return [layer, nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = 1 if inputs == outputs else 2
            first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3, 1)
            self.main, self.relu = nn.Sequential(*first, nn.ReLU(), *second), nn.ReLU()
            self.shortcut = nn.Sequential(*convolution(inputs, outputs, 1, 2)) if stride > 1 else None

        def forward(self, x):
            return self.relu(self.main(x) + (x if self.shortcut is None else self.shortcut(x)))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = map(Block, (channels[0], *channels), channels)
            self.body = nn.Sequential(*convolution(3, channels[0], 3, 1), nn.ReLU(), *blocks)
            self.out = nn.Linear(channels[-1], 10)

        def forward(self, x):
            return self.out(self.body(x).mean((2, 3)))

    return ResNet(), rng.standard_normal((batch, 3, side, side), "f"), rng.integers(10, size=batch)


def lstm(lib, rng, inputs=64, units=128, steps=50, batch=32):
    nn = lib.nn

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.out = nn.LSTM(inputs, units, batch_first=True), nn.Linear(units, VOCABULARY)

        def forward(self, x):
            return self.out(self.lstm(x)[0]).reshape(-1, VOCABULARY)

    x = rng.standard_normal((batch, steps, inputs), "f")
    return Reader(), x, rng.integers(VOCABULARY, size=batch * steps)


# Each has its model, its sizes, and the targets of the plain loop and of the compiled step.
JOBS = {
    "784-256-128-10, batch 64": (dense, {}, 0.9, 1.4),
    "784-512-300-10, batch 100": (dense, {"sizes": (784, 512, 300, 10), "batch": 100}, 0.9, 1.4),
    "GPT: 4 blocks, width 128, 64 tokens, batch 12": (gpt, {}, 0.6, 1.4),
    "GPT: 2 blocks, width 192, 100 tokens, batch 8": (
        gpt,
        {"blocks": 2, "width": 192, "heads": 6, "tokens": 100, "batch": 8},
        0.6,
        1.4,
    ),
    "ResNet: 16, 32 and 64 channels, 32×32, batch 32": (resnet, {}, 0.5, 1.4),
    "ResNet: 24 and 48 channels, 28×28, batch 50": (
        resnet,
        {"channels": (24, 48), "side": 28, "batch": 50},
        0.5,
        1.4,
    ),
    "LSTM: 128 units, 50 steps, batch 32": (lstm, {}, 0.5, 1),
    "LSTM: 200 units, 35 steps, batch 20": (
        lstm,
        {"inputs": 200, "units": 200, "steps": 35, "batch": 20},
        0.5,
        1,
    ),
}


def built(lib, name):
    """The model with the same weights in either library, a batch, and its labels."""
    build, sizes, *_ = JOBS[name]
    rng = np.random.default_rng(0)
    model, x, y = build(lib, rng, **sizes)
    state = model.state_dict()
    for key, w in model.named_parameters():
        drawn = rng.standard_normal(tuple(w.shape), "f") / np.float32(np.prod(w.shape[1:]) ** 0.5)
        state[key] = lib.array(drawn if w.ndim > 1 else np.full_like(drawn, key.endswith("weight")))
    model.load_state_dict(state)
    return model, lib.array(x), lib.array(y)


def warmed_up(step, x, y, model, steps):
    """The answer is the first step's gradients, since Adam's steps blow rounding up."""
    if not steps:
        return Task(lambda: step(x, y), lambda: flat(p.grad for p in model.parameters()))
    step(x, y)
    first = flat(p.grad for p in model.parameters())
    for _ in range(steps):
        step(x, y)
    return Task(lambda: step(x, y), lambda: first)


def stepping(model, optimizer, loss):
    def step(x, y):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return step


def our_step(name, compiled, warm_up=WARM_UP):
    import tinygrad_bp as bp

    model, x, y = built(Ours(), name)
    optimizer = bp.optim.AdamW(model.astype(np.float32).parameters(), 1e-4)
    step = stepping(model, optimizer, bp.nn.cross_entropy)
    return warmed_up(bp.jit(step) if compiled else step, x, y, model, warm_up)


def torch_step(name, fused=None, channels_last=False, compiled=False):
    import torch

    model, x, y = built(Theirs(), name)
    if channels_last:
        model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused)
    step = stepping(torch.compile(model) if compiled else model, optimizer, torch.nn.functional.cross_entropy)
    return warmed_up(step, x, y, model, WARM_UP)


def numbers(name):
    model, x, y = built(Ours(), name)
    return model.astype(np.float32).state_dict(), x, y


def jax_step(name, *numbers):
    import in_jax
    import jax

    model = in_jax.gpt if JOBS[name][0] is gpt else partial(in_jax.mlp, activation=jax.nn.relu)
    return in_jax.adamw_step(model, *numbers)


def torch_forms(name):
    is_image = JOBS[name][0] is resnet
    best = "PyTorch, fused" + ", channels last" * is_image
    return [
        Contestant("PyTorch", torch_step, name),
        *on_any_threads(best, torch_step, name, True, is_image),
        Contestant(f"{best}, torch.compile", torch_step, name, True, is_image, True),
    ]


def peak_memory(library):
    """The megabytes that predicting on 10,000 images adds to the process's peak."""
    import resource

    if library == "PyTorch":
        import torch as lib

        convert = lib.from_numpy
    else:
        if library.endswith("no llvmlite"):
            sys.modules["llvmlite"] = None
        import tinygrad_bp as lib

        convert = np.asarray
    nn, x = lib.nn, convert(np.random.default_rng(0).standard_normal((10_000, 1, 28, 28), "f"))
    layers = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    model = model if library == "PyTorch" else model.astype(np.float32)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with lib.no_grad():
        model(x)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory_rows():
    job, peaks = "Predicting on 10,000 images, two 16-channel layers", []
    for library in ("PyTorch", OURS, f"{OURS}, no llvmlite"):
        end_processes()  # A peak is that of the whole process.
        peaks.append(Contestant(library, peak_memory, library).result())
    yield Row(job, peaks[1], "PyTorch", peaks[0], "MB", 1)
    yield Row(f"{job}, without llvmlite", peaks[2], "PyTorch", peaks[0], "MB", 1)


def jax_rows():
    first_dense, second_dense, first_gpt, *_ = JOBS
    for name in (first_dense, second_dense):
        peers = on_any_threads("JAX", jax_step, name, *ours(numbers, name).result())
        yield compare(f"Compiled step: {name}", ours(our_step, name, True), *peers, target=1)
    peer = Contestant("JAX", jax_step, first_gpt, *ours(numbers, first_gpt).result())
    yield compare(f"First call: {first_gpt}", ours(our_step, first_gpt, True, 0), peer, target=1, cold=True)


def rows():
    for name, (_, _, plain_target, target) in JOBS.items():
        row = compare(f"Compiled step: {name}", ours(our_step, name, True), *torch_forms(name), target=target)
        yield row
        plain = min(ours(our_step, name, False).timed()[0] for _ in range(2))
        yield row._replace(job=f"Plain loop: {name}", ours=plain, target=plain_target)
    yield from jax_rows()
    yield from memory_rows()
