"""`save` writes a model, and perhaps its optimiser, to a file. `load` rebuilds it, or fills an instance.

`records.py` turns the model into a description and arrays, which `archive.py` writes. `restore.py` goes the
other way. This file checks the arguments, and words the errors and warnings.
"""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar, overload

from .. import nn
from ..autograd import Value
from ..optim.optimizer import Optimizer
from . import archive, format1
from .atomic import Path
from .mismatch import MISSING, Mismatch, NotRestorable
from .records import RecordReader, RecordWriter
from .restore import Restorer

Model = TypeVar("Model", bound=nn.Module)

_HOW_TO_RESUME = (
    "Load the model, build the optimiser on it, and then load both: "
    "model = bp.load(path); optimizer = Adam(model.parameters()); bp.load(path, model, optimizer)."
)


def save(model: nn.Module, path: Path, optimizer: Optimizer | None = None) -> None:
    """Write a model, with all that its attributes hold, to one `.npz` file named exactly `path`.

    With its `optimizer`, training can go on later as if it had never stopped.
    The old file stays whole until the new one is complete. Nothing is pickled.
    """
    check_module(model, "save")
    writer = RecordWriter(model)
    description = {"model": writer.add(model), "objects": writer.records}
    if optimizer is not None:
        names = _parameter_names(optimizer, model)
        if None in names:
            raise ValueError(
                "The optimiser trains Values that are not in this model, and they would be lost. "
                "Pass the model's own optimiser, and keep every Value that it trains in an attribute."
            )
        state = writer.add(dict(optimizer.state_dict()))
        description["optimizer"] = {"type": type(optimizer).__name__, "parameters": names, "state": state}
    try:
        archive.write(path, description, writer.arrays)
    except archive.TooLarge as error:
        largest = max(writer.sizes, key=lambda name: writer.sizes[name])
        raise ValueError(
            f"{error} Its largest attribute is {largest!r}. Keep that outside the model, or make it smaller."
        ) from None


@overload
def load(path: Path, model: None = None, *, keep: Collection[str] = ()) -> nn.Module: ...
@overload
def load(
    path: Path, model: Model, optimizer: Optimizer | None = None, *, keep: Collection[str] = ()
) -> Model: ...
def load(
    path: Path,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    keep: Collection[str] = (),
) -> nn.Module:
    """The model that `save` wrote, which predicts the same bit for bit.

    Built-in layers are rebuilt. A file holds no code, so for a model with your own classes or functions,
    pass one that is built the same way: it is filled and returned. So is an `optimizer` built on it.
    Classes and functions are matched by name. `keep` names attributes to leave as the model has them.
    If loading fails, nothing is changed.
    """
    if model is not None:
        check_module(model, "load")
    elif optimizer is not None:
        raise ValueError(
            f"An optimiser can only be loaded along with the model that it trains. {_HOW_TO_RESUME}"
        )
    with open(os.fspath(path), "rb") as file:
        reader = archive.Reader(file)
        if model is not None and optimizer is not None:
            _check_optimizer(reader, optimizer, model)
        if reader.format == 2:
            return _load_format2(reader, model, optimizer, {keep} if isinstance(keep, str) else set(keep))
        if keep:
            raise ValueError(f"{reader.name} has format 1, which keep does not apply to. Leave keep out.")
        with _explaining_errors(reader, model):
            return format1.load(reader, model)


def _load_format2(
    reader: archive.Reader, model: nn.Module | None, optimizer: Optimizer | None, keep: set[str]
) -> nn.Module:
    with _explaining_errors(reader, model):
        restorer = Restorer(RecordReader(reader), model, keep)
        loaded = restorer.plan(reader.description["model"])
        if optimizer is not None:
            state = restorer.restore(reader.description["optimizer"]["state"], MISSING, "optimizer")
    if unknown := sorted(keep - restorer.kept):
        raise ValueError(f"keep names {unknown}, which neither the model nor the file has as attributes.")
    try:
        restorer.apply()
        archive.named_parts(loaded, reader.name)  # This checks the limits.
        if optimizer is not None:  # After the model, whose dtypes and frozen flags may have changed.
            covered = _saved_parameters(reader, optimizer, loaded)
            if len(covered) < len(optimizer.params):
                state = optimizer.completed_state(state, covered)
            optimizer.load_state_dict(state)
    except BaseException:
        restorer.undo()
        raise
    if restorer.left_out:
        warnings.warn(
            f"{restorer.left_out} could not be restored from {reader.name}. To restore one, pass a model "
            "that holds the same function, or an object of the same class, there.",
            stacklevel=3,
        )
    if names := restorer.not_in_file:
        warnings.warn(
            f"{names} are not in {reader.name}, and stay as the model has them. If forward reads them, it "
            f"may not predict as the saved model did. To accept that, add keep={names}.",
            stacklevel=3,
        )
    return loaded


