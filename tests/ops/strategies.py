"""Hypothesis strategies for tensors. Shapes and seeds are drawn, so that an example is small to print."""

import math

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from tests.ops.comparing import LAYOUTS

FLOATS = [torch.float32, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0]

dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(LAYOUTS)
scalars = st.sampled_from([0, 1, -1, 2, 7, -3, 100, 0.5, -2.5, 1e-3, 0.0, True, False])


def seeded(examples):
    """The same examples in every run. Nothing is shrunk, since each new case may compile a shader."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


def values(shape, dtype=torch.float32, seed=0, extreme=False):
    """With `extreme`, integers span their dtype, and floats include NaN, infinities and both zeros."""
    generator = torch.Generator().manual_seed(seed)
    shape = tuple(shape)
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    rare = torch.rand(shape, generator=generator) < 0.3 * extreme
    if dtype.is_floating_point:
        special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape, generator=generator)]
        return torch.where(rare, special, torch.randn(shape, generator=generator) * 2).to(dtype)
    info = torch.iinfo(dtype)
    large = torch.randint(info.min + 1, info.max, shape, generator=generator, dtype=dtype)
    return torch.where(rare, large, torch.randint(max(info.min, -9), 10, shape, generator=generator, dtype=dtype))


def shapes(min_rank=0, max_rank=7, empty=True):
    sizes = st.sampled_from([2, 3, 1, 2, 3, 1, 2, 4, 2, 3, 2, 0 if empty else 1])
    return st.lists(sizes, min_size=min_rank, max_size=max_rank)


@st.composite
def tensors(draw, shape=None, dtype=None, extreme=False, gradient=True):
    shape = draw(shapes()) if shape is None else shape
    dtype = dtype or draw(dtypes)
    result = values(shape, dtype, draw(st.integers(0, 999)), extreme)
    return result.requires_grad_(gradient and not extreme and dtype is torch.float32)


@st.composite
def broadcasting(draw, shape):
    """A shape that broadcasts to this one."""
    return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]


def axes(x):
    return st.integers(-max(x.dim(), 1), max(x.dim(), 1) - 1)
