"""The kinds of model that an estimator trains on standardised features, and how `fit` trains each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.optimize import minimize

from .. import nn, optim
from ..autograd.base.mode import set_mode
from ..autograd.base.types import Operand
from ..compiler.machine import can_compile
from ..optim.optimizer import Optimizer
from ..optim.schedules import Schedule
from ..train.data import Table
from ..train.fit import fit
from ..train.history import History
from ..train.loops.compiled import CompileOnce
from ..train.loops.second_order import step_cost
from .averaging import StackedRamps, wide_mlp
from .modules import Clip, Dense, Ramps, SoftClip

FOLDS = 5
MOST_HELD_OUT = 4000  # rows in a fold
LM_BUDGET = 1e8  # multiplications in a Levenberg-Marquardt step, for a network that nobody asked for
LM_LIMIT = 5e8  # and for any
LBFGS_BUDGET = 5e5  # multiplications in a forward pass
ADAM_BUDGET = 1.2e10  # multiplications in the forward passes of all the networks of one kind
FEWEST_STEPS = 1000  # that the budget must leave each network
STEPS_WORTH_COMPILING = 500
UNITS = 64


@dataclass
class Job:
    """What is common to all kinds: the rows, the loss, and the user's settings."""

    table: Table
    outputs: int
    loss: Callable[..., Operand]
    networks: int
    max_iter: int | None
    groups: np.ndarray  # of each row
    seed: int

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """The rows of each fold. No group is split, and the classes are about in proportion."""
        first = np.unique(self.groups, return_index=True)[1]
        order = np.random.default_rng(self.seed).permutation(len(first))
        if self.loss is nn.cross_entropy:
            order = order[np.argsort(self.table.y[first[order]], kind="stable")]
        count = min(max(FOLDS, math.ceil(self.table.rows / MOST_HELD_OUT)), len(order))
        turns = np.argsort(order)[self.groups]
        rows = np.argsort(turns, kind="stable")
        return [rows[turns[rows] % count == i] for i in range(count)]

    @property
    def weight_decay(self) -> float:
        """It stands for a prior belief, which counts for less beside more rows."""
        return 1 / (self.table.rows + 30)

    def fit(
        self, network: nn.Module, table: Table, optimizer: Optimizer, epochs: int, **options: Any
    ) -> History:
        options |= {"sample_weight": table.weights, "progress": False}
        return fit(network, table.x, table.y, optimizer, self.loss, epochs, **options)


class FoldResult(NamedTuple):
    network: nn.Module
    history: History
    predicted: np.ndarray  # for the held-out rows, before the network had seen them


@dataclass
class ModelKind:
    """`build(rng=...)` makes one untrained network, which takes the features after `preprocessing`."""

    name: str
    job: Job
    build: Callable[..., nn.Module]
    preprocessing: list[nn.Module] = field(default_factory=list)
    rows_to_trust: int = 0  # With fewer held-out rows, its winning is likelier luck than merit.
    average: Callable[[list[Any]], nn.Module] = lambda networks: nn.Ensemble(*networks)

    def train(self, table: Table, held_out: np.ndarray, rng: Generator) -> FoldResult:
        """Train one network on the rows that are not held out."""
        raise NotImplementedError


@dataclass
class LevenbergKind(ModelKind):
    """The evidence rule sets the penalty. Once the held-out rows are predicted, it learns from them too."""

    stops_early: bool = False  # once further steps promise no lower error on new rows

    def train(self, table: Table, held_out: np.ndarray, rng: Generator) -> FoldResult:
        network, steps = self.build(rng=rng), self.job.max_iter or 40
        optimizer = optim.LevenbergMarquardt(network.parameters(), bayesian=True)
        training = table.take(_training_rows(table, held_out))
        options: dict[str, Any] = {"min_change": 1e-4, "rng": rng}
        callback = _when_gcv_stalls(training.y.size) if self.stops_early else None
        history = self.job.fit(network, training, optimizer, steps, callback=callback, **options)
        predicted = network(table.x[held_out]).data
        if history.stop_reason == "callback":
            steps = history.epochs
        self.job.fit(network, table, optimizer, math.ceil(steps / 4), **options)
        return FoldResult(network, history, predicted)


def _when_gcv_stalls(residuals: int) -> Callable[[History], bool]:
    """A callback that stops once six steps have not lowered the generalised cross-validation error by 3%."""
    errors: list[float] = []

    def has_stalled(history: History) -> bool:
        errors.append(history.loss[-1] / max(residuals - (history.effective_parameters or 0), 1) ** 2)
        return len(errors) >= 10 and min(errors[-6:]) > 0.97 * min(errors[:-6])

    return has_stalled


