"""Every workload trains as on the CPU, the same whether recorded or not, and without leaving the adapter."""

import keras
import numpy as np
import pytest

import keras_dml
from keras_dml import software
from tests import workloads
from tests.training import arrays, assert_equal, distance, fit, on, randomize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_EVERY_KERAS = {"mlp", "resnet", "lstm", "transformer", "gpt", "dropout_transformer", "mixed_float16"}
NAMES = [
    pytest.param(name, marks=[pytest.mark.keras] * (name in ON_EVERY_KERAS))
    for name in (workload.__name__ for workload in workloads.WORKLOADS)
]


def train(name, device, jit_compile):
    with on(device):
        keras.utils.set_random_seed(0)
        workloads.rng = np.random.default_rng(0)
        model, x, y = getattr(workloads, name)()
        model.jit_compile = jit_compile
        before = arrays(randomize(model).predict(x, verbose=0))[0]
        marks = []
        mark = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: marks.append(software.counters()))
        with keras_dml.track() as report:
            losses = fit(model, np.concatenate([x] * 5), np.concatenate([y] * 5), 1, callbacks=[mark], batch=len(x))
        return {
            "before": before,
            "moved": arrays(model.predict(x, verbose=0))[0] - before,
            "state": arrays([losses, model.weights, model.optimizer.variables]),
            "model": model,
            "report": report,
            "last step": marks[-1] and marks[-1] - marks[-2],
        }


@pytest.mark.parametrize("name", NAMES)
def test_workload(name, device):
    recorded, eager, cpu = train(name, "adapter", "auto"), train(name, "adapter", False), train(name, "cpu", False)
    half = name in workloads.HALF_PRECISION
    assert {weight.value.device for weight in recorded["model"].weights} == {device}
    assert distance(recorded["before"], cpu["before"]) < (2e-2 if half else 1e-4)
    if name in workloads.RANDOM:
        assert 0 < np.linalg.norm(recorded["moved"]) < np.inf
    else:
        assert distance(recorded["moved"], cpu["moved"]) < (0.15 if half else 0.01)
    assert_equal(recorded["state"], eager["state"])
    assert not recorded["report"].fallbacks and not recorded["report"].eager_steps
    assert recorded["model"].train_function.replays >= 2
    if step := recorded["last step"]:
        assert step.readbacks <= 1 and step.uploads <= 3
        # An optimizer with no flat rule has no gate, so an eager step reads the checks' status before it updates.
        assert eager["last step"].readbacks <= 1 + isinstance(eager["model"].optimizer, keras.optimizers.Nadam)
