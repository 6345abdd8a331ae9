"""A step in mixed_float16 passes its trial although its rounding differs, and fails it if a kernel is wrong."""

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_dml
from keras_dml import caches
from keras_dml.compiler.record.recording import record
from keras_dml.executors import tiered
from keras_dml.executors.command_list import programs
from keras_dml.executors.tiers import FUSED_LIST, PYTHON
from keras_dml.executors.validation import self_test, trial
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.ir.nodes import Op


@pytest.fixture(autouse=True)
def in_float16(monkeypatch, tmp_path, device):
    self_test.require(device, FUSED_LIST)
    monkeypatch.setenv(tiered.VARIABLE, "fused")
    monkeypatch.setenv(caches.VARIABLE, str(tmp_path))
    monkeypatch.setattr(programs, "_made", {})
    monkeypatch.setattr(tiered, "_CHANCES", 1)
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


def train_a_transformer():
    keras.utils.set_random_seed(0)
    x = layers.Embedding(50, 64)(tokens := keras.Input((16,), dtype="int32"))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(3, dtype="float32")(x[:, 0]), name="encoder")
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = np.random.default_rng(0).integers(0, 50, (80, 16), "int32")
    with keras_dml.track() as report:
        model.fit(data, data[:, 0] % 3, batch_size=8, verbose=0)
    return report.executors


def test_a_transformer_stays_fused():
    assert train_a_transformer() == {"encoder.train_step": "fused list"}


def test_noise_is_measured_with_a_nudge_that_outlasts_a_cast(device):
    """The result is the rounding error of a sum, and float16 holds the weights exactly."""
    weight = (torch.arange(1, 65) / 64).to(device)
    counts = torch.randint(100, (67, 64), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(device)

    def step(inputs):
        y = (inputs[0].half() * weight.half()).float().sqrt()
        return [(y - y.mean()).sum()]

    graph = record(step, [counts], []).graph
    reference, candidate = PYTHON.build(graph), FUSED_LIST.build(graph)
    assert reference([counts])[0].item() != candidate([counts])[0].item()
    trial.run(graph, [counts], candidate, reference, rounds=True)


@pytest.mark.parametrize(("op", "factor"), [(Op.GELU, 1.05), (Op.EXP, 1.05), (Op.ERF, 1.2)])
def test_a_kernel_that_is_a_little_off_is_caught(op, factor, monkeypatch):
    """erf is one term of a gradient. The loss scaler skips the first steps, which so hide it."""
    right = FORMULAS[op]
    monkeypatch.setitem(FORMULAS, op, lambda x: right(x) * factor)
    with pytest.raises(RuntimeError, match="gave other numbers"):
        train_a_transformer()
