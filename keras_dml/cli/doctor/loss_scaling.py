"""Trains in float16 from a loss scale that is too large, in Keras and in torch.

The model is a matrix, divided by `_GAIN` and multiplied by it again. So the gradient overflows only between those two
layers. If it is clipped there, the weights' gradient looks ordinary, and the scale never comes down.
"""

import math

import keras
import numpy as np
import torch

from keras_dml import mixed_precision
from keras_dml.cli.doctor.probes import expect
from keras_dml.dispatch.check_mode import MismatchError

_START = 2.0**22
_FITTING = 2.0**19
_GAIN = 256.0
_STEPS = 14
_EYE = np.eye(4, dtype="float32")
_WEIGHTS = [0 * _EYE, _EYE / _GAIN, _EYE * _GAIN]
_ANSWER = np.linspace(-1.2, 1.2, 16, dtype="float32").reshape(4, 4)
_X = np.tile(2 * _EYE, (4, 1))  # With the loss divided by `_GAIN`, and that as the rate, a step halves the error.


def in_keras(device: torch.device) -> tuple[float, np.ndarray]:
    with keras.device(str(device)):
        layers = [keras.layers.Dense(4, use_bias=False, dtype="mixed_float16", trainable=not at) for at in range(3)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.set_weights(_WEIGHTS)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(_GAIN), initial_scale=_START)
        model.compile(optimizer, "mse", loss_weights=1 / _GAIN)
        model.fit(_X, _X @ _ANSWER, len(_X), _STEPS, verbose=0)
        return float(optimizer.dynamic_scale.numpy()), model.get_weights()[0]


def in_torch(device: torch.device) -> tuple[float, np.ndarray]:
    x, y, weight, down, up = (torch.tensor(each, device=device) for each in (_X, _X @ _ANSWER, *_WEIGHTS))
    optimizer = torch.optim.SGD([weight.requires_grad_()], _GAIN)
    scaler = torch.amp.GradScaler(device.type, _START)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        with mixed_precision.autocast():
            output = x @ weight @ down @ up
        scaler.scale((output.float() - y).square().mean() / _GAIN).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), weight.detach().cpu().numpy()


def examine(device: torch.device) -> str:
    for name, train in (("LossScaleOptimizer", in_keras), ("GradScaler", in_torch)):
        scale, weight = train(device)
        if scale != _FITTING:
            raise MismatchError(f"{name} took the scale from 2^22 to 2^{math.log2(scale):g}, and should reach 2^19")
        expect(f"weights trained with {name}", weight, _ANSWER, 2e-2, "the answer is")
    return "LossScaleOptimizer and GradScaler see a float16 overflow, lower the scale from 2^22 to 2^19, and train"
