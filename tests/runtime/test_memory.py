"""Running out of memory, and the figures."""

import gc

import pytest
import torch

import keras_dml
from keras_dml.d3d12 import dxcore

MIB = 1 << 20


def test_the_figures_follow_the_tensors(device):
    gc.collect()  # Or earlier tests' tensors may be freed meanwhile.
    keras_dml.synchronize()
    before = keras_dml.memory_stats()
    if before["allocated"] is None:
        pytest.skip("this adapter's allocator keeps no account")
    x = torch.empty(3 * MIB, dtype=torch.uint8, device=device)
    during = keras_dml.memory_stats(device)
    del x
    assert during["allocated"] - before["allocated"] == 3 * MIB
    assert keras_dml.memory_stats()["allocated"] == before["allocated"]
    assert during["allocated"] <= during["reserved"] == keras_dml.memory_stats()["reserved"]
    assert during["total"] is None or during["reserved"] <= during["total"]


def test_what_cannot_be_known_is_none():
    assert keras_dml.memory_stats("cpu") == dict.fromkeys(["allocated", "reserved", "budget", "total"])
    assert dxcore.facts("no such adapter") == (None,) * len(dxcore.Facts._fields)
    with pytest.raises(keras_dml.DeviceError, match="no adapter 99"):
        keras_dml.memory_stats(99)


def test_a_tensor_of_four_gibibytes_is_refused(device):
    """torch-directml would give it an empty buffer."""
    x = torch.ones(1 << 15, device=device)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"mul.*float32\[32768, 1\], float32\[32768\].* 4.00 GiB"):
        x[:, None] * x


@pytest.mark.engine("torch-directml")
def test_without_tiled_resources(run_python, counters):
    code = """
        import keras_dml, pytest, torch
        x = torch.ones(1 << 13, device=keras_dml.use_device(0))
        assert keras_dml.memory_stats() == dict(allocated=None, reserved=None, budget=100 << 20, total=100 << 20)
        with pytest.raises(torch.cuda.OutOfMemoryError, match=r"add.* needed 256.00 MiB .adapter 0: 100.00 MiB budget"):
            x[:, None] + x
        assert (x + x)[0].item() == 2
        keras_dml.software.set_budget(50 << 20)
        assert keras_dml.memory_stats()["budget"] == 50 << 20
    """
    run_python(code, {"SOFTDML_MEMORY_MB": "100", "SOFTDML_TILED": "0"})


@pytest.mark.engine("torch-directml")
@pytest.mark.parametrize(("first", "later", "limit"), [(241, 4000, 16), (3000, 100, 2700)])
def test_the_limit_comes_from_the_budget_at_the_start(run_python, counters, first, later, limit):
    if keras_dml.memory_stats()["allocated"] is None:
        pytest.skip("only the allocator for tiled resources has a limit of its own")
    code = f"""
        import keras_dml, pytest, torch
        from keras_dml import software
        from keras_dml.runtime import adapters
        from keras_dml.runtime.usage import in_units

        adapters._engine()  # It loads the adapter, and opens none.
        software.set_budget(225 << 20)
        with pytest.raises(keras_dml.DeviceError, match="too little free memory.*Close other programs"):
            keras_dml.use_device(0)
        software.set_budget({first} << 20)
        device = keras_dml.use_device(0)
        software.set_budget({later} << 20)
        held, words = [], f" {{in_units({first} << 20)}} budget.* limit of {{in_units({limit} << 20)}}"
        with pytest.raises(torch.OutOfMemoryError, match=words):
            while True:
                held.append(torch.empty(1 << 20, dtype=torch.uint8, device=device))
        assert len(held) == {limit} and keras_dml.memory_stats()["budget"] == {first} << 20
        del held[:3]
        with keras_dml.redirect_cuda():
            assert torch.cuda.mem_get_info() == (3 << 20, 8192 << 20)
    """
    run_python(code, {"SOFTDML_MEMORY_MB": None, "SOFTDML_STRICT": None})  # Poisoning would touch all that memory.


# torch-directml leaves 225 MiB of the adapter alone, so its pool has 16.
TOTAL = 241 if keras_dml.engines.current().name == "torch-directml" else 17
PRELUDE = """
import contextlib, gc, keras, keras_dml, numpy as np, pytest, torch
from keras import layers
from keras_dml import software

device = keras_dml.current_device()
gc.disable()


def make(jit_compile, optimizer="adam"):
    keras.utils.set_random_seed(0)
    body = [layers.Dense(8), layers.RepeatVector(4096), *[layers.Dense(8, "relu") for _ in range(3)]]
    model = keras.Sequential([keras.Input((4,)), *body, layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    return model


def fit(model, batch, steps=4):
    x = np.linspace(-1, 1, 4 * batch * steps, dtype="float32").reshape(-1, 4)
    return model.fit(x, x[:, :1], batch_size=batch, shuffle=False, verbose=0).history["loss"]


@contextlib.contextmanager
def pool_filled(size):
    held = []
    with pytest.raises(torch.cuda.OutOfMemoryError):
        while True:
            held.append(torch.empty(size, dtype=torch.uint8, device=device))
    yield held
"""


def test_training_goes_on_with_a_smaller_batch(run_python, counters):
    if keras_dml.memory_stats()["allocated"] is None:
        pytest.skip("it fills the pool of the allocator for tiled resources")
    code = r"""
# Dead tensors that the queue or a cycle still holds are no reason to fail.
x = torch.ones(1 << 19, device=device)
for _ in range(20):
    cycle = [x + x]
    cycle.append(cycle)
assert cycle[0][0].item() == 2
del x, cycle

with keras.device("cpu"):
    expected = fit(make(False), 8)
for jit_compile in (False, "auto"):
    model = make(jit_compile)
    for batch in (256, 32):  # The first fails while Keras builds the model, and the second in a step.
        with pytest.raises(torch.cuda.OutOfMemoryError, match=r"aten::.*float32\[.* needed [\d.]+ MiB .* smaller"):
            fit(model, batch)
    np.testing.assert_allclose(fit(model, 8), expected, rtol=1e-4)

replays = model.train_function.replays
with pool_filled(1 << 18), pytest.raises(torch.cuda.OutOfMemoryError, match=r"a step needed more .* allocated"):
    fit(model, 8)
assert model.train_function.replays == replays + 1 > 1
with keras.device("cpu"):
    fit(reference := make(False), 8)
    expected = fit(reference, 8)
with pool_filled(1 << 18) as garbage:  # The replay stops at a line, frees this, and goes on from there.
    garbage.append(garbage)
del garbage
np.testing.assert_allclose(fit(model, 8), expected, rtol=1e-4)
assert model.train_function.replays == replays + 5

# There is room for the weights, but not for the optimizer's state.
model = keras.Sequential([keras.Input((4,)), layers.Dense(256), layers.Dense(256), layers.Dense(1)])
model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
with pool_filled(1 << 18), pytest.raises(torch.cuda.OutOfMemoryError):
    fit(model, 2)
assert np.isfinite(fit(model, 2)).all() and len(model.optimizer.inner_optimizer.variables) == 2 + 2 * 6

stats = keras_dml.memory_stats()
assert stats["total"] == stats["budget"] == TOTAL << 20
assert 0 <= software.counters().allocated_bytes - stats["reserved"] <= 1 << 20
"""
    run_python(f"TOTAL = {TOTAL}" + PRELUDE + code, {"SOFTDML_MEMORY_MB": str(TOTAL)})
