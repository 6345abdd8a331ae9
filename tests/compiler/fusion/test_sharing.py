"""Kernels that differ only in their sizes share a shader, if those allow the same vectors."""

import pytest
import torch
from torch.nn import functional

from keras_dml.executors.command_list import programs
from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.dxil.builder import Shader
from tests.compiler.fusion.comparing import always, check, use_target


def normalized(x):
    return [((x - x.mean((0, 1))) / (x.square().mean((0, 1)) + 1e-3).sqrt()).relu()]


def convolved(x):
    return [functional.conv2d(x[:, None].expand(-1, 16, -1, -1).contiguous(), x.new_ones(70, 16, 3, 3), padding=1)]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (normalized, [(7, 33, 24), (12, 50, 40)]),
        (lambda x: [x.softmax(-1)], [(30, 70), (9, 1100)]),
        (lambda x: [(x @ x.T).tanh()], [(88, 48), (152, 112)]),
        (convolved, [(3, 9, 11), (7, 13, 15)]),
    ],
)
def test_other_sizes_bring_no_new_shader(function, shapes, device):
    def shaders(shape):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
        graph = check(function, x, tolerance=1e-4, choose=always(0)).executable.graph
        return [programs.shader_of(each.op.program) for each in graph.instructions if "fused" in each.name]

    first, second = map(shaders, shapes)
    assert [x.digest for x in first] == [x.digest for x in second] != []
    assert [x.constants for x in first] != [x.constants for x in second]


def test_a_kernel_with_more_numbers_than_there_are_constants(device):
    def polynomial(x):
        total = x
        for number in range(70):
            total = total * (1 + number / 997) + x
        return [total]

    (kernel,) = check(polynomial, torch.rand(50).to(device), tolerance=1e-5).executable.graph.instructions
    assert len(programs.shader_of(kernel.op.program).constants) == 48


@pytest.mark.parametrize("channels", [24, 64, 512])
def test_a_threads_elements_share_what_goes_by_their_channel(channels, device, monkeypatch):
    use_target(monkeypatch, threads=256)
    x = torch.rand(210001 // channels, channels, generator=torch.Generator().manual_seed(0)).to(device)
    (kernel,) = check(lambda x: [x / (x[0] + 1).sqrt()], x, is_tried=True).executable.graph.instructions[-1:]
    roots, call = [], Shader.call
    monkeypatch.setattr(Shader, "call", lambda *args, **named: roots.append(args[2] == 24) or call(*args, **named))
    generate(kernel.op.program)
    assert (kernel.op.program.loops[0].unroll, sum(roots)) == (2, 4)  # Each turn has four channels.
