"""The basic layers, and the containers that put layers together.

To add a layer, subclass `Module`; or `Activation`, for one that applies a single op to each element.

1. In `__init__`, check the arguments and keep each parameter as a Value. Draw from `generator(rng)`.
2. In `forward`, convert the input by `as_input(x, like=self.weight)`, which keeps float32 so, and compute
   with operators and `np.*` functions. Gradients, compiling and exporting follow from those.
3. List it in `nn/__init__.py` and `docs/api.md`. Pickles and model files then name its module, its class and
   its attributes, so those must not change after a release.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, TypeAlias, overload

import numpy as np

from ..autograd import Op, Value, array_ops, ops
from ..autograd.base.convert import as_floats
from ..autograd.base.pytorch_hints import explains_keywords
from ..autograd.base.types import ArrayLike, Operand
from ..autograd.internals.inputs import as_operand
from ..autograd.internals.storage import array_of
from ..autograd.numpy_api.dispatch import axes
from ..autograd.value import apply, leaf
from ..graph.guards.objects import is_ours
from .init import Initialiser, WeightAndBias, fan_in, glorot, he, nguyen_widrow
from .module import Member, Module
from .randomness import Stream, generator
from .types import Seed

Layer: TypeAlias = Callable[[Operand], Operand]  # a Module, or a plain function such as np.tanh


def whole_sizes(layer: str, *sizes: Any) -> tuple[int, ...]:
    """Check a layer's sizes, and return them as Python integers."""
    if not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
        raise ValueError(f"{layer} needs whole sizes above 0, not {' and '.join(map(repr, sizes))}.")
    return tuple(map(int, sizes))


def as_input(x: ArrayLike, like: Value | None = None) -> Value:
    """A layer's input as a Value. Plain numbers become a constant, with the dtype of `like` if given."""
    x = as_operand(x, "The input")
    return x if isinstance(x, Value) else leaf(as_floats(x, None if like is None else like.dtype), False)


def project(x: Value, weight: Value, bias: Value | None) -> Value:
    """`x @ weight.T + bias` for a sequence, as one large product where NumPy would do many small ones."""
    rows = apply(array_ops.linear, x.reshape(-1, x.shape[-1]), weight, 0.0 if bias is None else bias)
    return rows.reshape(*x.shape[:-1], len(weight))


def as_sequence(layer: Module, name: str, x: ArrayLike, weight: Value, batch_first: bool) -> Value:
    """The argument `name` as a Value, checked to be a sequence, or a batch of them, that `weight` takes."""
    x, width = as_input(x, like=weight), weight.shape[1]
    if x.ndim not in (2, 3) or x.shape[-1] != width:
        layout = "batch, length" if batch_first else "length, batch"
        remedy = " For one number at each step, pass x[..., None]." if width == 1 else ""
        raise ValueError(
            f"{layer!r} needs {name} of shape ({layout}, {width}), or (length, {width}) for one sequence, "
            f"but got shape {x.shape}.{remedy}"
        )
    if x.shape[-2 if batch_first else 0] == 0:
        raise ValueError(f"{layer!r} got {name} of length 0, with shape {x.shape}. Pass at least one step.")
    return x


