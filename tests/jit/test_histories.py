"""A random small model, and a random history of things done to it, give the same on the CPU, eagerly and replayed."""

import contextlib
import random

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from keras_dml.jit import cache
from keras_dml.keras_patches.optimizers import flat_state
from tests.training import arrays, assert_close, assert_equal, on, randomize

pytestmark = [pytest.mark.keras, pytest.mark.filterwarnings("ignore::UserWarning")]
DATA = np.random.default_rng(0)
TOKENS, LABELS = DATA.integers(0, 6, (12, 3)), DATA.integers(0, 3, 12)

# Each takes and gives (batch, 3, 4). None draws random numbers, which differ from the CPU's.
BLOCKS = [
    lambda x: layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))(x),
    lambda x: layers.Dense(4, "silu", kernel_constraint=keras.constraints.MaxNorm(1.0))(x),
    lambda x: layers.BatchNormalization(momentum=0.5, epsilon=0.1)(x),
    lambda x: layers.LayerNormalization(epsilon=0.1)(x),
    lambda x: layers.LSTM(4, return_sequences=True)(x),
    lambda x: layers.GRU(4, return_sequences=True)(x),
    lambda x: x + layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    lambda x: layers.Reshape((3, 4))(layers.Conv2D(2, 3, padding="same")(layers.Reshape((3, 2, 2))(x))),
    lambda x: layers.ActivityRegularization(l2=0.01)(x),
    lambda x: (shared := layers.Dense(4, "tanh"))(shared(x)),
]
# The large epsilons keep the rounding in a gradient of nearly 0 from becoming a whole step.
OPTIMIZERS = [
    lambda **options: optimizers.SGD(0.05, **options),
    lambda **options: optimizers.SGD(0.05, momentum=0.6, nesterov=True, **options),
    lambda **options: optimizers.Adam(0.02, epsilon=0.01, amsgrad=True, **options),
    lambda **options: optimizers.RMSprop(0.01, epsilon=0.01, momentum=0.5, **options),
    lambda **options: optimizers.Adagrad(0.05, **options),
    lambda **options: optimizers.Adamax(0.02, epsilon=0.01, **options),
    lambda **options: optimizers.LossScaleOptimizer(optimizers.SGD(0.05, momentum=0.5, **options), 4.0, 3),
]
OPTIONS = [
    {},
    {"clipnorm": 0.1},
    {"global_clipnorm": 0.2},
    {"clipvalue": 0.02},
    {"weight_decay": 0.1},
    {"gradient_accumulation_steps": 2},
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
]


