"""Learning rates that change with the step: `Adam(params, lr=warm_up(cosine(1e-3, 5000), 100))`.

A schedule is any function from the number of steps taken so far, a float that starts at 0, to a rate.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..autograd.base.types import Operand
from .settings import checked

Schedule = Callable[[Operand], Operand]


def cosine(lr: float, steps: float, final: float = 0.0) -> Schedule:
    """Falls from `lr` to `final` along half a cosine wave, in `steps` steps, and stays there.

    >>> print(cosine(0.1, 100)(50))
    0.05
    """
    return partial(_cosine, checked("lr", lr), _checked_steps("steps", steps), checked("final", final))


def step_decay(lr: float, every: float, factor: float = 0.1) -> Schedule:
    """Starts at `lr`, and is multiplied by `factor` after each `every` steps."""
    return partial(_step_decay, checked("lr", lr), _checked_steps("every", every), checked("factor", factor))


def warm_up(lr: float | Schedule, steps: float) -> Schedule:
    """Rises to `lr` in `steps` equal steps. If `lr` is a schedule, that begins when the rise has ended."""
    return partial(_warm_up, lr if callable(lr) else checked("lr", lr), _checked_steps("steps", steps))


def _cosine(lr: float, steps: float, final: float, step: Operand) -> Operand:
    return final + (lr - final) * (1 + np.cos(np.pi * np.minimum(step / steps, 1))) / 2


def _step_decay(lr: float, every: float, factor: float, step: Operand) -> Operand:
    return lr * factor ** np.floor(step / every)


def _warm_up(lr: float | Schedule, steps: float, step: Operand) -> Operand:
    target = lr(np.maximum(step - steps, 0)) if callable(lr) else lr
    return np.minimum((step + 1) / steps, 1) * target


def _checked_steps(name: str, steps: float) -> float:
    if checked(name, steps) < 1:
        raise ValueError(
            f"{name} must be a number of steps, 1 or more, not {steps!r}. "
            "A schedule takes the rate first, and then the steps."
        )
    return float(steps)
