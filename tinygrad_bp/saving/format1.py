"""Reading format 1, which describes a model as its Modules and Values, each under its `state_dict` name."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value
from ..autograd.convert import FLOATS
from ..autograd.value import assign, leaf
from . import archive
from .limits import check_size, inside, parts_of

# For each class that format 1 knows: the attributes that hold its Values, or the list that holds its modules.
_HOLDS: dict[type, Any] = {
    nn.Linear: ("weight", "bias"),
    nn.Rescale: ("offset", "scale"),
    nn.Sequential: "layers",
    nn.MLP: "layers",
    nn.Ensemble: "members",
    **dict.fromkeys((nn.Tanh, nn.Sigmoid, nn.ReLU, nn.Softmax), ()),
}
_BUILT_IN = {kind.__name__: kind for kind in _HOLDS}
Parts = dict[str, dict[str, Any]]


def load(reader: archive.Reader, model: nn.Module | None) -> nn.Module:
    try:
        parts, numbers = _checked(reader)
        arrays = {name: reader.array(name, "f") for name, part in parts.items() if _has_array(part)}
        plain: dict[str, Any] = {name: reader.array(name, "fiub")[()] for name in numbers}
        plain |= {name: float(plain[name]) for name, kind in numbers.items() if kind == "float"}
        for name, array in arrays.items():
            if array.dtype not in FLOATS or list(array.shape) != parts[name]["shape"]:
                raise reader.damaged(f"{name} is not the array that its description says")
        target = _rebuilt(reader, parts, arrays) if model is None else model
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise reader.damaged(f"its description makes no sense: {error!r}") from error

    present, items = _described(target)
    slots = [(name, holder, key) for name, holder, key in _slots(items) if name in plain]
    difference = _difference(parts, present) or _stuck(slots, plain)
    if difference:
        what = "this model" if model is not None else "a model of built-in layers"
        raise ValueError(
            f"{reader.name} does not fit {what}: {difference}. "
            "Pass a model that is built as the saved one was: bp.load(path, model)."
        )
    for name, array in arrays.items():
        value = items[name]
        assign(value, array[()])
        value.grad, value.requires_grad, value.name = None, parts[name]["trained"], parts[name].get("label")
    for name, holder, key in slots:
        if isinstance(holder[key], Value):
            assign(holder[key], np.asarray(plain[name])[()])
        elif not isinstance(holder, tuple):
            holder[key] = plain[name]
    return target


def _described(model: nn.Module) -> tuple[Parts, dict[str, Any]]:
    """What each Module and Value in a model is, and the things themselves. The model is named ""."""
    parts: Parts = {}
    items = parts_of(model, "This model")
    first: dict[int, str] = {}
    for name, item in items.items():
        parts[name] = _part(item)
        if first.setdefault(id(item), name) != name:
            parts[name]["same"] = first[id(item)]
    return parts, items


def _part(item: Any) -> dict[str, Any]:
    if isinstance(item, Value):
        label = {} if item.name is None else {"label": item.name}
        return {"type": "Value", "shape": list(item.shape), "trained": bool(item.requires_grad), **label}
    part: dict[str, Any] = {"type": type(item).__name__}
    holds = _HOLDS.get(type(item))
    if holds is None:
        part["own"] = True
    elif isinstance(holds, str):
        # A plain function is no part of its own, so its name is kept here; a Module's place holds null.
        part["holds"] = [
            None if isinstance(inner, nn.Module) else getattr(inner, "__name__", type(inner).__name__)
            for inner in getattr(item, holds)
        ]
    elif any(getattr(getattr(item, name), "op", None) for name in holds):
        raise ValueError(f"{item!r} holds a computed Value, such as w.T. Compute it in a forward method.")
    if isinstance(item, nn.Softmax):
        part["axis"] = np.asarray(item.axis).tolist()
    return part


def _has_array(part: dict[str, Any]) -> bool:
    return part["type"] == "Value" and "own" not in part and "same" not in part


def _slots(items: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Where modules keep plain numbers, such as `self.mean = X.mean(0)`: (name, holder, key)."""
    modules = {id(item): (name, item) for name, item in reversed(items.items())}.values()
    holders: list[Any] = [(name, vars(item), True) for name, item in modules if isinstance(item, nn.Module)]
    seen: set[int] = set()
    for prefix, holder, is_module in holders:
        for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            name = inside(prefix, key)
            if isinstance(item, list | tuple | dict) and id(item) not in seen:
                seen.add(id(item))
                holders.append((name, item, False))
            elif _is_plain(item, is_module):
                yield name, holder, key