class History:
    """Every method whose name starts with `do_` is something that a program may do to its model."""

    def __init__(self, seed, jit_compile, folder, undo):
        self.rng, self.jit_compile, self.folder, self.undo = random.Random(seed), jit_compile, folder, undo
        self.handles, self.heard, self.replays = [], [], 0
        x = tokens = keras.Input((3,), dtype="int32")
        x = layers.Embedding(6, 4)(x)
        for block in self.rng.choices(BLOCKS, k=2):
            x = block(x)
        x = layers.Rescaling([1.0, 1.0, 1.0, 1.0], np.zeros(4, "float32"), name="scale")(x)
        self.model = randomize(keras.Model(tokens, layers.Dense(3, name="head")(layers.Flatten()(x))))
        self.do_compile()

    def run(self, length):
        changes = sorted(name for name in vars(History) if name.startswith("do_"))
        seen = [self.single_batches(), self.fit()]
        for _ in range(length):
            for name in self.rng.choices(changes, k=self.rng.randint(1, 2)):
                getattr(self, name)()
            use = self.rng.choice([self.fit, self.fit, self.evaluate, self.predict, self.single_batches])
            seen.append(arrays([use(), self.model.losses, self.model.weights, self.model.optimizer.variables]))
        self.count_replays()
        return [seen, arrays(self.heard)]

    def count_replays(self):
        functions = (self.model.train_function, self.model.test_function, self.model.predict_function)
        self.replays += sum(getattr(each, "replays", 0) for each in functions)

    def batch_size(self):
        return self.rng.choice([3, 3, 3, 5])

    def fit(self):
        weights = self.rng.choice([None, None, np.linspace(0, 2, 12)])
        options = {"sample_weight": weights, "shuffle": False, "verbose": self.rng.choice([0, 1])}
        return self.model.fit(TOKENS, LABELS, self.batch_size(), **options).history

    def evaluate(self):
        return [self.model.evaluate(TOKENS, LABELS, self.batch_size(), verbose=0) for _ in range(2)]

    def predict(self):
        return [self.model.predict(TOKENS, self.batch_size(), verbose=0) for _ in range(2)]

    def single_batches(self):
        return [self.model.train_on_batch(TOKENS[at : at + 3], LABELS[at : at + 3]) for at in range(4)]

    def layer(self):
        return self.rng.choice([each for each in self.model.layers if each.weights and each.name != "head"])

    def weight(self):
        return self.rng.choice(self.model.trainable_weights)

    def inner(self):
        return getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)

    def do_compile(self):
        self.count_replays() if self.model.compiled else None
        optimizer = self.rng.choice(OPTIMIZERS)(**self.rng.choice(OPTIONS))
        self.model.trainable = True
        optimizer.build(self.model.trainable_weights)
        loss, metric = keras.losses.SparseCategoricalCrossentropy(True), keras.metrics.SparseCategoricalCrossentropy
        self.model.compile(optimizer, loss, metrics=[metric(from_logits=True)], jit_compile=self.jit_compile)

    def do_freeze_or_thaw(self):
        layer = self.layer()
        layer.trainable = not layer.trainable or self.inner().use_ema  # Keras cannot average a part of a model.

    def do_clip(self):
        kinds = ["clipnorm", "global_clipnorm", "clipvalue"]
        vars(self.inner()).update(dict.fromkeys(kinds) | {self.rng.choice(kinds): self.rng.choice([None, 0.05, 0.2])})

    def do_set_the_rate(self):
        self.inner().learning_rate = self.rng.choice([0.01, 0.03])

    def do_set_weights(self):
        layer = self.layer()
        layer.set_weights([each * 0.9 for each in layer.get_weights()])

    def do_edit_a_weight_in_place(self):
        self.weight().value.data.mul_(0.9)

    def do_rebind_a_weight(self):
        value = self.weight().value
        value.data = value.detach() * 0.9

    def do_rebind_a_slot(self):
        value = self.rng.choice(self.inner().variables[2:] or self.model.weights).value
        value.data = value.detach() * 0.5

    def do_assign_a_slot(self):
        slot = self.rng.choice(self.inner().variables[2:] or self.model.weights)
        slot.assign(slot * 0.5)

    def do_edit_a_list(self):
        self.model.get_layer("scale").scale[self.rng.randrange(4)] = self.rng.choice([0.5, 1.5])

    def do_edit_an_array(self):
        offset = self.model.get_layer("scale").offset
        offset[self.rng.randrange(4)] = self.rng.choice([-0.25, 0.25])

    def hook(self, handle):
        self.handles.append(self.undo.enter_context(handle))

    def do_hook_a_gradient(self):
        factor = self.rng.choice([0.0, 0.5])
        self.hook(self.weight().value.register_hook(lambda grad: grad * factor))

    def do_hook_a_layer(self):
        factor = self.rng.choice([0.5, 1.5])
        self.hook(self.model.get_layer("head").register_forward_hook(lambda layer, args, result: result * factor))

    def do_remove_the_hooks(self):
        while self.handles:
            self.handles.pop().remove()

    def do_change_an_activation(self):
        self.model.get_layer("head").activation = self.rng.choice([keras.activations.tanh, keras.activations.linear])

    def do_call_it_directly(self):
        training = self.rng.choice([False, True])
        self.heard += [ops.convert_to_numpy(self.model(TOKENS[at : at + 2], training=training)) for at in range(3)]

    def do_save_and_load_the_weights(self):
        self.model.save_weights(self.folder / "model.weights.h5")
        self.fit()
        self.model.load_weights(self.folder / "model.weights.h5")

    def do_save_and_load(self):
        self.count_replays()
        self.model.trainable = True
        self.model.save(self.folder / "model.keras")
        self.model = keras.saving.load_model(self.folder / "model.keras")


def outcome(seed, device, jit_compile, folder):
    with on(device), contextlib.ExitStack() as undo:
        keras.utils.set_random_seed(seed)
        history = History(seed, jit_compile, folder, undo)
        return history.run(6), history.replays


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 6)) for seed in range(120)])
def test_history(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "RECORDING", 0)  # Or so short a history could pay for only two recordings.
    monkeypatch.setattr(cache, "CHANGE", 0)
    monkeypatch.setattr(cache, "FOLLOWING", 0)
    monkeypatch.setattr(cache, "_HOT", 0)
    if seed % 3 == 0:  # So that these variables are grouped as a large model's are.
        monkeypatch.setattr(flat_state, "_ALONE", 20)
        monkeypatch.setattr(flat_state, "_GROUP", 24)
    expected, _ = outcome(seed, "cpu", False, tmp_path)
    eager, _ = outcome(seed, "adapter", False, tmp_path)
    replayed, replays = outcome(seed, "adapter", ["auto", True][seed % 2], tmp_path)
    assert_close(eager, expected, 1e-4)
    assert_equal(replayed, eager)
    assert replays
    if seed % 6 == 0 or seed >= 6:
        monkeypatch.setenv("KERAS_DML_EXECUTOR", "fused")
        assert_close(outcome(seed, "adapter", True, tmp_path)[0], eager, 1e-4)
