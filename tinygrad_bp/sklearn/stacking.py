"""Stacking: train each kind of model on folds, and blend the kinds by their out-of-fold predictions."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from joblib import effective_n_jobs
from scipy.optimize import minimize, nnls
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import ThreadpoolController

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.base.mode import set_mode
from ..compiler.cores import usable_cores
from ..compiler.machine import can_compile
from ..train.data import Table
from ..train.history import History
from .kinds import FOLDS, FoldResult, Job, ModelKind
from .modules import Blend
from .samples import independent_rows

TRUTH_TABLE = 64  # rows
LEAST_WEIGHT = 0.01
LEAST_GAIN = 0.1  # in the log likelihood of all held-out rows together


class Stack(NamedTuple):
    model: nn.Module  # from standardised features to standardised targets, or to logits
    weights: dict[str, float]  # of the kinds in it
    histories: list[History]
    out_of_fold: np.ndarray  # the prediction for each row, or NaN if no network held it out


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def one_thread() -> AbstractContextManager[object]:
    """Hold BLAS to one thread. Sums round differently on more, and no result may depend on `n_jobs`."""
    return _thread_pools().limit(limits=1, user_api="blas")


def default_networks(rows: int) -> int:
    """One for each fold, but fewer for a long table, whose rows steady each network."""
    return int(np.clip(60_000 // rows, 1, FOLDS))


def fit_stack(job: Job, kinds: list[ModelKind], n_jobs: int | None) -> Stack:
    """Train a network of each kind on each fold, and blend them."""
    folds = [job.folds[i % len(job.folds)] for i in range(job.networks)]
    with no_grad():
        tables = [job.table._replace(x=_preprocessed(kind.preprocessing, job.table.x)) for kind in kinds]
    tasks = [
        partial(_train, kind, table, fold, [job.seed, i])
        for kind, table in zip(kinds, tables)
        for i, fold in enumerate(folds)
    ]
    is_our_choice = n_jobs is None and effective_n_jobs(None) == 1
    if is_our_choice and can_compile():  # Eager training holds the GIL, so threads would only slow it.
        results = _on_all_cores(tasks)
    else:
        results = Parallel(n_jobs)(delayed(task)() for task in tasks)
    by_kind = [results[i : i + len(folds)] for i in range(0, len(results), len(folds))]
    weights, offset, held_out = _blend_weights(job, kinds, folds, by_kind)
    if len(kinds) > 1 and weights.max() <= LEAST_WEIGHT and job.table.rows <= TRUTH_TABLE:
        # No row could be predicted from the others, as in XOR. So the one kind that stays learns them all.
        by_kind[-1] = [_train(kinds[-1], tables[-1], np.arange(job.table.rows), [job.seed])]

    kept = np.flatnonzero(weights.any(axis=1))
    models = {kinds[i].name: _averaged(kinds[i], [fold.network for fold in by_kind[i]]) for i in kept}
    alone = len(kept) == 1 and (weights[kept] == 1).all() and not offset.any()
    out_of_fold = np.full((job.table.rows, job.outputs), np.nan)
    out_of_fold[np.concatenate(folds)] = (held_out.x * weights).sum(axis=1) + offset
    return Stack(
        models[kinds[kept[0]].name] if alone else Blend(models, weights[kept], offset),
        {kinds[i].name: float(weights[i].mean()) for i in kept},
        [fold.history for i in kept for fold in by_kind[i]],
        out_of_fold,
    )


def _blend_weights(
    job: Job, kinds: list[ModelKind], folds: list[np.ndarray], by_kind: list[list[FoldResult]]
) -> tuple[np.ndarray, np.ndarray, Table]:
    """The kinds' weights, the offset, and the held-out rows, whose `x` has the axes (row, kind, output)."""
    predicted = np.stack(
        [np.concatenate([fold.predicted for fold in results]) for results in by_kind], axis=1
    )
    no_features = job.table._replace(x=np.empty((job.table.rows, 0)))
    held_out = no_features.take(np.concatenate(folds))._replace(x=predicted)
    # Early stopping chose each epoch on the held-out rows, so their loss is too low. Allow for that.
    optimistic, fair = np.transpose(
        [_held_out_losses([fold.history for fold in results]) for results in by_kind]
    )
    groups = job.groups[np.concatenate(folds)]
    if job.loss is nn.cross_entropy:
        return *_classification_weights(held_out, groups, kinds, job, fair - optimistic), held_out
    errors = (predicted - held_out.y[:, None]) * np.sqrt(fair / optimistic)[:, None]
    held_out = held_out._replace(x=held_out.y[:, None] + errors)
    return _regression_weights(held_out, groups, kinds), np.zeros(job.outputs), held_out


def _preprocessed(layers: list[nn.Module], x: np.ndarray) -> np.ndarray:
    return nn.Sequential(*layers)(x).data if layers else x


def _averaged(kind: ModelKind, networks: list[nn.Module]) -> nn.Module:
    average = networks[0] if len(networks) == 1 else kind.average(networks)
    return nn.Sequential(*kind.preprocessing, average) if kind.preprocessing else average


