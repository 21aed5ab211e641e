"""`x[index]` gives what NumPy gives, and the right gradient."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value

MASK = np.arange(24).reshape(2, 3, 4) % 5 < 2
at = np.s_


@pytest.mark.parametrize(
    "index",
    [
        *(0, -1, np.int64(1), at[1, 2, 3], at[:, 1], at[..., ::-2], at[None, 1, ..., None], (), ..., None),
        *([0, 0, 1], [], [[0], [1]], range(2), np.array(1), at[[0, 1], :, [3, 3]], at[:, (0, 0)], at[5:]),
        *(MASK, MASK[..., 0], at[:, MASK[0]], [True, False], True, False, np.True_, np.ix_([1, 1], [0, 2])),
    ],
    ids=lambda index: "",
)
def test_every_form_of_index_works_to_second_order(index):
    data = np.arange(24.0).reshape(2, 3, 4)
    uses = np.bincount(np.ravel(data[index]).astype(int), minlength=24).reshape(data.shape)
    assert_array_equal(Value(data)[index].data, data[index], strict=True)
    gradient = bp.grad(lambda x: (x[index] ** 2).sum())
    assert_array_equal(gradient(data), 2 * data * uses)
    assert_array_equal(bp.grad(lambda x: gradient(x).sum())(data), 2 * uses)


def test_picking_elements_one_by_one_makes_no_copy_of_the_whole_for_each():
    x = Value(np.ones(100_000))
    x.data[0] = 2
    tracemalloc.start()
    sum(x[i] for i in range(200)).backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.grad.sum() == 200 and peak < 4 * x.data.nbytes
