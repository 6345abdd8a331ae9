"""A float16 overflow reaches the loss scalers, though Direct3D turns it into 65504 and not into infinity."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers

import keras_dml
from keras_dml.ops import rounding
from tests.training import fit, on
from tests.workloads import under_policy

RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 8)).astype("float32")
Y = X @ RNG.normal(size=(8, 1)).astype("float32")


def test_a_cast_overflows_and_keeps_the_largest_number(device):
    x = torch.tensor([1e6, -1e6, 65536, 65504, -65504, 1, -0.0, 2.0**-24, torch.inf, torch.nan])
    for values in (x, x[:6].int(), x[:6].long()):
        torch.testing.assert_close(values.to(device).half().cpu(), values.half(), rtol=0, atol=0, equal_nan=True)


def test_a_backward_pass_keeps_every_other_float16_value(device):
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16)
    x = torch.ones_like(values, device=device).requires_grad_()
    (grad,) = torch.autograd.grad(x * x.detach(), x, values.to(device))
    is_native = rounding.arithmetic_rounds(
        device
    )  # If not, the product is made in float32, where 65504 is no overflow.
    expected = torch.where((values.abs() == 65504) & is_native, values * torch.inf, values)
    torch.testing.assert_close(grad.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def full(x, *shape):
    return torch.full(shape, 300.0, dtype=x.dtype, device=x.device)


# Each multiplies a gradient of 300 beyond float16's range.
GROWING = {
    "mul": lambda x: x * full(x),
    "div": lambda x: x / (1 / full(x)),
    "add": lambda x: (x * 100) + (x * 100) + (x * 100),
    "mm": lambda x: x.view(4, 4) @ full(x, 4, 4),
    "bmm": lambda x: x.view(2, 2, 4) @ full(x, 2, 4, 4),
    "convolution": lambda x: F.conv2d(x.view(1, 1, 4, 4), full(x, 2, 1, 3, 3), padding=1),
    "convolution's weight": lambda x: F.conv2d(full(x, 2, 1, 4, 4), x.view(4, 1, 2, 2)),
    "broadcast": lambda x: x.expand(300, 16),
    "cast": lambda x: x.float() * 300,
    "formula": lambda x: F.leaky_relu(-x, 300),
}


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_in_the_middle_of_a_backward_pass_reaches_the_weight(name, sign, device):
    """What comes after it makes the gradient small again, so 65504 would not show in the end."""
    for each in ("cpu", device):
        weight = torch.ones(16, device=each, requires_grad=True)
        result = GROWING[name](weight.half() * 2**-10)
        result.backward(torch.full_like(result, 300 * sign))
        assert not weight.grad.isfinite().any()


@pytest.mark.keras
@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_keras_lowers_a_scale_that_is_too_large_and_converges(jit_compile):
    def train(device):
        with on(device), keras_dml.track() as report:
            keras.utils.set_random_seed(0)
            body = under_policy("mixed_float16", lambda: [layers.Dense(16, "tanh"), layers.Dense(1)])
            model = keras.Sequential([keras.Input((8,)), *body])
            scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=2.0**22)
            model.compile(scaler, "mse", jit_compile=jit_compile)
            losses = fit(model, X, Y, 50)
        assert not report.fallbacks and not report.eager_steps
        return losses, scaler.dynamic_scale.numpy()

    (losses, scale), (expected_losses, expected_scale) = train("adapter"), train("cpu")
    assert scale == expected_scale < 2**17 and losses[-1] < losses[0] / 20
    np.testing.assert_allclose(losses, expected_losses, rtol=0.02)


def test_torch_lowers_a_scale_that_is_too_large_and_converges(device):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(device)
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.05), torch.amp.GradScaler(device.type, 2.0**22)
    x, y, losses = torch.from_numpy(X).to(device), torch.from_numpy(Y).to(device), []
    for _ in range(50):
        optimizer.zero_grad()
        with keras_dml.autocast():
            losses.append(F.mse_loss(net(x), y))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**17 and losses[-1] < losses[0] / 20
