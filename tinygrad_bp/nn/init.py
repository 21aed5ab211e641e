"""Initialisers: functions of (inputs, outputs, rng) that draw a layer's starting weights and biases."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

WeightAndBias: TypeAlias = tuple[np.ndarray, np.ndarray]  # of shapes (outputs, inputs) and (outputs,)
Initialiser: TypeAlias = Callable[[int, int, "np.random.Generator"], WeightAndBias]


def uniform(low: float, high: float) -> Initialiser:
    """Weights and biases drawn evenly from (low, high): `Linear(1, 5, init=uniform(-1, 1))`."""

    def initialise(inputs: int, outputs: int, rng: "np.random.Generator") -> WeightAndBias:
        return rng.uniform(low, high, (outputs, inputs)), rng.uniform(low, high, outputs)

    return initialise


def fan_in(inputs: int, outputs: int, rng: "np.random.Generator") -> WeightAndBias:
    """Uniform within ±1/√inputs, as in PyTorch. `Linear`'s default."""
    return uniform(-(inputs**-0.5), inputs**-0.5)(inputs, outputs, rng)


def glorot(inputs: int, outputs: int, rng: "np.random.Generator") -> WeightAndBias:
    """Keeps signals and gradients the same size through tanh layers. Biases start at zero."""
    limit = math.sqrt(6 / (inputs + outputs))
    return rng.uniform(-limit, limit, (outputs, inputs)), np.zeros(outputs)


def he(inputs: int, outputs: int, rng: "np.random.Generator") -> WeightAndBias:
    """Keeps signals the same size through ReLU layers. Small biases spread the kinks."""
    limit = math.sqrt(6 / inputs)
    return rng.uniform(-limit, limit, (outputs, inputs)), fan_in(inputs, outputs, rng)[1]


def nguyen_widrow(inputs: int, outputs: int, rng: "np.random.Generator") -> WeightAndBias:
    """Spreads the steep parts of tanh units over inputs in [-1, 1].

    MATLAB's `initnw` follows the same rule, and then doubles the weights and biases of a tanh layer.
    """
    length = 0.7 * outputs ** (1 / inputs)
    weight = rng.uniform(-1, 1, (outputs, inputs))
    weight *= length / np.linalg.norm(weight, axis=1, keepdims=True)
    centres = np.linspace(-1, 1, outputs) if outputs > 1 else np.zeros(1)
    return weight, length * centres * np.sign(weight[:, 0])
