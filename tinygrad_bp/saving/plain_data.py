"""Turns dates, random generators, DataFrames and other library types into constructor calls, and back.

A file stores a constructor's name and its arguments. Loading calls only those in `CONSTRUCTORS`.
"""

import collections
import datetime
import decimal
import functools
import importlib
import pathlib
import random
import types
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

if TYPE_CHECKING:
    import pandas as pd

Call = tuple[str, list[Any]]  # a key of CONSTRUCTORS, and the arguments
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def constructor_call(item: Any) -> Call | None:
    """The name of the constructor that rebuilds `item`, and its arguments."""
    cls = type(item)
    if cls is bytes:
        return "bytes", [np.frombuffer(item, np.uint8)]
    if cls is complex:
        return "complex", [item.real, item.imag]
    if cls is range or cls is slice:
        return cls.__name__, [item.start, item.stop, item.step]
    if item is Ellipsis:
        return "ellipsis", []
    if cls is collections.deque:
        return "deque", [list(item), item.maxlen]
    if cls is datetime.date:
        return "date", [item.isoformat()]
    if cls is datetime.datetime and isinstance(item.tzinfo, datetime.timezone | None):
        return "datetime", [item.isoformat()]
    if cls is datetime.timedelta:
        return "timedelta", [item.days, item.seconds, item.microseconds]
    if cls is decimal.Decimal:
        return "Decimal", [str(item)]
    if cls is pathlib.PosixPath or cls is pathlib.WindowsPath:
        return "Path", [item.as_posix()]
    if cls is functools.partial:
        return "partial", [item.func, item.args, item.keywords]
    if cls is types.MethodType:
        return "method", [item.__func__, item.__self__]
    if cls is random.Random:
        return "Random", [item.getstate()]
    library = cls.__module__.partition(".")[0]
    if library == "numpy":
        return _numpy_call(item)
    if library == "pandas":
        return _pandas_call(item)
    return None


def _numpy_call(item: Any) -> Call | None:
    if isinstance(item, np.generic) and not isinstance(item, np.void):
        array = np.asarray(item)
        return "scalar", [array.dtype.str, array.tobytes().hex()]
    if isinstance(item, np.dtype) and item.kind != "T":
        return "dtype", [dtype_to_descr(item)]
    if type(item) is np.ndarray:
        if item.dtype.kind == "O" or (item.dtype.kind == "T" and not hasattr(item.dtype, "na_object")):
            return "objects", [list(item.flat), item.shape, item.dtype.kind == "T"]
        if not item.dtype.hasobject:
            return "records", [item.tobytes(), item.shape, item.dtype]
    if type(item) is np.ma.MaskedArray:
        return "masked", [item.data, np.ma.getmaskarray(item).view(), item.fill_value]
    if type(item) is np.random.Generator and type(item.bit_generator).__name__ in _BIT_GENERATORS:
        seeds = getattr(item.bit_generator.seed_seq, "state", {})  # What `spawn` goes on from.
        fields = [seeds.get(field) for field in ("entropy", "spawn_key", "n_children_spawned")]
        return "Generator", [item.bit_generator.state, *fields]
    if type(item) is np.random.RandomState:
        return "RandomState", [item.get_state(legacy=False)]
    return None


def _pandas_call(item: Any) -> Call | None:
    pd = _pandas()
    if item is pd.NA:
        return "NA", []
    if item is pd.NaT:
        return "NaT", []
    if type(item) is pd.DataFrame:
        dtypes = set(item.dtypes)
        if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
            # As one array, whose order in memory decides the last bits of a sum.
            return "DataFrame", [item.index, item.columns, item.attrs, item.to_numpy().view()]
        return "DataFrame", [item.index, item.columns, item.attrs, *(_values(c) for _, c in item.items())]
    if type(item) is pd.Series:
        return "Series", [_values(item), item.index, item.name, item.attrs]
    if type(item) is pd.RangeIndex:
        return "RangeIndex", [item.start, item.stop, item.step, item.name]
    if type(item) is pd.MultiIndex:
        return "MultiIndex", [item.get_level_values(level) for level in range(item.nlevels)]
    if isinstance(item, pd.Index):
        return "Index", [_values(item), item.name, item.freqstr if type(item) is pd.DatetimeIndex else None]
    if type(item) is pd.Categorical:
        return "Categorical", [item.codes.view(), item.categories, item.ordered]
    if type(item) is pd.Timestamp:
        return "Timestamp", [item.asm8, item.tz and str(item.tz)]
    if isinstance(item, pd.api.extensions.ExtensionArray):
        return "column", [item.tolist(), str(item.dtype)]
    return None


