"""What training steps ask of the device. Skipping kernels spoils its caches, so each count has its own process."""

import gc
import json
import os
import sys

import keras
import numpy as np
import pytest

import keras_dml
from keras_dml import software
from keras_dml.cli.bench import models
from keras_dml.executors import autotune
from keras_dml.keras_patches.training import logs
from tests.scripts import run_script

DISPATCHES = {"mlp": 142, "convnet": 167, "resnet20": 1000, "encoder": 1000, "gpt": 1000, "lstm": 2000}
COPIES = 6  # A command list copies in the batch, its labels and the checks' status, and out that and two logs.
# Each write to state is gated by that status. Unfused, that takes a selection and a copy. Fused, it takes nothing.
GATES = {"mlp": 22, "convnet": 22, "resnet20": 56}
# Dispatches, and the MiB that they touch. Four dispatches are a step's share of the eager work around an epoch.
FUSED = {
    "mlp": (36, 112),
    "convnet": (39, 167),
    "resnet20": (218, 2006),
    "encoder": (248, 3064),
    "gpt": (261, 6059),
    "lstm": (540, 596),
}


@pytest.mark.parametrize("name", DISPATCHES)
def test_counts_of_a_step(name, counters, tmp_path):
    dispatches, uploads, readbacks = json.loads(run_script(__file__, tmp_path, "count", name).splitlines()[-1])
    assert dispatches <= DISPATCHES[name] + COPIES + GATES.get(name, 0) and uploads <= 3 and readbacks <= 1


@pytest.mark.parametrize("name", FUSED)
def test_counts_of_a_fused_step(name, counters, tmp_path):
    dispatches, uploads, readbacks, size = json.loads(run_script(__file__, tmp_path, "fused", name).splitlines()[-1])
    assert dispatches <= FUSED[name][0] and size <= FUSED[name][1] << 20
    assert uploads <= 3 and readbacks <= 1


@pytest.mark.parametrize("mode", ["recorded", "eager"])
def test_a_schedule_leaves_nothing_behind_in_each_step(mode, counters, tmp_path):
    uploads, objects = json.loads(run_script(__file__, tmp_path, "leftovers", mode).splitlines()[-1])
    assert uploads <= 3 and objects < 1


def count(name):
    """With a progress bar, as users train."""
    logs._PATIENCE = np.inf  # So that the count does not depend on the clock.
    size = models.SIZES["full"]
    model, x, y, batch = models.build(name, size)
    model.fit(x[: 3 * batch], y[: 3 * batch], batch_size=batch)
    before = software.counters()
    model.fit(x, y, batch_size=batch)
    used = software.counters() - before
    return [used.dispatches // size.steps, used.uploads / size.steps, used.readbacks / size.steps]


def fused(name):
    os.environ["KERAS_DML_EXECUTOR"] = "fused"
    autotune._MANY = np.inf  # DirectML keeps every matmul, so that the count does not depend on the clock.
    counts, (model, x, y, batch) = count(name), models.build(name, models.SIZES["full"])
    with keras_dml.profile() as profile:
        model.fit(x[: 3 * batch], y[: 3 * batch], batch_size=batch)
    return [*counts, sum(each.bytes for each in profile.kernels) // profile.steps]


def leftovers(mode):
    """Uploads and new Python objects for each step. A rate that passed through the host would be one of each."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.1, 500))
    model.compile(optimizer, "mse", jit_compile=mode == "recorded")
    x, marks = np.ones((60, 4), "float32"), []
    for _ in range(4):
        model.fit(x, x[:, :1], batch_size=2, verbose=0)
        gc.collect()
        marks.append(np.array([software.counters().uploads, len(gc.get_objects())]))
    return (np.diff(marks[1:], axis=0).min(0) / 30).tolist()  # The self-test's thread may end during one of them.


if __name__ == "__main__":
    software.skip_kernels(True)
    print(json.dumps({"count": count, "fused": fused, "leftovers": leftovers}[sys.argv[1]](sys.argv[2])))
