"""Operators against the CPU. None may use the fallback, which would hide a shader that vkd3d refuses."""

import pytest
import torch
from torch.nn import functional as F

import keras_dml

generator = torch.Generator().manual_seed(0)
INF, NAN = float("inf"), float("nan")


def normal(*shape):
    return torch.randn(shape, generator=generator)


def whole(low, high, *shape):
    return torch.randint(low, high, shape, generator=generator)


def of(dtype, *values):
    return torch.tensor(values, dtype=dtype)


X, Y, IMAGES, HEADS = normal(9, 33), normal(9, 33), normal(2, 4, 9, 9), normal(2, 3, 7, 8)
SPECIAL = of(torch.float32, 0, -0.0, 1, -1, 0.5, -2.5, INF, -INF, NAN)

# These are checked with their gradients.
SMOOTH = {
    "arithmetic": (lambda a, b: (a + b) * a - b / (a * a + 1), X, Y),
    "broadcast": (lambda a, b: a[:, None] * b[:4] + b[0], X, Y),
    "exp and log": (lambda a: a.exp() + (a.abs() + 1).log() + (a * a + 1).sqrt(), X),
    "trigonometry": (lambda a: a.sin() + a.cos() + a.atan(), X),
    "activations": (lambda a: a.relu() + a.sigmoid() + a.tanh() + F.gelu(a) + F.silu(a) + F.relu6(4 * a), X),
    "where and clamp": (lambda a, b: torch.where(a > b, a, b.clamp(-0.5, 0.5)), X, Y),
    "sum and mean": (lambda a: a.sum((0, 2)) + a.mean((0, 3)), IMAGES),
    "variance": (lambda a: a.var(1), X),
    "maximum": (lambda a: a.amax(1), X),
    "cumulative sum": (lambda a: a.cumsum(1), X),
    "softmax": (lambda a: a.softmax(1) + a.log_softmax(0), X),
    "cross entropy": (F.cross_entropy, X, whole(0, 33, 9)),
    "product": (lambda a, b: a @ b.T, X, Y),
    "large product": (lambda a, b: a @ b / 12, normal(130, 150), normal(150, 70)),
    "batched product": (lambda a: a @ a.transpose(2, 3), HEADS),
    "attention": (lambda a: F.scaled_dot_product_attention(a, a.flip(2), a, is_causal=True), HEADS),
    "convolution": (lambda a, b: F.conv2d(a, b, padding=1), IMAGES, normal(5, 4, 3, 3) / 6),
    "strided convolution": (lambda a, b: F.conv2d(a, b, stride=2), IMAGES, normal(5, 4, 3, 3) / 6),
    "depthwise convolution": (lambda a, b: F.conv2d(a, b, groups=4), IMAGES, normal(4, 1, 3, 3) / 3),
    "transposed convolution": (lambda a, b: F.conv_transpose2d(a, b, stride=2), IMAGES, normal(4, 2, 2, 2) / 2),
    "pooling": (lambda a: F.max_pool2d(a, 2) + F.avg_pool2d(a, 2), IMAGES),
    "upsampling": (lambda a: F.interpolate(a, scale_factor=2, mode="bilinear"), IMAGES),
    "batch norm": (lambda a, b: F.batch_norm(a, None, None, b, b, training=True), IMAGES, normal(4)),
    "layer norm": (lambda a, b: F.layer_norm(a, (33,), b[0], b[1]), X, Y),
    "views": (lambda a: a.permute(3, 1, 0, 2)[::2, 1:].reshape(5, -1), IMAGES),
    "concatenation and padding": (lambda a, b: F.pad(torch.cat([a, b, a], 1), (1, 2)), X, Y),
    "embedding": (F.embedding, whole(0, 9, 4, 6), X),
    "gather": (lambda a, b: a.gather(1, b), X, whole(0, 33, 9, 5)),
}
# These give the CPU's very bits, or its values within rounding where they are float32.
EXACT = {
    "comparison": (lambda a, b: (a > b) ^ (a < 0), X, Y),
    "any and all": (lambda a: (a > 2).any(1) | (a > -2).all(1), X),
    "argmax": (lambda a: a.argmax(1), X),
    "top k": (lambda a: a.topk(3).indices, X),
    "rounding": (lambda a: torch.stack([a.floor(), a.ceil(), a.round()]), SPECIAL),
    "tests of special values": (lambda a: torch.stack([a.isnan(), a.isinf(), a.isfinite()]), SPECIAL),
    "division of special values": (lambda a: a[:, None] / a, SPECIAL),
    "log of special values": (torch.log, SPECIAL),
    "rsqrt of special values": (torch.rsqrt, of(torch.float32, 0, 4, -1, INF, NAN)),
    "power of special values": (lambda a: a[:, None] ** a, SPECIAL),
    "int8 overflow": (lambda a: a * 2, of(torch.int8, 100, -100)),
    "int16 overflow": (lambda a: a * 2, of(torch.int16, 30000, -30000)),
    "int32 overflow": (lambda a: a * a + 7, whole(-(2**31), 2**31, 33).int()),
    "int64 arithmetic": (lambda a: a * 3 - (a + 5), whole(-(2**60), 2**60, 33)),
    "int64 sum": (lambda a: a.sum(), whole(-(2**50), 2**50, 33)),
    "small int64 quotient": (lambda a, b: a // b, whole(-999, 999, 33), whole(1, 9, 33)),
    "large int64 quotient": (lambda a, b: a // b, whole(-(2**62), 2**62, 33), whole(1, 2**34, 33)),
    "int32 to int16": (lambda a: a.short(), of(torch.int32, 70000, -5)),
    "uint8 to float32": (lambda a: a.float(), whole(0, 256, 33).byte()),
    "float32 to int32": (lambda a: (a * 1000).int(), X),
    "float32 to int64": (lambda a: a.long(), of(torch.float32, 5.5, 2.0**40, -(2.0**35))),
    "float16 to float32": (lambda a: a.float(), of(torch.float16, 65504, 2.0**-24, INF, NAN)),
    "float32 to float16": (lambda a: a.half(), X),
    "overflow of a cast to float16": (lambda a: a.half(), of(torch.float32, 1e6, -1e6)),
    "overflow of a float16 multiplication": (lambda a: a * a, of(torch.float16, 300, 2, 3, 4)),
    "overflow of a float16 matrix product": (lambda a: a @ a, of(torch.float16, [300, 0], [0, 1])),
}


def with_gradients(function, inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    weights = torch.linspace(-1, 1, result.numel()).reshape(result.shape).to(result.device)
    return result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], weights)


def compare(device, run, inputs, **tolerances):
    with keras_dml.track() as report:
        results = run([x.to(device) for x in inputs])
    if report.fallbacks or any(x.device != device for x in results):
        pytest.fail(f"not on the adapter:\n{report}")
    torch.testing.assert_close([x.cpu() for x in results], list(run(inputs)), equal_nan=True, **tolerances)


@pytest.mark.parametrize("name", SMOOTH)
def test_values_and_gradients(device, name):
    function, *inputs = SMOOTH[name]
    compare(device, lambda inputs: with_gradients(function, inputs), inputs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", EXACT)
def test_values(device, name):
    function, *inputs = EXACT[name]
    exactly = {} if function(*inputs).dtype == torch.float32 else {"rtol": 0, "atol": 0}
    compare(device, lambda inputs: [function(*inputs)], inputs, **exactly)