def _is_plain(item: Any, is_attribute: bool) -> bool:
    if isinstance(item, Value):
        return item.op is not None and item.scope is None  # computed, but not by a call of the model
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "fiub"
    # Scalars in lists are left out: they are logs, such as a history of losses.
    return is_attribute and isinstance(item, float | np.floating | np.integer | None)


def _checked(reader: archive.Reader) -> tuple[Parts, dict[str, str]]:
    parts = reader.description["parts"]
    for name, part in parts.items():
        check_size(len(parts), name, reader.name)
        if _has_array(part) and not (type(part["trained"]) is bool and type(part.get("label", "")) is str):
            raise TypeError(name)
        if not all(isinstance(inner, str | None) for inner in part.get("holds", ())):
            raise TypeError(name)
    return parts, reader.description["numbers"]


def _rebuilt(reader: archive.Reader, parts: Parts, arrays: dict[str, np.ndarray]) -> nn.Module:
    for part in parts.values():
        code = part["type"] if "own" in part else next(filter(None, part.get("holds", ())), None)
        if code:
            raise ValueError(
                f"The model in {reader.name} uses {code}, and a file holds no code. "
                "Build the model as before and pass it: bp.load(path, model)."
            )
    built: dict[str, Any] = {}

    def build(name: str) -> Any:
        part = parts[name]
        built[name] = built[part["same"]] if "same" in part else new(name, part)
        return built[name]

    def new(name: str, part: dict[str, Any]) -> Any:
        if part["type"] == "Value":
            return leaf(arrays[name], True)
        kind = _BUILT_IN[part["type"]]
        module: Any = object.__new__(kind)  # The constructors would draw random weights.
        holds = _HOLDS[kind]
        if isinstance(holds, str):
            prefix = name if holds == "layers" else inside(name, holds)
            setattr(module, holds, [build(inside(prefix, i)) for i in range(len(part["holds"]))])
            return module
        for key in holds:
            absent = key == "bias" and inside(name, key) not in parts
            setattr(module, key, None if absent else build(inside(name, key)))
        if kind is nn.Linear:
            if module.weight.ndim != 2:
                raise reader.damaged(f"the weight of {name!r} is no matrix")
            module.out_features, module.in_features = module.weight.shape
        if kind is nn.Softmax:
            module.axis = tuple(part["axis"]) if isinstance(part["axis"], list) else part["axis"]
        return module

    model = build("")
    if not isinstance(model, nn.Module):
        raise reader.damaged("it holds no Module")
    return model


def _difference(saved: Parts, present: Parts) -> str | None:
    """The first way, in words, in which two architectures differ."""

    def words(part: dict[str, Any] | None) -> str:
        if part is None:
            return "missing"
        details = [f"{key} {part[key]}" for key in ("shape", "axis") if key in part]
        details += [f"{f} at {i}" for i, f in enumerate(part.get("holds", ())) if f]
        details += [f"tied to {part['same']}"] if "same" in part and "shape" in part else []
        return ", ".join([f"a {'Sequential' if part['type'] == 'MLP' else part['type']}", *details])

    for name in saved | present:
        if (there := words(saved.get(name))) != (here := words(present.get(name))):
            return f"{repr(name) if name else 'the whole'} is {there} in the file, but {here} in the model"
    return None


def _stuck(slots: list[tuple[str, Any, Any]], plain: dict[str, Any]) -> str | None:
    for name, holder, key in slots:
        fixed = isinstance(holder, tuple) and isinstance(holder[key], np.ndarray)
        if fixed and not np.array_equal(holder[key], plain[name], equal_nan=True):
            return f"the array {name!r} differs, and cannot be replaced inside a tuple (use a list)"
    return None
