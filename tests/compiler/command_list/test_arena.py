"""One arena serves every plan, and gives way when something else needs the memory."""

import gc

import keras
import numpy as np
import pytest

import keras_dml
from keras_dml.executors.command_list import arena, packing
from keras_dml.runtime import queues
from tests.compiler.steps import Trainer, assert_like_the_cpu
from tests.training import assert_close, on

pytestmark = pytest.mark.unpoisoned


@pytest.fixture
def shared(device, monkeypatch):
    """The adapter's arena, empty, and used by even the smallest plan."""
    monkeypatch.setattr(arena, "PRIVATE", 0)
    found = arena.of(queues.of(device))
    found.release()
    gc.collect()
    assert found.bytes == 0
    return found


def test_it_is_little_more_than_what_is_alive_and_goes_with_its_last_plan(device, shared):
    trainer = Trainer(device, width=16, depth=6).record(rows=8192)
    trainer(8192)
    plan = trainer.run.executable
    alive = packing.peak([packing.Lifetime(x.size, *life) for x, life in plan.schedule.lives(plan.schedule.barrier_groups()).items()])
    assert alive <= shared.bytes <= 1.1 * alive < sum(x.size for x in set(plan.schedule.blocks.values())) / 1.5
    del trainer, plan
    gc.collect()
    assert shared.bytes == 0


@pytest.mark.keras
def test_training_validation_and_the_last_batch_share_it(shared):
    def run():
        keras.utils.set_random_seed(0)
        body = [keras.layers.RepeatVector(256), *[keras.layers.Dense(8, "tanh") for _ in range(3)]]
        model = keras.Sequential([keras.Input((4,)), *body, keras.layers.GlobalAveragePooling1D()])
        model.compile("adam", "mse")
        x, y = np.random.default_rng(0).normal(size=(2, 120, 8)).astype("float32")
        model.fit(x[:96, :4], y[:96], batch_size=32, shuffle=False, verbose=0)
        alone = shared.bytes
        options = {"validation_data": (x[:96, :4], y[:96]), "batch_size": 32, "shuffle": False, "verbose": 0}
        history = model.fit(x[:, :4], y, epochs=4, **options).history
        return model, alone, [*history.values(), [x.value.grad for x in model.weights]]

    with on("cpu"):
        expected = run()[2]
    model, alone, actual = run()
    assert (len(model.train_function), len(model.test_function)) == (2, 1) and model.test_function.replays
    assert 0 < alone <= shared.bytes <= 1.1 * alone
    assert_close(actual, expected)


def test_gradients_survive_another_plan_and_a_release(device, shared):
    def history(device):
        one, other = Trainer(device).record(), Trainer(device, depth=3).record()
        losses = [one(), other()]
        shared.release()
        assert shared.bytes == 0
        return [*losses, one.weights[0].grad, other.weights[2].grad, one(), other(), one.weights[1].grad]

    assert_like_the_cpu(history, device)


@pytest.mark.parametrize(("large", "is_released"), [(0, True), (1 << 30, False)])
def test_a_large_one_makes_room_for_the_eager_steps_of_a_new_shape(large, is_released, shared, monkeypatch):
    monkeypatch.setattr(shared, "_large", large)
    model, x = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), np.ones((8, 4), "float32")
    model.predict(x, batch_size=2, verbose=0)
    assert shared.bytes
    model.predict_on_batch(x[:3])
    assert (shared.bytes == 0) is is_released


def test_it_gives_way_when_memory_runs_out(run_python, counters):
    if keras_dml.memory_stats()["allocated"] is None:
        pytest.skip("it fills the pool of the allocator for tiled resources")
    code = """
        import keras_dml, torch
        from tests.compiler.steps import Trainer, assert_like_the_cpu

        def history(device):
            trainer = Trainer(device, width=16, depth=8).record(rows=16384)
            losses = [trainer(16384)]
            filling = [torch.zeros(1 << 18, device=device) for _ in range(12)]  # Of a pool of 16 MiB.
            del filling
            return [*losses, trainer.weights[0].grad, trainer(16384)]

        assert_like_the_cpu(history, keras_dml.use_device(0))
    """
    run_python(code, {"SOFTDML_MEMORY_MB": "241"})
