"""Simplified indices have the values of the arithmetic that they stand for."""

import random

import numpy as np
import pytest

from keras_dml import layout
from keras_dml.compiler.passes.fusion import access
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import Op


def evaluate(x, values):
    args = [evaluate(each, values) for each in x.args]
    if x.op is Op.AFFINE:
        return x.params[0] + sum(a * factor for a, factor in zip(args, x.params[1:], strict=True)) + 0 * values
    if x.op is Op.DIV_MOD:
        return args[0] // x.params[0] % x.params[1] if indices.wraps(x) else args[0] // x.params[0]
    return values


def random_index(rng, size, steps):
    """A node, and its value for each i."""
    pool = [(indices.variable("i", size), np.arange(size))]
    for _ in range(steps):
        (a, x), (b, y) = rng.choice(pool[-3:]), rng.choice(pool)
        m, n = (rng.choice([1, 2, 3, 4, 5, 6, 8, 12, 24, 1000]) for _ in range(2))
        start = rng.choice([0, 0, 1, 6])
        if rng.random() < 0.6:
            pool.append((indices.div_mod(a, m, n), x // m % n))
        else:
            pool.append((indices.affine([(a, m), (b, n)], start), x * m + y * n + start))
    return pool[-1]


@pytest.mark.parametrize("size", [1, 7, 24, 360])
def test_random_arithmetic_and_substitution(size):
    rng = random.Random(size)
    for _ in range(1000):
        inner, values = random_index(rng, size, rng.randint(1, 8))
        assert (evaluate(inner, np.arange(size)) == values).all()
        assert indices.min_value(inner) <= values.min() and values.max() <= inner.max_value
        if inner.max_value < 5000:
            outer, table = random_index(rng, inner.max_value + 1, 4)
            both = expressions.substitute(outer, {indices.variable("i", inner.max_value + 1): inner})
            assert (evaluate(both, np.arange(size)) == table[values]).all()


def test_a_reshape_and_two_transposes_cancel():
    def place(position, shape, strides):
        return indices.affine(zip(indices.coordinates(position, shape), strides, strict=True))

    i = indices.variable("i", 32 * 49 * 960)
    assert place(i, (32, 7, 7, 960), layout.packed((32, 7, 7, 960))) is i
    there = place(i, (32, 960, 49), (47040, 1, 960))
    assert indices.step(there, "i") == 960 and place(there, (32, 49, 960), (47040, 1, 49)) is i


def test_indices_that_meet_are_never_taken_to_be_apart():
    rng, apart = random.Random(0), 0
    for _ in range(3000):
        (a, x), (b, y) = (random_index(rng, 24, rng.randint(1, 4)) for _ in range(2))
        for other, values in ((b, y), (indices.affine([(a, 1)], 3), x + 3)):
            if not access.overlap(a, other):
                apart += x.min() < values.max() and values.min() < x.max()
                assert not np.intersect1d(x, values).size
    assert apart > 50
