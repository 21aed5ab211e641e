"""`draw_network`: the textbook's diagram of circles and arrows."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from ...autograd import Value
from ...autograd.base.mode import set_mode
from ...autograd.base.types import ArrayLike
from ...autograd.internals.storage import array_of
from ...exports.notation import as_names, check_counts
from ...nn import Module, mse_loss
from ...saving.atomic import write
from .network_layers import NeuronLayer, read_layers

if TYPE_CHECKING:
    import graphviz


@np.errstate(all="ignore")
def draw_network(
    model: Module,
    path: str | os.PathLike[str] | None = None,
    *,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    biases: bool = False,
    row: ArrayLike | None = None,
    target: ArrayLike | None = None,
    loss: Callable[[Value, np.ndarray], Value] = mse_loss,
) -> "graphviz.Digraph":
    """Draw a model's neurons, with weights on the arrows and thresholds (θ = -bias) or `biases` inside.

    `inputs` and `outputs` name the columns. `path` ends in .svg, .png, .pdf or .dot; without one nothing
    is written, and Jupyter shows the result. Any Module will do whose layers follow one another.

    Given one `row` of inputs, each neuron shows its activation. Given that row's `target` too, neurons and
    weights show their gradients of `loss(prediction, target)`. The model is left as it was.
    """
    from .network_picture import NetworkPicture
    from .render import checked_path

    if not isinstance(model, Module):
        raise TypeError(
            f"draw_network needs an nn.Module, but got {type(model).__name__}. "
            "For a Value use bp.draw; for a fitted estimator pass its .model_."
        )
    if row is None and target is not None:
        raise ValueError(
            "draw_network got a target, but not the row of inputs that it is for. Pass row= too."
        )
    file = checked_path(path, "svg", "png", "pdf", "dot")
    layers = read_layers(model, row)
    inputs, outputs = as_names(inputs), as_names(outputs)
    check_counts(inputs, outputs, layers[0].size, layers[-1].size)
    names = inputs or _numbered("x", layers[0]), outputs or _numbered("y", layers[-1])
    error = None if target is None else _loss_of(layers[-1].last, target, loss)
    drawing = NetworkPicture(layers, *names, biases, row is not None, error).drawing
    if file is not None:
        write(file, drawing.picture(file.suffix.lower()[1:]))
    return drawing


def _numbered(letter: str, layer: NeuronLayer) -> list[str]:
    return [f"{letter}{i + 1}" if layer.size > 1 else letter for i in range(layer.size)]


def _loss_of(prediction: Value, target: ArrayLike, loss: Callable[[Value, np.ndarray], Value]) -> Value:
    """The loss for a batch of one row. Its target is a number for each output, or else one class."""
    target = np.asarray(array_of(target))
    with set_mode(grad_enabled=True):
        error = loss(prediction, target.reshape(prediction.shape if target.size == prediction.size else -1))
    if not (isinstance(error, Value) and error.size == 1 and error.requires_grad):
        raise TypeError("draw_network needs a loss(prediction, target) that gives a Value of one number.")
    return error
