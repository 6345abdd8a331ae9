"""A step that does not fit recomputes some of its results, and no bit changes."""

import random

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_dml
from keras_dml import engines
from keras_dml.compiler.passes.recipes import Recipes
from keras_dml.compiler.passes.recomputation import recompute
from keras_dml.compiler.record.recording import record
from keras_dml.compiler.verifier import verify
from keras_dml.executors import fitting, tiered
from keras_dml.executors.command_list import arena, lazy_outputs
from keras_dml.executors.interpreter import Interpreter
from keras_dml.executors.tiers import COMMAND_LIST, PYTHON, TIERS
from keras_dml.jit import replayed
from keras_dml.runtime import errors, queues, usage
from tests.compiler import test_random_programs as programs
from tests.compiler.steps import Trainer, assert_like_the_cpu
from tests.training import arrays, assert_equal


def squeezed(graph, copies_inputs=True):
    """The graph in the least memory, at any cost."""
    recipes, limit, least = Recipes(graph, copies_inputs), fitting.peak(graph), graph
    while found := recompute(recipes, limit := limit * 0.9, most_extra=20):
        least = found.graph
    return verify(least)


def long_lived(seed, state, weight, inputs):
    """A random program whose every tensor is used again at its end, when much of what it came from has changed."""
    rng = random.Random(seed)
    pool = [*state, *inputs]
    for _ in range(30):
        a = rng.choice(pool[-4:] if rng.random() < 0.5 else pool)
        b = rng.choice([x for x in pool if x.shape == a.shape]).to(a.dtype)
        kind = rng.choices([programs.ALIASES, programs.FUNCTIONS, programs.WRITES], [1, 6, 2])[0]
        pool.append(rng.choice(kind)(a, b))
    rng.shuffle(pool)
    return [torch.stack([x.flatten().cumsum(0, dtype=torch.float32).sum() for x in pool])]


@pytest.mark.parametrize("tier", TIERS, ids=lambda tier: tier.name)
def test_random_programs_of_views_and_writes(tier, device, monkeypatch):
    repeated = []

    def lower(graph):
        smaller = squeezed(graph := tier.lower(graph), tier is not PYTHON)
        repeated.append(len(smaller.instructions) > len(graph.instructions))
        return tier.executor(smaller)

    monkeypatch.setattr(programs, "program", long_lived)
    assert sum(programs.check(seed, device, lower) for seed in range(32)) >= 10
    assert sum(repeated) >= 3


def test_an_input_that_is_also_state_is_not_read_again_once_that_has_changed(device):
    state = torch.ones(64, device=device)

    def step(given):
        early = [given[0] * factor for factor in (2, 3, 4, 5)]
        state.add_(1)
        return [sum(x.cumsum(0)[-1] for x in early)]

    graph = PYTHON.lower(record(step, [state.clone()], []).graph)
    assert fitting.peak(squeezed(graph)) < fitting.peak(squeezed(graph, copies_inputs=False))
    assert Interpreter(squeezed(graph, copies_inputs=False))([state])[0].item() == 14 * 64 * 2


def test_it_keeps_to_the_limit_and_spares_the_matmuls(device):
    weight = torch.ones(512, 512, device=device)

    def step(given):
        products = [given[0] @ weight for _ in range(4)]
        cheap = [x.tanh() for x in products]
        return [sum((a.cumsum(0) * b).sum() for a, b in zip(cheap[::-1], products[::-1], strict=True))]

    graph = COMMAND_LIST.lower(record(step, [torch.ones(512, 512, device=device)], []).graph)
    found = recompute(Recipes(graph, True), limit := 0.75 * fitting.peak(graph))
    before, after = ([x.name for x in each.instructions] for each in (graph, found.graph))
    assert fitting.peak(found.graph) <= limit and found.extra > 0
    assert after.count("mm") == before.count("mm") == 4 and after.count("tanh") > before.count("tanh")
    assert recompute(Recipes(graph, True), 1 << 20) is None


