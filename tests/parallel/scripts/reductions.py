"""Losses and logs that are no plain mean over rows. Each case trains with batches of a given size."""

import os

import keras
import numpy as np
import torch
from keras import layers, losses, ops

import keras_dml

RANK = int(os.environ.get("RANK", 0))
ROWS = 35  # The last step has three rows for one worker, and none for the other.
rng = np.random.default_rng(1)
TOKENS = rng.integers(1, 5, (ROWS, 6))
TOKENS[np.arange(ROWS) % 8 < 4, 2:] = 0  # Worker 0 has the short sequences,
TOKENS[8:12] = 0  # and once nothing but padding.
LABELS = rng.integers(0, 3, (ROWS, 6))
X = rng.standard_normal((ROWS, 3), "float32")
Y = rng.random((ROWS, 3), "float32")
WEIGHTS = (rng.random(ROWS, "float32") + np.arange(ROWS) % 8 // 4).astype("float32")


def seeded(model):
    draws = np.random.default_rng(2)
    model.set_weights([0.5 * draws.standard_normal(x.shape) for x in model.weights])
    return model


def trained(model, size, x, y, sample_weight=None, **options):
    """Then two rows more give the last step unequal shares."""
    common = {"sample_weight": sample_weight, "batch_size": size, "verbose": 0}
    history = model.fit(x, y, epochs=2, shuffle=False, **common, **options).history
    assert model.train_function.replays >= 2, keras_dml.report()
    x, y, common["sample_weight"] = keras.tree.map_structure(longer, (x, y, sample_weight))
    last = model.fit(x, y, shuffle=False, **common, **options).history
    return model.get_weights(), history, last, model.evaluate(x, y, return_dict=True, **common)


def longer(x):
    return x if x is None else np.concatenate([x, x[4:6]])


def every_reduction(size):
    """One output for each, with and without a mask, beside a regularizer."""
    tokens = keras.Input((6,), dtype="int32")
    vectors = keras.Input((3,))
    embedded = layers.Embedding(5, 3, mask_zero=True, embeddings_regularizer="l2")(tokens)
    hidden = layers.Dense(3, "tanh", activity_regularizer="l1")(vectors)
    kinds = ["sum", "sum_over_batch_size", "mean", "mean_with_sample_weight"]
    masked = [losses.SparseCategoricalCrossentropy(True, reduction=kind) for kind in kinds]
    plain = [losses.MeanSquaredError(kind) for kind in kinds]
    dice = losses.Dice()
    ignoring = losses.SparseCategoricalCrossentropy(True, ignore_class=0)
    sources = [embedded] * 5 + [hidden] * 4 + [ops.sigmoid(hidden)]
    outputs = [layers.Identity(name=f"out{at}")(x) for at, x in enumerate(sources)]
    model = seeded(keras.Model([tokens, vectors], outputs))
    loss_weights = [0.02, 1, 0.5, 2, 1, 0.1, 1, 0.5, 2, 1]
    model.compile(keras.optimizers.SGD(0.1), [*masked, ignoring, *plain, dice], loss_weights=loss_weights)
    weights = [WEIGHTS[:, None] * (1 + LABELS) / 4] * 5 + [WEIGHTS] * 4 + [None]
    return trained(model, size, [TOKENS, X], [LABELS] * 5 + [Y] * 5, weights)


def masked_loss(y_true, y_pred):
    counted = ops.cast(y_true != 0, "float32")
    return ops.sum(losses.sparse_categorical_crossentropy(y_true, y_pred, True) * counted) / ops.sum(counted)


def largest_logit(y_true, y_pred):
    return ops.max(y_pred)


def balanced(y_true, y_pred):
    """One value for each row, which depends on the others."""
    return ops.mean(ops.square(y_pred), (1, 2)) / (0.1 + ops.mean(ops.cast(y_true, "float32")))


def functions_of_the_whole_batch(size):
    model = seeded(keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(5, 3)]))
    model.compile(keras.optimizers.SGD(0.3), masked_loss, metrics=[largest_logit, balanced])
    results = trained(model, size, TOKENS, TOKENS % 3)
    alone = [model.test_on_batch(TOKENS[4:8], LABELS[4:8]) for _ in range(3 + RANK)][:3]
    model.compile(keras.optimizers.SGD(0.3), balanced)
    return results, alone, trained(model, size, TOKENS, TOKENS % 3, WEIGHTS)


class Penalized(layers.Dense):
    def call(self, x, training=None):
        y = super().call(x)
        self.add_loss(0.02 * ops.sum(y * y))
        self.add_loss([0.1 * ops.sum(y * y) / x.shape[0], 0.05 * ops.sum(ops.square(self.kernel))])
        if training:
            self.add_loss(0.03 * ops.abs(y[:, 0]))
        return y


def mean_square(x):
    return ops.mean(x * x)


def added_losses(size):
    model = seeded(keras.Sequential([keras.Input((3,)), Penalized(3, activity_regularizer=mean_square)]))
    loss = losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.SGD(0.1), loss)
    results = trained(model, size, X, LABELS[:, 0], class_weight={0: 1, 1: 3, 2: 0.5})
    model.compile(keras.optimizers.SGD(0.02), losses.MeanSquaredError("sum"))
    for start in (0, 8, 16):
        rows = slice(start, start + 8) if size == 8 else slice(start + 5 * RANK, start + 5 + 3 * RANK)
        model.train_on_batch(X[rows], Y[rows])
    model.compile(loss=losses.MeanSquaredError("none"))
    model.layers[0].add_loss = lambda loss: None  # Keras cannot add a number to a loss for each row.
    return results, model.get_weights(), model.evaluate(X, Y, batch_size=size, verbose=0)


def own_train_step(size):
    unlisted = keras.metrics.Mean()

    class Custom(keras.Sequential):
        def train_step(self, data):
            x, y = data
            self.zero_grad()
            loss = self.compute_loss(y=y, y_pred=(prediction := self(x)))
            loss.backward()
            with torch.no_grad():
                self.optimizer.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
            for metric in (self.mean, self.total, unlisted):
                metric.update_state(loss.detach())
            self.level.update_state(losses.MeanAbsoluteError()(y, prediction.detach()))
            self.rows.update_state(ops.sum(ops.ones_like(x[:, 0])))
            results = {name: getattr(self, name).result() for name in ("mean", "total", "level", "rows")}
            return results | {"unlisted": unlisted.result(), "last": prediction.detach().mean()}

    model = seeded(Custom([keras.Input((3,)), layers.Dense(3)]))
    model.mean = keras.metrics.Mean(name="a")
    model.level = keras.metrics.Mean(name="b")
    model.total = keras.metrics.Sum(name="c")
    model.rows = keras.metrics.Sum(name="d")
    model.compile(keras.optimizers.SGD(0.02), losses.MeanSquaredError("sum"), loss_weights=0.05)
    reset = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batch or model.level.reset_state())
    return trained(model, size, X, Y, callbacks=[reset])[:3]


CASES = every_reduction, functions_of_the_whole_batch, added_losses, own_train_step
