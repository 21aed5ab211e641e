"""`x += y` and its kin never change a parameter."""

import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value


def test_pytorchs_update_in_place_is_refused_rather_than_ignored():
    for p in (Value([1.0, 2.0]), Value(1.0)):
        (p * p).sum().backward()
        with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data -="):
            p -= 0.1 * p.grad
        with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data -="):
            p -= 0.1 * (p.grad + 0.01 * p)
        with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data \*="):
            p *= 0.5


def test_adding_to_a_parameter_never_changes_it():
    total = bias = Value(1.0)
    bias.backward()
    total += 2
    assert (total.data, bias.data) == (3, 1)


def test_an_update_by_another_value_is_refused_too():
    vector, scalar = Value([1.0, 2.0]), Value(1.0)
    with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data \+="):
        vector += Value([[1, 0], [0, 1]]) @ [1, 1]
    with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data \+="):
        scalar += 0.1 * Value(2.0)
