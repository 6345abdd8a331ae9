"""Threads, Ctrl-C and the end of the process."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import torch

import keras_dml
from keras_dml.engines.base import LOCK
from keras_dml.keras_patches.training import logs
from keras_dml.runtime import native
from tests.training import assert_close, assert_equal, fit, on

X = np.linspace(-1, 1, 96, dtype="float32").reshape(24, 4)


def make(jit_compile="auto"):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=jit_compile)
    return model


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_four_threads_predict_with_one_model(jit_compile):
    def predict(factor):
        results = [model.predict(X * factor, batch_size=4 + factor % 2, verbose=0) for _ in range(4)]
        return results, keras_dml.memory_stats()

    with on("cpu"):
        expected = [[make().predict(X * factor, verbose=0)] * 4 for factor in range(1, 5)]
    model = make(jit_compile)
    with ThreadPoolExecutor(4) as pool:
        assert_close([results for results, _ in pool.map(predict, range(1, 5))], expected, 1e-5)
    assert bool(model.predict_function.replays) == bool(jit_compile)


def thread_state():
    held = (native.thread.tracer, LOCK._is_owned(), torch._C._len_torch_dispatch_stack())
    return held, torch.is_grad_enabled(), str(torch._C._dispatch_tls_local_exclude_set())


@pytest.mark.parametrize("parts", [12, pytest.param(150, marks=pytest.mark.full)])
def test_ctrl_c_anywhere_in_fit(parts, monkeypatch):
    """It lands in building, eager steps, the recording and the replays. The same model then trains as a new one."""

    def run(model, stop=None):
        calls = itertools.count()

        def execute(*args):
            if next(calls) == stop:
                raise KeyboardInterrupt
            return original(*args)

        with monkeypatch.context() as patch:
            patch.setattr(native, "execute", execute)
            return fit(model, X, X[:, :1], 1, batch=4), model.get_weights(), next(calls)

    monkeypatch.setattr(logs, "_PATIENCE", np.inf)  # So that the number of calls does not depend on the clock.
    original, state = native.execute, thread_state()
    run(_kept := make())  # Fills the caches. Compiled operators stay in theirs only while a model uses them.
    *expected, count = run(make())
    interrupted = 0
    for stop in np.linspace(0, count - 1, parts).astype(int):
        model = make()
        start = model.get_weights()
        try:
            run(model, stop)
        except KeyboardInterrupt:
            interrupted += 1
        assert thread_state() == state
        model.set_weights(start)
        for variable in model.optimizer.variables:
            variable.assign(variable if variable.name == "learning_rate" else np.zeros(variable.shape))
        assert_equal(run(model)[:2], expected)
    assert interrupted == parts


EXITING = """
import _thread, atexit, signal, threading, time, warnings, keras, keras_dml, numpy as np, torch

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with Ctrl-C ignored.
warnings.filterwarnings("ignore", ".*eagerly.*or another thread does")  # Each loop draws a seed, at any time.
x = np.ones((64, 4), "float32")
model, served = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]) for _ in range(2))
model.compile("adam", "mse")
atexit.register(lambda: print(len(model.predict(x, verbose=0))))


def serve():
    while True:
        served.predict(x, batch_size=4, verbose=0)
        served(x).sum().item()


def interrupt(epoch, logs):
    if epoch == 1:
        threading.Timer(0.05, _thread.interrupt_main).start()


for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
try:
    model.fit(x, x, 8, 10**6, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=interrupt)])
except KeyboardInterrupt:
    queued = [model(x) for _ in range(20)]
    raise SystemExit(7)
"""


def test_exit_after_ctrl_c_with_threads_at_work_and_kernels_queued(run_python):
    done = run_python(EXITING, {"KERAS_DML_QUIET": ' "Yes" '}, check=False)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (7, "64", "")


def test_kernels_outlast_the_last_exit_handler(run_python):
    code = """
        import atexit

        atexit.register(lambda: print(torch.signbit(x - 2).sum().item()))  # The first to be registered runs last.
        import keras_dml, torch

        x = torch.arange(5.0, device=keras_dml.current_device())
    """
    done = run_python(code, {"KERAS_DML_QUIET": "1"})
    assert (done.stdout.strip(), done.stderr) == ("2", "")
