"""The kinds of data that a file can rebuild from their parts. Loading calls these makers and no others."""

import collections
import datetime
import decimal
import functools
import importlib
import pathlib
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

Form = tuple[str, list[Any]]
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def form_of(item: Any) -> Form | None:
    """The name of the maker that rebuilds `item`, and its arguments."""
    kind = type(item)
    if kind is bytes:
        return "bytes", [np.frombuffer(item, np.uint8)]
    if kind is complex:
        return "complex", [item.real, item.imag]
    if kind is range or kind is slice:
        return kind.__name__, [item.start, item.stop, item.step]
    if item is Ellipsis:
        return "ellipsis", []
    if kind is collections.deque:
        return "deque", [list(item), item.maxlen]
    if kind is datetime.date or (
        kind is datetime.datetime and isinstance(item.tzinfo, datetime.timezone | None)
    ):
        return kind.__name__, [item.isoformat()]
    if kind is datetime.timedelta:
        return "timedelta", [item.days, item.seconds, item.microseconds]
    if kind is decimal.Decimal:
        return "Decimal", [str(item)]
    if kind is pathlib.PosixPath or kind is pathlib.WindowsPath:
        return "Path", [item.as_posix()]
    if kind is functools.partial:
        return "partial", [item.func, item.args, item.keywords]
    if kind is types.MethodType:
        return "method", [item.__func__, item.__self__]
    if kind is random.Random:
        return "Random", [item.getstate()]
    library = kind.__module__.partition(".")[0]
    return _numpy_form(item) if library == "numpy" else _pandas_form(item) if library == "pandas" else None


def _numpy_form(item: Any) -> Form | None:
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
    if type(item) is np.random.Generator and type(item.bit_generator).__name__ in BIT_GENERATORS:
        seeds = getattr(item.bit_generator.seed_seq, "state", {})  # What `spawn` goes on from.
        return "Generator", [item.bit_generator.state, *map(seeds.get, _SEED_FIELDS)]
    if type(item) is np.random.RandomState:
        return "RandomState", [item.get_state(legacy=False)]
    return None


def _pandas_form(item: Any) -> Form | None:
    pd = sys.modules["pandas"]

    def values(column: Any) -> Any:
        return column.to_numpy().view() if isinstance(column.dtype, np.dtype) else column.array

    if item is pd.NA or item is pd.NaT:
        return "NA" if item is pd.NA else "NaT", []
    if type(item) is pd.DataFrame:
        if len(dtypes := set(item.dtypes)) == 1 and isinstance(dtypes.pop(), np.dtype):
            # As one array, whose order in memory decides the last bits of a sum.
            return "DataFrame", [item.index, item.columns, item.attrs, item.to_numpy().view()]
        return "DataFrame", [item.index, item.columns, item.attrs, *(values(c) for _, c in item.items())]
    if type(item) is pd.Series:
        return "Series", [values(item), item.index, item.name, item.attrs]
    if type(item) is pd.RangeIndex:
        return "RangeIndex", [item.start, item.stop, item.step, item.name]
    if type(item) is pd.MultiIndex:
        return "MultiIndex", [item.get_level_values(level) for level in range(item.nlevels)]
    if isinstance(item, pd.Index):
        return "Index", [values(item), item.name, item.freqstr if type(item) is pd.DatetimeIndex else None]
    if type(item) is pd.Categorical:
        return "Categorical", [item.codes.view(), item.categories, item.ordered]
    if type(item) is pd.Timestamp:
        return "Timestamp", [item.asm8, item.tz and str(item.tz)]
    if isinstance(item, pd.api.extensions.ExtensionArray):
        return "column", [item.tolist(), str(item.dtype)]
    return None


_SEED_FIELDS = ("entropy", "spawn_key", "n_children_spawned")


def _bits(state: dict[str, Any], seeds: Any = 0) -> Any:
    # NumPy reads its buffers at these places without checking them.
    within = 0 <= state["state"].get("pos", 0) <= 624 and state.get("buffer_pos", 0) >= 0
    if state["bit_generator"] not in BIT_GENERATORS or not within:
        raise ValueError("no generator has this state")
    bits = getattr(np.random, state["bit_generator"])(seeds)
    bits.state = state
    return bits


def _generator(state: dict[str, Any], entropy: Any, key: Any, spawned: Any) -> Any:
    seeds = np.random.SeedSequence(entropy or 0, spawn_key=key or (), n_children_spawned=spawned or 0)
    return np.random.Generator(_bits(state, seeds))


def _random_state(state: dict[str, Any]) -> Any:
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)
    return generator


def _random(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _objects(items: list[Any], shape: tuple[int, ...], is_text: bool) -> np.ndarray:
    array = np.fromiter(items, object, len(items)).reshape(shape)
    return array.astype("T") if is_text else array


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _frame(index: Any, columns: Any, attrs: Any, *arrays: Any) -> Any:
    pd = _pandas()
    if arrays and arrays[0].ndim == 2:
        frame = pd.DataFrame(arrays[0], dtype=arrays[0].dtype, copy=False)
    else:
        frame = pd.DataFrame({i: pd.Series(array, dtype=array.dtype) for i, array in enumerate(arrays)})
    frame.index, frame.columns, frame.attrs = index, columns, attrs
    return frame


def _series(array: Any, index: Any, name: Any, attrs: Any) -> Any:
    series = _pandas().Series(array, index, array.dtype, name)
    series.attrs = attrs
    return series


def _index(array: Any, name: Any, step: str | None) -> Any:
    index = _pandas().Index(array, array.dtype, name=name, tupleize_cols=False)
    return _pandas().DatetimeIndex(index, freq=step) if step else index


def _timestamp(moment: np.datetime64, zone: str | None) -> Any:
    stamp = _pandas().Timestamp(moment)
    return stamp.tz_localize("UTC").tz_convert(zone) if zone else stamp


MAKERS: dict[str, Callable[..., Any]] = {
    "bytes": np.ndarray.tobytes,
    "complex": complex,
    "range": range,
    "slice": slice,
    "ellipsis": lambda: Ellipsis,
    "deque": lambda items, most: collections.deque(list.copy(items), most),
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
