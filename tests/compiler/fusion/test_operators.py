"""Each operator gives eager's results from a fused kernel, for special values too, and few kernels are needed."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.compiler.passes import decompose, expand_unfusable
from keras_dml.compiler.passes.fusion import lowerings
from keras_dml.compiler.record.recording import record
from keras_dml.kernels.ir import program
from keras_dml.primitives import pools
from keras_dml.primitives.base import BY_NAME
from tests.compiler.command_list.test_operators import CASES, numbers, with_gradient
from tests.compiler.fusion.comparing import check, names

SPECIAL = [0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-3, -3e-5, 6e-8, 0.49, 0.5, -1.5, 2.5, 3, -11, 90, 255, 6e4]
UNARY = "abs ceil erf exp floor log neg round sign sigmoid sqrt rsqrt tanh isnan isinf relu reciprocal half float"
ACTIVATIONS = "gelu silu relu6 leaky_relu softplus elu hardswish mish"
BINARY = "add sub mul div minimum maximum fmin fmax eq ne lt le gt ge logical_and logical_xor"
DTYPES = [torch.float32, torch.float16]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CASES)
def test_every_primitive(name, dtype, device):
    check(CASES[name], numbers(1, dtype).to(device), is_tried=True)


def test_those_cases_reach_every_fused_lowering(device):
    x = numbers(0, torch.float32).to(device)
    graphs = [record(lambda given, case=case: list(case(given[0])), [x], []).graph for case in CASES.values()]
    instructions = [each for graph in graphs for each in decompose(expand_unfusable(graph)).instructions]
    lowered = {each.name for each in instructions if lowerings.as_expressions(each)}
    elsewhere = {"store_slice", "variance"}  # A pass makes the first. Only a small GPU fuses the second.
    assert lowered == {name for name, primitive in BY_NAME.items() if primitive.fused} - elsewhere


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(dtype, device):
    def function(x):
        results = [getattr(x, name)() for name in UNARY.split()]
        results += [getattr(torch, name)(x, x[:, None]) for name in BINARY.split()]
        results += [each for name in ACTIVATIONS.split() for each in with_gradient(getattr(F, name))(x.clamp(-50, 50))]
        return [*results, x.int(), 1 / -x, 1 / x.relu(), x.clamp(-1, 2), (x * 0).sum(), x[5:].mean()]

    recording = check(function, torch.tensor(SPECIAL, dtype=dtype).to(device))
    assert set(names(recording)) == {"fused", "fused reduction"}


def test_integers(device):
    x = torch.tensor([0, 1, -1, 2, -7, 12, 2**31 - 1, -(2**31), 65537], dtype=torch.int32).to(device)
    check(lambda x: [x[:, None] % (x | 1), x * x[:, None], x + x[:, None], x.float(), x.sum(dtype=x.dtype), ~x], x)


def test_signed_bytes(device):
    def function(x):
        return [x.float(), x.int() * 3, (x.int() * 3).to(torch.int8), (x / 2).to(torch.int8), x & 15, x[1:].half()]

    recording = check(
        function, torch.tensor([0, 1, -1, 127, -128, 77, -90], dtype=torch.int8).to(device), is_tried=True
    )
    assert set(names(recording)) == {"fused"}


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3, 70001), 1), ((70001, 3), 0), ((9, 33, 257), (0, 2)), ((1031, 40), 0), ((300, 9), 1), ((131, 1009), (0, 1))],
)
def test_long_sums_with_tails(shape, dims, device):
    x = randn(*shape).abs().to(device)
    recording = check(lambda x: [(x * 2).mean(dims), (x * x).sum(dims) + 1], x)
    assert names(recording) in (["fused reduction"], ["fused reduction"] * 2)
    torch.testing.assert_close(recording([x])[0].cpu(), (x.cpu().double() * 2).mean(dims).float(), rtol=2e-6, atol=0)


def test_a_transpose_takes_tiles(device):
    recording = check(lambda x: [(x + 1).permute(0, 2, 1).contiguous()], randn(3, 187, 131).to(device))
    (instruction,) = recording.executable.graph.instructions
    assert instruction.op.program.loops[0].row == 187


def test_more_groups_than_an_axis_takes(device, monkeypatch):
    monkeypatch.setattr(program, "MAX_GROUPS", 4)
    recording = check(lambda x: [x + 1, x[:900] * 2, x.view(-1, 10).sum(1)], randn(11_110).to(device))
    assert {each.op.program.grid[1] > 1 for each in recording.executable.graph.instructions} == {True}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (5, 2, 0)])
def test_depthwise_convolution_and_its_gradients(size, stride, padding, dtype, device):
    def function(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = F.conv2d(x, weight, None, stride, padding, 1, 6)
        return y.detach(), *torch.autograd.grad(y, (x, weight), y.detach())

    inputs = [x.to(dtype).to(device) for x in (randn(2, 6, 14, 13), randn(6, 1, size, size) / size)]
    recording = check(function, *inputs, tolerance=1e-5 if dtype is torch.float32 else 1e-2)
    assert set(names(recording)) <= {"fused", "fused reduction"}


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), ((2, 3), (3, 1), (1, 0)), (5, 1, 2), ((1, 4), 3, (0, 2))]
)
def test_pooling_and_its_gradients(size, stride, padding, device):
    """With many ties, and windows of nothing but -inf."""

    def function(x):
        pools = F.max_pool2d, F.avg_pool2d
        found = [each for pool in pools for each in with_gradient(lambda x, f=pool: f(x, size, stride, padding))(x)]
        return [*found, F.max_pool2d(x[1:], size, stride, padding, return_indices=True)[1].int()]

    x = randn(2, 3, 11, 12).round()
    x[0, 0, :6, :6], x[0, 1, 3, 3], x[0, 2, 5, 7] = -torch.inf, torch.nan, torch.inf
    assert not any("pool" in name for name in names(check(function, x.to(device))))


def test_a_maximum_is_found_once_for_both_passes_unless_its_input_changes(device):
    def function(x, change):
        y, places = torch.ops.aten.max_pool2d_with_indices(x, [2, 2])
        x.neg_() if change else None
        return [torch.ops.aten.max_pool2d_with_indices_backward(y, x, [2, 2], [], [0], [1], False, places)]

    for change in (False, True):
        x = randn(2, 3, 8, 6).to(device)
        check(lambda x, change=change: function(x, change), x)
        graph = record(lambda given, change=change: function(given[0], change), [x], []).graph
        assert [each.op for each in decompose(expand_unfusable(graph)).instructions].count(
            pools.pool_argmax
        ) == 1 + change


@pytest.mark.parametrize("width", [1, 5, 130, 9001])
def test_softmax(width, device):
    x = randn(7, width) * 4
    x[0, 0], x[1, 0], x[2, 0], x[3], x[4] = torch.nan, torch.inf, -torch.inf, -torch.inf, x[4] + 500
    recording = check(lambda x: [x.softmax(1), x.log_softmax(1), x.amax(1)], x.to(device), tolerance=1e-5)
    assert set(names(recording)) <= {"fused", "fused reduction"}


def test_a_graph_prints_its_kernels(device):
    recording = check(lambda x: [(x + x[0]).sigmoid()], randn(2, 3).to(device))
    assert str(recording.executable.graph).splitlines()[1:-1] == [
        "  t1:float32[6] = fused(i0:float32[6])",
        "    for i < 6:",
        "      x0 = v0[i]",
        "      x1 = i // 1 % 3",
        "      x2 = v0[x1]",
        "      x3 = add(x0, x2)",
        "      x4 = sigmoid(x3)",
        "      v1[i] = x4",
    ]
