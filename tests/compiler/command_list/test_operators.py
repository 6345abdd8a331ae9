"""A list runs the operators that torch-directml does, so its results have the same bits."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.compiler.passes import expand
from keras_dml.compiler.record.recording import record
from keras_dml.dispatch.wrapper_handlers import reinterpreted
from keras_dml.executors.tiers import COMMAND_LIST
from keras_dml.ops import elementwise
from keras_dml.ops.activations import relu_gradient
from keras_dml.primitives import movement, pointwise, quantized
from keras_dml.primitives.base import BY_KERNEL

UNARY = "abs ceil cos erf exp floor log neg round sign sigmoid sin sqrt tan tanh isnan isinf logical_not sum mean"
BINARY = "add mul div pow minimum maximum eq lt le gt ge logical_and logical_or logical_xor"


def with_gradient(function):
    def run(x):
        y = function(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    return run


def whole(x, dtype=torch.int32):
    return (x.nan_to_num(0, 0, 0) * 9).to(dtype)


CASES = {
    "one slice": lambda x: [x.index_copy(1, (x[(0,) * x.dim()] > 9).long()[None], x.narrow(1, 1, 1) * 2)],
    "unary": lambda x: [getattr(torch, name)(x) for name in UNARY.split()],
    "binary": lambda x: [getattr(torch, name)(x, x[1:, :1].flip(2).mT.mT) for name in BINARY.split()],
    "integers": lambda x: [~(whole(x) & 3) | whole(x), whole(x) % 4, whole(x).abs(), whole(x, torch.int64).cumsum(2)],
    "casts": lambda x: [whole(x, torch.int64).to(each)[..., :3].mT.clone() for each in (torch.uint8, torch.int16)],
    "bytes": lambda x: [(x > 0)[0, 0, :3, :3].contiguous(), torch.cat([x > 0, x < 0], 3), whole(x, torch.uint8) * x],
    "bits": lambda x: [reinterpreted(torch.ops.aten.view.dtype, x > 0, torch.int8).clone()],
    "choices": lambda x: [torch.where(x > 1, x, 0), x.clamp(-0.5, 1.5), x.argmax(2), *x.topk(2), *x.sort(2)],
    "joins": lambda x: [
        torch.cat([x, x.flip(1), x[:, :1]], 1),
        F.pad(x, (1, 2, 3, 0)),
        F.pad(x[0, 0], (1, 0), value=3),
    ],
    "reductions": lambda x: [x.amax(1), x.prod(1), x.norm(dim=2), x.cumsum(3), x.sum((0, 2)), x.mT.mean(3)],
    "indices": lambda x: [x.gather(1, at := x.argmax(1, keepdim=True)), x.scatter(1, at, x), x[:, at.flatten()[:5]]],
    "activations": lambda x: [F.leaky_relu(x, 0.3), F.gelu(x), x.softmax(1), x.log_softmax(-1)],
    "from zero": lambda x: [elementwise.apply(pointwise.from_zero, x)],
    "made of others": lambda x: [
        x.relu(),
        relu_gradient(x.flip(0), x.relu()),
        x - x.flip(1),
        x / 41,
        x.signbit(),
        elementwise.overflowing(x.half()),
        F.layer_norm(x[1], (5,)),
    ],
    "products": lambda x: [x @ x.mT, x[0, 0].T @ x[1, 1]],
    "batch norm": lambda x: [F.batch_norm(x, x[1, :, 0, 0], x[1, :, 1, 0].abs(), x[1, :, 2, 0], x[1, :, 3, 0])],
    "max pool": with_gradient(lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0))),
    "places of maxima": lambda x: F.max_pool2d(x, (2, 3), (1, 2), (0, 1), return_indices=True),
    "average pool": with_gradient(lambda x: F.avg_pool2d(x, (3, 2), (2, 1), (1, 0))),
    "average without padding": with_gradient(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    "convolution": with_gradient(lambda x: F.conv2d(x[1:], x[1:, :, :2, :3], x[1, 0, 0, :1], (2, 1), (1, 2), (1, 2))),
    "grouped": with_gradient(lambda x: F.conv2d(x[1:], x[1, :, None, :3, :3], x[1, :, 0, 0], 1, 1, groups=3)),
    "transposed": with_gradient(lambda x: F.conv_transpose2d(x[1:], x[1, :, None, :2, :3], None, (2, 1))),
}


def numbers(seed, dtype):
    """The first image has special values."""
    x = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(seed))
    x[0, 0, :2] = torch.tensor([[0, -0.0, torch.inf, -torch.inf, torch.nan], [0.5, 1.5, -2.5, 1e-40, 6e4]])
    return x.to(dtype)


def bits(x):
    x = x.cpu()
    return x.nan_to_num(7, torch.inf, -torch.inf).double().view(torch.int64) if x.is_floating_point() else x


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CASES)
def test_the_same_bits_as_eager(name, dtype, device):
    attempt = record(lambda given: list(CASES[name](given[0])), [numbers(0, dtype).to(device)], [])
    recording = attempt.finish(COMMAND_LIST.build)
    x = numbers(1, dtype).to(device)
    torch.testing.assert_close([*map(bits, recording([x]))], [*map(bits, CASES[name](x))], rtol=0, atol=0)


def test_those_cases_reach_every_primitive_that_directml_runs(device):
    x = numbers(0, torch.float32).to(device)
    graphs = [record(lambda given, case=case: list(case(given[0])), [x], []).graph for case in CASES.values()]
    computing = {each for each in BY_KERNEL.values() if not each.is_on_host}
    computing -= {movement.empty, movement.restride, quantized.matmul}
    assert {each.op for graph in graphs for each in expand(graph).instructions} >= computing
    assert all(each.directml for each in computing)
