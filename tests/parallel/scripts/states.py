"""Layers that write state of their own. Each case trains with batches of a given size."""

import os

import keras
import numpy as np
import torch
from keras import layers, ops

RANK = int(os.environ.get("RANK", 0))
rng = np.random.default_rng(3)
X = rng.standard_normal((37, 3), "float32")  # The last step has four rows for one worker, and one for the other.
X[13, 0] = 9  # Only worker 1 sees it.
Y = rng.standard_normal((37, 1), "float32")


class Centering(layers.Layer):
    def build(self, shape):
        state = {"initializer": "zeros", "trainable": False}
        self.center = self.add_weight(shape=shape[1:], **state)
        self.steps = self.add_weight(shape=(), dtype="int32", **state)
        self.rows = self.add_weight(shape=(), dtype="int32", aggregation="sum", **state)
        self.has_outlier = self.add_weight(shape=(), dtype="bool", **state)
        self.sample = self.add_weight(shape=shape[1:], aggregation="only_first_replica", **state)

    def call(self, x, training=False):
        centered = x - self.center
        if training:
            self.center.assign(0.5 * self.center + 0.5 * ops.mean(x, 0))
            self.steps.assign_add(1)
            self.rows.assign_add(x.shape[0])
            self.has_outlier.assign(ops.logical_or(self.has_outlier, ops.any(x > 8)))
            self.sample.assign(x[0])
        return centered


class Level(torch.nn.Module):
    """It starts from another value on each worker."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.full((3,), float(RANK)))

    def forward(self, x):
        shifted = x - self.level
        if self.training:
            self.level.lerp_(x.detach().mean(0), 0.5)
        return shifted


def network(*first, kind=keras.Sequential):
    keras.utils.set_random_seed(RANK)
    model = kind([keras.Input((3,)), *first, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def state_of(model):
    return model.get_weights(), model.layers[1].module.level.cpu().numpy()


def own_state(size):
    model = network(Centering(), layers.TorchModuleWrapper(Level()))
    before = model.evaluate(X, Y, batch_size=size, verbose=0)
    for rows in (37, 35):  # Then the other worker has nothing left.
        model.fit(X[:rows], Y[:rows], batch_size=size, shuffle=False, verbose=0)
    assert model.train_function.replays >= 2
    rows = slice(8) if size == 8 else slice(5 * RANK, 5 + 3 * RANK)
    model.train_on_batch(X[rows], Y[rows])
    return before, state_of(model)


def moving_means(size):
    """Unlike the variances, they are those of the whole batch."""
    norm = layers.BatchNormalization(momentum=0.5)
    torch_norm = torch.nn.BatchNorm1d(3)
    for layer in (norm, layers.TorchModuleWrapper(torch_norm)):
        network(layer).fit(X[:22], Y[:22], batch_size=size, shuffle=False, verbose=0)
    return norm.moving_mean.numpy(), torch_norm.running_mean.cpu().numpy()


CASES = own_state, moving_means


class Unseen(Level):
    def forward(self, x):
        self.level.data.add_(x.detach().mean(0))
        return x


class Silent(keras.Sequential):
    def train_step(self, data):
        super().train_step(data)
        return {}


def without_logs():
    """The state after an epoch whose steps log nothing."""
    model = network(layers.BatchNormalization(), layers.TorchModuleWrapper(Unseen()), kind=Silent)
    model.fit(X[:32], Y[:32], batch_size=4, verbose=0)
    return state_of(model)
