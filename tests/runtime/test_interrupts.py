"""A Ctrl-C at any moment reaches the caller, and leaves the index checks on."""

import gc
import inspect
import json
import random
import sys

import keras
import numpy as np
import pytest
import torch

import keras_dml
from keras_dml import weak
from keras_dml.jit.signatures import Same
from tests.scripts import run_script

X, Y = np.int32([[0, 1], [2, 1]] * 4), np.int32([0, 1] * 4)


def network():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(3, 2), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    return model


def fitting():
    """The model dies too, with all that weak containers hold for it."""
    model = keras_dml.to_device(network(), keras_dml.current_device())
    yield
    model.fit(X, np.stack([Y, Y], 1), batch_size=2, verbose=0)
    del model
    gc.collect(1)
    yield


def looping():
    model = network()
    yield
    for _ in range(8):
        model.zero_grad()
        model.loss(X[:2] % 2, model(X[:2])).backward()
        with torch.no_grad():
            model.optimizer.apply([w.value.grad for w in model.trainable_weights], model.trainable_weights)
    yield


def interrupted(job, moment, inside=None):
    """Runs the job with a Ctrl-C at that start of a function or return from C, where Python looks for signals.

    Gives how many such moments passed, where the Ctrl-C came, and whether it reached the caller. With
    `inside`, only the starts of that function count.
    """
    count, place = 0, None

    def on_event(frame, event, _):
        nonlocal count, place
        if inside and (event != "call" or frame.f_code is not inside.__code__):
            return
        if event == "c_return" or (event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR):
            count += 1
            if count == moment:
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt

    next(running := job())
    try:
        sys.setprofile(on_event)
        next(running)
        sys.setprofile(None)
    except KeyboardInterrupt:
        return count, place, True
    return count, place, False


def checks_are_on():
    device = keras_dml.current_device()
    weight = torch.nn.Parameter(torch.ones(4, device=device))
    try:
        picked = weight[torch.tensor([9], device=device)]
        with torch.no_grad():
            weight += picked
    except IndexError:
        return weight.tolist() == [1] * 4
    return False


def sweep(job, times):
    """The places at which a Ctrl-C went wrong."""
    total = min(interrupted(job, 0)[0] for _ in range(2))
    wrong = []
    for moment in random.Random(0).sample(range(1, total), times):
        _, place, has_arrived = interrupted(job, moment)
        torch.set_grad_enabled(True)  # torch's own block can be left open.
        if place and not (has_arrived and checks_are_on()):
            wrong.append([place, has_arrived])
    return wrong


@pytest.mark.keras
@pytest.mark.parametrize("times", [12, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("job", ["fitting", "looping"])
def test_at_random_moments(job, times, tmp_path):
    assert json.loads(run_script(__file__, tmp_path, job, times).splitlines()[-1]) == []


@pytest.mark.parametrize("job", [fitting, looping])
def test_no_weak_container_runs_python_when_an_entry_dies(job):
    """An exception in a weak reference's callback is printed, and goes no further."""
    callbacks = []

    def on_event(frame, event, _):
        if event == "call" and "weakref" in frame.f_code.co_filename and frame.f_code.co_name.endswith("remove"):
            callbacks.append(frame.f_back.f_code.co_filename)

    gc.collect()
    sys.setprofile(on_event)
    try:
        list(job())
        gc.collect()
    finally:
        sys.setprofile(None)
    assert callbacks == []


def test_at_every_moment_of_a_check(device, request):
    # A collection would run other tests' finalizers and Hypothesis's callback. `fitting` covers collections.
    request.addfinalizer(gc.enable)
    gc.disable()

    def picking():
        x, index = torch.ones(4, device=device), torch.tensor([1], device=device)
        yield
        x[index].cpu()
        yield

    interrupted(picking, 0)
    for moment in range(1, interrupted(picking, 0)[0]):
        _, place, has_arrived = interrupted(picking, moment)
        assert place is None or (has_arrived and checks_are_on()), place
    gc.collect()
    assert torch.ones(1, requires_grad=True).exp().requires_grad  # No block has restored its state too late.


def test_while_an_argument_is_hashed(device):
    def recording():
        step, x, module = keras_dml.jit(lambda module, x: module(x)), torch.ones(2, device=device), torch.nn.Tanh()
        yield
        for is_training in (True, True, True, False, False):
            step(module.train(is_training), x)
        yield

    total = interrupted(recording, 0, Same.__hash__)[0]
    assert total and all(interrupted(recording, moment + 1, Same.__hash__)[2] for moment in range(total))


def test_weak_containers_forget_what_dies():
    class Thing:
        def __eq__(self, other):
            return True

    first, second = Thing(), Thing()
    keys, values, members = weak.KeyDictionary(), weak.ValueDictionary(), weak.Set()
    for name, thing in (("first", first), ("second", second)):
        keys[thing], values[name] = name, thing
        members.add(thing)
    del first, thing
    assert list(keys.values()) == list(values) == ["second"] and [x is second for x in members] == [True]


if __name__ == "__main__":
    print(json.dumps(sweep({"fitting": fitting, "looping": looping}[sys.argv[1]], int(sys.argv[2]))))
