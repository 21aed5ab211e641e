"""Derivatives by central differences, which share no code with the engine."""

import numpy as np
from numpy.testing import assert_allclose

import tinygrad_bp as bp

STEP = 1e-6


def derivative_along(f, arrays, directions):
    ahead, behind = (f(*(x + side * STEP * v for x, v in zip(arrays, directions))) for side in (1, -1))
    if isinstance(ahead, tuple):
        return [(a - b) / (2 * STEP) for a, b in zip(ahead, behind)]
    return (ahead - behind) / (2 * STEP)


def as_one_number(f):
    """A curved mix of `f`'s results, so that each gets a gradient of its own that moves with the inputs."""

    def score(*arrays):
        results = [y for y in f(*arrays) if getattr(y, "dtype", np.dtype(int)).kind == "f"]
        mixes = [np.sin(y / 4 + np.arange(y.size, dtype=y.dtype).reshape(y.shape)).sum() for y in results]
        return sum(mixes, 0.0)

    return score


def dot(left, right):
    return sum((a * b).sum() for a, b in zip(left, right))


def assert_two_derivatives(f, arrays):
    """Check the first and second derivatives of `f`, which returns a list, along a random direction."""
    score, everything = as_one_number(f), tuple(range(len(arrays)))
    rng = np.random.default_rng(0)
    directions = [rng.normal(size=x.shape) for x in arrays]
    gradient = bp.grad(score, everything)
    first = gradient(*arrays)
    assert [g.shape for g in first] == [x.shape for x in arrays]
    assert_allclose(dot(first, directions), derivative_along(score, arrays, directions), rtol=1e-5, atol=1e-6)

    second = bp.grad(lambda *xs: dot(gradient(*xs), directions), everything)(*arrays)
    for got, expected in zip(second, derivative_along(gradient, arrays, directions), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-6 * (1 + abs(expected).max(initial=0)))
    return first
