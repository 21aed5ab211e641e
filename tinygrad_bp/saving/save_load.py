"""`save` and `load`."""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from .. import nn
from ..optim.optimizer import Optimizer
from . import archive, format1
from .atomic import Path
from .describing import Description
from .limits import parts_of
from .records import ABSENT, Misfit, NotRestorable, Records
from .restore import Restoration

RESUME = (
    "Load the model, build the optimiser on it, and then load both: "
    "model = bp.load(path); optimizer = Adam(model.parameters()); bp.load(path, model, optimizer)."
)


def save(model: nn.Module, path: Path, optimizer: Any = None) -> None:
    """Write a model, with all that its attributes hold, to one `.npz` file named exactly `path`.

    With its `optimizer`, training can go on later as if it had never stopped.
    The old file stays whole until the new one is complete. Nothing is pickled.
    """
    check_module(model, "save")
    description = Description(model)
    contents = {"model": description.add(model), "objects": description.records}
    if optimizer is not None:
        names = _trained_by(optimizer, model)
        if None in names:
            raise ValueError(
                "The optimiser trains Values that are not in this model, and they would be lost. "
                "Pass the model's own optimiser, and keep every Value that it trains in an attribute."
            )
        state = description.add(dict(optimizer.state_dict()))
        contents["optimizer"] = {"type": type(optimizer).__name__, "parameters": names, "state": state}
    try:
        archive.write(path, contents, description.arrays)
    except archive.TooLarge as error:
        largest = description.sizes.most_common(1)[0][0]
        raise ValueError(
            f"{error} Its largest attribute is {largest!r}. Keep that outside the model, or make it smaller."
        ) from None


def load(
    path: Path, model: nn.Module | None = None, optimizer: Any = None, *, keep: Collection[str] = ()
) -> Any:
    """The model that `save` wrote, which predicts the same bit for bit.

    Built-in layers are rebuilt. A file holds no code, so for a model with your own classes or functions,
    pass one that is built the same way: it is filled and returned. So is an `optimizer` built on it.
    `keep` names attributes in which the model keeps what it has. If loading fails, nothing is changed.
    """
    if model is not None:
        check_module(model, "load")
    elif optimizer is not None:
        raise ValueError(f"An optimiser can only be loaded along with the model that it trains. {RESUME}")
    with open(os.fspath(path), "rb") as file:
        reader = archive.Reader(file)
        if reader.format == 1 and keep:
            raise ValueError(f"{reader.name} has format 1, which keep does not apply to. Leave keep out.")
        if optimizer is not None:
            _check_optimizer(reader, optimizer, model)
        if reader.format == 1:
            return format1.load(reader, model)
        with _explained(reader, model):
            restoration = Restoration(Records(reader), model, {keep} if isinstance(keep, str) else set(keep))
            loaded = restoration.plan(reader.description["model"])
            if optimizer is not None:
                state = restoration.restored(reader.description["optimizer"]["state"], ABSENT, "optimizer")
    if unknown := set(restoration.keep) - restoration.kept:
        raise ValueError(
            f"keep names {sorted(unknown)}, which neither the model nor the file has as attributes."
        )
    try:
        restoration.apply()
        parts_of(loaded, reader.name)
        if optimizer is not None:
            optimizer.load_state_dict(state)  # After the model, whose dtypes may have changed.
    except BaseException:
        restoration.undo()
        raise
    if restoration.skipped:
        warnings.warn(
            f"{restoration.skipped} could not be restored from {reader.name}. To restore one, pass a model "
            "that holds the same function, or an object of the same class, there.",
            stacklevel=2,
        )
    if restoration.extra:
        warnings.warn(
            f"{restoration.extra} are not in {reader.name}, and stay as the model has them. If forward reads "
            f"them, it may not predict as the saved model did. To accept that, add keep={restoration.extra}.",
            stacklevel=2,
        )
    return loaded


def check_module(model: Any, function: str) -> None:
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


def _trained_by(optimizer: Any, model: Any) -> list[str | None]:
    """The model's name for each of an optimiser's parameters."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an optimiser such as Adam(model.parameters()), not {optimizer!r}."
        )
    names = {id(value): name for name, value in reversed(model.named_values())}
    return [names.get(id(parameter)) for parameter in optimizer.params]


def _check_optimizer(reader: archive.Reader, optimizer: Any, model: Any) -> None:
    names = _trained_by(optimizer, model)
    with _explained(reader, model):
        saved = reader.description.get("optimizer")
        kind, saved_names = (saved["type"], saved["parameters"]) if saved else (None, None)
    if kind is None:
        raise ValueError(f"{reader.name} holds no optimiser. To save one: bp.save(model, path, optimizer).")
    if kind != type(optimizer).__name__:
        raise ValueError(
            f"{reader.name} holds the state of {kind}, not of {type(optimizer).__name__}. "
            f"Pass {kind}(model.parameters()), or leave the optimiser out to start it afresh."
        )
    if names != saved_names:
        trained = "Values that are not in this model" if None in names else names
        raise ValueError(
            f"The optimiser in {reader.name} trained {saved_names}, but this one has {trained}. {RESUME}"
        )


@contextmanager
def _explained(reader: archive.Reader, model: nn.Module | None) -> Iterator[None]:
    """Turn what goes wrong in reading the description into an error with a remedy."""
    try:
        yield
    except Misfit as misfit:
        if model is None:
            where = f" as {misfit.name!r}" if misfit.name else ""
            raise ValueError(
                f"The model in {reader.name} uses {misfit.code or misfit.saved}{where}, and a file holds no "
                "code. Build the model as before and pass it: bp.load(path, model)."
            ) from None
        remedy = "Pass a model that is built as the saved one was: bp.load(path, model)."
        if isinstance(misfit, NotRestorable):
            remedy += f" Or, if the model's own will do, add keep=[{misfit.name!r}]."
        raise ValueError(f"{reader.name} does not fit this model: {misfit}. {remedy}") from None
    except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise reader.damaged(f"its description makes no sense: {error!r}") from error
