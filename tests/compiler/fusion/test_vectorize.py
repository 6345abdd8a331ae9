"""Float16 is loaded and stored a word at a time where it can be, with the same results."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.kernels.ir.nodes import Op
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import always, check, use_target
from tests.compiler.fusion.test_matmuls import whole


def halves(device, *shape):
    return whole(device, *shape, dtype=torch.float16)


def last_program(recording):
    return recording.executable.graph.instructions[-1].op.program


def loads(loop):
    return sum(x.op is Op.LOAD for x in loop.nodes)


def test_a_thread_takes_one_word_of_each_tensor(device):
    x = halves(device, 30, 14)
    x[0, :3] = torch.tensor([torch.nan, -torch.inf, 65504])
    program = last_program(check(lambda x, y: [x * y + x], x, x.flip(1)))
    (loop,) = program.loops
    assert (loop.size, loads(loop), len(loop.stores), program.outputs) == (30 * 7, 2, 1, (torch.int32,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x[:, 1:] + x[:, :-1]],
        lambda x: [x[:3, :5] * 2],
        lambda x: [x.T.contiguous()],
        lambda x: [torch.cat([x[:, :3], x * 2, x[:, 3:4]], 1)],
        lambda x: [torch.stack([x + 1, x], -1)],
        lambda x: [x[:, 1:5].mul_(2), x[2, 2:6].add_(1)],
        lambda x: [F.pad(x, (1, 1)), x > 0],
    ],
    ids=["shifted", "odd", "transposed", "joined", "interleaved", "in place", "padded"],
)
def test_elements_that_do_not_fill_words_leave_their_neighbours_alone(function, device, monkeypatch):
    use_target(monkeypatch, cached_elements=16)
    check(lambda x: [y.clone() for y in function(x)], halves(device, 18, 22))


def test_a_reduction_takes_its_terms_in_pairs(device):
    (loop,) = last_program(check(lambda x: [x.float().sum(1), x.float().amax(1)], halves(device, 5, 202))).loops
    assert loop.plan.extent == 101


@pytest.mark.parametrize("number", range(3))
def test_a_product_stores_words(number, device, monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)
    a, b = halves(device, 150, 38), halves(device, 38, 134)
    a[149, 37], b[5, 133] = torch.nan, -torch.inf
    for function in (lambda a, b: [a @ b + b[0]], lambda a, b: [b.T @ a.T]):
        program = last_program(check(function, a, b, choose=always(number)))
        assert (program.loops[0].width, program.outputs) == (2, (torch.int32,))
