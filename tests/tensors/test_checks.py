"""A value out of range raises for the caller that gave it, and no thread is given numbers that came of it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

from keras_dml import weak
from keras_dml.tensors import checks
from tests.training import arrays, fit, on


def raises(function, *args):
    try:
        arrays(function(*args))
    except IndexError:
        return True
    return False


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def lookup(jit_compile="auto"):
    model = keras.Sequential([keras.Input((3,)), layers.Embedding(5, 4), layers.Dense(2)])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    return model


@pytest.mark.keras
@pytest.mark.parametrize("how", ["replayed", "eager", "called"])
def test_each_bad_request_raises_in_its_own_thread(how):
    model, tokens = lookup(how == "replayed"), [1, 1, 9] * 20
    serve = model if how == "called" else model.predict_on_batch
    with ThreadPoolExecutor(4) as pool:
        raised = list(pool.map(lambda token: raises(serve, np.full((2, 3), token, "int32")), tokens))
    assert raised == [token == 9 for token in tokens]
    assert how != "replayed" or model.predict_function.replays


@pytest.mark.keras
def test_a_step_that_is_recorded_while_another_thread_reads_keeps_its_checks():
    class Reading(layers.Layer):
        def call(self, x):
            if not x.is_meta:
                in_thread(lambda: ops.ones(2).cpu())
            return x

    model, good = keras.Sequential([lookup(), Reading()]), np.ones((8, 3), "int32")
    model.compile("sgd", "mse", jit_compile=True)
    fit(model, good, np.ones((8, 3, 2)), 3)
    assert model.train_function.replays and raises(fit, model, good * 9, np.ones((8, 3, 2)), 1)
    assert not raises(lookup().predict_on_batch, good)


def picked(device, place):
    return torch.ones(3, device=device)[torch.tensor([place], device=device)]


def test_a_tensor_that_is_handed_to_another_thread_raises_there_too(device, monkeypatch):
    """A check waits only in a main thread that has no company, and earlier tests may have left some."""
    monkeypatch.setattr(checks, "_ledgers", weak.Set())
    checks._ledgers.add(checks._own())
    bad = picked(device, 5)
    assert in_thread(raises, bad.cpu) and raises(bad.cpu) and not raises(picked(device, 1).cpu)


def test_a_thread_raises_before_it_hands_a_tensor_on(device):
    assert not raises(picked(device, 1).cpu)
    assert in_thread(raises, lambda: [picked(device, 5), None][1:]) and not raises(picked(device, 1).cpu)


def test_a_loop_in_another_thread_neither_gives_nor_takes_blame(device):
    started, done = threading.Event(), threading.Event()

    def loop():
        with checks.deferring():
            picked(device, 5)
            started.set()
            done.wait(60)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(raises, loop)
        started.wait(60)
        blamed = raises(picked(device, 1).cpu)
        done.set()
    assert waiting.result() and not blamed


def test_the_message_names_only_the_check_that_failed(device):
    torch.ones(7, device=device).index_select(0, torch.tensor([6], device=device))
    with pytest.raises(IndexError, match=r"invalid: an index outside \[-3, 3\)\. To"):
        picked(device, 5).cpu()


@pytest.mark.keras
@pytest.mark.parametrize("missing", [np.nan, np.inf, -np.inf, 1e20])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_float_that_is_no_index(missing, dtype):
    def outcomes():
        values, logits = ops.convert_to_tensor(np.array([0, missing], dtype)), ops.ones((2, 3))
        uses = [
            lambda: lookup().layers[0](values),
            lambda: ops.take(logits, values, axis=1),
            lambda: torch.nn.functional.one_hot(values.long(), 3),
        ]
        if not missing > 0:  # What the CPU makes of a large one is not defined.
            uses += [
                lambda logits_given=given: ops.sparse_categorical_crossentropy(values, logits, logits_given)
                for given in (True, False)
            ]
        found = []
        for use in uses:
            try:
                found.append(bool(arrays(use())) and "numbers")
            except (IndexError, RuntimeError):
                found.append("error")
        return found

    with on("cpu"):
        expected = outcomes()
    assert outcomes() == expected and expected[:3] == ["error"] * 3


@pytest.mark.keras
@pytest.mark.parametrize("row", [[0, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
def test_nothing_is_drawn_from_logits_that_give_no_distribution(row):
    assert raises(keras.random.categorical, np.float32([[0, -np.inf], row]), 3)
    assert not raises(keras.random.categorical, np.float32([[0, -np.inf]]), 3)