def _values(column: "pd.Series | pd.Index") -> "np.ndarray | pd.api.extensions.ExtensionArray":
    return column.to_numpy().view() if isinstance(column.dtype, np.dtype) else column.array


def _bit_generator(
    state: dict[str, Any], seeds: "np.random.SeedSequence | int" = 0
) -> "np.random.BitGenerator":
    # NumPy reads its buffers at these positions without checking them.
    in_range = 0 <= state["state"].get("pos", 0) <= 624 and state.get("buffer_pos", 0) >= 0
    if state["bit_generator"] not in _BIT_GENERATORS or not in_range:
        raise ValueError("no generator has this state")
    bits = getattr(np.random, state["bit_generator"])(seeds)
    bits.state = state
    return bits


def _generator(
    state: dict[str, Any], entropy: int | list[int] | None, key: tuple[int, ...] | None, spawned: int | None
) -> "np.random.Generator":
    seeds = np.random.SeedSequence(entropy or 0, spawn_key=key or (), n_children_spawned=spawned or 0)
    return np.random.Generator(_bit_generator(state, seeds))


def _random_state(state: dict[str, Any]) -> "np.random.RandomState":
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)
    return generator


def _random(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _objects(items: list[Any], shape: tuple[int, ...], is_text: bool) -> np.ndarray:
    array = np.fromiter(items, object, len(items)).reshape(shape)
    return array.astype("T") if is_text else array


def _pandas() -> types.ModuleType:
    return importlib.import_module("pandas")


def _frame(
    index: "pd.Index", columns: "pd.Index", attrs: dict[str, Any], *arrays: np.ndarray
) -> "pd.DataFrame":
    pd = _pandas()
    if arrays and arrays[0].ndim == 2:
        frame = pd.DataFrame(arrays[0], dtype=arrays[0].dtype, copy=False)
    else:
        frame = pd.DataFrame({i: pd.Series(array, dtype=array.dtype) for i, array in enumerate(arrays)})
    frame.index, frame.columns, frame.attrs = index, columns, attrs
    return frame


def _series(array: np.ndarray, index: "pd.Index", name: Hashable, attrs: dict[str, Any]) -> "pd.Series":
    series = _pandas().Series(array, index, array.dtype, name)
    series.attrs = attrs
    return series


def _index(array: np.ndarray, name: Hashable, freq: str | None) -> "pd.Index":
    index = _pandas().Index(array, array.dtype, name=name, tupleize_cols=False)
    return _pandas().DatetimeIndex(index, freq=freq) if freq else index


def _timestamp(moment: np.datetime64, zone: str | None) -> "pd.Timestamp":
    stamp = _pandas().Timestamp(moment)
    return stamp.tz_localize("UTC").tz_convert(zone) if zone else stamp


CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "bytes": np.ndarray.tobytes,
    "complex": complex,
    "range": range,
    "slice": slice,
    "ellipsis": lambda: Ellipsis,
    "deque": lambda items, maxlen: collections.deque(list.copy(items), maxlen),
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "Path": pathlib.Path,
    "partial": lambda function, args, options: functools.partial(function, *args, **options),
    "method": types.MethodType,
    "Random": _random,
    "scalar": lambda dtype, digits: np.frombuffer(bytes.fromhex(digits), dtype)[0],
    "dtype": descr_to_dtype,
    "objects": _objects,
    "records": lambda data, shape, dtype: np.frombuffer(data, dtype).reshape(shape).copy(),
    "masked": lambda data, mask, fill: np.ma.MaskedArray(data, mask, fill_value=fill),
    "Generator": _generator,
    "RandomState": _random_state,
    "NA": lambda: _pandas().NA,
    "NaT": lambda: _pandas().NaT,
    "DataFrame": _frame,
    "Series": _series,
    "RangeIndex": lambda start, stop, step, name: _pandas().RangeIndex(start, stop, step, name=name),
    "MultiIndex": lambda *levels: _pandas().MultiIndex.from_arrays(levels),
    "Index": _index,
    "Categorical": lambda codes, names, ordered: _pandas().Categorical.from_codes(codes, names, ordered),
    "Timestamp": _timestamp,
    "column": lambda items, dtype: _pandas().array(list.copy(items), dtype),
}
