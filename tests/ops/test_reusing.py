"""Large formulas write over their own temporaries, and over nothing else."""

import math

import pytest
import torch
from torch.nn import functional

from keras_dml.ops.elementwise import SMALL
from keras_dml.tensors import buffers
from tests.ops.comparing import check, evaluate

SHAPE = (4, 16, 65, 64)
ACTIVATIONS = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
NORMS = {
    "batch": lambda x, weight: functional.batch_norm(x, None, None, weight, training=True),
    "layer": lambda x, weight: functional.layer_norm(x.movedim(1, -1), (16,), weight),
    "group": lambda x, weight: functional.group_norm(x.contiguous(), 4, weight),
}


def large(*edges):
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    assert x.numel() > SMALL
    x.view(-1)[: len(edges)] = torch.tensor(edges)
    return x.requires_grad_()


@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, layout, device):
    check(device, ACTIVATIONS[name], large(math.nan, -math.inf, 0.0, 100.0, -100.0), layout=layout)


@pytest.mark.parametrize("name", NORMS)
def test_normalizations(name, device):
    """The weight's gradient sums 16,640 terms."""
    check(device, NORMS[name], large(), torch.linspace(1, 2, 16).requires_grad_(), tolerance=1e-3)


@pytest.mark.parametrize(("name", "most"), [("silu", 3), ("gelu", 3), ("gelu_tanh", 5)])
def test_buffers_of_both_passes(name, most, device, monkeypatch):
    sizes = []
    allocate = buffers.allocate
    monkeypatch.setattr(buffers, "allocate", lambda shape, *rest: sizes.append(shape) or allocate(shape, *rest))
    evaluate(ACTIVATIONS[name], (large(),), {}, device)
    assert sum(math.prod(shape) > SMALL for shape in sizes) <= most + 2  # The input and its upstream gradient.