def _as_column(layer: Module, width: int, x: Operand) -> Operand:
    """For an input whose last axis is not `width` long: make a vector a column if that fits, or raise."""
    if width == 1 and x.ndim < 2:
        return x.reshape((*x.shape, 1))
    if x.ndim > 2 and math.prod(x.shape[1:]) == width:
        remedy = "put nn.Flatten() before the layer, to make one row of each."
    elif x.shape[:1] == (width,):
        remedy = "pass x.T if yours are columns."
    elif x.ndim == 2:
        remedy = f"give the layer one input for each column, {x.shape[1]} in all."
    else:
        remedy = "give the layer one input for each column."
    columns = "1 column" if width == 1 else f"{width} columns"
    raise ValueError(
        f"{layer!r} needs {columns}, but the input has shape {x.shape}. Rows are samples: {remedy}"
    )


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape (out_features, in_features). Rows are samples.

    `init` is one of the initialisers in `nn.init`; `rng` is a seed or a NumPy Generator.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        init: Initialiser = fan_in,
        rng: Seed = None,
    ) -> None:
        self.in_features, self.out_features = whole_sizes("Linear", in_features, out_features)
        if not callable(init):
            raise TypeError(
                f"init must be a function such as nn.init.glorot or uniform(-1, 1), not {init!r}."
            )
        weights, biases = init(self.in_features, self.out_features, generator(rng))
        if (np.shape(weights), np.shape(biases)) != ((out_features, in_features), (out_features,)):
            raise ValueError(
                f"init must return weights of shape ({out_features}, {in_features}) and {out_features} "
                f"biases, not shapes {np.shape(weights)} and {np.shape(biases)}."
            )
        self.weight = Value(weights)
        self.bias = Value(biases) if bias else None

    def forward(self, x: ArrayLike) -> Value:
        rows = as_operand(x, "The input")  # Quicker than `as_input`, and `apply` takes plain arrays too.
        shape = rows.shape
        if not shape or shape[-1] != self.in_features:
            rows = _as_column(self, self.in_features, rows)
        return apply(array_ops.linear, rows, self.weight, 0.0 if self.bias is None else self.bias)

    def __repr__(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"Linear({self.in_features}, {self.out_features}{bias})"


class Rescale(Module):
    """`(x - offset) * scale`, column by column: a change of units that is saved with the model, not trained.

    >>> Rescale([10, 0], [0.5, 100])([[14, 0.03]]).data
    array([[2., 3.]])
    """

    def __init__(self, offset: ArrayLike, scale: ArrayLike) -> None:
        offset = np.atleast_1d(as_floats(array_of(offset), what="Rescale's offset"))
        scale = np.atleast_1d(as_floats(array_of(scale), what="Rescale's scale"))
        if offset.ndim != 1 or offset.shape != scale.shape or not offset.size:
            raise ValueError(
                "Rescale needs one offset and one scale for each column, "
                f"but got shapes {offset.shape} and {scale.shape}."
            )
        if not (np.isfinite(offset).all() and np.isfinite(scale).all()):
            raise ValueError("Rescale needs finite numbers. Give a constant column the scale 1.")
        self.offset, self.scale = Value(offset, requires_grad=False), Value(scale, requires_grad=False)

    def forward(self, x: ArrayLike) -> Value:
        rows = as_operand(x, "The input")
        if rows.shape[-1:] != self.offset.shape:
            rows = _as_column(self, self.offset.size, rows)
        return apply(ops.subtract, rows, self.offset) * self.scale

    def __repr__(self) -> str:
        return f"Rescale({self.offset.size})"


class Activation(Module):
    """A layer that applies one op to each element. For `diagnose`, see `viz/common/network_info.py`."""

    op: Op

    def forward(self, x: ArrayLike) -> Value:
        return apply(self.op, x)


class Tanh(Activation):
    """Squashes each element into (-1, 1). MATLAB calls it `tansig`."""

    op = ops.tanh


class Sigmoid(Activation):
    """Squashes each element into (0, 1). MATLAB calls it `logsig`."""

    op = ops.sigmoid


class ReLU(Activation):
    """Replaces negative elements by zero."""

    op = ops.relu


class Softmax(Module):
    """Turns each row of scores into probabilities. For training, give `cross_entropy` the scores."""

    @explains_keywords
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: ArrayLike) -> Value:
        scores = as_operand(x, "The input")
        return apply(array_ops.softmax, scores, axis=axes(self.axis, scores.ndim))

    def __repr__(self) -> str:
        return "Softmax()" if self.axis == -1 else f"Softmax(axis={self.axis})"


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one. By default each sample becomes a row.

    >>> Flatten()(np.ones((5, 3, 8, 8))).shape
    (5, 192)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = operator.index(start_dim), operator.index(end_dim)

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x)
        first, last = (i + x.ndim if i < 0 else i for i in (self.start_dim, self.end_dim))
        if first < 0 or first > last or last >= x.ndim:
            raise ValueError(
                f"{self!r} joins the axes from {self.start_dim} to {self.end_dim}, but the input has shape "
                f"{x.shape}. Keep an axis for the batch: x[None] makes a batch of one sample."
            )
        return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])

    def __repr__(self) -> str:
        span = self.start_dim, self.end_dim
        return "Flatten()" if span == (1, -1) else f"Flatten{span}"


class Unflatten(Module):
    """Splits the axis `dim` into several, of which one may be given as -1. It undoes `Flatten`.

    >>> Unflatten(1, (3, 8, 8))(np.ones((5, 192))).shape
    (5, 3, 8, 8)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        sizes = list(unflattened_size) if isinstance(unflattened_size, tuple | list) else []
        if not sizes or sizes.count(-1) > 1:
            raise ValueError(
                "Unflatten needs a tuple of sizes such as (3, 8, 8) as its unflattened_size, "
                f"with at most one -1, not {unflattened_size!r}."
            )
        whole_sizes("Unflatten", *(n for n in sizes if n != -1))
        self.dim, self.unflattened_size = operator.index(dim), tuple(map(int, sizes))

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x)
        if self.dim in range(-x.ndim, x.ndim):
            axis = self.dim % x.ndim
            rest = x.shape[axis] // abs(math.prod(self.unflattened_size))
            sizes = [rest if n == -1 else n for n in self.unflattened_size]
            if math.prod(sizes) == x.shape[axis]:
                return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
        raise ValueError(
            f"{self!r} cannot split axis {self.dim} of an input of shape {x.shape}. "
            "The product of unflattened_size must be the length of axis dim."
        )

    def __repr__(self) -> str:
        return f"Unflatten({self.dim}, {self.unflattened_size})"


class Dropout(Module):
    """In training mode, zeroes each element with probability `p`, and scales the rest to keep the mean.

    In evaluation mode it does nothing. Eager and compiled code draw the same masks.
    """

    def __init__(self, p: float = 0.5, *, rng: Seed = None) -> None:
        if not (isinstance(p, Real) and 0 <= float(p) <= 1):
            raise ValueError(f"Dropout needs a probability p from 0 to 1, not {p!r}.")
        self.p: float = float(p)
        self.stream: Stream = Stream(rng)

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x)
        if not self.training or self.p == 0:
            return x
        kept = self.stream.uniform(x.shape) >= self.p
        scale = 1 / (1 - self.p) if self.p < 1 else 0
        return x * (kept.astype(x.dtype) * scale)

    def __repr__(self) -> str:
        return f"Dropout({self.p:g})"


def _holds_batches(items: tuple[Any, ...]) -> bool:
    return any(isinstance(item, Value) and item.ndim > 1 for item in items)


def _takes_one_array(layer: Layer) -> bool:
    """Whether it is a built-in layer, which would stack a tuple's arrays if their shapes agreed."""
    is_built_in = is_ours(type(layer).__module__)
    return is_built_in and not (isinstance(layer, Sequential | Ensemble) or hasattr(layer, "__wrapped__"))


