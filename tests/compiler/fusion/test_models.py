"""Keras's steps give the same results when they are fused, from far fewer kernels."""

import keras
import numpy as np
import pytest

import keras_dml
from keras_dml.compiler.passes import expand
from keras_dml.executors import autotune, plan_cache
from keras_dml.primitives.convolutions import Convolution
from tests.compiler.fusion import models
from tests.compiler.fusion.comparing import use_target
from tests.training import assert_close, distance


@pytest.fixture
def graphs(monkeypatch):
    """Each graph before and after. Small tensors count as large, and so take the paths of real ones."""
    seen, cached = [], plan_cache.cached
    use_target(monkeypatch, cached_elements=512)

    def watched(graph, *args):
        seen.append((expand(graph), (yield from cached(graph, *args))))
        return seen[-1][1]

    monkeypatch.setattr(plan_cache, "cached", watched)
    return seen


@pytest.mark.parametrize("name", models.MODELS)
def test_training_and_predicting(name, monkeypatch, graphs):
    if name == "residual":
        monkeypatch.setattr(autotune, "_choice", lambda site, contest: site.candidates[0])
    (actual, executors), (expected, _) = (models.train(name, each, monkeypatch) for each in ("fused", "python"))
    assert executors == {"fused list"}
    assert_close(actual, expected, 1e-5)
    assert all(len(after.instructions) < 0.6 * len(before.instructions) for before, after in graphs)
    kinds = {each.name for _, after in graphs for each in after.instructions}
    assert name != "residual" or ("fused matmul" in kinds and "convolution" not in kinds)


def test_a_depthwise_block_needs_no_transposes(monkeypatch, graphs):
    models.train("mobile", "fused", monkeypatch)
    instructions = graphs[0][1].instructions
    loops = [loop for each in instructions if "fused" in each.name for loop in each.op.program.loops]
    assert sum(loop.size >= 4 * 6 * 6 * 24 for loop in loops) >= 6 and not any(loop.row for loop in loops)
    left = [Convolution(*each.args, *each.writes) for each in instructions if each.name == "convolution"]
    assert not any(each.groups > 1 and each.weight.shape[:2] == (each.groups, 1) for each in left)


def test_a_step_of_an_lstm_is_one_kernel(monkeypatch, graphs):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "fused")
    for steps in (70, 80):
        model = keras.Sequential([keras.Input((steps, 12)), keras.layers.LSTM(16)])
        model.predict(np.ones((12, steps, 12), "float32"), batch_size=4, verbose=0)
    assert len(graphs[1][1].instructions) - len(graphs[0][1].instructions) <= 11


def test_two_directions_share_their_kernels(monkeypatch, graphs):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "fused")
    x, found = np.random.default_rng(0).normal(size=(12, 80, 12)).astype("float32"), []
    for steps in (70, 80):
        model = keras.Sequential([keras.Input((steps, 12)), keras.layers.Bidirectional(keras.layers.LSTM(16))])
        found = model.predict(x[:, :steps], batch_size=4, verbose=0)
    assert_close(found, model(x), 1e-5)
    assert len(graphs[1][1].instructions) - len(graphs[0][1].instructions) <= 11


def test_mixed_float16_lowers_its_scale_in_the_same_steps(monkeypatch):
    """It pools by averages. One last bit can move a maximum, which moves the weights by 0.008."""
    monkeypatch.setattr(keras.layers, "MaxPooling2D", lambda: keras.layers.AveragePooling2D(2))

    def train(executor):
        monkeypatch.setenv("KERAS_DML_EXECUTOR", executor)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=2.0**22)
        model, x = models.build("mobile", optimizer)
        model.fit(x, models.LABELS, batch_size=4, epochs=3, shuffle=False, verbose=0)
        return float(optimizer.dynamic_scale.numpy()), model.trainable_weights

    keras.config.set_dtype_policy("mixed_float16")
    try:
        with keras_dml.track() as report:
            (expected_scale, expected), (scale, weights) = train("python"), train("fused")
    finally:
        keras.config.set_dtype_policy("float32")
    assert report.executors == {"mobile.train_step": "fused list"}
    assert 2**10 < scale == expected_scale < 2**20 and distance(weights, expected) < 2e-3


def test_a_bad_token_is_still_an_error(monkeypatch):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "fused")
    model, x = models.build("transformer")
    model.predict(x, batch_size=4, verbose=0)
    function, replays = model.predict_function, model.predict_function.replays
    with pytest.raises(IndexError, match="out of range"):
        model.predict(x[:4] + 19, verbose=0)
    assert function.replays == replays + 1 > 1
