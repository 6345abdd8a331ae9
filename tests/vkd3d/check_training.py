"""Keras models, trained on the adapter and on the CPU from the same weights and seeds."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_dml

random = np.random.default_rng(0)
IMAGES, TOKENS, LABELS = random.normal(size=(32, 8, 8, 2)), random.integers(0, 20, (32, 6)), random.integers(0, 3, 32)


def convnet(x):
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, use_bias=False)(x)))
    return layers.Flatten()(layers.MaxPooling2D()(layers.DepthwiseConv2D(3)(x)))


def recurrent(x):
    return layers.GRU(4)(layers.LSTM(4, return_sequences=True)(layers.Embedding(20, 4)(x)))


def transformer(x):
    x = layers.Embedding(20, 8)(x)
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x)))


MODELS = {"convnet": (convnet, IMAGES), "recurrent": (recurrent, TOKENS), "transformer": (transformer, TOKENS)}


@pytest.fixture
def on_both(device):
    """What a function gives on the adapter, with no fallback, and then on the CPU."""

    def on_both(function):
        with keras_dml.track() as report:
            result = function()
        if report.fallbacks:
            pytest.fail(f"not on the adapter:\n{report}")
        keras_dml.use_device("cpu")
        return result, function()

    yield on_both
    keras_dml.use_device(device.index)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training(on_both, name, jit_compile):
    body, x = MODELS[name]
    start, recording = [], iter([jit_compile, False])

    def train():
        inputs = keras.Input(x.shape[1:])
        model = keras.Model(inputs, layers.Dense(3, "softmax")(body(inputs)))
        start.append(model.get_weights())
        model.set_weights(start[0])
        model.compile(keras.optimizers.SGD(0.05, 0.9), "sparse_categorical_crossentropy", jit_compile=next(recording))
        history = model.fit(x, LABELS, batch_size=8, epochs=2, shuffle=False, verbose=0).history
        return history["loss"], model.predict(x, verbose=0), *model.get_weights()

    keras.utils.set_random_seed(0)
    for result, expected in zip(*on_both(train), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_random_numbers():
    seeds = keras.random.SeedGenerator(0)
    first, second = (keras.ops.convert_to_numpy(keras.random.normal((10000,), seed=seeds)) for _ in range(2))
    assert abs(first.mean()) < 0.04 and abs(first.std() - 1) < 0.04 and abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_a_loss_scale_that_overflows_is_lowered(on_both):
    x = IMAGES[:, 0, :4, 0]

    def train():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, None, False, "zeros", dtype="mixed_float16")])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.2), initial_scale=2.0**22), "mse")
        loss = model.fit(x, 3 * x.sum(1), batch_size=8, epochs=10, shuffle=False, verbose=0).history["loss"]
        return float(model.optimizer.dynamic_scale.numpy()), loss[-1]

    for scale, loss in on_both(train):
        assert scale < 2**16 and loss < 0.01
