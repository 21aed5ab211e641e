"""Optimisers, which update parameters to lower a loss.

`first_order.py` has SGD, Adam and RMSprop, and `optimizer.py` the `step` that applies their formulas.
`damping.py` is one Levenberg-Marquardt step. `levenberg_marquardt.py` takes it for a network's weights, and
`curves/` for the parameters of a formula.
"""

from typing import TYPE_CHECKING

from ..autograd.base.pytorch_hints import module_explains
from .first_order import SGD, Adam, AdamW, RMSprop
from .levenberg_marquardt import LevenbergMarquardt
from .schedules import cosine, step_decay, warm_up

__all__ = ["SGD", "Adam", "AdamW", "LevenbergMarquardt", "RMSprop", "cosine", "step_decay", "warm_up"]

if not TYPE_CHECKING:
    __getattr__ = module_explains(
        __name__, {"lr_scheduler": "lr=optim.cosine(...), or any function of the step"}
    )
