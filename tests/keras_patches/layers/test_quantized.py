"""Keras's quantized layers give the CPU's results, from weights that stay packed."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_dml
from keras_dml.d3d12 import Refused
from keras_dml.executors import eager_shaders
from keras_dml.executors.validation import trial
from keras_dml.ops import quantized

pytestmark = [pytest.mark.keras, pytest.mark.filterwarnings("ignore::keras_dml.FallbackWarning", "ignore:.*x.T")]
LAYERS = {
    "a few rows": (lambda: layers.Dense(136), (3, 192)),
    "odd sizes": (lambda: layers.Dense(131), (20, 70)),
    "heads": (lambda: layers.EinsumDense("abc,cde->abde", (None, 4, 24), bias_axes="de"), (1, 2, 160)),
    "from heads": (lambda: layers.EinsumDense("abcd,cde->abe", (None, 72)), (2, 9, 4, 32)),
}
if hasattr(layers, "ReversibleEmbedding"):
    LAYERS["tied"] = (lambda: layers.ReversibleEmbedding(99, 144), (2, 144))
    LAYERS["untied"] = (lambda: layers.ReversibleEmbedding(104, 144, tie_weights=False), (2, 144))
MODES = ["int8", "int4"]


def built(name, mode):
    make, shape = LAYERS[name]
    keras.utils.set_random_seed(0)
    (layer := make()).build(shape)
    layer.quantize(mode)
    return layer, ops.convert_to_tensor(np.random.default_rng(0).normal(size=shape).astype("float32"))


def results(name, mode):
    """A layer's result, its input's gradient, and for an embedding some rows."""
    layer, x = built(name, mode)
    y = layer(x.requires_grad_(), **({"reverse": True} if "tied" in name else {}))
    rows = [layer(np.array([[1, 5, 98]]))] if "tied" in name else []
    return [each.detach().cpu() for each in (y, *torch.autograd.grad((y * y).sum(), x), *rows)]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6 * theirs.abs().max().item())


@pytest.fixture
def largest(monkeypatch):
    """The most elements that a float tensor has had, in a list."""
    sizes, empty = [0], keras_dml.primitives.movement.empty
    call = type(empty).__call__

    def noting(primitive, *args, **kwargs):
        if primitive is empty and kwargs["dtype"].is_floating_point:
            sizes[0] = max(sizes[0], np.prod(args[0]))
        return call(primitive, *args, **kwargs)

    monkeypatch.setattr(type(empty), "__call__", noting)
    return sizes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_are_the_cpus(name, mode):
    with keras.device("cpu"):
        expected = results(name, mode)
    assert_close(results(name, mode), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name in ("a few rows", "heads", "tied") if name in LAYERS])
def test_no_float_copy_is_made_under_lora(name, mode, largest):
    layer, x = built(name, mode)
    layer.enable_lora(2)
    largest[0] = 0
    layer(x.requires_grad_(), **({"reverse": True} if "tied" in name else {})).sum().backward()
    if "tied" in name:
        layer(np.array([[1, 5]]))
    assert 0 < largest[0] < 2000 and x.grad.any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("executor", ["fused", "command-list"])
def test_lora_trains_as_on_the_cpu_and_moves_few_bytes(mode, executor, monkeypatch):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", executor)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(8, 256)).astype("float32"), random.normal(size=(8, 192)).astype("float32")

    def trained():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((256,)), layers.Dense(256, "tanh"), layers.Dense(192)])
        model.quantize(mode)
        for each in model.layers:
            each.enable_lora(1)
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model, model.fit(x, y, batch_size=2, epochs=2, shuffle=False, verbose=0).history["loss"]

    with keras.device("cpu"):
        expected = trained()[1]
    model, losses = trained()
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert losses[1] < losses[0] and model.train_function.replays >= 5
    with keras_dml.profile() as profile:
        model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    assert 0 < max(each.bytes / each.calls for each in profile.kernels) < 0.35 * 4 * 256 * 256


def test_float16_and_many_rows_in_parts(monkeypatch):
    monkeypatch.setattr(quantized, "_MOST_WORK", 7 * 70 * 64)

    def run():
        keras.utils.set_random_seed(0)
        (layer := layers.Dense(64, dtype="mixed_float16")).build((20, 70))
        layer.quantize("int4")
        return layer(np.random.default_rng(0).normal(size=(20, 70)).astype("float32") / 64).detach().cpu()

    with keras.device("cpu"):
        expected = run()
    torch.testing.assert_close(run(), expected, rtol=4e-3, atol=1e-4)


def test_groups_in_another_order_are_obeyed_after_a_recording():
    def run():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((300,)), layers.Dense(64)])
        model.quantize("int4")
        x = np.random.default_rng(0).normal(size=(8, 300)).astype("float32")
        found = [model.predict(x, batch_size=2, verbose=0)]
        for groups in (each for each in model.weights if each.name == "g_idx"):  # Older releases have no groups.
            groups.assign(np.arange(300) % 3)
        return [*map(torch.from_numpy, [*found, model.predict(x, batch_size=2, verbose=0)])]

    with keras.device("cpu"):
        expected = run()
    assert_close(run(), expected)


def test_the_users_own_code_is_given_tensors():
    seen = []

    def activation(x):
        seen.append(ops.cast(ops.cast(x, "int8"), "float32"))
        return seen[-1] * 2

    (layer := layers.Dense(64, activation)).build((2, 64))
    layer.quantize("int4")
    layer(np.ones((2, 64), "float32"))
    assert isinstance(seen[0], torch.Tensor) and isinstance(layer.kernel, torch.Tensor)


@pytest.mark.parametrize("mode", MODES)
def test_a_driver_that_fails_the_shader_still_gives_right_numbers(mode, monkeypatch):
    def differ(graph):
        raise Refused("it is wrong")

    with keras.device("cpu"):
        expected = results("heads", mode)
    monkeypatch.setattr(trial, "run", differ)
    monkeypatch.setattr(eager_shaders, "_graphs", type(eager_shaders._graphs)())
    monkeypatch.setattr(eager_shaders, "_failed", set())
    said = []
    monkeypatch.setattr(keras_dml.reporting, "warn_once", lambda message, *_: said.append(message))
    assert_close(results("heads", mode), expected)
    assert sum("because it is wrong" in each for each in said) == 1


@pytest.mark.full
def test_a_model_that_fits_only_when_it_is_quantized(run_python, counters):
    run_python(
        """
        import gc, keras, numpy as np, pytest, torch

        def build():
            return keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(1024) for _ in range(20))])

        with pytest.raises(torch.OutOfMemoryError, match="weights that found no room.*quantize"):
            build()
        x = np.ones((1, 1024), "float32")
        with keras.device("cpu"):
            model = build()
        with pytest.raises(torch.OutOfMemoryError, match="weights that found no room.*quantize"):
            model.predict(x)
        with keras.device("cpu"):
            model.quantize("int8")
            expected = model.layers[0](x).numpy(force=True)
        gc.collect()
        model.predict(x)
        np.testing.assert_allclose(model.layers[0](x).numpy(force=True), expected, atol=1e-5)
        assert not model.weights[0].value.is_cpu
        """,
        {"SOFTDML_MEMORY_MB": "64", "SOFTDML_TILED": "0"},
    )
