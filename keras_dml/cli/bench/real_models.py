"""Models of the size that people train, written as people write them, and their random data."""

import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_dml.cli.bench.loops import Workload
from keras_dml.cli.bench.sizes import Size

_USERS = "__main__"  # Recording trusts this package's classes as it does Keras's, and these stand for a user's.


def build(name: str, size: Size, jit_compile: bool | str) -> Workload:
    work: Workload = getattr(_Workloads(name, size, jit_compile), name)()
    if not work.model.compiled and jit_compile != "auto":  # Otherwise a model that only predicts is not compiled.
        work.model.compile(jit_compile=jit_compile)
    return work


class _Workloads:
    """The models with their data, one method each."""

    def __init__(self, name: str, size: Size, jit_compile: bool | str) -> None:
        self.batch, self.shape = size.inputs[name]
        self.rows = (self.batch * size.steps, *self.shape)
        self.narrowing = size.narrowing
        self.jit_compile = jit_compile
        self.rng = np.random.default_rng(0)

    def resnet50(self) -> Workload:
        return self._classifier(self._application(keras.applications.ResNet50), self._images())

    def mobilenet(self) -> Workload:
        return self._classifier(self._application(keras.applications.MobileNetV2), self._images())

    def efficientnet(self) -> Workload:
        return self._classifier(self._application(keras.applications.EfficientNetB0), self._images())

    def resnet50_predict(self) -> Workload:
        return Workload(self._application(keras.applications.ResNet50), self._images(), None, self.batch)

    def unet(self) -> Workload:
        def block(x: Any, width: int) -> Any:
            for _ in range(2):
                x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))
            return x

        inputs = keras.Input(self.shape, dtype="uint8")
        widths = [self._width(each) for each in (32, 64, 128)]
        x = layers.Rescaling(1 / 255)(inputs)
        skips = []
        for width in widths:
            skips.append(block(x, width))
            x = layers.MaxPooling2D()(skips[-1])
        x = block(x, self._width(256))
        for width in reversed(widths):
            x = block(layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()]), width)
        return self._classifier(keras.Model(inputs, layers.Conv2D(3, 1)(x)), self._images())

    def bert(self) -> Workload:
        inputs = keras.Input(self.shape, dtype="int32")
        vocabulary = self._width(30522)
        x = layers.Embedding(vocabulary, self._width(768))(inputs)
        for _ in range(12):
            x = _encoder_block(x, heads=12)
        return self._classifier(keras.Model(inputs, layers.Dense(2)(x[:, 0])), self._tokens(vocabulary), "adamw")

    def bilstm(self) -> Workload:
        inputs = keras.Input(self.shape, dtype="int32")
        vocabulary = self._width(20000)
        embedding = layers.Embedding(vocabulary, self._width(128))
        lstms = [layers.Bidirectional(layers.LSTM(self._width(64), return_sequences=more)) for more in (True, False)]
        model = keras.Sequential([inputs, embedding, *lstms, layers.Dense(2)])
        return self._classifier(model, self._tokens(vocabulary))

    def vit(self) -> Workload:
        inputs = keras.Input(self.shape, dtype="uint8")
        width = self._width(128)
        x = _AddPositions()(layers.Reshape((-1, width))(layers.Conv2D(width, 8, 8)(layers.Rescaling(1 / 255)(inputs))))
        for _ in range(6):
            x = _encoder_block(x, heads=4)
        model = keras.Model(inputs, layers.Dense(100)(layers.GlobalAveragePooling1D()(x)))
        return self._classifier(model, self._images(), "adamw")

    def vae(self) -> Workload:
        model = _Vae(self.shape[0] // 4, self._width(32), self._width(64))
        x = self.rng.random(self.rows, "float32")
        model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True), jit_compile=self.jit_compile)
        return Workload(model, x, x, self.batch)

    def agent(self) -> Workload:
        hidden = [layers.Dense(self._width(128), "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input(self.shape), *hidden, layers.Dense(4)])
        return Workload(model, self.rng.random(self.rows, "float32"), None, self.batch)

    def own_loop(self) -> Workload:
        convolutions = [layers.Conv2D(self._width(each), 3, 2, activation="relu") for each in (32, 64, 128)]
        model = keras.Sequential([keras.Input(self.shape), *convolutions, layers.Flatten(), layers.Dense(10)])
        # The loop takes its optimizer and loss from here, and does not scale the loss.
        model.compile("adam", _crossentropy(), jit_compile=self.jit_compile, auto_scale_loss=False)
        return Workload(model, self.rng.random(self.rows, "float32"), self._labels(model), self.batch)

    def gpt2_generate(self) -> Workload:
        models = importlib.import_module("keras_hub").models
        backbone = models.GPT2Backbone(self._width(50257), 12, 12, self._width(768), self._width(3072))
        model = models.GPT2CausalLM(backbone, preprocessor=None)
        model.compile(sampler="greedy", jit_compile=self.jit_compile)
        return Workload(model, np.zeros(self.rows), None, self.batch)

    def _application(self, make: Callable[..., Any]) -> Any:
        inputs = keras.Input(self.shape, dtype="uint8")
        body = make(weights=None, input_shape=self.shape, classes=100, classifier_activation=None)
        return keras.Model(inputs, body(layers.Rescaling(1 / 255)(inputs)))

    def _classifier(self, model: Any, x: Any, optimizer: str = "adam") -> Workload:
        model.compile(optimizer, _crossentropy(), metrics=["accuracy"], jit_compile=self.jit_compile)
        return Workload(model, x, self._labels(model), self.batch)

    def _images(self) -> Any:
        return self.rng.integers(0, 256, self.rows, "uint8")

    def _tokens(self, vocabulary: int) -> Any:
        return self.rng.integers(0, vocabulary, self.rows, "int32")

    def _labels(self, model: Any) -> Any:
        _, *shape, classes = model.output_shape
        return self.rng.integers(0, classes, (self.rows[0], *shape))

    def _width(self, full: int) -> int:
        return full // self.narrowing


def _crossentropy() -> Any:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _encoder_block(x: Any, heads: int) -> Any:
    width = x.shape[-1]
    attended = layers.MultiHeadAttention(heads, width // heads, dropout=0.1)(x, x)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
    hidden = layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))
    return layers.LayerNormalization()(x + layers.Dropout(0.1)(hidden))


class _AddPositions(layers.Layer):
    __module__ = _USERS

    def build(self, shape: tuple[int, ...]) -> None:
        self.positions = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x: Any) -> Any:
        return x + self.positions


class _Vae(keras.Model):
    __module__ = _USERS

    def __init__(self, side: int, narrow: int, wide: int) -> None:
        super().__init__()
        down = [layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (narrow, wide)]
        grid = [layers.Dense(side * side * wide, "relu"), layers.Reshape((side, side, wide))]
        up = [layers.Conv2DTranspose(width, 3, 2, "same", activation="relu") for width in (wide, narrow)]
        self.encode = keras.Sequential([*down, layers.Flatten(), layers.Dense(16)])
        self.decode = keras.Sequential([*grid, *up, layers.Conv2D(1, 3, padding="same")])
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x: Any) -> Any:
        mean, log_variance = ops.split(self.encode(x), 2, axis=-1)
        self.add_loss(0.01 * ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance - 1))
        return self.decode(mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds))
