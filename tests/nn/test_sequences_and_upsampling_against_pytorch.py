"""Outputs and gradients beside PyTorch's, from its state_dict, eagerly and compiled."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.nn.test_sequence_layers import close, normal
from tinygrad_bp import Value, nn

torch = pytest.importorskip("torch")


def flat(result):
    if isinstance(result, tuple):
        return [leaf for part in result for leaf in flat(part)]
    return [] if result is None else [result]


def compare(build, inputs, compile, **options):
    """`inputs` has the shape of each argument, or a list of shapes for a tuple."""
    torch.manual_seed(0)
    ours, theirs = build(nn), build(torch.nn).double()
    for parameter in theirs.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    layout = [[(name, tuple(w.shape)) for name, w in m.state_dict().items()] for m in (ours, theirs)]
    assert layout[0] == layout[1]
    ours.load_state_dict(theirs.state_dict())

    def arguments(shapes, convert):
        return tuple(
            arguments(shape, convert) if isinstance(shape, list) else convert(normal(*shape, seed=i))
            for i, shape in enumerate(shapes)
        )

    x, tensors = arguments(inputs, Value), arguments(inputs, lambda a: torch.tensor(a, requires_grad=True))
    results = flat((bp.jit(ours) if compile else ours)(*x, **options))
    options = {name: torch.tensor(a) if isinstance(a, np.ndarray) else a for name, a in options.items()}
    expected = flat(theirs(*tensors, **options))
    for y, tensor in zip(results, expected, strict=True):
        close(y.data, tensor.detach().numpy(), strict=True)
    sum(np.sin(y).sum() for y in results).backward()
    sum(y.sin().sum() for y in expected).backward()
    for value, tensor in zip(
        [*flat(x), *ours.parameters()], [*flat(tensors), *theirs.parameters()], strict=True
    ):
        close(value.grad, tensor.grad)


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda nn: nn.RNN(3, 4, 2, "relu", False, True), [(5, 6, 3), (2, 5, 4)]),
        (lambda nn: nn.GRU(3, 4, 1, True, True, 0, True), [(6, 3), (2, 4)]),
        (lambda nn: nn.LSTM(3, 4), [(1, 5, 3)]),
        (lambda nn: nn.LSTM(3, 4, 2, bidirectional=True), [(6, 5, 3), [(4, 5, 4), (4, 5, 4)]]),
        (lambda nn: nn.ConvTranspose2d(3, 2, 4, 2, 1), [(2, 3, 4, 5)]),
        (lambda nn: nn.ConvTranspose2d(4, 6, (2, 3), (3, 1), (0, 2), (2, 1), 2, False, 2), [(4, 3, 5)]),
        (lambda nn: nn.Upsample(scale_factor=(1.7, 0.6)), [(2, 3, 4, 5)]),
        (lambda nn: nn.Upsample(None, 2.3, "linear"), [(2, 3, 5)]),
        (lambda nn: nn.Upsample((7, 1), None, "bilinear", True), [(2, 3, 4, 5)]),
        (lambda nn: nn.Unflatten(-2, (2, -1)), [(3, 6, 5)]),
    ],
)
def test_a_layer_gives_pytorchs_outputs_and_gradients(build, inputs, compile):
    compare(build, inputs, compile)


LATER = np.triu(np.ones((4, 4), bool), 1)
PADDING = np.arange(4) >= np.array([[4], [2], [0]])  # The last sequence is all padding.


@pytest.mark.parametrize(
    ("settings", "inputs", "options"),
    [
        (
            (0, False),
            [(5, 3, 6), (4, 3, 6), (4, 3, 6)],
            {"attn_mask": normal(6, 5, 4), "key_padding_mask": normal(3, 4)},
        ),
        ((), [(4, 6)] * 3, {"attn_mask": LATER, "is_causal": True, "average_attn_weights": False}),
        (
            (0, True, False, False, 6, 6, True),
            [(3, 4, 6)] * 3,
            {"key_padding_mask": PADDING, "need_weights": False},
        ),
    ],
)
def test_attention_gives_pytorchs_outputs_and_gradients(settings, inputs, options, compile):
    compare(lambda nn: nn.MultiheadAttention(6, 2, *settings), inputs, compile, **options)
