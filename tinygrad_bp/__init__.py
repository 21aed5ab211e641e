"""A small autograd framework for understanding, debugging and training back-propagation networks."""

import importlib
from typing import TYPE_CHECKING, Any

from .autograd import Op, TraceError, Value, grad, no_grad, value_and_grad
from .autograd.base.pytorch_hints import TORCH_NAMES, module_explains
from .functions import log_softmax, logsumexp, relu, sigmoid, softmax, softplus

if TYPE_CHECKING:
    from . import nn, optim
    from .exports import equations, export
    from .graph import hessian, jacobian, jvp, scan, vmap
    from .nn.compiled import jit
    from .nn.randomness import manual_seed, rand, randint, randn
    from .optim.curves import least_squares
    from .saving import load, save
    from .train import DivergenceError, History
    from .train.fit import fit
    from .viz.diagnose import diagnose
    from .viz.draw import draw, draw_network
    from .viz.inspect import explain, gradcheck
    from .viz.plots import (
        plot_confusion_matrix,
        plot_decision_boundary,
        plot_fit,
        plot_histograms,
        plot_history,
        plot_predictions,
    )

__all__ = [
    "DivergenceError",
    "History",
    "Op",
    "TraceError",
    "Value",
    "diagnose",
    "draw",
    "draw_network",
    "equations",
    "explain",
    "export",
    "fit",
    "grad",
    "gradcheck",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "least_squares",
    "load",
    "log_softmax",
    "logsumexp",
    "manual_seed",
    "nn",
    "no_grad",
    "optim",
    "plot_confusion_matrix",
    "plot_decision_boundary",
    "plot_fit",
    "plot_histograms",
    "plot_history",
    "plot_predictions",
    "rand",
    "randint",
    "randn",
    "relu",
    "save",
    "scan",
    "sigmoid",
    "softmax",
    "softplus",
    "value_and_grad",
    "vmap",
]

# The layers above the engine load on first use, so a program pays only for what it calls.
_LAZY = {
    "nn.compiled": ("jit",),
    "graph": ("vmap", "scan", "jacobian", "hessian", "jvp"),
    "nn.randomness": ("manual_seed", "rand", "randn", "randint"),
    "optim.curves": ("least_squares",),
    "train": ("fit", "History", "DivergenceError"),
    "saving": ("save", "load"),
    "exports": ("equations", "export"),
    "viz.inspect": ("explain", "gradcheck"),
    "viz.diagnose": ("diagnose",),
    "viz.draw": ("draw", "draw_network"),
    "viz.plots": (
        "plot_confusion_matrix",
        "plot_decision_boundary",
        "plot_fit",
        "plot_histograms",
        "plot_history",
        "plot_predictions",
    ),
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "optim"):
        return importlib.import_module(f"{__name__}.{name}")
    for package, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{package}"), name)
            return globals()[name]
    return module_explains(__name__, TORCH_NAMES)(name)


def __dir__() -> list[str]:
    return __all__
