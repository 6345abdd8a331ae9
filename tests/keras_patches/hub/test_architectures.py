"""Tiny KerasHub models on the adapter against the CPU. test_pretrained.py has the real ones."""

import keras
import numpy as np
import onnxruntime
import pytest
from scipy import stats

import keras_dml
from keras_dml.executors.validation import audit

keras_hub = pytest.importorskip("keras_hub")
from tests.keras_patches.hub import tiny  # noqa: E402


def prompts(*rows, length=8):
    ids = np.int32([[*row, *[0] * (length - len(row))] for row in rows])
    return {"token_ids": ids, "padding_mask": ids > 0}


def generate(model, sampler, prompt):
    model.compile(sampler=sampler)
    return model.generate(prompt, stop_token_ids=[tiny.END])["token_ids"]


@pytest.fixture(autouse=True)
def without_fallback():
    with keras_dml.track() as report:
        yield
    assert not report.fallbacks


@pytest.mark.parametrize(
    ("make", "sampler"),
    [(tiny.gpt2, "greedy"), (tiny.gpt2, "beam"), (tiny.gpt2, "contrastive"), (tiny.llama, "greedy")],
)
def test_search_gives_the_cpus_tokens(make, sampler):
    prompt = prompts([5, 6, 7], [9, 3])
    with keras.device("cpu"):
        expected = generate(make(), sampler, prompt)
    assert len(set(expected[:, 3:].flat)) > 2
    np.testing.assert_array_equal(generate(make(), sampler, prompt), expected)


@pytest.mark.parametrize("name", ["top_k", "top_p"])
def test_sampling_follows_the_models_distribution(name):
    rows, samplers = 1000, keras_hub.samplers
    chances = np.float32([0.05, 0.3, 0.01, 0.2, 0.1, 0.04, 0.3])
    sampler = samplers.TopKSampler(4, seed=1) if name == "top_k" else samplers.TopPSampler(0.85, seed=1)
    logits = keras.ops.convert_to_tensor(np.log(np.tile(chances, (rows, 1))))
    drawn = sampler(lambda prompt, cache, index: (logits, None, cache), keras.ops.zeros((rows, 2), "int32"))
    first, second = keras.ops.convert_to_numpy(drawn).T
    kept = np.flatnonzero(chances >= 0.1)
    pairs = np.bincount(first * 7 + second, minlength=49).reshape(7, 7)[kept][:, kept]
    assert pairs.sum() == rows
    expected = np.outer(chances[kept], chances[kept]).astype("float64")  # Each position is drawn independently.
    assert stats.chisquare(pairs.ravel(), expected.ravel() / expected.sum() * rows).pvalue > 0.001


def test_top_k_generation_draws_from_the_cpus_best_tokens():
    prompt = prompts(*[[5, 6]] * 8, length=5)
    tokens = generate(tiny.gpt2(), keras_hub.samplers.TopKSampler(3, seed=0, temperature=3), prompt)
    with keras.device("cpu"):
        logits = tiny.gpt2().predict_on_batch({"token_ids": tokens, "padding_mask": np.ones_like(tokens)})
    best = np.argsort(logits[:, 1:-1])[..., -3:]
    assert (best == tokens[:, 2:, None]).any(axis=-1).all() and len(np.unique(tokens, axis=0)) > 3


@pytest.fixture
def unaudited(monkeypatch):
    """The audit reads back at a matmul's first use, so a count would depend on the tests before."""
    monkeypatch.setattr(audit, "_BUDGET", -1)


def test_a_moved_model_generates_at_its_home(counters):
    model, prompt = tiny.gpt2(), prompts([5, 6])
    expected = generate(model, "greedy", prompt)
    model.compile(sampler="top_k")
    keras_dml.to_device(model, "cpu")
    assert model.sampler.variables[0].value.is_cpu
    model.sampler = keras_hub.samplers.GreedySampler()
    before = counters()
    np.testing.assert_array_equal(model.generate(prompt, stop_token_ids=[tiny.END])["token_ids"], expected)
    assert (counters() - before).dispatches == 0


def frozen_resnet():
    model = tiny.resnet(preprocess=True)
    model.backbone.trainable = False
    return model


TEXTS, LABELS = ["a good film", "bad", "good", "a bad film"] * 3, np.tile([1, 0], 6)
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 10, 12, 3)).astype("uint8")
JOBS = {
    "bert": (tiny.bert, TEXTS, LABELS),
    "bert with lora": (lambda: tiny.bert(lora=True), TEXTS, LABELS),
    "gpt2": (lambda: tiny.gpt2(preprocess=True), ["abc", "bead", "cab", "faced"] * 3, None),
    "frozen resnet": (frozen_resnet, IMAGES, LABELS),
}


@pytest.mark.parametrize("job", JOBS)
def test_fine_tuning_matches_the_cpu_and_is_replayed(job):
    make, x, y = JOBS[job]

    def tuned():
        model = make()
        model.compile(keras.optimizers.SGD(0.02, momentum=0.5))
        frozen = [each.numpy().copy() for each in model.weights if not each.trainable]
        losses = model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]
        np.testing.assert_equal([each.numpy() for each in model.weights if not each.trainable], frozen)
        assert bool(frozen) == (job in ("bert with lora", "frozen resnet"))
        return model, losses

    with keras.device("cpu"):
        reference, expected = tuned()
    with keras_dml.track() as report:
        model, losses = tuned()
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert model.train_function.replays >= 3 and not report.eager_steps


@pytest.mark.parametrize("job", ["bert", "frozen resnet"])
def test_preprocessing_stays_on_the_host(job, counters, unaudited, monkeypatch):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "python")  # A list's trial reads its kernels' results.
    make, x, y = JOBS[job]
    model = make()
    before = counters()
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert (counters() - before).read_bytes < 200  # The logs.


def test_bert_exports_to_onnx(tmp_path):
    model = tiny.bert(lora=True)
    x = keras.tree.map_structure(
        lambda each: keras.ops.convert_to_numpy(each).astype("int32"), model.preprocessor(TEXTS)
    )
    expected = model(x).detach().cpu()
    model.export(str(tmp_path / "bert.onnx"), format="onnx", verbose=False)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "bert.onnx", providers=["CPUExecutionProvider"]).run(None, x)
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-5)
    assert all(each.value.requires_grad for each in model.trainable_weights)