class LogisticKind(ModelKind):
    """By L-BFGS, which on a short table is done before Adam's step could be compiled."""

    def train(self, table: Table, held_out: np.ndarray, rng: Generator) -> FoldResult:
        network, rows = self.build(rng=rng), table.take(_training_rows(table, held_out))
        params, history = network.parameters(), History(optimizer="L-BFGS")
        ends = np.cumsum([p.size for p in params])[:-1]

        @set_mode(grad_enabled=True)
        def objective(numbers: np.ndarray) -> tuple[float, np.ndarray]:
            for p, part in zip(params, np.split(numbers, ends)):
                p.data, p.grad = part.reshape(p.shape), None
            loss = self.job.loss(network(rows.x), rows.y, sample_weight=rows.weights)
            loss.backward()
            history.final_loss, decay = loss.item(), self.job.weight_decay
            gradient = np.concatenate([p.grad.ravel() for p in params]) + decay * numbers
            return history.final_loss + decay / 2 * numbers @ numbers, gradient

        best = minimize(
            objective,
            np.zeros(sum(p.size for p in params)),
            method="L-BFGS-B",
            jac=True,
            callback=lambda _: history.loss.append(history.final_loss),
            options={"maxiter": self.job.max_iter or 30, "ftol": 1e-4},
        )
        objective(best.x)  # The last trial may have been rejected.
        network.zero_grad()
        history.stop_reason = "settled" if best.success else "epochs"
        return FoldResult(network, history, network(table.x[held_out]).data)


