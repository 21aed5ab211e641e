"""A traced model as a Python file that needs only NumPy."""

import inspect
import re
import textwrap
from typing import Any

import numpy as np

from ..autograd import Op, array_ops, ops
from ..autograd.op import op_table
from ..functions import elementwise, reductions
from ..graph.rows.rules import Rows
from .columns import Columns, cells_of, encoded, from_arrow, is_gap, numbers, with_codes
from .program import COMPARISONS, Program, array_names, check_source_size

_INFIX = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.power, array_ops.matmul, *COMPARISONS)
_REDUCTIONS = (array_ops.sum, array_ops.mean, array_ops.max, array_ops.min, reductions.median)

# Operands are {0}, {1}... or {all}, and options go by name. Other ops are decomposed into these.
SOURCE: dict[Op, str] = {
    **{op: f"np.{op.forward.__name__}({{all}})" for op in op_table() if isinstance(op.forward, np.ufunc)},
    **{op: f"{{0}} {op.name} {{1}}" for op in _INFIX},
    **{op: f"np.{op.name}({{0}}, axis={{axis}}, keepdims={{keepdims}})" for op in _REDUCTIONS},
    ops.negative: "-{0}",
    ops.absolute: "np.abs({0})",
    ops.relu: "np.maximum({0}, 0)",
    ops.sigmoid: "sigmoid({0})",
    ops.softplus: "np.logaddexp({0}, 0)",
    elementwise.rounded: "np.round({0}, {decimals})",
    reductions.sort: "np.sort({0}, axis={axis})",
    ops.where: "np.where({all})",
    ops.astype: "{0}.astype({dtype})",
    array_ops.linear: "{0} @ {1}.T + {2}",
    array_ops.softmax: "softmax({0}, axis={axis})",
    array_ops.reshape: "{0}.reshape({shape})",
    array_ops.transpose: "{0}.transpose({axes})",
    array_ops.broadcast_to: "np.broadcast_to({0}, {shape})",
    array_ops.index: "{0}[{index}]",
    array_ops.gather: "{0}[{1}]",
    array_ops.concatenate: "np.concatenate([{all}], axis={axis})",
    array_ops.stack: "np.stack([{all}], axis={axis})",
}

_HELPERS = {
    ops.sigmoid: """
def sigmoid(x):
    small = np.exp(-np.abs(x))  # exp(-|x|) cannot overflow.
    return np.where(x >= 0, 1, small) / (1 + small)
""",
    array_ops.softmax: """
def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))  # Less the largest, exp cannot overflow.
    return powers / powers.sum(axis, keepdims=True)
""",
}

_FILE = '''"""A trained network, exported by tinygrad_bp. It needs only NumPy."""

{typing}import numpy as np
{columns}

def predict(x):
    """The outputs, of shape {output}, for inputs of shape {input}. One row alone gives one row."""
{by_name}    x = {as_array}
    if {is_one_row}:
        return predict(x.reshape({one_row}))[0]
{as_column}    if x.shape[1:] != {row}:
        raise ValueError(f"predict needs an input of shape {input}, not {{x.shape}}. Rows are samples.")
{body}
'''

_COLUMNS = """
columns = {!r}
categories = {!r}
label_codes = {!r}
"""

_AS_ARRAY = {
    "f": "np.ma.asarray(x, dtype=np.{}).filled(np.nan)",
    "i": 'np.asarray(x).astype(np.{}, casting="same_kind")',
}


