"""For `draw_network`: a model as layers of neurons, read from the graph that it records for one sample."""

from dataclasses import dataclass, field

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.base.convert import as_floats
from ...autograd.base.mode import set_mode
from ...autograd.base.types import ArrayLike, Operand, Tree
from ...autograd.internals.storage import array_of
from ...autograd.internals.traversal import parents
from ...nn import GELU, BatchNorm1d, Ensemble, LayerNorm, Linear, Module, Rescale, SiLU
from ...nn.fusing import unfused
from ...nn.module import evaluating
from ..common.nodes import location, module_of, op_of

SINGLE_STEP_MODULES = (BatchNorm1d, LayerNorm, GELU, SiLU)  # Each is one step, though made of several ops.
INSTEAD = "Use bp.draw(model(x)), which draws any computation."


@dataclass(eq=False)
class NeuronLayer:
    """A column of neurons. The first column, the inputs, has no weights."""

    size: int
    first: Value  # the node of the neurons' weighted sums, or of the inputs
    before: "NeuronLayer | None" = None
    weight: Operand = None  # (size, before.size)
    bias: Operand = None
    steps: list[str] = field(default_factory=list)  # what is then done to each neuron's sum
    members: int = 1  # more if the outputs of several such networks are averaged here
    last: Value = field(init=False)  # the node of what the neurons pass on

    def __post_init__(self) -> None:
        self.last = self.first


def read_layers(model: Module, row: ArrayLike | None = None) -> list[NeuronLayer]:
    """The layers from input to output, as they work on `row`. Of an Ensemble, those of its first member."""
    if {value.ndim for value in model.parameters()} == {0}:
        raise ValueError(
            f"draw_network reads layers from matrices of weights, but this {type(model).__name__} keeps "
            f"each weight as a scalar. {INSTEAD}"
        )
    x, y = _find_sample(model)
    if row is not None:
        x = Value(_as_row(row, x))
        y = _predicted(model, x)
    layer_of = {x: NeuronLayer(x.size, x)}
    for node in unfused(y):
        sources = [layer_of[parent] for parent in parents(node) if parent in layer_of]
        if sources:
            layer_of[node] = _extend(model, node, sources, layer_of)
            layer_of[node].last = node
    layers: list[NeuronLayer] = []
    layer = layer_of.get(y)
    while layer is not None:
        layers.insert(0, layer)
        layer = layer.before
    if len(layers) < 2:
        raise ValueError(f"draw_network found no layer of weights in this {type(model).__name__}. {INSTEAD}")
    return layers


def _extend(
    model: Module, node: Value, sources: list[NeuronLayer], layer_of: dict[Value, NeuronLayer]
) -> NeuronLayer:
    """The layer that `node` belongs to, with what the node adds to it."""
    layer, op, operands = sources[0], op_of(node), node.saved[1:]
    from_input = [isinstance(x, Value) and x in layer_of for x in node.inputs]
    other = 1 if from_input[0] else 0  # for an op of two inputs, the argnum of its weights or bias
    module = module_of(node)
    if isinstance(module, Ensemble) and op in (ops.add, ops.divide):
        layer.members = len(module.members)
        return layer
    if op is array_ops.linear and from_input == [True, False, False]:
        bias = operands[2] if np.ndim(operands[2]) else None
        return NeuronLayer(len(operands[1]), node, layer, operands[1], bias)
    if op is array_ops.matmul and sum(from_input) == 1 and operands[other].ndim <= 2:
        weight = np.atleast_2d(operands[1].T if from_input[0] else operands[0])
        if weight.shape == (node.size, layer.size):
            return NeuronLayer(node.size, node, layer, weight)
    if isinstance(module, SINGLE_STEP_MODULES):
        if layer.last.scope is not node.scope:
            layer.steps.append(type(module).__name__.lower())
        return layer
    if any(source is not layer for source in sources):
        problem = "joins branches, as a skip connection does"
    elif node.size != layer.size or not (
        op.kind == "elementwise" or op.name in ("softmax", "log_softmax", "reshape", "transpose")
    ):
        problem = "is neither a full layer of weights nor an activation"
    else:
        shifts = sum(from_input) == 1 and (op is ops.add or (op is ops.subtract and from_input[0]))
        if isinstance(module, Rescale):
            if op is ops.multiply:
                layer.steps.append("rescaled")
        elif shifts and layer.before and not layer.steps:
            shift = np.broadcast_to(operands[other], node.shape).ravel() * (1 if op is ops.add else -1)
            layer.bias = shift if layer.bias is None else layer.bias + shift
        elif op.kind != "move":
            layer.steps.append(op.name)
        return layer
    raise ValueError(
        f"draw_network draws layers that follow one another, but {op.name} in this "
        f"{type(module or model).__name__} ({location(node)}) {problem}. {INSTEAD}"
    )


def _predicted(model: Module, x: Value) -> Tree:
    """In evaluation mode, so that drawing moves no running mean and draws no random number."""
    with set_mode(grad_enabled=True), evaluating(model), np.errstate(all="ignore"):
        return model(x)


def _as_row(row: ArrayLike, like: Value) -> np.ndarray:
    numbers = as_floats(array_of(row), what="The row")
    if numbers.size != like.size:
        raise ValueError(
            f"draw_network shows one row, of {like.size} numbers, but got shape {numbers.shape}. "
            "Pick one, as with X[0]."
        )
    return np.reshape(numbers, like.shape)


def _find_sample(model: Module) -> tuple[Value, Value]:
    """One sample and the model's output for it. The sample's width is one of the weights' sides."""
    widths = [module.in_features for _, module in model.named_modules() if isinstance(module, Linear)]
    widths += [n for _, value in model.named_values() for n in value.shape]
    failure = None
    for shape in [(*rows, width) for rows in ((1,), ()) for width in dict.fromkeys(widths)]:
        x = Value(np.ones(shape))
        try:
            y = _predicted(model, x)
        except (ValueError, TypeError, IndexError) as error:
            failure = failure or error
        else:
            if isinstance(y, Value):
                return x, y
    raise ValueError(
        f"draw_network needs a model with layers of weights that takes one row and gives one Value, "
        f"which this {type(model).__name__} does not. {INSTEAD}"
    ) from failure
