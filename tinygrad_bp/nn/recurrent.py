"""Recurrent layers. Each defines one step, its cell, and their base class runs that along a sequence."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ..autograd import Value, array_ops
from ..autograd.base.types import ArrayLike, Shape
from ..autograd.value import apply
from ..graph.transforms.scan import scan
from .fusing import fused
from .layers import Dropout, as_input, as_sequence, project, whole_sizes
from .module import Module
from .pytorch_hints import refuse_options
from .randomness import generator
from .types import Seed

State: TypeAlias = tuple[Value, ...]  # (h,), or an LSTM's (h, c)
# The next state, from `x @ weight_ih.T + bias_ih`, `h @ weight_hh.T + bias_hh` and the state.
Cell: TypeAlias = Callable[[Value, Value, State], State]


class _Recurrent(Module):
    """The base of recurrent layers: the weights, the stack of layers, and the two directions."""

    gates: int  # Their weights lie one above the other, so that one product serves them all.
    weight_ih_l0: Value

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        rng: Seed = None,
    ) -> None:
        sizes = whole_sizes(type(self).__name__, input_size, hidden_size, num_layers)
        self.input_size, self.hidden_size, self.num_layers = sizes
        self.bias, self.batch_first, self.bidirectional = bool(bias), bool(batch_first), bool(bidirectional)
        random, limit, rows = generator(rng), hidden_size**-0.5, self.gates * hidden_size
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, hidden_size)}
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            for direction in self._directions:
                for name, shape in shapes.items():
                    setattr(self, f"{name}_l{layer}{direction}", Value(random.uniform(-limit, limit, shape)))
        self.dropout = Dropout(dropout, rng=None if rng is None else random)

    @property
    def _directions(self) -> tuple[str, ...]:
        """The ending of the weights' names, for each direction."""
        return ("", "_reverse") if self.bidirectional else ("",)

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _scan(self, x: Value, start: State, suffix: str) -> tuple[Value, ...]:
        """Run one layer in one direction. Gives `h` at every step, and then the last state."""
        attributes = vars(self)  # Unlike getattr, this tells jit's guards that any parameter may be read.
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        arguments = {name: attributes.get(name + suffix) for name in names} | dict(zip("hc", start))
        size = x.size // x.shape[-1] * self.gates * self.hidden_size
        return fused(self, _along_sequence, size=size, by_sample=False, x=x, cell=self._cell(), **arguments)

    def _run(self, x: ArrayLike, starts: dict[str, ArrayLike | None]) -> tuple[Value, State]:
        """The top layer's `h` at every step, and the last state of every layer and direction."""
        x = as_sequence(self, "an input", x, self.weight_ih_l0, self.batch_first)
        swapped = self.batch_first and x.ndim == 3
        if swapped:
            x = x.swapaxes(0, 1)
        start = [self._checked_start(name, given, x) for name, given in starts.items()]
        ends: list[list[Value]] = []
        for layer in range(self.num_layers):
            if layer:
                x = self.dropout(x)
            outputs = []
            for direction in self._directions:
                state = tuple(part[len(ends)] for part in start)
                hs, *end = self._scan(x[::-1] if direction else x, state, f"_l{layer}{direction}")
                outputs.append(hs[::-1] if direction else hs)
                ends.append(end)
            x = array_ops.concatenate(*outputs, axis=x.ndim - 1) if self.bidirectional else outputs[0]
        last = tuple(array_ops.stack(*parts, axis=0) for parts in zip(*ends))
        return x.swapaxes(0, 1) if swapped else x, last

    def _checked_start(self, name: str, given: ArrayLike | None, x: Value) -> Value:
        shape = (self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size)
        start = as_input(np.zeros(shape) if given is None else given, like=self.weight_ih_l0)
        if start.shape != shape:
            raise ValueError(
                f"{self!r} needs {name} of shape {shape} for this input, but got shape {start.shape}. "
                "The axes are (layers × directions, batch, hidden_size), also with batch_first=True; "
                "one sequence has no batch axis."
            )
        return start

    def __repr__(self) -> str:
        defaults = {"num_layers": 1, "nonlinearity": "tanh", "bias": True}
        defaults |= {"batch_first": False, "bidirectional": False}
        changed = [name for name, default in defaults.items() if getattr(self, name, default) != default]
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        dropout = f", dropout={self.dropout.p:g}" if self.dropout.p else ""
        return f"{type(self).__name__}({self.input_size}, {self.hidden_size}{settings}{dropout})"


