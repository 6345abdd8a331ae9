"""Models from keras.applications train as on the CPU, whole and with a frozen base."""

import keras
import numpy as np
import pytest
import torch

import keras_dml
from tests.training import arrays, distance, fit, on

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0, 255, (4, 32, 32, 3)).astype("float32"), RNG.integers(0, 3, 4)


def share_kinks(base, sides):
    """Gives the second run's ReLUs the first run's slope wherever rounding decides it.

    In ResNet50 one input is -2e-5 on the adapter and 1e-4 on some CPUs, and that alone moves the gradients by 1%.
    """
    relus = [x for x in base.layers if getattr(x, "activation", None) is keras.activations.relu]
    if sides:
        for layer, side in zip(relus, sides, strict=True):
            layer.activation = lambda x, side=side: x * torch.where(x.abs() < 1e-3, side, x > 0)
    elif relus:
        sides += [x.cpu() > 0 for x in keras.Model(base.input, [x.input for x in relus])(X, training=True)]


def train(name, frozen, sides):
    keras.utils.set_random_seed(0)
    options = {"alpha": 0.35} if name == "MobileNetV2" else {}
    base = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=X.shape[1:], **options)
    for layer in base.layers:
        if isinstance(layer, keras.layers.Dropout):  # The CPU draws other masks.
            layer.rate = 0.0
        if isinstance(layer, keras.layers.BatchNormalization):
            # Four samples at 1x1 leave a tiny variance, which would blow up rounding errors on any device.
            layer.momentum, layer.epsilon = 0.0, 0.1
    base(X, training=True)  # Sets the moving statistics, without which the features vanish.
    share_kinks(base, sides)
    base.trainable = not frozen
    model = keras.Sequential([keras.Input(X.shape[1:]), base, keras.layers.Flatten(), keras.layers.Dense(3)])
    model.compile(keras.optimizers.SGD(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = arrays(model.predict(X, verbose=0))
    fit(model, X, Y, 1)
    return before, arrays([weight.value.grad for weight in model.trainable_weights]), arrays(model.weights)


@pytest.mark.parametrize("frozen", [False, True], ids=["whole", "frozen"])
@pytest.mark.parametrize(
    "name", ["MobileNetV2", *(pytest.param(name, marks=pytest.mark.full) for name in ("ResNet50", "EfficientNetB0"))]
)
def test_application(name, frozen):
    with keras_dml.track() as report:
        predictions, gradients, weights = train(name, frozen, sides := [])
    with on("cpu"):
        expected = train(name, frozen, sides)
    assert distance(predictions, expected[0]) < 1e-3
    assert distance(gradients, expected[1]) < 1e-3
    assert distance(weights, expected[2]) < 1e-5
    assert not report.fallbacks
