"""Eager and fused work give the CPU's numbers where a driver is free to give others, as the strict adapter does."""

import keras
import pytest
import torch

from keras_dml import software
from keras_dml.compiler.passes.fusion import grouping
from keras_dml.d3d12 import Refused
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.dxil import builder
from keras_dml.kernels.dxil.bitcode import FLOAT
from keras_dml.kernels.ir.nodes import REDUCTIONS, Op
from keras_dml.kernels.ir.program import MAX_TOTALS
from keras_dml.ops.elementwise import SMALL
from tests.compiler.fusion.comparing import check, fused, names

NAN, INF = torch.nan, torch.inf
HALVES = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
SHUFFLED = HALVES[torch.randperm(len(HALVES), generator=torch.Generator().manual_seed(0))]


def both_ways(function, device, *inputs):
    """The eager results, and the fused ones."""
    given = [x.to(device) for x in inputs]
    return [[y.cpu() for y in results] for results in (function(*given), fused(function, given)(given))]


def assert_as_on_cpu(function, device, *inputs, atol=0):
    """Zeros have their signs too."""
    for results in both_ways(function, device, *inputs):
        for actual, expected in zip(results, function(*inputs), strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)
            assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())


def steps(recording):
    """The operations of its kernels."""
    loops = [loop for each in recording.executable.graph.instructions for loop in each.op.program.loops]
    return sorted(x.op for loop in loops for x in loop.nodes if x.op in FORMULAS and x.op is not Op.HALF_OF)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_selection_keeps_nan(dtype, device):
    def function(a, b):
        orders = a > b, a < b, a >= b, ~(a <= b)
        return [*(torch.where(each, a, b) for each in orders), torch.where(a < 0, 0.0, a), a.masked_fill(a > 1, 1)]

    a, b = torch.tensor([[1, NAN, 0.0, -2, 3], [NAN, 1, -0.0, 5, 2]], dtype=dtype)
    assert_as_on_cpu(function, device, a, b)


def test_the_remainder_of_negative_integers(device):
    x = torch.tensor([-1, -7, 7, 3, -3, 2**31 - 1, 1 - 2**31], dtype=torch.int32)
    assert_as_on_cpu(lambda x: [x[:, None] % x, x % 3], device, x)


def test_float16_casts_have_the_bits_of_the_cpu(device):
    """Every value, every tie, and what lies next to each."""
    values = HALVES.float().sort().values
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.tensor([65520, -65520, 7e4, 1e10, -3e38, 1e-30])])
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)])
    assert len(x) > SMALL
    for part in (x, x[1::101], x[:60_000].view(-1, 5, 4, 3, 2).permute(4, 2, 0, 3, 1)):
        assert_as_on_cpu(lambda x: [x.half(), x.half().float() * 2], device, part)


def test_float16_arithmetic_has_the_bits_of_the_cpu(device):
    """Every value, with subnormal results, ties and overflows."""
    assert_as_on_cpu(lambda x, y: [x * y, x + y, x - y, x * 1.5 + y, x * 0.3, x.relu()], device, HALVES, SHUFFLED)


def test_float16_quotients(device):
    """The reciprocal of a small divisor is too large for float16. One in float32 can tip only what is nearly a tie."""
    x, y = torch.tensor([[0, 1e-3, 1e-5, 1e-3, 41], [6e-8, 1e-5, 1e-5, 2e-5, 41]], dtype=torch.float16)
    assert_as_on_cpu(lambda x, y: [x / y], device, x, y)
    (eager,), (replayed,) = both_ways(lambda x, y: [x / y], device, HALVES, SHUFFLED)
    for actual in (eager, replayed):
        torch.testing.assert_close(actual, HALVES / SHUFFLED, rtol=2**-10, atol=2**-24, equal_nan=True)
        assert (actual.nan_to_num() != (HALVES / SHUFFLED).nan_to_num()).sum() < 10


def test_float16_work_fuses_without_its_corrections(device):
    x = torch.linspace(-2, 2, 12).view(3, 4).to(device)
    recording = check(lambda x: [(x.half() * x.half()[0]).float()], x)
    assert names(recording) == ["fused"] and steps(recording) == ["mul", *["round_to_half"] * 3]
    assert steps(check(lambda x: [x @ x.T], x.half())).count("round_to_half") == 1


@pytest.mark.parametrize(("name", "value"), [("SOFTDML_ROUND_CASTS", "1"), ("SOFTDML_FLOAT16", "0")])
def test_other_drivers(name, value, counters, run_python):
    """The tests of float16, where casts round to nearest, and without native 16-bit types."""
    tests = [f"{__file__}::{each}" for each in globals() if each.startswith("test_float16_")]
    run_python(f"import pytest; raise SystemExit(pytest.main({tests!r}))", {name: value})


def test_a_cast_that_rounds_takes_one_dispatch(counters, run_python):
    code = """
        import keras_dml, torch
        from keras_dml import software
        x = torch.ones(5).to(keras_dml.use_device())
        x.half().cpu()
        before = software.counters()
        x.half().cpu()
        assert (software.counters() - before).dispatches == 1
    """
    run_python(code, {"SOFTDML_ROUND_CASTS": "1", "SOFTDML_FLOAT16": "1"})


