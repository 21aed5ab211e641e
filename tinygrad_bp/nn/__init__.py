"""Modules, layers, losses and initialisers."""

from . import init
from .embedding import Embedding
from .layers import MLP, Dropout, Ensemble, Linear, ReLU, Rescale, Sequential, Sigmoid, SiLU, Softmax, Tanh
from .losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    mae_loss,
    mse_loss,
    sse_loss,
)
from .module import Module

__all__ = [
    "MLP",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Linear",
    "Module",
    "ReLU",
    "Rescale",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "init",
    "mae_loss",
    "mse_loss",
    "sse_loss",
]
