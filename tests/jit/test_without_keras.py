"""`keras_dml.jit` is a function whatever has been imported, and needs no Keras."""

import pytest

STEP = """
import sys

import numpy as np
import torch

import keras_dml

device = keras_dml.current_device()
net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LeakyReLU(0.1)).to(device)
scale = torch.tensor(2.0).to(device)
head = torch.nn.Identity()
X = np.linspace(-4, 4, 12, dtype="float32").reshape(4, 3)


@torch.no_grad()
def predict(x):
    return head(net(x)) * scale


runs = []
jitted = keras_dml.jit(lambda x: runs.append(1) or predict(x))


def check():
    '''Every call is right, and the last ten are replays.'''
    for at in range(15):
        if at == 5:
            runs.clear()
        expected = predict(torch.tensor(X + at).to(device)).cpu()
        torch.testing.assert_close(jitted(X + at).cpu(), expected)
    assert not runs, keras_dml.report()
"""


def test_plain_torch_is_replayed_and_guarded(run_python):
    changes = """
check()
scale = torch.tensor(3.0).to(device)
check()
net[1].negative_slope = 0.5
check()
net[0] = torch.nn.Linear(3, 3).to(device)
check()
torch.nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1)
check()
torch.testing.assert_close(jitted(X.astype("float64")).cpu(), jitted(X).cpu())
assert "keras" not in sys.modules
"""
    run_python(STEP + changes)


@pytest.mark.keras
def test_keras_may_be_imported_later(run_python):
    changes = """
check()
import keras

head = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Rescaling(2.0)])
check()
head.layers[1].scale = 5.0
check()
head.weights[0].assign(np.ones((3, 2), "float32"))
check()
with keras.StatelessScope([(head.weights[0], keras.ops.zeros((3, 2)))]):
    assert not jitted(X).any()
"""
    run_python(STEP + changes)


@pytest.mark.keras
def test_the_name_stays_the_decorator(run_python):
    run_python(
        """
        import inspect, multiprocessing, pickle, pydoc, sys

        def check():
            import keras_dml
            from keras_dml import decorator, jit

            assert jit is keras_dml.jit is decorator.jit is pickle.loads(pickle.dumps(jit))
            assert inspect.isfunction(jit) and "Record a step of your own" in pydoc.render_doc(keras_dml.jit)

        def check_in_worker(unpickled):
            assert "keras_dml.jit.policy" in sys.modules
            check()

        if __name__ == "__main__":
            import keras_dml.jit

            check()
            assert "torch" not in sys.modules and "keras" not in sys.modules
            from keras_dml.jit import policy, replayed

            check()
            worker = multiprocessing.get_context("spawn").Process(target=check_in_worker, args=(policy.JIT,))
            worker.start()
            worker.join()
            assert worker.exitcode == 0

            import keras

            keras.config.set_backend("torch")  # Forgets every module named keras*, and imports Keras anew.
            check()
            import keras
            from keras_dml.jit import framework

            assert sys.modules["keras_dml.jit.replayed"] is replayed and framework.current.layers == (keras.Layer,)
        """
    )