def check_module(model: object, function: str) -> None:
    """Raise a `TypeError` unless the `model` that was passed to `function` is a Module."""
    if isinstance(model, nn.Module):
        return
    remedy = "Pass an instance of nn.Module; nn.Sequential(f) makes one from a function."
    if hasattr(model, "fit"):
        remedy = "For a fitted BPRegressor or BPClassifier, pass its .model_."
        if hasattr(getattr(model, "estimator", model), "steps"):  # a Pipeline, or a search over one
            remedy += (
                " That leaves out the pipeline's earlier steps, which you must then apply to the inputs"
                " yourself. Or fit the estimator on the raw columns: it does its own scaling."
            )
    elif isinstance(model, str) or hasattr(model, "__fspath__"):
        remedy = "Check the order of the arguments."
    raise TypeError(f"{function} needs a model, not a {type(model).__name__}. {remedy}")


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> list[str | None]:
    """The model's name for each of an optimiser's parameters, or None for one that it does not hold."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an optimiser such as Adam(model.parameters()), not {optimizer!r}."
        )
    names = {id(value): name for name, value in reversed(model.named_values())}
    return [names.get(id(parameter)) for parameter in optimizer.params]


def _check_optimizer(reader: archive.Reader, optimizer: Optimizer, model: nn.Module) -> None:
    _parameter_names(optimizer, model)  # checks its type
    with _explaining_errors(reader, model):
        saved = reader.description.get("optimizer")
        if not saved:
            raise ValueError(
                f"{reader.name} holds no optimiser. To save one: bp.save(model, path, optimizer)."
            )
        saved_type = saved["type"]
    if saved_type != type(optimizer).__name__:
        raise ValueError(
            f"{reader.name} holds the state of {saved_type}, not of {type(optimizer).__name__}. "
            f"Pass {saved_type}(model.parameters()), or leave the optimiser out to start it afresh."
        )


def _saved_parameters(reader: archive.Reader, optimizer: Optimizer, model: nn.Module) -> list[Value]:
    """Those of an optimiser's parameters that the saved one had. Any other must be frozen."""
    names = _parameter_names(optimizer, model)
    with _explaining_errors(reader, model):
        saved_names = list(reader.description["optimizer"]["parameters"])
    needed = [(name, p) for name, p in zip(names, optimizer.params) if p.requires_grad or name in saved_names]
    if [name for name, _ in needed] != saved_names:
        trained = "Values that are not in this model" if None in names else names
        raise ValueError(
            f"The optimiser in {reader.name} trained {saved_names}, but this one has {trained}. "
            f"{_HOW_TO_RESUME}"
        )
    return [p for _, p in needed]


@contextmanager
def _explaining_errors(reader: archive.Reader, model: nn.Module | None) -> Iterator[None]:
    """Turn a mismatch, or a description that makes no sense, into a `ValueError` with a remedy."""
    try:
        yield
    except Mismatch as mismatch:
        if model is None:
            where = f" as {mismatch.name!r}" if mismatch.name else ""
            raise ValueError(
                f"The model in {reader.name} uses {mismatch.needs or mismatch.saved}{where}, and a file "
                "holds no code. Build the model as before and pass it: bp.load(path, model)."
            ) from None
        remedy = "Pass a model that is built as the saved one was: bp.load(path, model)."
        if isinstance(mismatch, NotRestorable):
            remedy += f" Or, if the model's own will do, add keep=[{mismatch.name!r}]."
        raise ValueError(f"{reader.name} does not fit this model: {mismatch}. {remedy}") from None
    except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise reader.damaged(f"its description makes no sense: {error!r}") from error