def _checked_layers(container: str, layers: tuple[Layer, ...]) -> list[Any]:
    for layer in layers:
        if isinstance(layer, type):
            raise TypeError(f"{container} got the class {layer.__name__}. Write {layer.__name__}().")
        if not callable(layer):
            raise TypeError(f"{container} takes modules one by one, not {layer!r}. Unpack a list with *.")
    return list(layers)


class Ensemble(Module):
    """The mean of several networks' outputs, which is steadier than any one of them.

    >>> Ensemble(MLP([2, 4, 1]), MLP([2, 8, 1]))([[0.5, 1.0]]).shape
    (1, 1)
    """

    def __init__(self, *members: Layer) -> None:
        if not members:
            raise ValueError("Ensemble needs at least one member.")
        self.members = _checked_layers("Ensemble", members)

    def forward(self, x: Operand) -> Value:
        total, *others = (member(x) for member in self.members)
        for output in others:
            if output.shape != total.shape:
                raise ValueError(
                    f"An Ensemble's members must give one shape, not {total.shape} and {output.shape}."
                )
            total = total + output
        return total / len(self.members)


class Sequential(Module):
    """Layers applied one after another: `Sequential(Linear(1, 5), Tanh(), Linear(5, 1))`."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = _checked_layers("Sequential", layers)

    def forward(self, x: Operand) -> Value:
        for layer in self.layers:
            if type(x) is tuple and _holds_batches(x) and _takes_one_array(layer):
                raise ValueError(
                    f"{layer!r} was given a tuple, such as a recurrent layer's (output, state). "
                    "To pass on the output alone, put `lambda result: result[0]` before it."
                )
            x = layer(x)
        return x

    def _members(self) -> Iterator[Member]:
        # PyTorch's names: "0.weight", not "layers.0.weight".
        return ((name.removeprefix("layers."), item) for name, item in super()._members())

    def _repr_items(self) -> Mapping[str, object]:
        numbered = {str(i): layer for i, layer in enumerate(self.layers)}  # plain functions too
        return {**numbered, **super()._repr_items()}

    @overload
    def __getitem__(self, index: int) -> Any: ...  # `Any`, so that `model[0].weight` type-checks
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __setitem__(self, index: int, layer: Layer) -> None:
        (self.layers[operator.index(index)],) = _checked_layers("Sequential", (layer,))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


def _nguyen_widrow_for_sigmoid(inputs: int, outputs: int, rng: "np.random.Generator") -> WeightAndBias:
    weight, bias = nguyen_widrow(inputs, outputs, rng)
    return 2 * weight, 2 * bias  # A sigmoid is a tanh stretched to twice the width.


# For each of MLP's activations, its layer and the initialiser of the Linear before it.
MLP_ACTIVATIONS: dict[str, tuple[type[Activation], Initialiser]] = {
    "tanh": (Tanh, nguyen_widrow),
    "sigmoid": (Sigmoid, _nguyen_widrow_for_sigmoid),
    "relu": (ReLU, he),
}


class MLP(Sequential):
    """Linear layers of the given sizes with an activation between them, and a linear output.

    >>> len(MLP([2, 8, 1], activation="relu"))
    3

    Hidden layers start by Nguyen-Widrow (tanh, sigmoid) or He (relu) and the output layer by Glorot,
    unless `init` names one initialiser for all.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "tanh",
        *,
        init: Initialiser | None = None,
        rng: Seed = None,
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(
                f"MLP needs a list of sizes from input to output, like [1, 5, 1], not {sizes!r}."
            )
        if activation not in MLP_ACTIVATIONS:
            raise ValueError(
                f"MLP has no activation {activation!r}. Choose from {', '.join(MLP_ACTIVATIONS)}."
            )
        layer_class, hidden_init = MLP_ACTIVATIONS[activation]
        rng = generator(rng)
        layers: list[Module] = []
        for inputs, outputs in pairwise(sizes[:-1]):
            layers += [Linear(inputs, outputs, init=init or hidden_init, rng=rng), layer_class()]
        super().__init__(*layers, Linear(sizes[-2], sizes[-1], init=init or glorot, rng=rng))
