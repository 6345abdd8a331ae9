"""Keras's own rematerialization."""

import gc

import keras
import numpy as np
import pytest
from keras import layers

from keras_dml.ops.composite import activations
from keras_dml.tensors import sharing
from tests.training import assert_close, fit

pytestmark = pytest.mark.keras
X = np.random.default_rng(0).standard_normal((8, 5, 7), "float32")


def network(mode, dtype=None, jit_compile="auto"):
    keras.utils.set_random_seed(0)
    with keras.RematScope(mode=mode):
        body = [layers.Dense(3, dtype=dtype), layers.Activation("relu", dtype=dtype), layers.Dense(1, dtype=dtype)]
        model = keras.Sequential([keras.Input(X.shape[1:]), *body])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    return model


@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_a_layer_is_repeated_in_its_own_precision(jit_compile):
    plain, repeated = (network(mode, "mixed_float16", jit_compile) for mode in (None, "full"))
    assert_close(*([fit(model, X, X[..., :1], 4), model.weights] for model in (repeated, plain)))


def test_a_repeated_relu_leaves_no_garbage(monkeypatch):
    monkeypatch.setattr(activations, "SMALL", 0)
    x = keras.ops.convert_to_tensor(X).requires_grad_()

    def garbage():
        gc.collect()
        gc.disable()
        try:
            keras.remat(keras.ops.relu)(x).sum().backward()
            return sharing.tensors_on(lambda each: each.shape == X.shape and each.grad_fn is not None)
        finally:
            gc.enable()

    garbage()  # The first imports much of torch.
    assert not garbage()
