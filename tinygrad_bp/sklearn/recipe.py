"""The recipe: train each kind of model on folds, and let the out-of-fold predictions weigh the kinds."""

import math
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, nnls
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import ThreadpoolController

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.base.mode import set_mode
from ..train.data import Table
from ..train.history import History
from .kinds import Job, Kind
from .modules import Blend

FOLDS = 5
MOST_HELD_OUT = 4000  # rows in a fold
TRUTH_TABLE = 64  # rows
LEAST_WEIGHT = 0.01
LEAST_GAIN = 0.1  # in the log likelihood of all held-out rows together


class Trained(NamedTuple):
    model: nn.Module  # from standardised features to standardised targets, or to logits
    weights: dict[str, float]  # of the kinds in it
    histories: list[History]
    held_out: Table  # with the model's out-of-fold predictions as `x`


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    """Hold BLAS to one thread. Sums round differently on more, and no result may depend on `n_jobs`."""
    return _thread_pools().limit(limits=1, user_api="blas")


def usual_networks(rows: int) -> int:
    """One for each fold, but fewer for a long table, whose rows steady each network."""
    return int(np.clip(60_000 // rows, 1, FOLDS))


def trained(job: Job, kinds: list[Kind], seed: int, n_jobs: int | None) -> Trained:
    folds = _folds(job, seed)
    with no_grad():
        tables = [job.table._replace(x=_through(kind.front, job.table.x)) for kind in kinds]
    results = Parallel(n_jobs)(
        delayed(_train)(kind, table, fold, [seed, i])
        for kind, table in zip(kinds, tables)
        for i, fold in enumerate(folds)
    )
    by_kind = [tuple(zip(*results[i : i + len(folds)])) for i in range(0, len(results), len(folds))]
    networks, histories, predictions = zip(*by_kind)
    held_out = job.table._replace(x=np.empty((job.table.rows, 0))).take(np.concatenate(folds))
    held_out = held_out._replace(x=np.stack([np.concatenate(parts) for parts in predictions], axis=1))
    seen, fair = np.transpose([_losses(each) for each in histories])
    if job.loss is nn.cross_entropy:
        weights, offset = _for_classes(held_out, job, fair - seen)
    else:
        errors = (held_out.x - held_out.y[:, None]) * np.sqrt(fair / seen)[:, None]
        held_out = held_out._replace(x=held_out.y[:, None] + errors)
        weights, offset = _for_numbers(held_out, kinds), np.zeros(job.outputs)

    if len(kinds) > 1 and weights.max() <= LEAST_WEIGHT and job.table.rows <= TRUTH_TABLE:
        # No row could be told from the others, as in XOR. The trace that stays may as well know them all.
        network, history, _ = _train(kinds[-1], tables[-1], np.arange(job.table.rows), [seed])
        networks, histories = (*networks[:-1], (network,)), (*histories[:-1], (history,))

    kept = np.flatnonzero(weights.any(axis=1))
    models = {kinds[i].name: _in_one(kinds[i].front, networks[i]) for i in kept}
    alone = len(kept) == 1 and (weights[kept] == 1).all() and not offset.any()
    return Trained(
        models[kinds[kept[0]].name] if alone else Blend(models, weights[kept], offset),
        {kinds[i].name: float(weights[i].mean()) for i in kept},
        [history for i in kept for history in histories[i]],
        held_out._replace(x=(held_out.x * weights).sum(axis=1) + offset),
    )


def _through(layers: list[nn.Module], x: np.ndarray) -> np.ndarray:
    return nn.Sequential(*layers)(x).data if layers else x


def _in_one(front: list[nn.Module], networks: tuple[nn.Module, ...]) -> nn.Module:
    average = networks[0] if len(networks) == 1 else nn.Ensemble(*networks)
    return nn.Sequential(*front, average) if front else average


def _train(kind: Kind, table: Table, held_out: np.ndarray, seed: list[int]) -> Any:
    with one_thread():  # In a worker process too.
        return kind.train(table, held_out, np.random.default_rng(seed))


def _folds(job: Job, seed: int) -> list[np.ndarray]:
    """The rows that each network holds out. Every fold has the classes in proportion."""
    table = job.table
    order = np.random.default_rng(seed).permutation(table.rows)
    if job.loss is nn.cross_entropy:
        order = order[np.argsort(table.y[order], kind="stable")]
    count = min(max(FOLDS, math.ceil(table.rows / MOST_HELD_OUT)), table.rows)
    return [order[i % count :: count] for i in range(job.networks)]


def _losses(histories: tuple[History, ...]) -> tuple[float, float]:
    """The held-out loss at each fold's own best epoch, which flatters; and at the best one for all folds."""
    epochs = min(len(history.val_loss) for history in histories)
    losses = np.array([history.val_loss[:epochs] for history in histories])
    return (losses.min(1).mean(), losses.mean(0).min()) if losses.size and losses.all() else (1, 1)


def _for_numbers(held_out: Table, candidates: list[Kind]) -> np.ndarray:
    """For each output, the weights with the least squared error: none below 0, and together at most 1."""
    rows, kinds, outputs = held_out.x.shape
    weights = np.ones((kinds, outputs))
    roots = np.sqrt(np.ones(rows) if held_out.weights is None else held_out.weights)[:, None]
    doubts = np.array([*(1 + (kind.rows_to_trust / rows) ** 2 for kind in candidates), 1])
    for output in range(outputs if kinds > 1 else 0):
        # The mean, which is 0 here, is one more kind, and takes the weight that is left.
        errors = (np.c_[held_out.x[..., output], np.zeros(rows)] - held_out.y[:, [output]]) * roots * doubts
        errors /= np.linalg.norm(errors, axis=0).min() or 1
        shares = nnls(np.r_[errors, np.ones((1, kinds + 1))], np.r_[np.zeros(rows), 1])[0]
        weights[:, output] = shares[:-1] / shares.sum()
    return _pruned(weights)


@set_mode(grad_enabled=True)
def _for_classes(held_out: Table, job: Job, flattery: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of the logits with the least log loss. With none, the answer is the classes' shares."""
    rows, kinds, classes = held_out.x.shape
    counts = np.bincount(job.table.y, job.table.weights, classes) + 0.5
    prior = np.log(counts / counts.sum())
    prior -= prior.mean()
    base = prior * (kinds > 1)  # A network that the user named is only scaled, so its answers stay its own.
    evidence = (held_out.x - held_out.x.mean(axis=2, keepdims=True) - base).transpose(0, 2, 1)

    def objective(numbers: np.ndarray) -> tuple[float, Any]:
        weights = Value(numbers)
        logits = base + evidence @ weights
        loss = nn.cross_entropy(logits, held_out.y, held_out.weights) + weights @ flattery
        # A heavy-tailed prior: it flattens a signal that luck could give, and spares a strong one.
        (total := loss + 2 * np.log1p(((logits - prior) ** 2).sum() / classes) / rows).backward()
        return total.item(), weights.grad

    best = minimize(objective, np.full(kinds, 1 / kinds), jac=True, bounds=[(0, None)] * kinds)
    gain = rows * (objective(np.zeros(kinds))[0] - best.fun)
    weights = _pruned(best.x[:, None] * (gain > LEAST_GAIN))
    return weights, base * (1 - weights.sum())


def _pruned(weights: np.ndarray) -> np.ndarray:
    """Without the kinds that add next to nothing. If that is all of them, a trace of the last one stays."""
    kept = np.where(weights >= LEAST_WEIGHT, weights, 0)
    kept[-1, ~kept.any(axis=0)] = LEAST_WEIGHT
    return kept * np.maximum(weights.sum(axis=0) / kept.sum(axis=0), 1)
