import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

X = Value(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("owner", "name", "ours"),
    [
        (X, "view", "x.reshape"),
        (X, "unsqueeze", "np.expand_dims"),
        (X, "permute", "x.transpose"),
        (X, "numpy", "x.data"),
        (X.max(1), "indices", "x.argmax"),
        (nn.Tanh(), "register_buffer", "requires_grad=False"),
        (optim, "lr_scheduler", "optim.cosine"),
        (optim.SGD([X]), "param_groups", "optimizer.lr"),
        (nn, "CrossEntropyLoss", "nn.cross_entropy"),
    ],
)
def test_pytorchs_names_are_absent_and_lead_to_ours(owner, name, ours):
    assert not hasattr(owner, name) and name not in dir(owner)
    with pytest.raises(AttributeError, match=ours):
        getattr(owner, name)


def test_a_module_may_use_those_names_for_its_own():
    layer = nn.Tanh()
    layer.to = 3
    assert layer.to == 3 and "to" in dir(layer)


@pytest.mark.parametrize(
    "call",
    [X.sum, X.argmax, X.squeeze, X.softmax, X.logsumexp, nn.Softmax, lambda dim: bp.softmax(X, dim=dim)],
)
def test_dim_leads_to_axis(call):
    with pytest.raises(TypeError, match=r"dim=.*axis"):
        call(dim=1)


def test_pytorchs_transpose_and_flatten_lead_to_ours():
    with pytest.raises(ValueError, match=r"x.swapaxes\(-2, -1\)"):
        X[None].transpose(-2, -1)
    with pytest.raises(TypeError, match=r"x.reshape\(len"):
        X.flatten(1)


def test_formatting_a_loss_leads_with_item():
    with pytest.raises(TypeError, match=r"^To print[^.]*x\.item\(\)"):
        "%.2f" % X.sum()  # noqa: UP031


@pytest.mark.parametrize(("data", "advice"), [(X[0], r"x\.data"), ([X.sum(), X.sum()], r"x\.item\(\)")])
def test_plotting_a_value_leads_with_its_numbers(data, advice):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    with pytest.raises(TypeError, match=rf"^To plot.*{advice}"):
        axes.plot(data)


@pytest.mark.parametrize("axes", [(0, 1), (-2, -1), (0, -1), (-2, 1)])
def test_a_transpose_that_would_leave_a_matrix_as_it_is_leads_to_ours(axes):
    for transpose in (lambda k: k.transpose(*axes), lambda k: bp.vmap(lambda k: k.transpose(*axes))(k[None])):
        with pytest.raises(ValueError, match=r"swapaxes.*mT"):
            transpose(X)
    assert X.transpose(axes).shape == np.transpose(X, axes).shape == np.moveaxis(X, 0, 0).shape == (2, 3)
    assert X.transpose(*axes[::-1]).shape == (3, 2)


def test_calling_size_leads_to_shape():
    for _ in range(100):  # Python rewrites code that has run often.
        with pytest.raises(TypeError, match=r"x\.shape\[0\]"):
            X.size(0)
        assert type(X.size) is int and X.size.bit_length() == 3 and max(X.size, 0) == 6
