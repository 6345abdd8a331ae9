"""Tiles of every shape, Intel's too, give DirectML's results for matmuls and convolutions."""

import random

import pytest
import torch
from torch.nn import functional as F

from keras_dml.compiler.record.recording import record
from keras_dml.executors.tiers import FUSED_LIST
from keras_dml.kernels.ir.nodes import Op, walk
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import always, as_on, assert_within_rounding, check, names
from tests.compiler.fusion.test_matmuls import tiles, whole

VENDORS = ["amd", "intel"]


@pytest.fixture(autouse=True)
def none_is_small(monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)


def convolved(x, weight, *geometry):
    """A convolution with filters in Keras's order, and its two gradients."""
    given = [x.detach().requires_grad_(), weight.permute(3, 2, 0, 1).detach().requires_grad_()]
    y = torch.convolution(*given, None, *geometry)
    return y.detach(), *torch.autograd.grad(y, given, y.detach().clamp(-1, 1))


def with_weight(function, x, weight, number):
    """The recording of a function whose second argument is state, once it has given eager's results."""
    attempt = record(lambda given: list(function(*given, weight)), [x.flip(0)], [weight])
    recording = attempt.finish(FUSED_LIST.choosing(always(number)).build)
    expected = function(x, weight.clone())
    assert_within_rounding(recording([x]), expected)
    return recording


def padding_changes_every(recording, name):
    """For how many steps of a variable the one matmul's tests of the padding stay the same."""
    (kernel,) = (x for x in recording.executable.graph.instructions if x.name == "fused matmul")
    tests = [x for x in kernel.op.program.loops[0].nodes if x.op is Op.INSIDE]
    return min(x.params[0] for x in walk(tests) if x.op is Op.DIV_MOD and x.args[0].source == name)


@pytest.mark.parametrize(("vendor", "dtype"), [("amd", torch.float16), ("intel", torch.float32)])
def test_a_thin_matmul_gets_a_long_tile_and_groups_go_either_way(vendor, dtype, device, monkeypatch):
    as_on(monkeypatch, vendor)
    a, b = whole(device, 300, 38, dtype=dtype), whole(device, 38, 150, dtype=dtype)
    a[299, 37], a[3, 0], b[5, 49] = torch.nan, torch.inf, -torch.inf

    def products(a, b):
        return [a @ b, a @ b[:, :50], b[:, :50].T @ a.T]

    recording = check(products, a, b, choose=always(2), is_tried=True)
    assert tiles(recording) == [(128, 128), (256, 64), (64, 256)]


@pytest.mark.parametrize(("vendor", "depth"), [("amd", 16), ("intel", 8)])
def test_a_convolution_loads_keras_filters_and_has_one_tap_in_a_slice(vendor, depth, device, monkeypatch):
    as_on(monkeypatch, vendor, matmul_groups=1)
    x, weight = whole(device, 2, 32, 9, 11), whole(device, 3, 3, 32, 70)
    x[0, 0, 0, 0], x[1, 31, 8, 4] = torch.nan, torch.inf
    recording = with_weight(lambda x, weight: [F.conv2d(x, weight.permute(3, 2, 0, 1), padding=1)], x, weight, 2)
    assert names(recording) == ["fused matmul"] and padding_changes_every(recording, "k") == depth


def test_a_tile_of_the_filters_gradient_has_one_tap(device, monkeypatch):
    def function(x, grad):
        return [torch.nn.grad.conv2d_weight(x, (16, 64, 3, 3), grad, padding=1)]

    as_on(monkeypatch, "intel")
    x = whole(device, 2, 64, 15, 18)
    x[1, 63, 14, 17] = torch.nan
    assert padding_changes_every(check(function, x, whole(device, 2, 16, 15, 18), choose=always(0)), "n") == 64


def test_filters_that_change_after_their_copy_are_not_loaded(device, monkeypatch):
    def function(x, weight):
        copy = weight.permute(3, 2, 0, 1).contiguous()
        weight.add_(1)
        return [F.conv2d(x * weight[0, 0, 0, 1], copy)]

    as_on(monkeypatch, "amd")
    assert tiles(with_weight(function, whole(device, 1, 16, 5, 5), whole(device, 3, 3, 16, 20), 0))


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(100, 400, 50))])
@pytest.mark.parametrize("vendor", VENDORS)
def test_random_convolutions_and_their_gradients(vendor, first, device, monkeypatch):
    as_on(monkeypatch, vendor)
    found = []
    for seed in range(first, first + (50 if first else 1)):
        rng = random.Random(f"{vendor} {seed}")
        size, stride, padding = ([rng.choice(each) for _ in range(2)] for each in ([1, 2, 3, 3], [1, 1, 2, 3], [0, 1]))
        dilation, groups, transposed = rng.choice([1, 1, 2]), rng.choice([1, 1, 1, 2]), rng.random() < 0.3
        inputs, outputs = (rng.choice([3, 16, 24, 48, 64, 80]) for _ in range(2))
        dtype = rng.choice([torch.float32, torch.float32, torch.float16])
        geometry = stride, padding, [dilation] * 2, transposed, [0, 0], groups
        x = whole(device, rng.randint(1, 4), inputs * groups, rng.randint(7, 20), rng.randint(7, 20), dtype=dtype)
        shape = (outputs, inputs * groups) if transposed else (inputs, outputs * groups)
        weight = whole(device, *size, *shape, dtype=dtype)
        recording = with_weight(lambda x, w, geometry=geometry: convolved(x, w, *geometry), x, weight, rng.randrange(3))
        found += tiles(recording)
    assert found


def test_k_is_cut_into_equal_parts_and_no_more_than_fill_the_adapter(device, monkeypatch):
    as_on(monkeypatch, "intel", matmul_groups=5)
    recording = check(lambda a: [a @ a.T], whole(device, 20, 2304), choose=always(0))
    assert recording.executable.graph.instructions[0].op.program.loops[0].sizes == (4, 20, 20, 576)


def test_a_long_thin_matmul_is_cut_into_hundreds_of_parts(device):
    recording = check(lambda a: [a @ a.T], whole(device, 20, 200 * 128), choose=always(0), is_tried=True)
    first, total = (x.op.program.loops[0] for x in recording.executable.graph.instructions)
    assert first.sizes.b == total.plan.extent == 200 and total.plan.lanes > 1
