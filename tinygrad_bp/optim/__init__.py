"""Optimisers: the rules that move parameters."""

from .first_order import SGD, Adam, AdamW, RMSprop
from .levenberg_marquardt import LevenbergMarquardt
from .schedules import cosine, step_decay, warm_up

__all__ = ["SGD", "Adam", "AdamW", "LevenbergMarquardt", "RMSprop", "cosine", "step_decay", "warm_up"]
