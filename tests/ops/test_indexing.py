"""Gathers and scatters, with repeated indices and long inputs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import strategies as some
from tests.ops.comparing import check
from tests.ops.strategies import seeded, values


def indices(shape, size, seed=0, low=0):
    return torch.randint(low, size, shape, generator=torch.Generator().manual_seed(seed))


@st.composite
def scatterings(draw):
    """A tensor, an axis, an index that repeats and may be smaller or longer than the tensor, and a source."""
    x = draw(some.tensors(draw(some.shapes(1, 6, empty=False))))
    dim = draw(some.axes(x))
    shape = [draw(st.integers(1, size)) for size in x.shape]
    shape[dim] = draw(st.integers(1, 9))
    return x, dim, indices(shape, x.shape[dim], draw(st.integers(0, 99))), draw(some.tensors(shape, x.dtype))


SCATTERS = {
    "gather": lambda x, dim, index, source: x.gather(dim, index),
    "fill": lambda x, dim, index, source: x.scatter(dim, index, 3),
    "add": torch.scatter_add,
    "sum": lambda *args: torch.scatter_reduce(*args, "sum", include_self=False),
    "mean": lambda *args: torch.scatter_reduce(*args, "mean"),
    "index_select": lambda x, dim, index, source: x.index_select(dim, index.flatten()),
    "index_fill": lambda x, dim, index, source: x.index_fill(dim, index.flatten(), 1),
}


@pytest.mark.on_cpu("scatter_reduce", r"cannot scatter torch\.(u?int\d+|bool) with 'mean'")
@pytest.mark.parametrize("name", SCATTERS)
@seeded(25)
@given(case=scatterings(), layout=some.layouts)
def test_by_index(device, name, case, layout):
    check(device, SCATTERS[name], *case, layout=layout)


@seeded(50)
@given(data=st.data(), shape=some.shapes(1, 5, empty=False), layout=some.layouts)
def test_advanced_indexing(device, data, shape, layout):
    x = data.draw(some.tensors(shape))
    choices = [[slice(None), slice(-1, None), -1, indices([4], n, low=-n), indices([2, 1], n, 1)] for n in shape]
    key = tuple(data.draw(st.sampled_from(each)) for each in choices)

    def assign(y, key):
        y = y.clone()
        y[key] = 2
        return y

    check(device, lambda y, key: y[key], x, key, layout=layout)
    check(device, assign, x, key, layout=layout)


@pytest.mark.parametrize("rows", [1, 16, 17, 128, 129, 300, 2100, 9000])
@pytest.mark.parametrize("count", [1, 7, 5000])
def test_sums_of_many_rows_stay_on_the_device(device, rows, count):
    index = indices([rows], count)
    check(device, torch.index_add, values([count, 2], torch.int64), 0, index, values([rows, 2], torch.int64, 1, True))
    check(device, F.embedding, index, values([count, 3]).requires_grad_())


def test_a_nan_stays_in_its_own_slot(device):
    check(device, torch.scatter_add, torch.zeros(200), 0, indices([300], 200), values([300], extreme=True))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("image", [[], [2, 3]])
def test_weighted_cross_entropy(device, reduction, image):
    logits = values([6, 5, *image]).requires_grad_()
    labels = indices([6, *image], 5)
    check(device, F.cross_entropy, logits, labels, values([5]).abs(), ignore_index=2, reduction=reduction)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 130, 1 << 14, (1 << 17) + 1])
@pytest.mark.parametrize("place", [0, -1])
def test_one_bad_index_among_any_number_raises_once(device, count, place):
    x = torch.arange(3.0).to(device)
    good = torch.ones(count, dtype=torch.int64)
    bad = good.clone()
    bad[place] = 3
    x.index_select(0, bad.to(device))
    later = x.index_select(0, good.to(device))  # A check that passes does not hide the one before.
    with pytest.raises(IndexError, match=r"outside \[0, 3\)"):
        later.cpu()
    assert (x.index_select(0, good.to(device)).cpu() == 1).all()


OVERWRITING = {
    "scatter": lambda x, index, rows: x.scatter(0, torch.stack([index, index.flip(0), index], 1), rows),
    "scatter along the last axis": lambda x, index, rows: x.T.scatter(1, index.expand(3, -1), rows.T),
    "index_put": lambda x, index, rows: x.index_put([index], rows),
    "two indices": lambda x, index, rows: x.index_put([index, index % 3], rows[:, 0]),
    "index_copy": lambda x, index, rows: x.index_copy(0, index, rows),
}


@pytest.mark.parametrize("count", [4, 300])
@pytest.mark.parametrize("name", OVERWRITING)
def test_the_last_of_a_repeated_index_is_kept(name, count, device):
    index = torch.arange(count) * 3 % 6
    check(device, OVERWRITING[name], torch.zeros(7, 3), index, torch.arange(count * 3.0).view(count, 3))
