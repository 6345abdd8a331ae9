"""Logs that are read together, and late, are those that Keras gives."""

import keras
import numpy as np
import pytest

from tests.training import assert_close, assert_equal, fit, on, randomize

pytestmark = pytest.mark.keras
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


class OwnLogs(keras.Sequential):
    def compute_metrics(self, *args, **kwargs):
        return {"twice": super().compute_metrics(*args, **kwargs)["loss"] * 2}


def recorded_is_eager(job, kind=keras.Sequential):
    outcomes = []
    for jit_compile in (False, True):
        keras.utils.set_random_seed(0)
        model = kind([keras.Input((4,)), keras.layers.Dense(4)])
        model.compile("sgd", "mse", metrics=["mae"], jit_compile=jit_compile)
        model.make_train_function()
        function = model.train_function
        outcomes.append(job(model))
    assert function.replays and all(value is not None for value in keras.tree.flatten(outcomes[1]))
    assert_equal(*outcomes)


@pytest.mark.parametrize("kind", [keras.Sequential, OwnLogs])
def test_a_silent_fit_has_its_history(kind):
    def job(model):
        return model.fit(X, X, batch_size=2, epochs=3, validation_data=(X, X), verbose=0).history

    recorded_is_eager(job, kind)


def test_a_callback_can_train_between_the_steps_of_a_silent_fit():
    def job(model):
        found = []

        def train(batch, logs):
            found.append(model.train_on_batch(X, X))

        return fit(model, X, X, 6, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=train)]), found

    recorded_is_eager(job)


def test_a_wrapper_of_the_step_function_gets_the_logs():
    def job(model):
        found, function = [], model.train_function
        model.train_function = lambda data: found.append(function(data)) or found[-1]
        return fit(model, X, X, 6), found

    recorded_is_eager(job)


def test_a_loop_of_ones_own_gets_the_logs():
    def job(model):
        fit(model, X, X, 4)
        callbacks = keras.callbacks.CallbackList(model=model)
        return [callbacks.on_train_batch_begin(step) or model.train_on_batch(X, X) for step in range(5)]

    recorded_is_eager(job)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_nested_logs_keep_the_order_of_their_keys(jit_compile):
    class Own(keras.Sequential):
        def train_step(self, data):
            super().train_step(data)
            return {metric.name: metric.result() for metric in self.metrics}

    def keys(device):
        with on(device):
            model = Own([keras.Input((4,)), keras.layers.Dense(4)])
            model.compile("sgd", "mse", metrics=["mae"], jit_compile=jit_compile and device != "cpu")
            history = model.fit(X, X, batch_size=2, verbose=0).history
            return list(history), list(model.train_on_batch(X[:2], X[:2], return_dict=True))

    assert keys("adapter") == keys("cpu")


class Counting(keras.metrics.Metric):
    def __init__(self, show):
        super().__init__(name="counts")
        self.counts, self.show = self.add_variable((2,), "zeros"), show

    def update_state(self, *args, **kwargs):
        self.counts.assign_add(1)

    def result(self):
        return self.show(self.counts)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("show", [lambda x: x, lambda x: x.value, lambda x: x.value.detach()[1:], lambda x: x[1]])
def test_a_late_log_that_is_a_variable_or_its_view_has_its_own_steps_value(show, jit_compile):
    class Tracer(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            seen.append(np.array(logs["counts"]).max())

    model, seen = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), []
    model.compile("sgd", "mse", metrics=[Counting(show)], jit_compile=jit_compile)
    fit(model, X, X, 1, 1, callbacks=[Tracer()])
    assert seen == list(range(1, 9))


@pytest.mark.parametrize("verbose", [0, 1])
def test_predictions_are_read_back_once_unless_a_callback_wants_them(verbose, counters):
    class Tracer(keras.callbacks.Callback):
        async_safe = True

        def on_predict_batch_end(self, batch, logs=None):
            seen.append(logs["outputs"])

    model, seen = randomize(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1000)])), []
    model.predict(X, batch_size=2, verbose=0)  # A list's trial reads its results.
    before = counters()
    predictions = model.predict(X, batch_size=2, verbose=verbose)
    assert (counters() - before).read_bytes < 1.1 * predictions.nbytes
    model.predict(X, batch_size=2, verbose=verbose, callbacks=[Tracer()])
    assert_close(np.concatenate(seen), predictions, 0)