class RNN(_Recurrent):
    """At each step, `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`; or with "relu".

    >>> output, h_n = RNN(3, 8, num_layers=2)(np.ones((20, 5, 3)))
    >>> output.shape, h_n.shape
    ((20, 5, 8), (2, 5, 8))

    The input is (length, batch, input_size), unless `batch_first`. `output` is the top layer's `h` at every
    step, and `h_n` the last `h` of each layer and direction. `hx`, of the same shape, is where they start.
    """

    gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        rng: Seed = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'RNN needs "tanh" or "relu" as its nonlinearity, not {nonlinearity!r}.')
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, rng=rng
        )

    def _cell(self) -> Cell:
        return _tanh_cell if self.nonlinearity == "tanh" else _relu_cell

    def forward(self, x: ArrayLike, hx: ArrayLike | None = None) -> tuple[Value, Value]:
        output, (h_n,) = self._run(x, {"hx": hx})
        return output, h_n


class GRU(_Recurrent):
    """A recurrent layer with gates that choose how much of `h` to renew at each step. Call it like `RNN`."""

    gates = 3

    def _cell(self) -> Cell:
        return _gru_cell

    def forward(self, x: ArrayLike, hx: ArrayLike | None = None) -> tuple[Value, Value]:
        output, (h_n,) = self._run(x, {"hx": hx})
        return output, h_n


class LSTM(_Recurrent):
    """A recurrent layer with a gated memory `c` beside `h`. Call it like `RNN`, with a pair as the state.

    >>> output, (h_n, c_n) = LSTM(3, 8, batch_first=True, bidirectional=True)(np.ones((5, 20, 3)))
    >>> output.shape, h_n.shape
    ((5, 20, 16), (2, 5, 8))
    """

    gates = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        rng: Seed = None,
    ) -> None:
        refuse_options("LSTM", proj_size=proj_size != 0)
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, rng=rng
        )

    def _cell(self) -> Cell:
        return _lstm_cell

    def forward(
        self, x: ArrayLike, hx: tuple[ArrayLike, ArrayLike] | None = None
    ) -> tuple[Value, tuple[Value, Value]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"{self!r} needs a pair (h_0, c_0) as hx. Leave it out to start from zeros.")
        h_0, c_0 = hx or (None, None)
        output, (h_n, c_n) = self._run(x, {"h_0 in hx": h_0, "c_0 in hx": c_0})
        return output, (h_n, c_n)


def _along_sequence(
    x: Value,
    cell: Cell,
    weight_ih: Value,
    weight_hh: Value,
    bias_ih: Value | None,
    bias_hh: Value | None,
    **start: Value,
) -> tuple[Value, ...]:
    def step(state: State, from_input: Value) -> tuple[State, Value]:
        from_hidden = apply(array_ops.linear, state[0], weight_hh, 0.0 if bias_hh is None else bias_hh)
        state = cell(from_input, from_hidden, state)
        return state, state[0]

    last, hs = scan(step, tuple(start.values()), project(x, weight_ih, bias_ih))
    return hs, *last


def _tanh_cell(from_input: Value, from_hidden: Value, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu_cell(from_input: Value, from_hidden: Value, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _gru_cell(from_input: Value, from_hidden: Value, state: State) -> State:
    (h,) = state
    x_reset, x_update, x_new = _gates(from_input, 3)
    h_reset, h_update, h_new = _gates(from_hidden, 3)
    reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
    new = (x_new + reset * h_new).tanh()
    return (new + update * (h - new),)


def _lstm_cell(from_input: Value, from_hidden: Value, state: State) -> State:
    _, c = state
    input_gate, forget_gate, new, output_gate = _gates(from_input + from_hidden, 4)
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * new.tanh()
    return output_gate.sigmoid() * c.tanh(), c


def _gates(x: Value, count: int) -> list[Value]:
    return np.split(x, count, axis=-1)  # type: ignore[return-value]