@dataclass
class AdamKind(ModelKind):
    """In float32, at a rate that rises and then falls to 0. The best epoch on the held-out rows is kept."""

    refits: bool = False  # whether it then learns from those rows too
    once: CompileOnce = field(default_factory=CompileOnce)

    def optimizer(self, network: nn.Module) -> optim.Adam:
        return optim.Adam(network.parameters(), 0.02, (0.9, 0.95), weight_decay=self.job.weight_decay)

    def train(self, table: Table, held_out: np.ndarray, rng: Generator) -> FoldResult:
        job, network = self.job, self.build(rng=rng)
        batch_size = int(np.clip(2 ** round(math.log2(table.rows / 6)), 8, 128))
        steps_per_epoch = math.ceil(table.rows / batch_size)
        affordable = ADAM_BUDGET / (job.networks * table.rows * sum(p.size for p in network.parameters()))
        epochs = job.max_iter or int(np.clip(max(affordable, FEWEST_STEPS / steps_per_epoch), 2, 100))
        compile = can_compile() and job.networks * epochs * steps_per_epoch >= STEPS_WORTH_COMPILING

        def padded(rows: np.ndarray, length: int) -> Table:
            """With a few rows twice over, so that all batches and all folds use the same compiled code."""
            batches = math.ceil(max(len(rows), length) / batch_size)
            return table.take(np.resize(rng.permutation(rows), batches * batch_size))

        def run(rows: Table, epochs: int, lr_factor: float, **options: Any) -> History:
            optimizer = self.optimizer(network.astype(np.float32))
            optimizer.lr = _rise_and_fall(lr_factor * optimizer.lr, epochs * rows.rows // batch_size)
            options |= {"batch_size": batch_size, "patience": epochs, "rng": rng}
            history = job.fit(network, rows, optimizer, epochs, **options)
            network.astype(np.float64)
            return history

        sizes = [len(fold) for fold in job.folds]
        training = padded(_training_rows(table, held_out), table.rows - min(sizes))
        validation = padded(held_out, max(sizes))
        history = run(training, epochs, 1, validation=tuple(validation), compile=compile and self.once)
        predicted = network(table.x[held_out]).data
        if self.refits:  # On a tiny table the best epoch is luck, so it gets enough steps to start afresh.
            more = max((history.best_epoch or 1) // 4, min(epochs, math.ceil(100 / steps_per_epoch)))
            run(padded(np.arange(table.rows), 0), more, max(0.1, 1 / steps_per_epoch), compile=compile)
        return FoldResult(network, history, predicted)


class AdamWKind(AdamKind):
    """For layers whose weights are about 1."""

    def optimizer(self, network: nn.Module) -> optim.Adam:
        rate = 0.02 if self.job.loss is nn.cross_entropy else 0.05  # Logits run away sooner than numbers do.
        return optim.AdamW(network.parameters(), rate, (0.9, 0.95), weight_decay=0.02)


def _training_rows(table: Table, held_out: np.ndarray) -> np.ndarray:
    return np.delete(np.arange(table.rows), held_out) if len(held_out) < table.rows else held_out


def _rise_and_fall(rate: float, steps: int) -> Schedule:
    return lambda step: rate * np.minimum(10 * (step + 1) / steps, (1 - step / steps) / 0.9)


def default_kinds(job: Job) -> list[ModelKind]:
    """A linear model; plain networks, of tanh units for numbers and relu units for classes; and ramps."""
    low, high = job.table.x.min(0), job.table.x.max(0)
    # A line goes on beyond the data, but not as far as a typing error.
    preprocessing: list[nn.Module] = [Clip(low - 2 * (high - low), high + 2 * (high - low))]
    kinds = [replace(mlp_kind(job, (), None, "auto"), name="linear", preprocessing=preprocessing)]
    if job.loss is nn.cross_entropy:
        if job.table.x.size * job.outputs <= LBFGS_BUDGET:
            kinds = [LogisticKind("linear", job, kinds[0].build, preprocessing)]
        kinds.append(AdamKind("relu", job, mlp_kind(job, (UNITS,), "relu", "adam").build, preprocessing))
    return [*(replace(kind, average=wide_mlp) for kind in kinds + _tanh_kinds(job)), _ramps_kind(job)]


def mlp_kind(job: Job, hidden: tuple[int, ...], activation: str | None, solver: str) -> ModelKind:
    """An `nn.MLP`. The solver "auto" is Levenberg-Marquardt where that is possible and affordable."""
    sizes = (job.table.x.shape[1], *hidden, job.outputs)
    if solver == "lm" or (solver == "auto" and lm_cost(job, hidden) <= LM_LIMIT):
        return LevenbergKind("network", job, partial(nn.MLP, sizes, activation or "tanh"))
    build = partial(nn.MLP, sizes, activation or "relu", init=nn.init.glorot)
    return AdamKind("network", job, build, refits=bool(hidden))


def lm_cost(job: Job, hidden: tuple[int, ...]) -> float:
    sizes = (job.table.x.shape[1], *hidden, job.outputs)
    weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    return step_cost(job.table.y.size, weights) if job.loss is nn.mse_loss else np.inf


def _tanh_kinds(job: Job) -> list[ModelKind]:
    """A large network follows clean data to the last digits, but may learn noise. A small one cannot."""
    per_unit = job.table.x.shape[1] + 1 + job.outputs
    matched = job.table.y.size // per_unit  # the units that give a weight for each number to fit
    affordable = [n for n in range(2, int(np.clip(matched, 4, 30)) + 1) if lm_cost(job, (n,)) <= LM_BUDGET]
    large, small = max(affordable, default=0), int(np.clip(matched // 5, 2, 8))
    sizes = {"small": small, "large": large} if large >= 2 * small else {"small": large}
    if not large:
        return []
    return [
        LevenbergKind(f"{name} tanh", job, mlp_kind(job, (n,), "tanh", "lm").build, stops_early=True)
        for name, n in sizes.items()
    ]


def _ramps_kind(job: Job) -> ModelKind:
    x = job.table.x[:: job.table.rows // 10_000 + 1]
    low, middle, high = np.quantile(x, [0.25, 0.5, 0.75], axis=0)
    width = np.where(high - low > 1e-30, high - low, np.ptp(job.table.x, axis=0) / 2)
    preprocessing: list[nn.Module] = [nn.Rescale(middle, 1 / np.where(width > 0, width, np.inf)), SoftClip()]
    x = nn.Sequential(*preprocessing)(x).data
    picked = [i for i, column in enumerate(x.T) if len(np.unique(column)) > 3]
    # Many columns get fewer ramps and curves each, which bounds time and memory.
    ramps = int(np.clip(1024 // max(len(picked), 1), 4, 32))
    curves = int(np.clip(256 // max(len(picked), 1), 1, 4))
    knots = np.array([_knots(x[:, i], ramps + 1) for i in picked])
    build = partial(_ramps_network, x.shape[1], job.outputs, picked, knots, curves)
    return AdamWKind("ramps", job, build, preprocessing, rows_to_trust=20, average=StackedRamps)


def _ramps_network(
    inputs: int, outputs: int, picked: list[int], knots: np.ndarray, curves: int, rng: Generator
) -> nn.Module:
    layers: list[nn.Module] = [Ramps(picked, knots, curves, rng)] if picked else []
    layers += [Dense(inputs + curves * len(picked), UNITS, rng, gated=True), nn.SiLU()]
    layers += [Dense(UNITS, UNITS, rng), nn.SiLU(), Dense(UNITS, outputs, rng)]
    return nn.Sequential(*layers)


def _knots(column: np.ndarray, count: int) -> np.ndarray:
    """The quantiles. Where rows tie, so that some coincide, the spare knots go between the others."""
    distinct = np.unique(np.quantile(np.append(column, np.unique(column)), np.linspace(0, 1, count)))
    return np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(distinct)), distinct)
