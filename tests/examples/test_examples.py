"""Runs each example as a user does."""

import importlib
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from matplotlib.image import imread, imsave
from sklearn.datasets import load_digits
from sklearn.metrics import jaccard_score

from tests.scripts import run_script

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, device):
    return lambda name, *arguments: run_script(EXAMPLES / f"{name}.py", tmp_path, "--device", device.index, *arguments)


def saved_model(folder, name):
    assert imread(folder / f"output/{name}.png").std() > 0
    return keras.saving.load_model(folder / f"output/{name}.keras", compile=False)


def accuracy(printed):
    assert "(privateuseone:" in printed
    return float(re.search(r" accuracy: ([\d.]+)%", printed)[1])


def test_digits_in_a_fresh_process_with_no_choice_of_device(run_python, tmp_path):
    code = f"import sys; sys.path.insert(0, {str(EXAMPLES)!r}); import digits; digits.main()"
    watch = "print(*(x.replays for x in gc.get_objects() if type(x).__name__ == 'StepFunction'))"
    printed = run_python(f"import gc; gc.disable(); {code}; {watch}", {"KERAS_DML_DEVICE": None}).stdout
    assert accuracy(printed) > 95 and max(map(int, printed.splitlines()[-1].split())) == 8 * 40 - 2
    digits = load_digits()
    with keras.device("cpu"):
        predicted = saved_model(tmp_path, "digits").predict(digits.images[..., None] / 16, verbose=0)
    assert (predicted.argmax(axis=1) == digits.target).mean() > 0.95


def test_mnist_from_a_local_file(run_example, tmp_path):
    digits = load_digits()
    x, y = np.pad(digits.images * 15, ((0, 0), (1, 1), (1, 1))).astype("uint8"), digits.target.astype("uint8")
    np.savez(tmp_path / "data.npz", x_train=x[:712], y_train=y[:712], x_test=x[-64:], y_test=y[-64:])
    assert accuracy(run_example("mnist", "--data", "data.npz", "--epochs", "4")) > 40
    assert saved_model(tmp_path, "mnist").input_shape == (None, 10, 10, 1)


def test_regression(run_example, tmp_path):
    run_example("regression")
    x = np.float32([[-2], [0], [1]])
    np.testing.assert_allclose(
        saved_model(tmp_path, "regression").predict(x, verbose=0), np.sin(2 * x) + 0.3 * x**2 - 1, atol=0.2
    )


@pytest.mark.parametrize(("epochs", "least"), [(2, 0.7), pytest.param(8, 0.85, marks=pytest.mark.full)])
def test_segmentation_reports_the_true_mean_iou(epochs, least, run_example, tmp_path, monkeypatch):
    printed = run_example("segmentation", "--epochs", epochs)
    assert "FallbackWarning" not in printed and printed.count("val_mean_iou") == epochs
    monkeypatch.syspath_prepend(EXAMPLES)
    scenes, random = importlib.import_module("segmentation").scenes, np.random.default_rng(0)
    _, (x, y) = scenes(128, random), scenes(32, random)
    with keras.device("cpu"):
        predicted = saved_model(tmp_path, "segmentation").predict(x, verbose=0).argmax(axis=-1)
    reported = float(re.search(r"Mean IoU: ([\d.]+)", printed)[1])
    assert reported == pytest.approx(jaccard_score(y.ravel(), predicted.ravel(), average="macro"), abs=1e-3)
    assert reported > least


@pytest.mark.parametrize(("options", "replayed"), [((), ["waves.call", "adam.apply"]), (("--jit",), ["step"])])
def test_a_loop_of_ones_own(options, replayed, run_example):
    printed = run_example("own_loop", *options)
    assert float(re.search(r"Last loss: (\S+)", printed)[1]) < 0.01 and "eagerly" not in printed
    assert re.findall(r"(\S+) is replayed", printed) == replayed
    assert printed.count("keras-dml: Keras computes on adapter") == 1


@pytest.fixture
def tiny():
    pytest.importorskip("keras_hub")
    return importlib.import_module("tests.keras_patches.hub.tiny")


def test_transfer_learning_on_a_folder_of_pictures(tiny, run_example, tmp_path):
    pretrained = tiny.resnet(preprocess=True)
    pretrained.save_to_preset(str(tmp_path / "preset"))
    for channel, name in enumerate(("red", "green")):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for shade in range(8):
            imsave(tmp_path / f"pictures/{name}/{shade}.png", np.eye(3)[[[channel] * 9] * 7] * (1 - shade / 20))
    arguments = ("transfer_learning", "--preset", "preset", "--data", "pictures", "--size", 8, "--epochs", 2)
    assert "Running on the CPU" in run_example(*arguments, "--device", "cpu")
    expected = saved_model(tmp_path, "transfer_learning").output_dense.get_weights()
    assert "(privateuseone:" in run_example(*arguments)
    model = saved_model(tmp_path, "transfer_learning")
    np.testing.assert_equal(model.backbone.get_weights(), pretrained.backbone.get_weights())
    for weight, on_the_cpu in zip(model.output_dense.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weight, on_the_cpu, atol=1e-5)
    assert model.output_dense.bias.numpy().any()


def test_text_generation_from_a_local_preset(tiny, run_example, tmp_path):
    with keras.device("cpu"):
        model = tiny.gpt2(preprocess=True)
        model.save_to_preset(str(tmp_path / "preset"))
        model.compile(sampler="greedy")
        expected = model.generate("cab", max_length=1 + 3 + 4)
    printed = run_example("text_generation", "cab", "--preset", "preset", "--tokens", 4, "--sampler", "greedy", "top_k")
    assert len(expected) == 3 + 4 and re.search(rf"greedy: {expected}\n\([\d.]+ tokens a second\)\ntop_k: cab", printed)


@pytest.mark.full
def test_transfer_learning_from_resnet18(tiny, run_example):
    assert accuracy(run_example("transfer_learning")) > 90


@pytest.mark.full
def test_text_generation_with_distilgpt2(tiny, run_example):
    printed = run_example("text_generation", "The GPU is", "--tokens", 4, "--sampler", "greedy")
    assert "greedy: The GPU is a very powerful GPU\n" in printed
    quantized = "text_generation", "The GPU is", "--tokens", 2, "--sampler", "greedy", "--quantize", "INT8"
    printed, expected = run_example(*quantized), run_example(*quantized, "--device", "cpu")
    assert "(privateuseone:" in printed and "Running on the CPU" in expected
    assert re.search("greedy: The GPU is .+\n", expected)[0] in printed
