"""A few steps of one small Keras model, on the adapter and on the CPU, from the same weights."""

from typing import Any

import keras
import numpy as np
import torch
from keras import layers

from keras_dml.cli.doctor.probes import expect

_BATCH = 8
STEPS = 5


def _model(dropout: float, jit_compile: bool) -> keras.Model:
    images = keras.Input((8, 8, 3))
    x = layers.Conv2D(8, 3, padding="same", use_bias=False, data_format="channels_last")(images)
    x = layers.Activation("silu")(layers.BatchNormalization()(x))
    x = layers.Reshape((4, 8))(layers.AveragePooling2D(4, data_format="channels_last")(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x))
    model = keras.Model(images, layers.Dense(3)(layers.Dropout(dropout, seed=0)(layers.LSTM(8)(x))))
    # With the usual epsilon, Adam would turn the rounding in a gradient of nearly 0 into a whole step.
    optimizer = keras.optimizers.Adam(0.01, epsilon=1e-3)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), jit_compile=jit_compile)
    return model


def train(device: torch.device, dropout: float = 0.0, *, jit_compile: bool = False) -> tuple[Any, dict[str, Any]]:
    """Train the model, and return it with the arrays to compare. A seed gives every device the same first weights."""
    random = np.random.default_rng(0)
    x = random.normal(size=(_BATCH * STEPS, 8, 8, 3)).astype("float32")
    y = random.integers(3, size=_BATCH * STEPS)
    with keras.device(str(device)):
        keras.utils.set_random_seed(0)
        model = _model(dropout, jit_compile)
        start = model.get_weights()
        history = model.fit(x, y, _BATCH, verbose=0, shuffle=False, class_weight={0: 1.0, 1: 2.0, 2: 0.5})
        changes = np.concatenate([(new - old).ravel() for new, old in zip(model.get_weights(), start, strict=True)])
        predictions = model.predict_on_batch(x[:_BATCH])
    return model, {"loss": history.history["loss"], "weights' changes": changes, "predictions": predictions}


def examine(device: torch.device) -> str:
    mine = train(device)[1]
    for name, theirs in train(torch.device("cpu"))[1].items():
        expect(name, mine[name], theirs, 1e-2)
    return "a few steps of a Keras model match the CPU"
