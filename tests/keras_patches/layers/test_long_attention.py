"""Attention that takes its queries a block at a time. The limits are lowered, so that short sequences count as long."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_dml
from keras_dml.ops.composite import attention
from tests.keras_patches.layers.test_layers import PAIRS, floats, same_on_both
from tests.training import assert_close, check_layer, fit, gradients, on


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    """Of two queries each."""
    for name, value in {"_LONG": 0, "_WHOLE": 0, "_BLOCK": 0, "_FEWEST": 2}.items():
        monkeypatch.setattr(attention, name, value)
    seen, apply = [], attention._Block.apply
    monkeypatch.setattr(attention._Block, "apply", lambda *args: seen.append(1) or apply(*args))
    yield
    assert seen


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, PAIRS, PAIRS[:, :1]], ids=["none", "pairs", "keys"])
def test_masks(mask, causal, dropout):
    options = {"attention_mask": mask, "use_causal_mask": causal}
    check_layer(lambda: layers.GroupQueryAttention(4, 4, 2, dropout), floats(4, 5, 6), floats(4, 5, 3), **options)


def test_second_derivatives():
    check_layer(lambda: layers.MultiHeadAttention(2, 2, dropout=0.1), *[floats(2, 5, 3)] * 2, second_order=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3)])
def test_a_bias_and_causality(dtype, tolerance):
    def run():
        x, bias = (ops.convert_to_tensor(floats(*shape), dtype).requires_grad_() for shape in [(2, 5, 2, 4), (2, 5, 5)])
        found = [ops.dot_product_attention(x, x, x, **each) for each in ({"bias": bias[None]}, {"is_causal": True})]
        return found, gradients(found, [x, bias])

    same_on_both(run, tolerance)


def test_each_block_has_its_own_dropout_and_the_same_in_both_passes():
    """With equal scores and the identity for values, the result is the factors."""
    layer = layers.MultiHeadAttention(1, 64, dropout=0.5, seed=1)
    layer.build((1, 6, 64), (1, 64, 64))
    value = ops.eye(64)[None, :, None].requires_grad_()
    result, _ = layer._compute_attention(ops.zeros((1, 6, 1, 64)), value.detach(), value, training=True)
    kept = result[0, :, 0].detach().cpu() > 0
    assert len({tuple(row) for row in kept.tolist()}) == 6 and 0.4 < kept.float().mean() < 0.6
    assert_close(torch.autograd.grad(result.sum(), value)[0][0, :, 0, 0], result.sum((0, 1, 2)))


@pytest.mark.parametrize("executor", ["command-list", "fused"])
def test_it_is_recorded(executor, monkeypatch):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", executor)

    def run(device):
        with on(device):
            keras.utils.set_random_seed(0)
            x = keras.Input((5, 3))
            model = keras.Model(x, layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
            model.compile("sgd", "mse")
            return model, fit(model, floats(2, 5, 3), floats(2, 5, 3), 5)

    with keras_dml.track() as report:
        (model, losses), (_, expected) = run("adapter"), run("cpu")
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert model.train_function.replays == 3 and not report.fallbacks