def _train(kind: ModelKind, table: Table, held_out: np.ndarray, seed: list[int]) -> FoldResult:
    with one_thread():  # In a worker process too.
        return kind.train(table, held_out, np.random.default_rng(seed))


def _on_all_cores(tasks: Sequence[Callable[[], FoldResult]]) -> list[FoldResult]:
    """Run the tasks on threads: one from the front, and the others from the back.

    The first kinds spend their time in Python, and the last in LLVM and in compiled code, which free the GIL.
    """
    waiting, results = deque(enumerate(tasks)), {}

    def work(take: Callable[[], tuple[int, Callable[[], FoldResult]]]) -> None:
        try:
            while True:
                try:
                    i, task = take()
                except IndexError:
                    return
                results[i] = task()
        finally:
            waiting.clear()  # After an error or Ctrl-C, the others start nothing new.

    with ThreadPoolExecutor(len(tasks)) as pool:
        takes = [waiting.popleft, *[waiting.pop] * len(tasks)][: min(usable_cores(), len(tasks)) - 1]
        helpers = [pool.submit(work, take) for take in takes]
        work(waiting.pop)  # Ctrl-C stops only this thread's task, so it has the longest.
    for helper in helpers:
        helper.result()  # raises its error
    return [results[i] for i in range(len(tasks))]


def _held_out_losses(histories: list[History]) -> tuple[float, float]:
    """The held-out loss at each fold's own best epoch, and at the best one for all folds."""
    epochs = min(len(history.val_loss) for history in histories)
    losses = np.array([history.val_loss[:epochs] for history in histories])
    return (losses.min(1).mean(), losses.mean(0).min()) if losses.size and losses.all() else (1, 1)


def _regression_weights(held_out: Table, groups: np.ndarray, candidates: list[ModelKind]) -> np.ndarray:
    """For each output, the weights with the least squared error: none below 0, and together at most 1."""
    rows, kinds, outputs = held_out.x.shape
    weights = np.ones((kinds, outputs))
    if kinds == 1:
        return weights
    roots = np.sqrt(np.ones(rows) if held_out.weights is None else held_out.weights)[:, None]
    samples = independent_rows(held_out.x.mean(axis=1) - held_out.y, groups)
    penalties = np.array([*(1 + (kind.rows_to_trust / samples) ** 2 for kind in candidates), 1])
    for output in range(outputs):
        # The mean, which is 0 here, is one more kind, and takes the weight that is left.
        errors = (
            (np.c_[held_out.x[..., output], np.zeros(rows)] - held_out.y[:, [output]]) * roots * penalties
        )
        errors /= np.linalg.norm(errors, axis=0).min() or 1
        fractions = nnls(np.r_[errors, np.ones((1, kinds + 1))], np.r_[np.zeros(rows), 1])[0]
        weights[:, output] = fractions[:-1] / fractions.sum()
    return _pruned(weights, candidates)


@set_mode(grad_enabled=True)
def _classification_weights(
    held_out: Table, groups: np.ndarray, candidates: list[ModelKind], job: Job, optimism: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The logits' weights with the least log loss. With none, the answer is the classes' frequencies."""
    rows, kinds, classes = held_out.x.shape
    counts = np.bincount(job.table.y, job.table.weights, classes) + 0.5
    prior = np.log(counts / counts.sum())
    samples = independent_rows((held_out.y[:, None] == np.arange(classes)) - np.exp(prior), groups)
    prior -= prior.mean()
    # A network that the user named is only scaled, so its answers stay its own.
    base = prior if kinds > 1 else np.zeros(classes)
    evidence = (held_out.x - held_out.x.mean(axis=2, keepdims=True) - base).transpose(0, 2, 1)

    def objective(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        weights = Value(numbers)
        logits = base + evidence @ weights
        loss = nn.cross_entropy(logits, held_out.y, sample_weight=held_out.weights) + weights @ optimism
        # A heavy-tailed prior: it flattens a signal that luck could give, and spares a strong one.
        total = loss + 2 * np.log1p(((logits - prior) ** 2).sum() / classes * (samples / rows)) / samples
        total.backward()
        return total.item(), weights.grad

    best = minimize(objective, np.full(kinds, 1 / kinds), jac=True, bounds=[(0, None)] * kinds)
    gain = samples * (objective(np.zeros(kinds))[0] - best.fun)
    weights = _pruned(best.x[:, None] if gain > LEAST_GAIN else np.zeros((kinds, 1)), candidates)
    return weights, base * (1 - weights.sum())


def _pruned(weights: np.ndarray, kinds: list[ModelKind]) -> np.ndarray:
    """Without the kinds that add next to nothing. If that is all of them, the last keeps a little weight."""
    # The weights are those of single models. Averaging improves networks, but hardly a linear model.
    kept = weights * [[0.5 if kind.name == "linear" else 1] for kind in kinds]
    kept[kept < LEAST_WEIGHT] = 0
    kept[-1, ~kept.any(axis=0)] = LEAST_WEIGHT
    return kept * np.maximum(weights.sum(axis=0) / kept.sum(axis=0), 1)
