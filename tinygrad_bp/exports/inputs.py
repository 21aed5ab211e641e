"""What a model takes as input, as told by an example, by its columns' names or by its first layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import numpy as np

from ..autograd import Value, array_ops, no_grad
from ..autograd.base.convert import as_floats, as_numbers
from ..autograd.base.mode import set_mode
from ..autograd.base.types import ArrayLike, DType, Operand
from ..autograd.internals.inputs import stacked
from ..autograd.internals.storage import array_of
from ..nn import BatchNorm1d, LayerNorm, Module, Rescale


def sample_batch(model: Module, example: ArrayLike | None, names: int) -> np.ndarray:
    """Rows that the model takes: the example's, or else random ones. `names` counts the named columns."""
    dtypes = {value.dtype for _, value in model.named_values()}
    dtype = np.result_type(*dtypes) if dtypes else np.dtype(float)
    if example is not None:
        return _example_as_batch(model, example, dtype)
    width = names
    if not (width and accepts(model, np.ones((2, width), dtype))):
        width = _first_layers_width(model, dtype)
        if not (width and accepts(model, np.ones((2, width), dtype))):
            raise ValueError(
                f"The shape of this {type(model).__name__}'s input cannot be told from its first layer. "
                "Pass a few rows of input as example=, such as example=X[:5]."
            )
    return np.random.default_rng(0).normal(size=(16, width)).astype(dtype)


def predict(model: Module, x: np.ndarray) -> np.ndarray:
    with no_grad(), np.errstate(all="ignore"):
        y = model(Value(x, requires_grad=False) if x.dtype.kind == "f" else x)
        return np.asarray(array_of(stacked(y)))


def accepts(model: Module, x: np.ndarray) -> bool:
    try:
        predict(model, x)
    except (ValueError, IndexError, AssertionError):
        return False
    return True


def _example_as_batch(model: Module, example: ArrayLike, dtype: DType) -> np.ndarray:
    """The example as rows of floats; or of integers, if it has those and the model takes nothing else."""
    if isinstance(example, tuple) and len({np.shape(x) for x in example}) > 1:
        raise ValueError(
            "The example is a tuple of different shapes, but an exported model takes one array. "
            "Wrap the model in a Module that takes all its inputs as the columns of one."
        )
    given = as_numbers(array_of(example), "The example")
    if not given.size:
        raise ValueError(f"The example is empty, of shape {given.shape}. Pass at least one row.")
    x = as_floats(given, dtype, "The example")
    if given.dtype.kind in "iu" and not accepts(model, np.atleast_1d(x)[:16]):
        x = given.astype(np.int64)
    if x.ndim > 1:
        if not accepts(model, x[:16]):
            predict(model, x)  # The model's own error names the shape that the user gave.
        return x
    # A vector is one sample per element if the model would also take a longer one, and else one row.
    longer = np.resize(x, x.size + 1)
    is_column = accepts(model, longer) and predict(model, longer).shape[:1] == longer.shape
    return x.reshape(-1) if is_column else x.reshape(1, -1)


class _FirstLayer(Exception):
    """Ends the forward pass at the layer that the input goes into. Its argument is that layer's width."""


class _Input(Value):
    """The model's input, for which `x @ weights` counts as a layer."""

    def __matmul__(self, weights: Operand) -> NoReturn:
        raise _FirstLayer(len(weights))


def _first_layers_width(model: Module, dtype: DType) -> int:
    """Run `forward` as far as the first layer of known width that gets the input. 0 if there is none."""
    x = _Input(np.ones((2, 1), dtype), requires_grad=False)  # One column broadcasts against any number.
    with ExitStack() as hooks, set_mode(grad_enabled=True), np.errstate(all="ignore"):
        for _, module in model.named_modules():
            layer = getattr(module, "__wrapped__", module)  # the layer inside a bp.jit
            if width := _declared_width(layer):
                hooks.enter_context(_stopping_at(layer, width, x))
        try:
            model(x)
        except _FirstLayer as stop:
            return stop.args[0]
        except Exception:  # It needed more columns before any layer. With an example, a real fault shows.
            pass
    return 0


def _declared_width(layer: Module) -> int | None:
    if isinstance(layer, Rescale):
        return layer.offset.size
    if isinstance(layer, BatchNorm1d):
        return layer.num_features
    if isinstance(layer, LayerNorm):
        return layer.normalized_shape[-1]
    width = getattr(layer, "in_features", None)  # as Linear has
    return width if isinstance(width, int) else None


@contextmanager
def _stopping_at(layer: Module, width: int, x: Value) -> Iterator[None]:
    """For a block, the layer raises `_FirstLayer` if it is given the columns of `x`."""
    attributes, forward = vars(layer), layer.forward
    own_forward: Callable[..., Operand] | None = attributes.get("forward")

    def hook(*inputs: Operand, **options: Operand) -> Operand:
        if any(_keeps_columns(given, x) for given in (*inputs, *options.values())):
            raise _FirstLayer(width)
        return forward(*inputs, **options)

    attributes["forward"] = hook
    try:
        yield
    finally:
        del attributes["forward"]
        if own_forward:
            attributes["forward"] = own_forward


def _keeps_columns(result: Operand, x: Value) -> bool:
    """Whether `result` is a table made from `x` by elementwise ops and reshapes alone."""
    waiting, seen = [result], set()
    while waiting:
        value = waiting.pop()
        if value is x:
            return True
        if isinstance(value, Value) and value.shape[:-1] == x.shape[:-1] and value not in seen:
            seen.add(value)
            if value.op and (value.op.kind == "elementwise" or value.op is array_ops.reshape):
                waiting += value.inputs
    return False
