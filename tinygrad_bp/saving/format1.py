"""Loads format 1, which version 0.1.0 wrote.

It lists a model's Modules and Values (its "parts") under their `state_dict` names. Of the other attributes,
it keeps only floats and arrays of numbers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value
from ..autograd.base.convert import FLOATS
from ..autograd.internals.storage import assign
from ..autograd.value import leaf
from ..nn.compiled import uncompiled
from .archive import Reader, Record, check_limits, dotted, named_parts
from .mismatch import MISSING, Mismatch
from .restore import Flags, set_value, was_parameter

# The classes that format 1 can rebuild, with the attributes that hold their modules or their Values.
_MODULE_LISTS = {nn.Sequential: "layers", nn.MLP: "layers", nn.Ensemble: "members"}
_WEIGHTS = {nn.Linear: ("weight", "bias"), nn.Rescale: ("offset", "scale")}
_CLASSES: dict[str, type] = {
    cls.__name__: cls for cls in (*_MODULE_LISTS, *_WEIGHTS, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.Softmax)
}


def load(reader: Reader, model: nn.Module | None) -> nn.Module:
    records: dict[str, Record] = reader.description["parts"]
    arrays = _read_values(reader, records)
    numbers: dict[str, Any] = {}
    for name, kind in reader.description["numbers"].items():
        array = reader.array(name, "fiub")
        numbers[name] = float(array) if kind == "float" else array[()]
    if model is None:
        model = _rebuild(reader, records, arrays)

    parts: dict[str, Any] = named_parts(uncompiled(model))
    # A compiled module was a mere function when these files were written.
    compiled = tuple(f"{name}." for name, part in parts.items() if part is not uncompiled(part))
    parts = {name: part for name, part in parts.items() if not f"{name}.".startswith(compiled)}
    _check_architecture(records, _records_of(parts))
    places = [(name, holder, key) for name, holder, key in _places_of_numbers(parts) if name in numbers]
    for name, holder, key in places:
        is_fixed = isinstance(holder, tuple) and isinstance(holder[key], np.ndarray)
        if is_fixed and not np.array_equal(holder[key], numbers[name], equal_nan=True):
            raise Mismatch(name, "an array", "another one, inside a tuple that cannot change (use a list)")

    for name, array in arrays.items():
        record, value = records[name], parts[name]
        flags = Flags(record["trained"], was_parameter(record, value, name), record.get("label"))
        set_value(value, array[()], None, flags)
    for name, holder, key in places:
        if isinstance(holder[key], Value):
            assign(holder[key], np.asarray(numbers[name])[()])
        elif not isinstance(holder, tuple):
            holder[key] = numbers[name]
    return model


def _read_values(reader: Reader, records: dict[str, Record]) -> dict[str, np.ndarray]:
    """Check every record, and read the array of each Value."""
    arrays = {}
    for name, record in records.items():
        check_limits(len(records), name, reader.name)
        if not all(isinstance(function, str | None) for function in record.get("holds", ())):
            raise TypeError(name)
        if record["type"] == "Value" and "own" not in record and "same" not in record:
            if type(record["trained"]) is not bool or type(record.get("label", "")) is not str:
                raise TypeError(name)
            array = arrays[name] = reader.array(name, "f")
            if array.dtype not in FLOATS or list(array.shape) != record["shape"]:
                raise reader.damaged(f"{name} is not the array that its description says")
    return arrays


def _rebuild(reader: Reader, records: dict[str, Record], arrays: dict[str, np.ndarray]) -> nn.Module:
    """Build a model that has only built-in layers."""
    for name, record in records.items():
        if "own" in record:
            raise Mismatch(name, record["type"], "missing")
        for i, function in enumerate(record.get("holds", ())):
            if function:
                raise Mismatch(dotted(name, i), function, "missing")
    built: dict[str, nn.Module | Value] = {}

    def build(name: str) -> nn.Module | Value:
        record = records[name]
        if "same" in record:
            built[name] = built[record["same"]]
        elif record["type"] == "Value":
            built[name] = leaf(arrays[name], was_parameter(record, MISSING, name))
        else:
            built[name] = build_module(name, record)
        return built[name]

    def build_module(name: str, record: Record) -> nn.Module:
        cls = _CLASSES[record["type"]]
        module: Any = object.__new__(cls)  # The constructors would draw random weights.
        if cls in _MODULE_LISTS:
            key = _MODULE_LISTS[cls]
            prefix = name if key == "layers" else dotted(name, key)
            setattr(module, key, [build(dotted(prefix, i)) for i in range(len(record["holds"]))])
        for key in _WEIGHTS.get(cls, ()):
            has_no_bias = key == "bias" and dotted(name, key) not in records
            setattr(module, key, None if has_no_bias else build(dotted(name, key)))
        if cls is nn.Linear:
            if module.weight.ndim != 2:
                raise reader.damaged(f"the weight of {name!r} is not a matrix")
            module.out_features, module.in_features = module.weight.shape
        if cls is nn.Softmax:
            module.axis = tuple(record["axis"]) if isinstance(record["axis"], list) else record["axis"]
        return module

    model = build("")
    if not isinstance(model, nn.Module):
        raise reader.damaged("it holds no Module")
    return model


def _records_of(parts: dict[str, nn.Module | Value]) -> dict[str, Record]:
    """An instance's architecture, as format 1 would record it."""
    records = {}
    first_names: dict[int, str] = {}
    for name, part in parts.items():
        record: Record = {"type": type(part).__name__}
        if isinstance(part, Value):
            record = {"type": "Value", "shape": list(part.shape)}
        elif isinstance(part, nn.Softmax):
            record["axis"] = np.asarray(part.axis).tolist()
        elif type(part) in _MODULE_LISTS:
            # A function has no record of its own, so its name is kept here. A Module's place holds None.
            record["holds"] = [
                None if isinstance(layer, nn.Module) else getattr(layer, "__name__", type(layer).__name__)
                for layer in getattr(part, _MODULE_LISTS[type(part)])
            ]
        if first_names.setdefault(id(part), name) != name:
            record["same"] = first_names[id(part)]
        records[name] = record
    return records


