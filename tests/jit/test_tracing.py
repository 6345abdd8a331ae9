"""A step is traced without running its kernels, and nobody can tell. One with the user's code is traced again later."""

import gc
import threading

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_dml
from keras_dml import engines
from keras_dml.engines.torch_directml import placeholders
from keras_dml.executors import tiered
from keras_dml.jit import net, replayed
from keras_dml.jit.user_code.reach import ClosureGuard
from keras_dml.primitives.base import BY_KERNEL
from keras_dml.runtime import native
from tests.training import assert_close, assert_equal, fit

pytestmark = pytest.mark.keras
X = np.random.default_rng(0).standard_normal((8, 6, 6, 3), "float32")
Y = np.arange(8) % 3


@pytest.fixture(autouse=True)
def of_real_size(monkeypatch):
    monkeypatch.setattr(replayed, "_LARGE_BATCH", 0)
    monkeypatch.setattr(tiered, "_MUCH", 0)
    monkeypatch.setattr(placeholders, "_SHARED", 0)


class Applying(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


def network(*more, jit_compile="auto", optimizer="adam"):
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(4, 3), layers.BatchNormalization(), *more, layers.Dropout(0.2), layers.Flatten()]
    model = keras.Sequential([keras.Input(X.shape[1:]), *body, layers.Dense(3, "softmax")], name="mine")
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=jit_compile)
    return model


def trained(model, epochs=3):
    losses = fit(model, X, Y, epochs)
    return [losses, model.variables, model.optimizer.variables, [x.value.grad for x in model.trainable_weights]]


@pytest.mark.parametrize("more", [list, lambda: [Applying(lambda x: x * 2)]], ids=["Keras's", "the user's"])
def test_even_the_first_step_runs_from_a_list_with_eagers_bits(more, monkeypatch):
    expected = trained(network(*more(), jit_compile=False))
    monkeypatch.setitem(native.watched, native.aten.convolution_overrideable.default, None)  # No eager one can run.
    assert_equal(trained(network(*more())), expected)


def test_its_tensors_take_next_to_no_memory_meanwhile(device, counters):
    seen = []

    def step(x):
        large = [x.expand(1 << 18, 4) * factor for factor in range(16)]
        seen.append(keras_dml.memory_stats()["allocated"] or counters().allocated_bytes)
        return sum(each.sum() for each in large)

    keras_dml.synchronize()
    before = keras_dml.memory_stats()["allocated"] or counters().allocated_bytes
    assert keras_dml.jit(step)(torch.ones(4)).item() == 120 << 20
    assert seen[0] < before + ((1 if engines.current().name == "direct3d" else 9) << 20)


def in_a_thread(function):
    def run(x):
        found = []
        (thread := threading.Thread(target=lambda: found.append(function(x)))).start()
        thread.join()
        return found[0]

    return run


READS = {
    "item": lambda x: x.sum().item(),
    "the fallback": lambda x: torch.lgamma(x.abs() + 1).sum().item(),
    "a thread": in_a_thread(lambda x: x.sum().item()),
    "a thread's view": in_a_thread(lambda x: x.view(-1).sum().item()),
    "a thread's copy": in_a_thread(lambda x: x.detach().cpu().sum().item()),
    "a thread's data": in_a_thread(lambda x: x.data.cpu().sum().item()),
}


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize("read", READS)
def test_a_step_that_needs_a_value_gets_it_and_its_python_runs_once(read, device):
    def history(wrap):
        state, seen = torch.ones(5, device=device), []

        def step(x):
            state.mul_(x)
            y = (state + x).tanh()
            seen.extend([READS[read](y), READS[read](state)])
            state.add_(y)
            return y * 2

        run = wrap(step)
        return [run(torch.arange(5.0, device=device) + number) for number in range(2)], state, seen

    assert_equal(history(keras_dml.jit), history(lambda step: step))


def test_what_a_step_keeps_has_its_values(device):
    kept = []

    def step(x):
        kept.extend([(y := x * 2), y[1:], torch.empty_like(x).fill_(3), x.new_ones(2).detach()])
        return (y + 1).sum()

    run = keras_dml.jit(step)
    assert [run(torch.full((3,), float(number))).item() for number in (1, 2)] == [9, 15]
    assert [x.tolist() for x in kept[4:]] == [[4] * 3, [4] * 2, [3] * 3, [1] * 2]


def test_a_view_that_another_thread_keeps_has_its_values(device):
    kept = []

    def step(x):
        kept.append(in_a_thread(lambda y: y.view(-1, 1))(y := x * 2))
        return (y + 1).sum()

    keras_dml.jit(step)(torch.arange(3.0))
    assert kept[0].tolist() == [[0], [2], [4]]


def test_its_tensors_have_addresses_of_their_own(device):
    def step(x):
        a, b = x * 2, x * 3
        assert a.data_ptr() != b.data_ptr() and a.data_ptr() == a.view(-1).data_ptr()
        return a + b

    assert keras_dml.jit(step)(torch.ones(3)).tolist() == [5] * 3


