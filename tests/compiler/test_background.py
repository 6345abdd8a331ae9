"""Steps go on while their fused list is made, and a later run switches to it at once."""

import collections
import gc
import threading
import time

import keras
import numpy as np
import pytest
import torch

import keras_dml
from keras_dml import caches, reporting
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.d3d12.pipelines import Pipeline
from keras_dml.executors import background, tiered
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.executors.validation import self_test, trial
from keras_dml.operands import Buffer, Role
from keras_dml.primitives import linear
from tests.compiler.steps import Trainer, assert_like_the_cpu, forget_kernels, use_empty_cache
from tests.training import assert_equal


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path, device):
    """An empty cache, large steps, and a driver whose compiler waits until this event is set."""
    use_empty_cache(monkeypatch, tmp_path, device)
    monkeypatch.setattr(tiered, "_MUCH", 1000)
    monkeypatch.setattr(tiered, "_unfinished", set())
    monkeypatch.setattr(programs, "_pipelines", collections.OrderedDict())
    forget_kernels(monkeypatch)
    ready, make = threading.Event(), Pipeline.__init__
    monkeypatch.setattr(Pipeline, "__init__", lambda *args: [ready.wait(60), make(*args)][1])
    yield ready
    ready.set()


def until_fused(trainer):
    """The number of steps that it takes."""
    deadline, steps = time.monotonic() + 120, 0
    while trainer.run.executable.name != "fused list":
        assert time.monotonic() < deadline
        trainer()
        steps += 1
    return steps


def test_steps_go_on_while_the_driver_compiles(device, driver):
    counts = []

    def history(device):
        trainer = Trainer(device).record(executor=tiered.compile)
        losses = [trainer() for _ in range(20)]
        if device != "cpu":
            assert trainer.run.executable.name == "command list" and 0 <= keras_dml.report().compiling < 100
            assert "Steps are slower while keras-dml compiles" in str(keras_dml.report())
            driver.set()
            counts.append(until_fused(trainer))
            assert keras_dml.report().compiling is None
        else:
            [trainer() for _ in range(counts[0])]
        return [*losses, trainer(), *trainer.weights]

    assert_like_the_cpu(history, device)


def test_with_a_warm_cache_every_run_is_fused_from_the_same_step(device, driver):
    def run():
        trainer = Trainer(device).record(executor=tiered.compile)
        return until_fused(trainer), [trainer() for _ in range(5)]

    driver.set()
    cold, first, second = run(), run(), run()
    assert cold[0] > 1 == first[0] == second[0]
    assert_equal(first[1], second[1])


def test_a_ctrl_c_in_a_turn_loses_only_time(device, driver, monkeypatch):
    def interrupted(graph):
        monkeypatch.setattr(trial, "run", run)
        raise KeyboardInterrupt

    run, trainer = trial.run, Trainer(device).record(executor=tiered.compile)
    trainer()
    monkeypatch.setattr(trial, "run", interrupted)
    driver.set()
    with pytest.raises(KeyboardInterrupt):
        until_fused(trainer)
    assert until_fused(trainer)


def test_the_wait_for_a_long_step_does_not_use_up_a_turn(device, monkeypatch):
    def timings():
        while True:
            done.append(kernel.seconds())
            yield None

    trainer, done = Trainer(device, width=512).record(2048, tiered.compile), []
    [trainer(2048).item() for _ in range(3)]
    x = Buffer(Role.TEMPORARY, torch.float32, device, 16).flat.new((4, 4))
    kernel = CommandList(Graph([], [Instruction(linear.mm, (x, x), (x.new(x.shape),))], []))
    background._jobs.clear()
    monkeypatch.setattr(background, "_gaps", collections.deque([0.0]))  # So each turn is the shortest.
    job = background.Job(timings)
    trainer(2048)
    assert len(done) > 1 and not job.error


def test_a_job_ends_with_its_recording(device):
    trainer = Trainer(device).record(executor=tiered.compile)
    [trainer() for _ in range(3)]
    assert keras_dml.report().compiling is not None
    trainer.run = None
    background.advance()
    assert keras_dml.report().compiling is None


def network():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)], name="mine")
    model.compile("adam", "mse")
    return model


