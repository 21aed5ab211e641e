"""Layers, losses and optimisers beside PyTorch's, from its state_dict, eagerly and compiled."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

torch = pytest.importorskip("torch")
close = partial(assert_allclose, rtol=1e-8, atol=1e-10)


@pytest.fixture
def run(compile):
    return bp.jit if compile else lambda function: function


def twins(build):
    torch.manual_seed(0)
    ours, theirs = build(nn), build(torch.nn).double()
    for parameter in theirs.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def train_both(ours, theirs, our_optimizer, their_step, batches, run):
    @run
    def step(x, y):
        our_optimizer.zero_grad()
        output = ours(x)
        nn.mse_loss(output, y).backward()
        our_optimizer.step()
        return output

    for x in batches:
        theirs.zero_grad()
        expected = theirs(torch.tensor(x))
        y = np.cos(np.arange(expected.numel())).reshape(expected.shape)
        torch.nn.functional.mse_loss(expected, torch.tensor(y)).backward()
        close(step(x, y).data, expected.detach())
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            close(p.grad, q.grad)
        their_step()
    for name, array in ours.state_dict().items():
        close(array, theirs.state_dict()[name], err_msg=name)
    close(run(ours.eval())(x).data, theirs.eval()(torch.tensor(x)).detach())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda nn: nn.BatchNorm1d(5), (7, 5)),
        (lambda nn: nn.BatchNorm1d(3, 1e-2, momentum=None), (1, 3, 5)),
        (lambda nn: nn.BatchNorm1d(5, affine=False, momentum=0.3), (2, 5)),
        (lambda nn: nn.BatchNorm2d(3), (2, 3, 7, 5)),
        (lambda nn: nn.BatchNorm2d(1, track_running_stats=False), (3, 1, 1, 5)),
        (lambda nn: nn.LayerNorm(5), (3, 7, 5)),
        (lambda nn: nn.LayerNorm((3, 5), 1e-2, bias=False), (1, 3, 5)),
        (lambda nn: nn.LayerNorm([5], elementwise_affine=False), (5,)),
        (lambda nn: nn.Flatten(), (3, 2, 7, 5)),
        (lambda nn: nn.Flatten(0, -2), (3, 2, 5)),
        (lambda nn: nn.LeakyReLU(), (7, 5)),
        (lambda nn: nn.LeakyReLU(1.5), (7, 5)),
        (lambda nn: nn.GELU(), (7, 5)),
        (lambda nn: nn.GELU("tanh"), (7, 5)),
        (lambda nn: nn.SiLU(), (7, 5)),
        (lambda nn: nn.Embedding(9, 3), (7, 5)),
        (lambda nn: nn.Embedding(9, 3, padding_idx=-2), (11,)),
    ],
    ids=lambda item: repr(item(nn)) if callable(item) else str(item),
)
def test_a_layer_trains_like_pytorchs(layer, shape, run):
    rng = np.random.default_rng(0)
    if isinstance(layer(nn), nn.Embedding):
        ours, theirs = twins(layer)
        batches = rng.integers(9, size=(12, *shape))
    else:
        ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(5, 5), layer(nn)))
        batches = rng.normal(1, 2, (12, *shape))
    their_step = torch.optim.SGD(theirs.parameters(), 0.1).step
    train_both(ours, theirs, optim.SGD(ours.parameters(), 0.1), their_step, batches, run)


def warm_then_cosine(optimizer):
    schedules = torch.optim.lr_scheduler
    phases = [
        schedules.LinearLR(optimizer, 1 / 4, total_iters=3),
        schedules.CosineAnnealingLR(optimizer, 8, 0.01),
    ]
    return schedules.SequentialLR(optimizer, phases, [4])


@pytest.mark.parametrize(
    ("name", "settings", "limit", "schedules"),
    [
        ("AdamW", {}, None, None),
        ("AdamW", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.3}, 0.5, None),
        ("AdamW", {"lr": 0.1}, None, (optim.warm_up(optim.cosine(0.1, 8, 0.01), 4), warm_then_cosine)),
        ("RMSprop", {}, None, None),
        ("RMSprop", {"alpha": 0.8, "momentum": 0.7, "centered": True, "weight_decay": 0.1}, 0.5, None),
        ("Adam", {"weight_decay": 0.1}, 0.5, None),
        (
            "SGD",
            {"lr": 0.1, "momentum": 0.9},
            0.5,
            (optim.step_decay(0.1, 5, 0.3), lambda sgd: torch.optim.lr_scheduler.StepLR(sgd, 5, 0.3)),
        ),
    ],
)
def test_an_optimiser_steps_like_pytorchs(name, settings, limit, schedules, run):
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)))
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), **settings)
    scheduler = schedules and schedules[1](their_optimizer)
    settings = settings | ({"lr": schedules[0]} if schedules else {})

    def their_step():
        if limit:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit)
        their_optimizer.step()
        if scheduler:
            scheduler.step()

    optimizer = getattr(optim, name)(ours.parameters(), **settings, max_grad_norm=limit)
    train_both(ours, theirs, optimizer, their_step, np.random.default_rng(0).normal(size=(12, 9, 5)), run)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("weight", "smoothing", "shape"), [(None, 0.1, (5,)), ([1, 0, 3.0], 0.2, (5, 2))])
def test_cross_entropy_is_pytorchs(reduction, soft, weight, smoothing, shape, run):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(*shape, 3))
    target = rng.dirichlet(np.ones(3), shape) if soft else rng.integers(3, size=shape)
    options, theirs = (
        {"label_smoothing": smoothing, "reduction": reduction},
        torch.tensor(scores, requires_grad=True),
    )
    expected = torch.nn.functional.cross_entropy(
        theirs.movedim(-1, 1),
        torch.tensor(target).movedim(-1, 1) if soft else torch.tensor(target),
        weight and torch.tensor(weight).double(),
        **options,
    )
    (expected**2).sum().backward()
    loss = partial(nn.cross_entropy, weight=weight, **options)
    assert loss(scores, target).shape == expected.shape
    close(run(loss)(Value(scores), target).detach(), expected.detach())
    close(run(bp.grad(lambda p, t: (loss(p, t) ** 2).sum()))(scores, target), theirs.grad)


def test_pytorch_loads_our_state_as_tensors():
    ours, theirs = nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    ours([[1, 2], [3, 8]])
    theirs.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()})
    assert theirs.num_batches_tracked == 1
    assert_allclose(theirs.running_var, ours.running_var.data, rtol=1e-6)