def test_a_gradient_that_the_step_keeps_stays_the_same_tensor(device):
    weights, kept = [torch.ones(2, 2, device=device, requires_grad=True) for _ in range(2)], []

    def step(x):
        (weights[0] * weights[1] * x).sum().backward()
        kept.extend([weights[0].grad, weights[1].grad.view(-1)])

    keras_dml.jit(step)(torch.full((2, 2), 3.0))
    kept[1].add_(1)
    assert kept[0] is weights[0].grad and [x.grad.sum().item() for x in weights] == [12, 16]


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_gradient_that_only_a_cycle_and_torch_hold_is_computed(is_asked_for, device):
    weight = torch.ones(3, device=device, requires_grad=True)

    def step(x):
        weight.grad = None
        cycle = [gradient := x * 2, gradient.untyped_storage() if engines.current().name == "direct3d" else None]
        cycle.append(cycle)
        weight.grad = gradient
        del cycle, gradient
        gc.collect() if is_asked_for else [[] for _ in range(5000)]

    run = keras_dml.jit(step)
    for number in range(3):
        run(torch.full((3,), number + 1.0))
        assert weight.grad.tolist() == [2 * number + 2] * 3 and gc.isenabled()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_what_the_users_code_did_before_an_error_has_happened(error, device):
    state = torch.zeros(3, device=device)

    def step(x):
        state.add_(x)
        raise error

    with pytest.raises(error):
        keras_dml.jit(step)(torch.ones(3))
    assert state.tolist() == [1] * 3 and not native.lazy


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_first_step_that_fails_to_run_leaves_its_new_variables_sound(error, monkeypatch):
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.made = []

        def predict_step(self, x):
            self.made = self.made or [keras.Variable(keras.ops.ones(3) * 5)]
            self.made[0].assign_add(x[0][0, 0, 0])
            return self.made[0] * 1

    def run_once(graph, failures=[error], original=tiered.run_once):  # noqa: B006
        if failures:
            raise failures.pop()
        return original(graph)

    monkeypatch.setattr(tiered, "run_once", run_once)
    model = Late()
    with pytest.raises(error):
        model.predict_on_batch(X)
    assert_close(model.predict_on_batch(X), 5 + X[0, 0, 0])


def test_a_kernel_that_the_engine_rejects_runs_on_the_cpu(device, monkeypatch):
    original = engines.current().execute

    def execute(op, args, kwargs):
        if BY_KERNEL[op].name == "tanh":
            raise RuntimeError("The parameter is incorrect.")
        return original(op, args, kwargs)

    monkeypatch.setattr(tiered, "_MUCH", 1 << 30)
    monkeypatch.setattr(engines.current(), "execute", execute)
    run, x = keras_dml.jit(lambda x: x.tanh() * 2), torch.arange(3.0)
    with pytest.warns(keras_dml.FallbackWarning):
        assert_close([run(x) for _ in range(3)], [x.tanh() * 2] * 3)


@pytest.mark.parametrize("has_epochs, eager_rounds", [(True, 2), (False, 5)])
def test_many_lengths_are_all_replayed_once_they_keep_coming_back(has_epochs, eager_rounds):
    model = keras.Sequential([keras.Input((None, 2)), layers.Dense(1), layers.GlobalMaxPooling1D()], name="mine")
    model.compile("sgd", "mse")
    batches = [(np.ones((2, length, 2), "float32"), np.ones(2, "float32")) for length in range(2, 24)]

    def replayed():
        with keras_dml.track() as report:
            if has_epochs:
                model.fit((x for x in batches * 2), steps_per_epoch=len(batches), shuffle=False, verbose=0)
            for batch in () if has_epochs else batches:
                model.train_on_batch(*batch)
        return report.batches["mine.train_step"][0]

    counts = [replayed() for _ in range(eager_rounds + 1)]
    assert counts[-1] == 22 and max(counts[:-1]) < 11


def test_the_report_says_when_most_batches_are_not_replayed():
    model = keras.Sequential([keras.Input((None,)), layers.ReLU()], name="mine")
    with keras_dml.track() as report:
        for length in [1, 1, 1, *range(2, 20)]:
            model.predict_on_batch(np.ones((2, length), "float32"))
    assert "1 of 21 batches (5%) were replayed" in str(report) and "Pad batches" in str(report)


@pytest.mark.traced_again
class TestTheNet:
    @pytest.fixture(autouse=True)
    def blind_guards(self, monkeypatch):
        monkeypatch.setattr(ClosureGuard, "holds", lambda self: True)
        monkeypatch.setattr(net, "_SHARE", 1e-9)

    def history(self, jit_compile, factors):
        factor = 1.0

        def change(epoch, logs):
            nonlocal factor
            factor = factors[epoch]

        model = network(Applying(lambda x: x * factor + 1), jit_compile=jit_compile, optimizer="sgd")
        changing = keras.callbacks.LambdaCallback(on_epoch_begin=change)
        return model, [fit(model, X, Y, len(factors), 2, callbacks=[changing]), model.weights]

    def test_it_catches_what_the_guards_miss_and_then_looks_every_time(self):
        factors = [1.0, 2.0, 2.0, 2.0, 2.0, 3.0]
        assert_equal(self.history("auto", factors)[1], self.history(False, factors)[1])

    def test_a_step_that_is_the_same_compiles_nothing_and_is_soon_left_alone(self, monkeypatch):
        made, traced, compile, tracing = [], [], tiered.compile, net.Net.tracing
        monkeypatch.setattr(tiered, "compile", lambda *args: made.append(1) or compile(*args))
        monkeypatch.setattr(net.Net, "tracing", lambda *args, **named: traced.append(named) or tracing(*args, **named))
        model, found = self.history("auto", [1.0] * 6)
        assert (len(made), len(traced), model.train_function.replays) == (1, 1 + 2, 6 * 4 - 2)
        assert_equal(found, self.history(False, [1.0] * 6)[1])

    def test_python_does_not_run_again_under_jit_compile_true(self):
        calls = []
        model = network(Applying(lambda x: calls.append(1) or x), jit_compile=True)
        fit(model, X, Y, 1, 2)
        calls.clear()
        fit(model, X, Y, 3, 2)
        assert not calls
