"""Copying and pickling Values with their graphs."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinygrad_bp import Value, nn

COPIERS = pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])


@COPIERS
def test_a_copied_graph_is_separate_and_may_be_deep(clone):
    x = Value([1.0, 2.0], name="x")
    y = np.pad(x, 1).var()
    for _ in range(2000):
        y = y + x[0]
    twin_y, twin_x = clone((y, x))
    (twin_y + y).backward()
    assert twin_x.name == "x"
    assert_allclose(twin_x.grad, [2000.125, 0.625])
    assert_array_equal(twin_x.grad, x.grad)


def test_a_shallow_copy_has_numbers_of_its_own():
    x = Value([1.0])
    x.data[0] = 2
    twin = copy.copy(x)
    x.data[0] = 3
    assert twin.data[0] == 2


class Remembering(nn.Module):
    def __init__(self):
        self.w = Value(3.0)

    def forward(self, x):
        h = self.w * x
        self.kept = {"square": h * h}
        return self.kept["square"] + h


@COPIERS
def test_a_graph_can_be_copied_with_a_module_that_holds_part_of_it(clone):
    model = Remembering()
    y, twin = clone((model(1.0), model))
    y.backward()
    assert twin.w.grad == 7


def test_a_pickle_names_files_but_not_their_folders():
    model = nn.Sequential(Remembering(), nn.Dropout())
    model(1.0)
    data = pickle.dumps(model)
    assert Path(__file__).name.encode() in data
    assert str(Path(__file__).parent).encode() not in data
