"""A kernel does more so that a tensor is read fewer times. The results stay."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.nodes import Op
from keras_dml.kernels.ir.program import MAX_TOTALS
from keras_dml.ops.normalization import moments
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import always, as_on, check, fused, names, use_target
from tests.compiler.fusion.test_matmuls import whole


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    as_on(monkeypatch, "amd", cached_elements=64, threads=1024)


def passes(recording, size):
    """How many times kernels read a buffer of this size."""
    return sum(x.buffer.size == size for each in recording.executable.graph.instructions for x in each.reads)


def loops(recording):
    return [loop for each in recording.executable.graph.instructions for loop in each.op.program.loops]


@pytest.mark.parametrize(
    ("shape", "axes"), [((4096, 33), 0), ((37, 1001), 1), ((6, 5, 70), (0, 2)), ((8, 2, 96, 96), (0, 2, 3))], ids=str
)
def test_a_sum_stores_its_terms_as_it_makes_them(shape, axes, device):
    x = whole(device, *shape)
    x.view(-1)[-1] = torch.nan
    recording = check(lambda x: [y := (x * 3 + 1).relu(), y.sum(axes)], x, is_tried=True)
    assert sum(bool(loop.term_stores) for loop in loops(recording)) == 1


def test_a_sum_with_few_threads_leaves_its_terms_to_a_loop(device, monkeypatch):
    use_target(monkeypatch, threads=1 << 16)
    recording = check(lambda x: [y := x * 3 + 1, y.sum(0)], whole(device, 256, 8))
    assert not any(loop.term_stores for loop in loops(recording))


def test_only_an_index_that_takes_each_element_once_tells_its_variables():
    i, j = indices.variable("i", 6), indices.variable("j", 20)
    high, low = indices.coordinates(j, (4, 5))
    assert {i, j} <= indices.recovered(indices.affine([(high, 30), (i, 5), (low, 1)]))
    assert j not in indices.recovered(indices.affine([(i, 5), (low, 1)]))
    assert not {i, j} & indices.recovered(indices.affine([(i, 19), (j, 1)]))


def test_a_matmul_does_the_first_loop_that_reads_its_result(device, monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)
    recording = check(lambda x: [y := x @ x, y.relu() + 1], whole(device, 70, 70), choose=always(0))
    assert names(recording) == ["fused matmul"]


SHAPES = {"split": ((4096, 40), 1), "channels first": ((5, 3, 33, 31), 1), "rows": ((3, 2500), 0)}


@pytest.mark.parametrize(("shape", "axis"), SHAPES.values(), ids=SHAPES)
def test_mean_and_variance_take_one_pass_and_lose_no_accuracy(shape, axis, device):
    """The channels are far from zero, or start with an outlier, or are constant, which a sum of squares would spoil."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    channels = x.movedim(axis, 0)
    channels[0] += 1e5
    channels[(1, *[0] * (x.dim() - 1))] = 3e3
    channels[2] = 0.1
    recording = fused(lambda x: moments(x, axis), [x.to(device)], is_tried=True)
    expected = channels.double().flatten(1).var(1, correction=0)
    torch.testing.assert_close(recording([x.to(device)])[1].cpu().double(), expected, rtol=2e-6, atol=0)
    assert passes(recording, x.numel()) == 1 and any(
        y.op is Op.REDUCE_SQUARES for x in loops(recording) for y in x.nodes
    )


@pytest.mark.parametrize("rows", [2048, 2053], ids=["equal parts", "a prime"])
def test_a_variance_of_special_values_is_that_of_two_passes(rows, device):
    x = torch.randn(rows, 40, generator=torch.Generator().manual_seed(0))
    x[0, 0], x[-1, 1], x[7, 2], x[9, 3] = torch.inf, -torch.inf, torch.nan, 1e30
    check(lambda x: moments(x, 1), x.to(device))


def test_many_variances_in_one_expression_fit_in_shared_memory(device):
    x = torch.randn(12, 2, 2048, generator=torch.Generator().manual_seed(0)).to(device)
    recording = check(lambda x: [torch.stack([moments(each, 0)[1] for each in x.unbind()]).sum(0)], x)
    assert max(sum(x.op is Op.REDUCE_SQUARES for x in loop.nodes) for loop in loops(recording)) * 3 <= MAX_TOTALS


def test_a_batch_norm_and_its_gradients(device):
    def function(x, weight):
        given = [each.detach().requires_grad_() for each in (x, weight)]
        y = F.batch_norm(given[0], None, None, given[1], training=True).relu()
        for_x, for_weight = torch.autograd.grad(y, given, x.detach().cos())
        return [y.detach(), for_x, for_weight, for_x.abs().sum(0)]

    x = torch.randn(4096, 24, generator=torch.Generator().manual_seed(0)).to(device)
    check(function, x, x[0] + 3, tolerance=1e-4)
