"""`keras_dml.jit` replays a step of one's own."""

import gc
import weakref

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_dml
from tests.training import assert_close

pytestmark = pytest.mark.keras
X = np.random.default_rng(0).standard_normal((8, 4, 3), "float32")


def same_without_jit(job):
    """Gives the report, and how often the step's Python ran."""
    expected = job(lambda function: function, [])
    with keras_dml.track() as report:
        assert_close(job(keras_dml.jit, runs := []), expected, 1e-6)
    return report, len(runs)


def test_a_keras_step(device):
    def job(jit, runs):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Dropout(0.3), layers.BatchNormalization()])
        optimizer, tracker = keras.optimizers.Adam(0.1), keras.metrics.Mean()

        @jit
        def step(x, y, training=True):
            runs.append(print(end=""))
            model.zero_grad()
            (loss := ops.mean((model(x, training=training) - ops.array(y)) ** 2)).backward()
            with torch.no_grad():
                optimizer.apply([w.value.grad for w in model.trainable_weights], model.trainable_weights)
            tracker.update_state(loss)
            return {"loss": loss}

        found = [step(x, y=-x) for x in X]
        model.layers[1].rate = 0.6
        return found, [step(x, y=-x) for x in X], model.variables, tracker.result()

    report, runs = same_without_jit(job)
    assert runs == 4 and "step" in report.executors and not report.eager_steps


def torch_job(device, make_optimizer, clears_outside=False):
    def job(jit, runs):
        torch.manual_seed(0)

        class Trainer:
            def __init__(self):
                self.net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).to(device)
                self.optimizer = make_optimizer(self.net.parameters())

        @jit
        def step(x):
            runs.append(None if clears_outside else trainer.optimizer.zero_grad())
            (loss := trainer.net(x).square().mean()).backward()
            trainer.optimizer.step()
            return loss

        found = []
        for _ in range(2):
            trainer = Trainer()
            for at, x in enumerate(X):
                trainer.optimizer.zero_grad() if clears_outside and at != 6 else None
                found.append(step(torch.from_numpy(x).to(device)))
            found += trainer.net.parameters()
        return found

    return job


@pytest.mark.parametrize(
    "make",
    [lambda given: torch.optim.SGD(given, 0.1, momentum=0.9), lambda given: torch.optim.Adam(given, capturable=True)],
)
def test_a_torch_step_with_one_model_after_another(make, device):
    report, runs = same_without_jit(torch_job(device, make))
    assert runs <= 6 and not report.eager_steps


def test_an_optimizer_that_counts_on_the_host_is_not_frozen(device):
    report, runs = same_without_jit(torch_job(device, torch.optim.Adam))
    assert runs == 16 and "capturable=True" in report.eager_steps["step"]


def test_gradients_that_were_not_cleared_are_added_to(device):
    assert same_without_jit(torch_job(device, lambda given: torch.optim.SGD(given, 0.1), True))[1] < 12


def test_a_method_whose_result_is_differentiated_outside(device):
    def job(jit, runs):
        class Net(torch.nn.Linear):
            @jit
            def forward(self, x, power):
                runs.append(1)
                return super().forward(x) ** power

        torch.manual_seed(0)
        net = Net(3, 2).to(device)
        sum(net(ops.array(x), power).sum() for power in (2, 3) for x in X).backward()
        return [x.grad for x in net.parameters()]

    assert same_without_jit(job)[1] == 4


def test_models_that_were_arguments_do_not_pile_up(device):
    predict, alive = keras_dml.jit(torch.no_grad()(lambda net, x: net(x))), weakref.WeakSet()
    with keras_dml.track() as report:
        for _ in range(5):
            alive.add(net := torch.nn.Linear(3, 2).to(device))
            assert_close([predict(net, x) for x in [*X, *X]], [net(ops.array(x)) for x in [*X, *X]], 1e-6)
    gc.collect()
    assert len(alive) == 2 and report.executors and not report.eager_steps


def test_a_view_that_is_written_to(device):
    def job(jit, runs):
        table, double = ops.array(X), jit(lambda row: row.mul_(2).sum())
        return [double(table[1]) for _ in range(5)], table

    assert "writes to one of its arguments" in same_without_jit(job)[0].eager_steps["<lambda>"]


def test_it_needs_neither_an_adapter_nor_torch(run_python):
    code = "import sys, keras_dml; assert keras_dml.jit(abs)(-1) == 1 and 'torch' not in sys.modules"
    run_python(code, {"KERAS_DML_DEVICE": None})
    with pytest.raises(TypeError, match="takes a function"):
        keras_dml.jit(True)