def leave_free(monkeypatch, device, size):
    """As if the adapter had so many bytes beside the model's own."""
    arena.of(queues.of(device)).release()
    monkeypatch.setattr(usage, "free", lambda index: size - arena.size(device))
    monkeypatch.setattr(arena, "PRIVATE", 0)
    monkeypatch.setattr(fitting, "_SMALL", 0)


class Noisy(layers.Layer):
    def call(self, x):
        return x + 0.1 * torch.randn_like(x)

    def compute_output_shape(self, shape):
        return shape


def network(*more):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((16, 16, 3))
    x = layers.Conv2D(8, 1)(x)
    for _ in range(4):
        y = layers.BatchNormalization()(layers.DepthwiseConv2D(2, padding="same")(x))
        x = layers.Activation("tanh")(x + layers.Dropout(0.2)(layers.ReLU()(y)))
    for each in more:
        x = each(x)
    model = keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)), name="mine")
    model.compile("adam", "mse")
    return model


def history(model, batches=(32, 32, 32)):
    x = np.random.default_rng(0).standard_normal((32, 16, 16, 3), "float32")
    losses = [model.train_on_batch(x[:rows], x[:rows, 0, 0]) for rows in batches]
    return arrays([losses, model.variables, model.optimizer.variables, [x.value.grad for x in model.trainable_weights]])


@pytest.mark.keras
@pytest.mark.parametrize("executor", ["python", "command-list", "fused"])
def test_training_has_the_same_bits_with_its_draws_and_moving_statistics(executor, device, monkeypatch):
    monkeypatch.setenv(tiered.VARIABLE, executor)
    monkeypatch.setattr(replayed, "_LARGE_BATCH", 0)
    expected = history(network(Noisy()))
    roomy = keras_dml.report(reset=True)
    leave_free(monkeypatch, device, free := int(0.8 * roomy.costs["mine.train_step"].bytes) + (512 << 10))
    assert_equal(history(network(Noisy())), expected)
    report = keras_dml.report()
    assert report.costs["mine.train_step"].bytes < min(free, roomy.costs["mine.train_step"].bytes)
    assert not roomy.recomputed and 0 < report.to_dict()["recomputed"]["mine.train_step"] < 0.5
    assert "recomputes" in str(report) and "recomputes" not in str(roomy)


class Counting(layers.Layer):
    calls = 0

    def call(self, x):
        self.calls += 1
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.keras
@pytest.mark.parametrize("more", [list, lambda: [Counting()]], ids=["new shapes", "never replayed"])
def test_calls_that_are_not_replayed_are_planned_too_if_they_would_not_fit(more, device, monkeypatch):
    monkeypatch.setattr(replayed, "_LARGE_BATCH", 0)
    batches = 32, 31, 30, 29, 28
    expected = history(network(*more()), batches)
    peaks, call = [], Interpreter.__call__
    monkeypatch.setattr(Interpreter, "__call__", lambda self, x: [peaks.append(self.costs[1]), call(self, x)][1])
    leave_free(monkeypatch, device, free := 4 << 20)
    assert_equal(history(network(*more()), batches), expected)
    assert len(large := [x for x in peaks if x > free / 2]) == len(batches) and max(large) <= free


@pytest.mark.keras
def test_what_cannot_fit_fails_before_anything_has_changed(device, monkeypatch):
    monkeypatch.setattr(replayed, "_LARGE_BATCH", 0)
    model = network()
    before = arrays(model.variables)
    leave_free(monkeypatch, device, 512 << 10)
    with pytest.raises(torch.OutOfMemoryError, match="Even with recomputation, a step needed more"):
        history(model)
    assert_equal(model.variables, before)


