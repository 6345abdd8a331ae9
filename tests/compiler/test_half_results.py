"""A float16 result is rounded once, where it is made, and kept in float16."""

import pytest
import torch

from keras_dml.kernels.ir.nodes import Op
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import always, check, fused, names, use_target


@pytest.fixture(autouse=True)
def none_is_small(monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)
    use_target(monkeypatch, cached_elements=1024)


def numbers(device, *shape):
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).div(4).half().to(device)


def rounding(recording):
    """The names of the kernels that round, or correct an overflow."""
    kernels = [x for x in recording.executable.graph.instructions if x.name.startswith("fused")]
    steps = {x: {node.op for loop in x.op.program.loops for node in loop.nodes} for x in kernels}
    return [x.name for x in kernels if steps[x] & {Op.ROUND_TO_HALF, Op.OVERFLOWING}]


@pytest.mark.parametrize("choose", [always(0), lambda site: None], ids=["ours", "DirectML's"])
def test_a_bias_is_added_once_for_all_the_kernels_of_a_norm(choose, device):
    def norm(a, b, bias):
        x = (a @ b + bias).float()
        centred = x - x.mean(0)
        return [centred, centred.square().mean(1)]

    inputs = numbers(device, 512, 24), numbers(device, 24, 96), numbers(device, 96) / 3
    recording = check(norm, *inputs, choose=choose, tolerance=1e-5)
    assert rounding(recording) == ["fused matmul" if "fused matmul" in names(recording) else "fused"]
    written = [x.buffer for each in recording.executable.graph.instructions for x in each.writes]
    assert [x.dtype for x in written if x.size == 512 * 96].count(torch.float32) == 1  # The result.


def test_our_matmul_overflows_where_the_cpu_does(device):
    a = torch.tensor([[65504, 0], [65504, 15], [65504, 16], [-65504, -16]], dtype=torch.float16).repeat(8, 1)
    inputs = [a.to(device), torch.ones(2, 32, dtype=torch.float16, device=device)]
    (result,) = fused(lambda a, b: [a @ b], inputs, always(0))(inputs)
    assert result[:4, 0].tolist() == [65504, 65504, torch.inf, -torch.inf]


@pytest.mark.parametrize("spare", [0, 1], ids=["whole", "a part"])
def test_a_convolution_does_not_round_its_filters_at_each_fetch(spare, device):
    filters = (numbers(device, 3 + spare, 3, 32, 16).float() / 3).contiguous()

    def convolve(x):
        return [torch.conv2d(x, filters[:3].half().permute(3, 2, 0, 1), padding=1)]

    x = numbers(device, 2, 32, 9, 9)
    recording = check(convolve, x, choose=always(0), tolerance=4e-3)
    (kernel,) = (each for each in recording.executable.graph.instructions if each.name == "fused matmul")
    assert set(kernel.op.program.inputs) == {torch.float16}
    filters.mul_(-2)
    torch.testing.assert_close(recording([x])[0].cpu(), convolve(x)[0].cpu(), rtol=4e-3, atol=0.02)
