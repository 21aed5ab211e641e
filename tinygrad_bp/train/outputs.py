"""A model's prediction is one array, or several in a tuple, a list or a dict. The loss gets it as it is."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ..autograd import Value
from ..autograd.base.trees import flatten, unflatten
from ..autograd.base.types import Operand
from ..autograd.internals.storage import array_of
from ..autograd.value import leaf

Prediction: TypeAlias = Any


def values_in(prediction: Prediction) -> list[Value]:
    return [x for x in flatten(prediction)[0] if isinstance(x, Value)]


def map_outputs(function: Callable[[np.ndarray], Operand], prediction: Prediction) -> Prediction:
    """The same structure, with `function` of each output's array. What is not of floats stays as it is."""
    outputs, structure = flatten(prediction)
    return unflatten([function(array_of(x)) if _holds_floats(x) else x for x in outputs], structure)


def as_variables(prediction: Prediction) -> Prediction:
    """The same numbers as new Values, at which a loss's graph begins."""
    return map_outputs(lambda x: leaf(x, True), prediction)


def _holds_floats(x: object) -> bool:
    return isinstance(x, Value | np.ndarray | np.generic) and x.dtype.kind == "f"
