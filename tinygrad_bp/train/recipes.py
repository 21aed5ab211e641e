"""Ways to train one network on standardised rows with no tuning, and the choice between them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .. import nn, optim
from ..compiler.machine import can_compile
from .data import Table
from .fit import fit
from .history import History
from .second_order import step_cost

LM_BUDGET = 3e8  # multiplications in a Levenberg-Marquardt step
LM_UNITS = range(30, 9, -1)  # It gets the most hidden units of these that the budget allows.
ADAM_UNITS = 100
NOISY = 0.2  # the share of the targets' variance that a small network leaves unexplained
TIE = 1.1  # Held-out errors within this factor of each other may differ by luck.
ENOUGH_TO_STOP_EARLY = 200  # rows


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    """Hold BLAS to one thread. Sums round differently on more, and no result may depend on `n_jobs`."""
    return _thread_pools().limit(limits=1, user_api="blas")


class Pace(NamedTuple):
    """Adam's schedule."""

    rate: float
    patience: int  # steps without a better held-out loss
    settling: float  # epochs at the low rate, for each at the high one


class Recipe(NamedTuple):
    solver: str  # "lm" or "adam"
    sizes: tuple[int, ...]
    activation: str
    epochs: int | None
    loss: Callable[..., Any]

    @property
    def parameters(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.sizes))

    @property
    def pace(self) -> Pace:
        # Which class is likeliest is settled long before a number's last digits are.
        return Pace(1e-2, 200, 0.5) if self.loss is nn.cross_entropy else Pace(3e-3, 900, 1)

    def train(self, table: Table, seed: int, member: int) -> tuple[nn.Module, History]:
        """One of the networks to average, which depends on these arguments alone."""
        rng = np.random.default_rng([seed, member + 1])
        with one_thread():
            if self.solver == "lm":
                network = nn.MLP(self.sizes, self.activation, rng=rng)
                optimizer: Any = optim.LevenbergMarquardt(network.parameters(), bayesian=True)
                return network, self._fit(network, table, optimizer, self.epochs or 50, rng, min_change=1e-5)
            network = nn.MLP(self.sizes, self.activation, init=nn.init.glorot, rng=rng).astype(np.float32)
            # The decay stands for a prior belief, which counts for less beside more rows.
            optimizer = optim.Adam(network.parameters(), self.pace.rate, weight_decay=1 / table.rows)
            if table.rows < ENOUGH_TO_STOP_EARLY:
                # Too short to repay compiling alone, but the other members and folds reuse the code.
                history = self._fit(network, table, optimizer, self.epochs or 200, rng, compile=can_compile())
            else:
                held_out = self._held_out(table, seed, member)
                history = self._stop_early(network, table, optimizer, held_out, rng)
            return network.astype(np.float64), history

    def _fit(self, network: Any, table: Table, optimizer: Any, epochs: int, rng: Any, **more: Any) -> History:
        more |= {"sample_weight": table.weights, "progress": False, "rng": rng}
        return fit(network, table.x, table.y, optimizer, self.loss, epochs, **more)

    def _held_out(self, table: Table, seed: int, member: int) -> np.ndarray:
        """About a sixth of the rows, or 4000: others for each member, with the classes in proportion."""
        order = np.random.default_rng(seed).permutation(table.rows)
        if self.loss is nn.cross_entropy:
            order = order[np.argsort(table.y[order], kind="stable")]
        count = min(table.rows // 96 * 16, 4000)  # Rounded, so that similar tables share compiled code.
        return order[(np.arange(count) * table.rows // count + member) % table.rows]

    def _stop_early(self, network: Any, table: Table, optimizer: Any, held_out: Any, rng: Any) -> History:
        """Train until the held-out rows stop improving, then settle on all rows at a tenth of the rate."""
        batch_size = int(np.clip(2 ** round(math.log2(table.rows / 30)), 32, 256))

        def train_on(rows: np.ndarray, epochs: int, **more: Any) -> History:
            # A few rows twice over fill the last batch, which would otherwise be compiled apart.
            rows = np.append(rows, rng.choice(rows, -len(rows) % batch_size, replace=False))
            more |= {"batch_size": batch_size, "validation": tuple(table.take(held_out))}
            return self._fit(network, table.take(rows), optimizer, epochs, rng, **more)

        everything = np.arange(table.rows)
        patience = int(np.clip(self.pace.patience * batch_size // table.rows, 4, 40))
        history = train_on(np.delete(everything, held_out), self.epochs or 200, patience=patience)
        optimizer.lr /= 10
        epochs = math.ceil((history.best_epoch or 1) * self.pace.settling)
        train_on(everything, epochs, patience=epochs, compile=history.compiled)  # the same code again
        return history

    def held_out_error(self, table: Table, seed: int) -> float:
        """The loss on rows that were not trained on: a sixth of them, or more sixths of a small table."""
        folds = np.array_split(np.random.default_rng(seed + 1).permutation(table.rows), 6)
        losses = []
        for member, fold in enumerate(folds[: math.ceil(150 / len(folds[0]))]):
            network, _ = self.train(table.take(np.delete(np.arange(table.rows), fold)), seed, member)
            x, y, weights = table.take(fold)
            losses.append(self.loss(network(x), y, weights).item())
        return float(np.mean(losses))


def for_regression(
    solver: str, recipe: Callable[[str, int], Recipe], table: Table, seed: int
) -> list[Recipe]:
    """The recipes that suit a table, best first. `recipe(solver, units)` makes one."""
    adam, by_size = recipe("adam", ADAM_UNITS), [recipe("lm", units) for units in LM_UNITS]
    affordable = [lm for lm in by_size if step_cost(table.y.size, lm.parameters) <= LM_BUDGET]
    if solver == "adam" or (solver == "auto" and not affordable):
        return [adam]
    lm = affordable[0] if affordable else by_size[-1]
    if solver == "lm" or table.rows < 20:
        return [lm]
    # A large network can learn noise so well that its own evidence does not see it. Held-out rows do.
    per_unit = table.x.shape[1] + 1 + table.y.shape[1]
    small = recipe("lm", int(np.clip(table.y.size // (5 * per_unit), 3, 8)))  # five numbers to a parameter
    errors = {small: small._replace(epochs=min(small.epochs or 25, 25)).held_out_error(table, seed)}
    if errors[small] < NOISY:
        return [lm]
    errors[adam] = adam.held_out_error(table, seed)
    if (
        lm != small and (error := lm.held_out_error(table, seed)) * TIE < errors[small]
    ):  # It must earn its size.
        errors[lm] = error
    ranked = sorted(errors, key=errors.__getitem__)
    return [rival for rival in ranked if errors[rival] <= TIE * errors[ranked[0]]]
