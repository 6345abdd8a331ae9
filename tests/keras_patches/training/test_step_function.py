"""A replayed step does what an eager one does, whatever changes between steps."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_dml
from keras_dml.jit import cache, recorder
from tests.training import arrays, assert_close, assert_equal, fit, on

pytestmark = pytest.mark.keras
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 4)).astype("float32"), RNG.integers(0, 3, 20)


def build(jit_compile="auto", extra=None, optimizer=None, kind=keras.Sequential, **options):
    keras.utils.set_random_seed(0)
    body = [layers.Dense(6, "relu"), layers.BatchNormalization(), layers.Dropout(0.25), *([extra()] if extra else [])]
    model = kind([keras.Input((4,)), *body, layers.Dense(3, "softmax")])
    optimizer = optimizer() if optimizer else keras.optimizers.Adam(0.05)
    model.compile(
        optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=jit_compile, **options
    )
    return model


def check(job, jit_compile="auto", replayed=True, **options):
    """Returns the model that may replay, and why it does not."""
    outcomes = []
    for mode in (False, jit_compile):
        with keras_dml.track() as report:
            model = build(mode, **options)
            outcomes.append(arrays([job(model), model.variables, model.optimizer.variables]))
    assert_equal(*outcomes)
    assert bool(model.train_function.replays) == replayed
    return model, report.eager_steps.get(f"{model.name}.train_step")


def four_steps(model):
    return fit(model, X, Y, 4)


def test_fit_evaluate_and_predict_with_a_short_last_batch():
    def job(model):
        history = model.fit(X, Y, batch_size=8, epochs=4, validation_data=(X, Y), verbose=0).history
        return history, [model.predict(X, batch_size=8, verbose=0) for _ in range(3)]

    model, _ = check(job)
    assert [len(getattr(model, f"{kind}_function")) for kind in ("train", "test", "predict")] == [2, 2, 2]


@pytest.mark.parametrize("shuffle", [True, "batch", False])
def test_a_seed_gives_the_cpus_batches(shuffle):
    class Watching(keras.Model):
        def call(self, x):
            return x["a"]

        def train_step(self, data):
            batches.append(arrays(data))
            return {}

    found = []
    for device in ("adapter", "cpu"):
        found.append(batches := [])
        with on(device):
            keras.utils.set_random_seed(1)
            model = Watching()
            model.compile(loss="mse")
            model.fit({"b": Y, "a": X}, X, sample_weight=Y / 2, batch_size=8, epochs=2, shuffle=shuffle, verbose=0)
    assert len(batches) == 6
    assert_equal(*found)


def test_a_recording_outlives_its_fit():
    model = build()
    four_steps(model)
    before = model.train_function.replays
    four_steps(model)
    assert model.train_function.replays == before + 4


def test_random_numbers_differ_in_each_step():
    assert len(set(fit(build(optimizer=lambda: keras.optimizers.SGD(0.0)), X, Y, 6))) == 6


def _load_weights(model, folder):
    other = build()
    fit(other, X, Y[::-1].copy(), 1)
    other.save_weights(folder / "other.weights.h5")
    model.load_weights(folder / "other.weights.h5")


def _replace_data(model, _):
    value = model.layers[0].kernel.value
    value.data = value.detach() * 2


CHANGES = {
    "learning rate": lambda model, _: setattr(model.optimizer, "learning_rate", 0.5),
    "beta": lambda model, _: setattr(model.optimizer, "beta_1", 0.1),
    "set_weights": lambda model, _: model.set_weights([w * 0.5 for w in model.get_weights()]),
    "optimizer weights": lambda model, _: model.optimizer.set_weights(
        [v.numpy() * 2 for v in model.optimizer.variables]
    ),
    "load_weights": _load_weights,
    "frozen layer": lambda model, _: setattr(model.layers[1], "trainable", False),
    "frozen variable": lambda model, _: setattr(model.layers[0].kernel, "trainable", False),
    "dropout rate": lambda model, _: setattr(model.layers[2], "rate", 0.6),
    "activation": lambda model, _: setattr(model.layers[0], "activation", keras.activations.tanh),
    "parameter data": _replace_data,
    "compile": lambda model, _: model.compile(
        "sgd", "sparse_categorical_crossentropy", jit_compile=len(model.train_function) > 0
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps(change, tmp_path):
    def job(model):
        losses = four_steps(model)
        CHANGES[change](model, tmp_path)
        return losses, four_steps(model)

    check(job)


def test_callbacks_see_every_step_and_set_the_rate():
    def job(model):
        seen = []
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(dict(logs)))
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))
        return fit(model, X, Y, 3, batch=5, callbacks=[watch, schedule]), seen

    check(job)


def test_callbacks_that_can_wait_hear_of_every_step_in_order():
    class Tracer(keras.callbacks.Callback):
        def __init__(self, async_safe):
            super().__init__()
            self.async_safe, self.seen = async_safe, []

        def on_train_batch_end(self, batch, logs=None):
            self.seen.append((batch, logs["loss"], logs["accuracy"]))

    listeners = [Tracer(True), Tracer(False)]
    for tracer in listeners:
        fit(build(), np.tile(X, (4, 1)), np.tile(Y, 4), 1, batch=4, callbacks=[tracer])
    assert listeners[0].seen == listeners[1].seen and len(listeners[0].seen) == 20


def test_sample_and_class_weights():
    def job(model):
        weighted = [fit(model, X, Y, 2, sample_weight=np.linspace(0, end, 20)) for end in (1, 2)]
        return weighted, fit(model, X, Y, 3, class_weight={0: 1.0, 1: 5.0, 2: 0.1}), four_steps(model)

    check(job)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(0.05, gradient_accumulation_steps=3, use_ema=True, ema_overwrite_frequency=2),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**126, dynamic_growth_steps=2),
        lambda: keras.optimizers.Adagrad(
            keras.optimizers.schedules.CosineDecay(0.1, 9, warmup_target=0.2, warmup_steps=4)
        ),
    ],
)
def test_optimizers_that_decide_by_step(optimizer):
    check(lambda model: fit(model, X, Y, 9), optimizer=optimizer)


def reshaped(layer):
    """It sees the six features as an image."""
    return keras.Sequential([layers.RepeatVector(4), layers.Reshape((2, 4, 3)), layer, layers.GlobalMaxPool2D()])


@pytest.mark.parametrize(
    "extra",
    [
        lambda: layers.SpectralNormalization(layers.Dense(3)),
        lambda: reshaped(layers.RandomCrop(1, 2)),
        lambda: reshaped(layers.RandomHue(0.2, (-3, 3))),
    ],
)
def test_layers_that_keras_decides_on_the_host_are_recorded(extra):
    check(four_steps, extra=extra)


def test_single_batches_and_gradients():
    def job(model):
        logs = [model.train_on_batch(X, Y) for _ in range(4)], [model.test_on_batch(X, Y) for _ in range(4)]
        return logs, [weight.value.grad for weight in model.trainable_weights]

    check(job)


def test_predictions_are_not_overwritten_by_the_next_step():
    model = build()
    predictions = model.predict(X, batch_size=2, verbose=0)
    assert model.predict_function.replays
    assert_close(predictions, model(X), 1e-5)


def test_threads_share_a_recording():
    model, found = build(), {}
    expected = model.predict(X, batch_size=2, verbose=0)

    def work(at):
        found[at] = [model.predict_on_batch(X[at : at + 2]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(at,)) for at in range(0, 8, 2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_equal([found[at] for at in range(0, 8, 2)], [[expected[at : at + 2]] * 10 for at in range(0, 8, 2)])


class Doubling(layers.Layer):
    def call(self, x):
        return x * 2


class Deciding(layers.Layer):
    def call(self, x):
        return x * 2 if x.device.type != "meta" and ops.sum(x) > 0 else x


class Noisy(layers.Layer):
    def call(self, x):
        return x + np.float32(np.random.rand())


class TorchNoisy(layers.Layer):
    def call(self, x):
        return x + torch.rand_like(x) + torch.rand(1).item()


class Remembering(layers.Layer):
    last = 0.0

    def call(self, x):
        if x.device.type == "meta":
            return x
        result, self.last = x + self.last, x.detach().mean()
        return result


@pytest.mark.parametrize("extra", [Doubling, lambda: layers.Lambda(lambda x: x * 2)])
@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_user_code_is_recorded(jit_compile, extra):
    assert check(four_steps, jit_compile, extra=extra)[1] is None


def test_writes_through_data_are_recorded():
    class Clipping(keras.Sequential):
        def train_step(self, data):
            for parameter in self.parameters():
                if parameter.requires_grad:
                    parameter.data.clamp_(-0.3, 0.3)
            return super().train_step(data)

    check(four_steps, True, kind=Clipping)


def test_a_custom_train_step_is_recorded():
    class Custom(keras.Sequential):
        def train_step(self, data):
            self.zero_grad()
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            loss.backward()
            with torch.no_grad():
                self.optimizer.apply([w.value.grad for w in self.trainable_weights], self.trainable_weights)
            return {"loss": loss}

    check(four_steps, True, kind=Custom)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (Deciding, "reads a value back"),
        (Noisy, "random numbers on the host"),
        (TorchNoisy, "random numbers on the host"),
        (Remembering, "keeps a tensor"),
    ],
)
def test_a_step_that_cannot_be_recorded_runs_eagerly(extra, reason):
    found = check(lambda model: fit(model, X, Y, 6), True, replayed=False, extra=extra)[1]
    assert reason in found


@pytest.mark.parametrize("options", [{"jit_compile": False}, {"run_eagerly": True}])
def test_recording_can_be_turned_off(options):
    model = build(**options)
    four_steps(model)
    assert not len(model.train_function)


def test_auto_survives_saving(tmp_path):
    model = build()
    four_steps(model)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    four_steps(model)
    assert model.train_function.replays


def test_the_cpu_is_left_alone():
    with on("cpu"):
        model = build()
        four_steps(model)
    assert not len(model.train_function)


def test_a_bad_label_raises_from_a_replay():
    model = build()
    four_steps(model)
    with pytest.raises(IndexError, match="class label"):
        fit(model, X, Y + 1, 1)
    assert np.isfinite(four_steps(model)).all()


def test_a_bad_label_stops_a_long_epoch_early():
    model = build()
    with pytest.raises(IndexError, match="class label"):
        fit(model, np.tile(X, (10, 1)), np.r_[0, 0, 3, np.tile(Y, 10)[3:]], 1, batch=2)
    assert model.optimizer.iterations.numpy() <= 1 + 16


@pytest.mark.parametrize("verbose", [0, 1])
def test_a_bad_index_raises_from_predict(verbose):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(3, 2)])
    with pytest.raises(IndexError, match="embedding"):
        model.predict(np.array([[0], [1], [2], [3], [0]]), batch_size=1, verbose=verbose)


def test_changing_shapes_are_seldom_recorded_and_the_cache_is_bounded(monkeypatch):
    model = keras.Sequential([keras.Input((4,)), layers.Rescaling(2.0)])
    attempts, record = [], recorder.record
    monkeypatch.setattr(recorder, "record", lambda *args: attempts.append(1) or record(*args))
    monkeypatch.setattr(cache, "MAX_RECORDINGS", 3)
    for rows in np.repeat(np.arange(1, 101), 2):
        assert (model.predict_on_batch(np.ones((rows, 4), "float32")) == 2).all()
    assert 3 < len(attempts) <= 6 and len(model.predict_function) == 3


def test_a_model_is_freed_with_its_recordings():
    model, freed = build(), []
    four_steps(model)
    weakref.finalize(model.layers[0].kernel.value, freed.append, True)
    del model
    gc.collect()
    assert freed