class SetByItsFirstBatch(layers.Layer):
    def build(self, shape):
        self.shift = self.add_weight(shape[-1:], "zeros", trainable=False)
        self.scale = None

    def call(self, x, training=False):
        if training and self.scale is None:
            self.shift.assign(x.mean((0, 1, 2)))
            self.scale = x.detach().std()
        return (x - self.shift) / (1 if self.scale is None else self.scale)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.keras
@pytest.mark.parametrize("free", [1400 << 10, 512 << 10], ids=["its forward pass fits", "not even that"])
def test_what_a_layer_takes_from_a_batch_that_does_not_fit_is_not_lost_in_silence(free, device, monkeypatch):
    monkeypatch.setattr(replayed, "_LARGE_BATCH", 0)
    history(network(expected := SetByItsFirstBatch()), [32])
    model = network(layer := SetByItsFirstBatch())
    before = arrays(model.trainable_variables)
    leave_free(monkeypatch, device, free)
    with pytest.raises(torch.OutOfMemoryError, match="Even with recomputation") as failure:
        history(model)
    assert_equal(model.trainable_variables, before)
    assert ("make the model anew" in str(failure.value)) == (free < 1 << 20)
    if free > 1 << 20:
        assert_equal([layer.shift, layer.scale], [expected.shift, expected.scale])


@pytest.mark.keras
def test_nor_is_it_if_another_program_takes_the_memory_in_the_middle_of_the_step(device, monkeypatch):
    def fail(interpreter, inputs):
        raise errors.out_of_memory(None, device)

    monkeypatch.setattr(replayed, "_LARGE_BATCH", 0)
    model = network(SetByItsFirstBatch())
    monkeypatch.setattr(Interpreter, "__call__", fail)
    with pytest.raises(torch.OutOfMemoryError, match="make the model anew"):
        history(model)


def test_gradients_wait_on_the_host_if_the_adapter_has_no_room_for_them(device, monkeypatch, counters):
    def history(device):
        one, other = Trainer(device, width=24).record(), Trainer(device, depth=3).record()
        losses = [one()]
        before = counters().read_bytes
        losses.append(other())
        assert str(device) == "cpu" or counters().read_bytes - before >= 2 * 24 * 24 * 4
        return [*losses, one.weights[0].grad, one.weights[1].grad]

    arena.of(queues.of(device)).release()
    monkeypatch.setattr(arena, "PRIVATE", 0)
    monkeypatch.setattr(lazy_outputs, "_PIECE", 1024)
    monkeypatch.setattr(lazy_outputs.LazyOutputs, "_on_device", lambda self: None)
    assert_like_the_cpu(history, device)


SCRIPT = """
import keras, keras_dml.software, numpy as np
from keras import layers

keras_dml.software.skip_kernels(True)
inputs = keras.Input((64, 64, 3))
x = layers.Conv2D(32, 1)(inputs)
for _ in range(12):
    x = x + layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(32, 3, padding="same")(x)))
model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)), name="mine")
model.compile("adam", "mse")
x, y = np.zeros((110, 64, 64, 3), "float32"), np.zeros(110)
model.fit(x, y, batch_size=24, validation_split=0.2, verbose=0)
report = keras_dml.report()
assert report.executors["mine.train_step"] == "command list" and report.recomputed["mine.train_step"], report
assert all(each.value.grad.cpu().shape == each.shape for each in model.trainable_weights)
"""


@pytest.mark.parametrize(
    "is_tiled", [True, pytest.param(False, marks=pytest.mark.engine("torch-directml"))], ids=["default", "untiled"]
)
def test_a_step_of_450_mib_trains_in_256_with_a_short_batch_and_validation(is_tiled, run_python, counters):
    keeps_back = engines.current().name == "torch-directml" and is_tiled and keras_dml.memory_stats()["allocated"]
    settings = {"SOFTDML_MEMORY_MB": str(256 + 225 * bool(keeps_back)), "SOFTDML_STRICT": None}
    run_python(SCRIPT, settings | ({} if is_tiled else {"SOFTDML_TILED": "0"}))
