"""A traced model as an ONNX graph.

It uses only operators that onnxruntime, from 1.20 on, runs in float64 as well as float32.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import Op, TraceError, array_ops, ops
from ..autograd.base.types import Shape
from ..extras import require
from ..functions import elementwise
from ..graph.nodes import Node
from ..graph.rows.independence import with_row_count
from ..graph.rows.rules import Rows
from .columns import Columns
from .program import Program

OPSET, IR_VERSION = 13, 7
MAX_BYTES = 2**31 - 2**24  # Protocol buffers end at 2 GiB.


class _OnnxWriter:
    """`w("Add", a, b)` appends a node and gives its output's name. Operands are names or arrays."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx", "Export to ONNX")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *operands: str | np.ndarray | np.generic, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, array: np.ndarray | np.generic, label: str = "constant") -> str:
        name = f"{label}:{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(array), name))
        return name

    def type(self, dtype: DTypeLike) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def lengths(self, shape: Shape) -> str | np.ndarray:
        """A shape as a vector, computed from the input's where it follows the batch size."""
        fixed, one = (np.array(with_row_count(shape, rows), np.int64) for rows in (0, 1))
        if (fixed == one).all():
            return fixed
        return self("Add", self("Mul", self("Gather", self("Shape", "x"), np.int64(0)), one - fixed), fixed)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        # Older onnxruntimes swap the axes of whatever Transpose feeds a Gemm, even one that keeps them.
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def product(self, *factors: tuple[str, Shape]) -> str:
        # They also fuse a Transpose into a MatMul that lacks float64. A Reshape keeps the two apart.
        return self("MatMul", *(self.reshape(x, shape) for x, shape in factors))

    def reshape(self, x: str, shape: Shape) -> str:
        return self("Reshape", x, np.array([-1 if isinstance(n, Rows) else n for n in shape], np.int64))


def _linear(w: _OnnxWriter, step: Node, x: str, weight: str, bias: str) -> str:
    if len(step.shape) == len(step.inputs[1].shape) == 2 and step.inputs[2].shape in ((), step.shape[1:]):
        return w("Gemm", x, weight, bias, transB=1)
    left, right = step.inputs[0].shape, step.inputs[1].shape[::-1]
    return w("Add", w.product((x, left), (w("Transpose", weight), right)), bias)


def _log1p(w: _OnnxWriter, step: Node, x: str) -> str:
    # log(1 + x), plus what was lost in rounding 1 + x.
    one = step.dtype.type(1)
    total = w("Add", x, one)
    lost = w("Div", w("Sub", x, w("Sub", total, one)), total)
    return w("Add", w("Log", total), w("Where", w("Less", w("Abs", x), one), lost, one * 0))


def _cos(w: _OnnxWriter, step: Node, x: str) -> str:
    # Older onnxruntimes have it in float32 alone. This is 1 - 2·sin²(x / 2).
    sin = w("Sin", w("Mul", x, step.dtype.type(0.5)))
    return w("Sub", step.dtype.type(1), w("Mul", w("Add", sin, sin), sin))


def _arctan(w: _OnnxWriter, step: Node, x: str) -> str:
    # onnxruntime has it in float32 alone. Adding the tangent of what is left brings it to full precision.
    rough = w("Cast", w("Atan", w("Cast", x, to=w.type(np.float32))), to=w.type(step.dtype))
    x = w("Clip", x, step.dtype.type(-1e30), step.dtype.type(1e30))
    sin, cos = w("Sin", rough), _cos(w, step, rough)
    return w("Add", rough, w("Div", w("Sub", w("Mul", x, cos), sin), w("Add", cos, w("Mul", x, sin))))


def _reduction(operator: str) -> Callable[..., str]:
    def write(w: _OnnxWriter, step: Node, x: str) -> str:
        axes, keepdims = list(step.options["axis"]), int(step.options["keepdims"])
        if not axes:
            return x
        if operator == "ReduceSum":
            return w(operator, x, np.array(axes, np.int64), keepdims=keepdims)
        result = w(operator, x, axes=axes, keepdims=keepdims)
        if operator == "ReduceMean" or step.dtype.kind != "f":
            return result
        # onnxruntime's largest and smallest may pass over a NaN.
        nans = w("Where", w("Equal", x, x), step.dtype.type(0), x)
        return w("Add", result, _reduction("ReduceSum")(w, step, nans))

    return write


def _softmax(w: _OnnxWriter, step: Node, x: str) -> str:
    if len(step.options["axis"]) != 1:
        raise TraceError("ONNX takes a softmax along one axis. Reshape first, so that there is one.")
    return w("Softmax", x, axis=step.options["axis"][0])


def _index(w: _OnnxWriter, step: Node, x: str) -> str:
    """One Gather from the flattened rows, which the index treats all alike."""
    source, index = step.inputs[0].shape, step.options["index"]
    before, after = ([i for i, n in enumerate(s) if isinstance(n, Rows)] for s in (source, step.shape))
    one_row = tuple(1 if isinstance(n, Rows) else n for n in source)
    picks = np.arange(math.prod(one_row), dtype=np.int64).reshape(one_row)[index]
    if not before:
        return w("Gather", w.reshape(x, (-1,)), picks)
    others = [axis for axis in range(len(source)) if axis not in before]
    flat = w.reshape(w.transpose(x, before + others), (-1, math.prod(one_row)))
    order = [*range(1, after[0] + 1), 0, *range(after[0] + 1, picks.ndim)]
    return w.transpose(w("Gather", flat, picks.squeeze(after[0]), axis=1), order)