@pytest.mark.parametrize("count", [200, 600])
def test_whole_quotients_are_exact(count, device):
    """With 600, the steps write over their operands."""
    divisors = torch.arange(1.0, count + 1)
    assert_as_on_cpu(
        lambda x, y: [x / y, x.T / -y[:, None], x.clone().div_(y)], device, divisors[:, None] * divisors, divisors
    )


def test_a_quotient_by_a_number_falls_in_the_right_step(device):
    assert_as_on_cpu(lambda i: [(i / n).int() for n in (41, 47.0, -55, 8, 1000)], device, torch.arange(100_000).int())


def test_large_divisors_and_special_values(device):
    x = torch.tensor([0.0, -0.0, INF, -INF, NAN])
    assert_as_on_cpu(lambda x: [x[:, None] / x, x / 41, x / 0, 3 / x], device, x)
    x = torch.tensor([1e38, -3e38, 2.0**127, 3e-38])
    assert_as_on_cpu(lambda x: [x / x, x[0] / 1e38, x[2] * 0.5 / x[2]], device, x)


def test_whole_means_are_exact(device):
    def function(x):
        return [*(x[:, :count].mean(1) for count in (41, 47, 55, 61, 82, 97)), x[2].mean()]

    assert_as_on_cpu(function, device, torch.tensor([[1.0], [-3], [2]]).repeat(1, 107))


def test_a_quotient_fuses_into_one_step(device):
    x = torch.linspace(1, 2, 12).view(3, 4).to(device)
    assert steps(check(lambda x: [x / x[0], x / 41, x / 0.3], x)) == ["any_quotient", "div", "quotient"]


def test_a_quotient_is_of_what_its_operands_held(device):
    def function(x, y):
        first = x / y
        x.div_(y), y.add_(1)
        return [first, x / y, (x / y).half()]

    check(function, *torch.linspace(1, 2, 12).view(2, 6).to(device))


def test_a_repeated_forward_pass_divides_as_the_first_did(device):
    x = torch.full((3,), 41.0, device=device, requires_grad=True)
    torch.utils.checkpoint.checkpoint(lambda x: x * (x.detach() / 41).floor(), x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("executor", ["python", "fused"])
def test_an_accuracy_and_a_staircase_in_keras(executor, monkeypatch):
    """The weight falls by the sum of the rates, which tells when they dropped."""
    monkeypatch.setenv("KERAS_DML_EXECUTOR", executor)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    rate = keras.optimizers.schedules.ExponentialDecay(1.0, 41, 0.5, staircase=True)
    right = keras.metrics.MeanMetricWrapper(lambda y, _: y[:, 0], name="right")
    model.compile(keras.optimizers.SGD(rate), lambda _, y: y[:, 0], metrics=[right])
    x = torch.ones(41, 1).numpy()
    assert model.fit(x, x, batch_size=1, epochs=2, verbose=0).history["right"] == [1, 1]
    assert model.get_weights()[0].item() == pytest.approx(-41 * 1.5, abs=0.01)


def test_sines_of_large_angles(device):
    """Direct3D allows an error of 0.0008 even in a small angle's."""
    x = torch.cat([torch.arange(0.0, 8193), torch.linspace(-3e6, 3e6, 9001), torch.tensor([-0.0, INF, NAN])])
    assert_as_on_cpu(lambda x: [x.sin(), x.cos()], device, x, atol=2e-6 if software.counters() else 8e-4)
    assert_as_on_cpu(lambda x: [x.tan()], device, torch.tensor([0.5, 400, -8192]), atol=0.02)
    assert steps(check(lambda x: [x.sin(), x.cos()], x.to(device), tolerance=1e-5)) == ["angle", "cos", "sin"]


def test_many_sums_do_not_share_a_kernel(device):
    def function(x):
        sums = [sum(x[k].sum() for k in range(start, start + 20)) for start in range(0, 80, 20)]
        return [sums[0] / sums[1], torch.stack([sum(x[k].sum() for k in range(n, 80, 4)) for n in range(4)])]

    recording = check(function, torch.arange(80 * 64.0).view(80, 64).remainder(5).to(device))
    for each in recording.executable.graph.instructions:
        assert sum(x.op in REDUCTIONS for loop in each.op.program.loops for x in loop.nodes) <= MAX_TOTALS


def test_many_tensors_do_not_share_a_kernel(device):
    tensors = [torch.full((5,), float(number), device=device) for number in range(40)]
    recording = check(lambda *x: [torch.cat([sum(x[start : start + 10]) for start in range(0, 40, 10)])], *tensors)
    assert max(len(each.buffers) for each in recording.executable.graph.instructions) <= grouping.MAX_VIEWS + 1


@pytest.mark.parametrize(("floats", "views"), [(8193, 1), (1, 65)])
def test_a_shader_over_the_limits_is_not_made(floats, views):
    shader = builder.Shader(1, [builder.View(FLOAT)] * views)
    shader.shared(FLOAT, floats)
    with pytest.raises(Refused, match="Direct3D allows 32768 and 64"):
        shader.finish()
