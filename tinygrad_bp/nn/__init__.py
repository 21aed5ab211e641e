"""Modules, layers, losses and initialisers, with PyTorch's names.

Read `module.py` first. `layers.py` starts by saying how to add a layer, and `losses.py` how to add a loss.
"""

from typing import TYPE_CHECKING

from ..autograd.base.pytorch_hints import module_explains
from . import init
from .attention import MultiheadAttention
from .convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from .embedding import Embedding
from .layers import (
    MLP,
    Dropout,
    Ensemble,
    Flatten,
    Linear,
    ReLU,
    Rescale,
    Sequential,
    Sigmoid,
    Softmax,
    Tanh,
    Unflatten,
)
from .losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    mae_loss,
    mse_loss,
    sse_loss,
)
from .module import Module
from .normalisation import BatchNorm1d, BatchNorm2d, LayerNorm
from .pytorch_hints import NN_NAMES
from .rectifiers import GELU, LeakyReLU, SiLU
from .recurrent import GRU, LSTM, RNN
from .upsampling import ConvTranspose2d, Upsample

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "MLP",
    "RNN",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Flatten",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "ReLU",
    "Rescale",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Unflatten",
    "Upsample",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "init",
    "mae_loss",
    "mse_loss",
    "sse_loss",
]

if not TYPE_CHECKING:
    __getattr__ = module_explains(__name__, NN_NAMES)
