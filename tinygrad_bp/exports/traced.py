"""A model's forward pass as a graph that holds for any number of rows.

Shapes are constants in one trace. So the model is traced at three batch sizes, and whatever
follows the batch size becomes a `Rows`.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, no_grad
from ..autograd.convert import as_floats
from ..autograd.value import raw, stacked
from ..graph.trace import Graph, Node, needed, trace
from ..nn import Module

_VARIES = (
    "What the model computes changes from call to call or with the number of rows, so no fixed formula "
    "describes it. Switch off random noise such as dropout, and replace loops over rows by array operations."
)
_NO_FORM = "has no form here. Build it from simpler NumPy functions; a .py export knows the most."


@dataclass(frozen=True)
class Rows:
    """A number that follows the batch size: `times * rows + plus`."""

    times: int = 1
    plus: int = 0

    def __repr__(self) -> str:
        text = f"{self.times} * rows + {self.plus}".removeprefix("1 * ").removesuffix(" + 0")
        return text if text == "rows" else f"({text})"


@dataclass
class Ramp:
    """An index array that grows with the batch, as np.roll and np.pad use: `first + row * step`."""

    first: np.ndarray
    step: np.ndarray


@dataclass
class Program:
    """The steps from `input` to `output`. Shapes, options and scalar constants may hold `Rows`."""

    input: Node
    steps: list[Node]
    output: Node
    names: dict[Node, str]  # of the constants that are the model's Values

    @property
    def constants(self) -> list[Node]:
        nodes = [*(node for step in self.steps for node in step.inputs), self.output]
        return [node for node in dict.fromkeys(nodes) if node.data is not None]

    def run(self, x: np.ndarray, target: Node | None = None) -> Any:
        """The output, or another node, for a batch."""
        target = target or self.output
        known = {self.input: x} | {node: resolved(node.data, len(x)) for node in self.constants}
        with np.errstate(all="ignore"):
            for step in needed(self.steps, [target]):
                assert step.op is not None
                known[step] = step.op.forward(*map(known.get, step.inputs), **resolved(step.options, len(x)))
        return known[target]


def resolved(item: Any, rows: int) -> Any:
    """A shape, option or constant for this many rows."""
    if isinstance(item, Rows):
        return item.times * rows + item.plus
    if isinstance(item, Ramp):
        return item.first + np.multiply.outer(np.arange(rows), item.step)
    if isinstance(item, dict):
        return {key: resolved(inner, rows) for key, inner in item.items()}
    return tuple(resolved(inner, rows) for inner in item) if isinstance(item, tuple) else item


def check_module(model: Any, function: str) -> None:
    if isinstance(model, Module):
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


def agree(a: Any, b: Any) -> bool:
    """Whether two outputs differ by no more than rounding."""
    a, b = np.ravel(a), np.ravel(b)
    slack = 1e-9 if a.dtype == np.float64 else 1e-4
    size = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, slack * size, equal_nan=True)


def program_of(model: Module, primitives: Collection[Op], example: Any, width: int | None = None) -> Program:
    """Trace `model`. `width` is the number of inputs, for when neither the model nor an example tells."""
    values = {value: name for name, value in reversed(model.named_values())}
    dtype = np.result_type(*{value.dtype for value in values} or {np.dtype(float)})
    lengths = {n for value in values for n in value.shape}
    if example is None:
        shape = 16, _width(model, lengths, dtype, width)
        sample = np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(dtype)
    else:
        sample = _as_batch(model, as_floats(raw(example), dtype, "The example"))

    def batch(rows: int) -> np.ndarray:
        return np.resize(sample, (rows, *sample.shape[1:]))

    # A batch size that equals a width would make a reshape look needless in one of the traces.
    sizes = [n for n in range(5, 99 + len(lengths)) if n not in lengths and n not in sample.shape[1:]]
    model_says = _predict(model, batch(sizes[9]))
    try:
        graphs = [trace(lambda x: [model(x)], [batch(n)], primitives, careful=True) for n in sizes[:3]]
    except TraceError as error:
        why = re.sub(r"has no lowering.*", _NO_FORM, str(error))
        raise TraceError(f"This {type(model).__name__} cannot be written out. {why}") from error
    program = _merged(graphs, sizes[:3], values)
    if program.output.shape[:1] != (Rows(),):
        raise ValueError(
            f"The model must give one array, with a row for each row of input, but its output has shape "
            f"{program.output.shape}. Join several outputs with np.concatenate(outputs, axis=1)."
        )
    if not agree(model_says, program.run(batch(sizes[9]))):
        raise TraceError(_VARIES)
    if _takes(model, batch(1)) and not agree(_predict(model, batch(1)), program.run(batch(1))):
        raise TraceError(_VARIES)
    return program


def _predict(model: Module, x: np.ndarray) -> np.ndarray:
    with no_grad(), np.errstate(all="ignore"):
        return np.asarray(raw(stacked(model(Value(x, requires_grad=False)))))


def _takes(model: Module, x: np.ndarray) -> bool:
    try:
        _predict(model, x)
    except (ValueError, IndexError, AssertionError):
        return False
    return True


def _width(model: Module, lengths: set[int], dtype: Any, given: int | None) -> int:
    """The one number of columns that the model takes, found by trying."""

    def fitting(widths: Collection[int]) -> set[int]:
        return {n for n in widths if n > 0 and all(_takes(model, np.ones((k, n), dtype)) for k in (2, 3))}

    if given and fitting([given]):
        return given
    widths = fitting({*range(1, 33), *lengths})
    widths = widths - {1} or widths  # One column broadcasts against any number.
    if len(widths) == 1 and not fitting({n + step for n in widths for step in (-1, 1, n)} - {1}):
        return widths.pop()
    raise ValueError(
        f"The shape of this {type(model).__name__}'s input cannot be told from its layers. "
        "Pass a few rows of input as example=, such as example=X[:5]."
    )


def _as_batch(model: Module, example: np.ndarray) -> np.ndarray:
    if not example.size:
        raise ValueError(f"The example is empty, of shape {example.shape}. Pass at least one row.")
    if example.ndim > 1:
        if not _takes(model, example[:16]):
            _predict(model, example)  # The model's own error names the shape that the user gave.
        return example
    # A vector is one sample per element if the model would also take a longer one, and else one row.
    longer = np.resize(example, example.size + 1)
    is_column = _takes(model, longer) and _predict(model, longer).shape[:1] == longer.shape
    return example.reshape(-1 if is_column else (1, -1))


def _merged(graphs: list[Graph], sizes: Sequence[int], values: dict[Any, str]) -> Program:
    """One program from traces that differ only in their batch sizes."""
    known: dict[tuple[Node, ...], Node] = {}
    steps: list[Node] = []
    names: dict[Node, str] = {}
    captured = {node: value for graph in graphs for value, node in graph.captured.items()}

    def merge(nodes: tuple[Node, ...]) -> Node:
        if nodes in known:
            return known[nodes]
        if len({(node.op, len(node.inputs), node.dtype) for node in nodes}) > 1:
            raise TraceError(_VARIES)
        new = replace(nodes[0], shape=_common([node.shape for node in nodes], sizes))
        if new.op is not None:
            new.inputs = tuple(map(merge, zip(*(node.inputs for node in nodes))))
            new.options = {key: _common([node.options[key] for node in nodes], sizes) for key in new.options}
            steps.append(new)
        elif len({captured.get(node) for node in nodes}) == 1 and nodes[0] in captured:
            new.data = np.asarray(raw(captured[nodes[0]]))
            names[new] = values.get(captured[nodes[0]], "constant")
        elif nodes[0] not in graphs[0].arguments:
            arrays = [raw(captured[node]) if node in captured else node.data for node in nodes]
            new = _constant(new, arrays, sizes)
            steps.extend([new] if new.op else [])
        known[nodes] = new
        return new

    x = merge(tuple(graph.arguments[0] for graph in graphs))
    for nodes in zip(*(needed(graph.steps, graph.outputs) for graph in graphs)):
        merge(nodes)
    return Program(x, steps, merge(tuple(graph.outputs[0] for graph in graphs)), names)


def _constant(node: Node, arrays: list[Any], sizes: Sequence[int]) -> Node:
    """A constant. If it grows with the batch, like `np.ones((len(x), 1))`, it must repeat one row."""
    first = tuple(slice(1) if isinstance(n, Rows) else slice(None) for n in node.shape)
    node.data = _common([array[first] for array in arrays], sizes)
    if not any(isinstance(n, Rows) for n in node.shape):
        return node
    _common([arrays[0], np.broadcast_to(node.data, arrays[0].shape)], sizes)
    row = replace(node, shape=node.data.shape)
    return Node(node.shape, node.dtype, array_ops.broadcast_to, (row,), {"shape": node.shape})


def _common(items: list[Any], sizes: Sequence[int]) -> Any:
    """What the traces' items share: themselves if they are equal, with `Rows` where they count rows."""
    first = items[0]
    if all(isinstance(item, tuple) and len(item) == len(first) for item in items):
        return tuple(_common(list(group), sizes) for group in zip(*items))
    numeric = np.asarray(first).dtype.kind in "fiu"
    if all(np.array_equal(item, first, equal_nan=numeric) for item in items):
        return first
    guess: Rows | Ramp | None = None
    if numeric and not np.ndim(first) and np.isfinite(items).all():
        times = int((items[1] - first) // (sizes[1] - sizes[0]))
        guess = Rows(times, int(first - times * sizes[0]))
    elif numeric and np.shape(first)[:1] == (sizes[0],):
        guess = Ramp(first[0], first[1] - first[0])
    if guess and all(np.array_equal(resolved(guess, n), item) for n, item in zip(sizes, items)):
        return guess
    raise TraceError(_VARIES)