def _check_architecture(saved: dict[str, Record], current: dict[str, Record]) -> None:
    for name in saved | current:
        in_file, in_model = _describe(saved.get(name)), _describe(current.get(name))
        if in_file != in_model:
            raise Mismatch(name, in_file, in_model)


def _describe(record: Record | None) -> str:
    """All that must match about a part, in words."""
    if record is None:
        return "missing"
    words = ["a Sequential" if record["type"] == "MLP" else f"a {record['type']}"]
    words += [f"{key} {record[key]}" for key in ("shape", "axis") if key in record]
    words += [f"{function} at {i}" for i, function in enumerate(record.get("holds", ())) if function]
    if "same" in record and "shape" in record:
        words.append(f"tied to {record['same']}")
    return ", ".join(words)


def _places_of_numbers(parts: dict[str, nn.Module | Value]) -> Iterator[tuple[str, Any, Any]]:
    """Where Modules keep plain numbers, such as `self.mean = X.mean(0)`: (name, container, key)."""
    once_each = {id(part): (name, part) for name, part in reversed(parts.items())}.values()
    queue: list[tuple[str, Any, bool]] = [
        (name, vars(part), True) for name, part in once_each if isinstance(part, nn.Module)
    ]
    seen: set[int] = set()
    for prefix, holder, is_module in queue:
        for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(item, list | tuple | dict) and id(item) not in seen:
                seen.add(id(item))
                queue.append((dotted(prefix, key), item, False))
            elif _holds_numbers(item, is_attribute=is_module):
                yield dotted(prefix, key), holder, key


def _holds_numbers(item: object, is_attribute: bool) -> bool:
    if isinstance(item, Value):
        return item.op is not None and item.scope is None  # computed, but not by a call of the model
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "fiub"
    # Scalars in lists were left out: they are logs, such as a history of losses.
    return is_attribute and isinstance(item, float | np.floating | np.integer | None)