@pytest.mark.keras
def test_the_bar_shows_how_far_it_is_and_then_covers_that(capsys, monkeypatch):
    monkeypatch.setattr(reporting, "_PATIENCE", 0.0)
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.06))
    network().fit(np.ones((48, 8)), np.ones(48), batch_size=8, callbacks=[slow])
    *during, last = capsys.readouterr().out.replace("\r", "\n").strip("\n").split("\n")
    noted = [line.rstrip("\b") for line in during if "compiling" in line]
    assert noted and all("/6" in line and line.endswith("%") for line in noted)
    assert "6/6" in last and "compiling" not in last and last.endswith(" ")


@pytest.mark.keras
@pytest.mark.parametrize(("quiet", "lines"), [("", 1), (' "Yes" ', 0)])
def test_with_no_bar_one_line_says_so(quiet, lines, capsys, monkeypatch):
    monkeypatch.setenv("KERAS_DML_QUIET", quiet)
    monkeypatch.setattr(reporting, "_PATIENCE", 0.0)
    monkeypatch.setattr(reporting, "_progress", reporting._Progress())
    network().fit(np.ones((80, 8)), np.ones(80), batch_size=4, verbose=0)
    assert capsys.readouterr().err.count("keras-dml is compiling") == lines


@pytest.mark.keras
def test_a_short_last_batch_is_not_fused_at_once_and_the_report_describes_the_usual_one(driver):
    driver.set()
    model, x = network(), np.ones((8 * 8 + 2, 8), "float32")
    keras_dml.report(reset=True)
    while keras_dml.report().executors.get("mine.train_step") != "fused list":
        model.fit(x[:64], x[:64, 0], batch_size=8, verbose=0)
    usual = keras_dml.report().costs["mine.train_step"]
    with keras_dml.track() as report:
        model.fit(x, x[:, 0], batch_size=8, epochs=5, verbose=0)
    names = [entry.recording.executable.name for entry in model.train_function.cache.entries.values()]
    assert sorted(names) == ["command list", "fused list"] and report.compiling is None
    assert (report.executors, report.costs) == ({"mine.train_step": "fused list"}, {"mine.train_step": usual})
    assert report.to_dict()["batches"] == {"mine.train_step": {"replayed": 43, "total": 45}}
    assert "43 of 45 batches (96%) were replayed" in str(report)


ENDING = """
import sys, threading, time, keras_dml, torch
from keras_dml.d3d12.pipelines import Pipeline
from keras_dml.executors import tiered
from tests.compiler.steps import Trainer

tiered._MUCH = 1000
asked = threading.Event()
Pipeline.__init__ = lambda *args: [asked.set(), time.sleep(3600)]
trainer = Trainer(keras_dml.current_device()).record(executor=tiered.compile)
while not asked.is_set():
    trainer()
"""


@pytest.mark.parametrize(
    ("ending", "is_wanted"), [("", True), ("raise KeyboardInterrupt", False), ("import os; os._exit(0)", False)]
)
def test_the_exit_does_not_wait_for_the_driver(ending, is_wanted, run_python, device):
    """After an orderly end the next run waits for the list, so that it and all later ones agree."""
    for tier in (COMMAND_LIST, FUSED_LIST):
        caches.write(self_test._KIND, self_test._key(device, tier), b'["", Infinity]')
    done = run_python(ENDING + ending, {"KERAS_DML_QUIET": "1"}, check=False)
    assert done.stderr.splitlines()[-1:] == (["KeyboardInterrupt"] if "raise" in ending else [])
    assert any(caches.folder().glob("wanted/*")) == is_wanted and not any(caches.folder().glob("crashes/*/*.json"))


def test_the_cache_keeps_to_its_bound_and_spares_what_is_in_use_or_not_ours(monkeypatch):
    monkeypatch.setattr(caches, "_BOUND", 64 << 12)
    caches.write("kind", "used", b"kept")
    (theirs := caches.folder() / "kind" / ("0" * 32)).write_text("A user's.")
    for number in range(200):
        caches.write("kind", number, bytes(3000))
        assert caches.read("kind", "used") == b"kept"
        time.sleep(0.002)
    assert 50 < len(list(caches.folder().glob("kind/*"))) <= 66 and theirs.exists()
    assert caches.read("kind", 199) and not caches.read("kind", 0)


def test_the_garbage_collector_waits_for_the_end_of_a_turn():
    def work():
        yield None
        return gc.isenabled()

    (job := background.Job(work)).finish()
    assert job.result is False and gc.isenabled()