def python_source(program: Program, columns: Columns) -> bytes:
    """The file's contents."""
    arrays = [node for node in program.constants if node.shape or node in program.names]
    check_source_size(sum(node.data.size for node in arrays), "Python")
    names = array_names(arrays, program.names) | {program.input: "x"}
    scalars = {node: _source_of(node.data) for node in program.constants if node not in names}
    names |= {node: f"({text})" if text[0] == "-" else text for node, text in scalars.items()}
    lines = []
    for number, step in enumerate(program.steps, 1):
        assert step.op is not None
        operands = [names[node] for node in step.inputs]
        options = {key: _option(key, option) for key, option in step.options.items()}
        names[step] = f"h{number}"
        text = SOURCE[step.op].format(*operands, all=", ".join(operands), **options)
        if step.op is array_ops.linear:
            text = text.removesuffix(" + 0.0")  # It has no bias.
        lines.append(f"h{number} = {text}")
    lines.append(f"return {names[program.output]}")
    if any(re.search(r"\brows\b", line) for line in lines):
        lines.insert(0, "rows = len(x)")

    row = program.input.shape[1:]
    column = "    if x.ndim == 1:\n        x = x[:, None]  # A vector is the one column.\n"
    vector = "    if x.shape[1:] == (1,):\n        x = x[:, 0]\n"
    head = _FILE.format(
        typing="from typing import Any\n\n" if columns.names else "",
        columns=_COLUMNS.format(*columns) if columns.names else "",
        by_name="    x = encoded(x, columns, categories, label_codes)\n" if columns.names else "",
        input=program.input.shape,
        output=program.output.shape,
        as_array=_AS_ARRAY[program.input.dtype.kind].format(program.input.dtype),
        is_one_row="x.shape in ((), (1,))" if row == (1,) else f"x.shape == {row}",
        one_row=(1, *row),
        as_column={(1,): column, (): vector}.get(row, ""),
        row=row,
        body=textwrap.indent("\n".join(lines), "    "),
    )
    used = {step.op for step in program.steps}
    helpers = [text for op, text in _HELPERS.items() if op in used]
    helpers += [
        f"\n{inspect.getsource(f)}"
        for f in (encoded, from_arrow, with_codes, numbers, cells_of, is_gap)
        if columns.names
    ]
    definitions = [f"\n{names[node]} = {_array(node.data)}" for node in arrays]
    return "\n".join([head, *helpers, "\n".join(definitions), ""]).encode()


def _option(key: str, option: Any) -> str:
    if key == "dtype":
        return f"np.{np.dtype(option)}"
    if key == "index":
        return ", ".join(map(_source_of, option)) or "()"
    if key == "axis" and isinstance(option, tuple) and len(option) == 1:
        return _source_of(option[0])
    return _source_of(option)


def _source_of(item: Any) -> str:
    if isinstance(item, tuple):
        items = ", ".join(map(_source_of, item))
        return f"({items},)" if len(item) == 1 else f"({items})"
    if isinstance(item, slice):
        ends = ("" if end is None else _source_of(end) for end in (item.start, item.stop, item.step))
        return ":".join(ends).removesuffix(":")
    if item is None or item is Ellipsis or isinstance(item, Rows):
        return repr(item).replace("Ellipsis", "...")
    return _array(item) if np.ndim(item) else re.sub("inf|nan", r"np.\g<0>", repr(np.asarray(item).item()))


def _array(array: np.ndarray) -> str:
    """An array in full precision."""
    spell = "{:.9g}".format if array.dtype == np.float32 else repr
    if array.size > 10_000 and array.dtype.kind == "f":
        # Python needs about a kilobyte to compile each number of a list, so large arrays are text.
        rows = "\n".join(" ".join(map(spell, row.tolist())) for row in array.reshape(len(array), -1))
        return f'np.fromstring("""\n{rows}\n""", np.{array.dtype}, sep=" ").reshape({array.shape})'

    def nested(items: Any, depth: int) -> str:
        if not isinstance(items, list):
            return re.sub("inf|nan", r"np.\g<0>", spell(items))
        if depth or array.ndim == 1:
            return f"[{', '.join(nested(item, 1) for item in items)}]"
        return "[\n" + "".join(f"    {nested(item, 1)},\n" for item in items) + "]"

    return f"np.array({nested(array.tolist(), 0)}, np.{array.dtype})"