def _stack(w: _OnnxWriter, step: Node, *parts: str) -> str:
    axis = step.options["axis"]
    return w("Concat", *(w("Unsqueeze", part, np.array([axis], np.int64)) for part in parts), axis=axis)


# An operator's name, or a function of (writer, step, *operands). Other ops are decomposed into these.
# So is sigmoid, as onnxruntime's own rounds small results to 0, and their logarithm to -inf.
# fmt: off
OPERATORS: dict[Op, str | Callable[..., str]] = {
    ops.add: "Add", ops.subtract: "Sub", ops.multiply: "Mul", ops.divide: "Div", ops.power: "Pow",
    ops.negative: "Neg", ops.exp: "Exp", ops.log: "Log", ops.sqrt: "Sqrt", ops.sin: "Sin", ops.cos: _cos,
    ops.tanh: "Tanh", ops.relu: "Relu", ops.absolute: "Abs", ops.sign: "Sign",
    ops.floor: "Floor", ops.maximum: "Max", ops.minimum: "Min", ops.where: "Where", ops.log1p: _log1p,
    ops.less: "Less", ops.less_equal: "LessOrEqual", ops.greater: "Greater", ops.equal: "Equal",
    ops.greater_equal: "GreaterOrEqual", ops.logical_and: "And", ops.logical_or: "Or",
    ops.not_equal: lambda w, step, a, b: w("Not", w("Equal", a, b)),
    ops.astype: lambda w, step, x: x,  # Every operand is cast before it gets here.
    array_ops.matmul: lambda w, step, a, b: w.product((a, step.inputs[0].shape), (b, step.inputs[1].shape)),
    array_ops.linear: _linear, array_ops.index: _index, array_ops.stack: _stack,
    array_ops.sum: _reduction("ReduceSum"), array_ops.mean: _reduction("ReduceMean"),
    array_ops.max: _reduction("ReduceMax"), array_ops.min: _reduction("ReduceMin"),
    array_ops.softmax: _softmax, array_ops.gather: "Gather", elementwise.arctan: _arctan,
    array_ops.reshape: lambda w, step, x: w.reshape(x, step.shape),
    array_ops.transpose: lambda w, step, x: w.transpose(x, step.options["axes"]),
    array_ops.broadcast_to: lambda w, step, x: w("Expand", x, w.lengths(step.shape)),
    array_ops.concatenate: lambda w, step, *parts: w("Concat", *parts, axis=step.options["axis"]),
}
# fmt: on


def _operand_dtypes(step: Node) -> list[DTypeLike]:
    """ONNX does not promote types, so each operand is cast as NumPy would."""
    dtype = step.dtype
    if dtype.kind == "b" and step.op not in (ops.logical_and, ops.logical_or):
        # Comparisons, and arithmetic on masks, which ONNX does on numbers alone.
        dtype = np.result_type(np.float32, *(node.dtype for node in step.inputs))
    if step.op is array_ops.gather:
        return [dtype, np.int64]
    return [bool, dtype, dtype] if step.op is ops.where else [dtype] * len(step.inputs)


def onnx_model(program: Program, columns: Columns) -> bytes:
    """The file's contents. The input is named "x", the output "y" and the free batch size "rows"."""
    w = _OnnxWriter()
    if sum(np.asarray(node.data).nbytes for node in program.constants) > MAX_BYTES:
        raise ValueError("An ONNX file holds at most 2 GiB. Export a float32 copy, or use bp.save.")
    names = {program.input: "x"}
    names |= {node: w.constant(node.data, program.names.get(node, "constant")) for node in program.constants}
    for step in program.steps:
        assert step.op is not None
        operands = [
            names[node] if node.dtype == dtype else w("Cast", names[node], to=w.type(dtype))
            for node, dtype in zip(step.inputs, _operand_dtypes(step))
        ]
        operator = OPERATORS[step.op]
        names[step] = w(operator, *operands) if isinstance(operator, str) else operator(w, step, *operands)
        if step.dtype.kind == "b":
            names[step] = w("Cast", names[step], to=w.type(bool))

    helper = w.onnx.helper
    w.nodes.append(helper.make_node("Identity", [names[program.output]], ["y"]))
    x, y = (
        helper.make_tensor_value_info(
            name, w.type(node.dtype), [repr(n) if isinstance(n, Rows) else n for n in node.shape]
        )
        for name, node in (("x", program.input), ("y", program.output))
    )
    graph = helper.make_graph(w.nodes, "network", [x], [y], w.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="tinygrad_bp")
    metadata = {"columns": columns.names, "categories": columns.categories, "label_codes": columns.codes}
    helper.set_model_props(model, {key: json.dumps(entry) for key, entry in metadata.items() if entry})
    contents = model.SerializeToString()
    try:
        w.onnx.checker.check_model(contents, full_check=True)
    except (w.onnx.checker.ValidationError, w.onnx.shape_inference.InferenceError) as error:
        raise TraceError(f"ONNX cannot express this model. Export it to .py instead. {error}") from error
    return contents
