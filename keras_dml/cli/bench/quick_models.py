"""Six classifiers that any adapter can train, and their random data."""

from typing import Any

import keras
import numpy as np
from keras import layers

from keras_dml.cli.bench.loops import Workload
from keras_dml.cli.bench.sizes import Size

_TOKEN_MODELS = ("encoder", "gpt", "lstm")


def build(name: str, size: Size, jit_compile: bool | str) -> Workload:
    batch, shape = size.inputs[name]
    tokens = name in _TOKEN_MODELS
    classes = size.vocabulary if name == "gpt" else 10
    inputs = keras.Input(shape, dtype="int32" if tokens else "float32")
    features = getattr(_Bodies(size), name)(inputs)
    model = keras.Model(inputs, layers.Dense(classes)(features))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], jit_compile=jit_compile)

    rng = np.random.default_rng(0)
    rows = (batch * size.steps, *shape)
    x = rng.integers(0, size.vocabulary, rows, "int32") if tokens else rng.random(rows, "float32")
    return Workload(model, x, rng.integers(0, classes, rows if name == "gpt" else rows[:1]), batch)


class _Bodies:
    """The models' bodies, one method each, from the input to what the last Dense layer reads."""

    def __init__(self, size: Size) -> None:
        self.size = size

    def mlp(self, x: Any) -> Any:
        for _ in range(2):
            x = layers.Dropout(0.2)(layers.Dense(self._width(1024), "relu")(x))
        return x

    def convnet(self, x: Any) -> Any:
        for width in (32, 64):
            x = layers.MaxPooling2D()(layers.Conv2D(self._width(width), 3, activation="relu")(x))
        return layers.Dropout(0.5)(layers.Flatten()(x))

    def resnet20(self, x: Any) -> Any:
        def unit(x: Any, width: int, stride: int = 1) -> Any:
            return layers.BatchNormalization()(layers.Conv2D(width, 3, stride, "same", use_bias=False)(x))

        x = layers.ReLU()(unit(x, self._width(16)))
        for width in map(self._width, [16] * 3 + [32] * 3 + [64] * 3):
            stride = width // x.shape[-1]
            y = unit(layers.ReLU()(unit(x, width, stride)), width)
            x = layers.ReLU()(y + (x if stride == 1 else layers.Conv2D(width, 1, 2)(x)))
        return layers.GlobalAveragePooling2D()(x)

    def encoder(self, x: Any) -> Any:
        return layers.GlobalAveragePooling1D()(self._transformer(x, causal=False, dropout=0.1))

    def gpt(self, x: Any) -> Any:
        return self._transformer(x, causal=True, dropout=0.0)

    def lstm(self, x: Any) -> Any:
        return layers.LSTM(self._width(128))(self._embed(x))

    def _transformer(self, x: Any, causal: bool, dropout: float) -> Any:
        x = self._embed(x)
        for _ in range(4):
            attention = layers.MultiHeadAttention(4, self._width(64), dropout=dropout)
            x = layers.LayerNormalization()(x + attention(x, x, use_causal_mask=causal))
            hidden = layers.Dense(self._width(1024), "gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(self._width(256))(hidden))
        return x

    def _embed(self, x: Any) -> Any:
        return layers.Embedding(self.size.vocabulary, self._width(256))(x)

    def _width(self, full: int) -> int:
        return full // self.size.narrowing
