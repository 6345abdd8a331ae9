"""KerasHub's `generate` is replayed, from one recording for all positions and prompts, and gives the CPU's tokens."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import torch

import keras_dml
from keras_dml.executors.validation import audit

keras_hub = pytest.importorskip("keras_hub")
from tests.keras_patches.hub import families, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(mask attached|quantiz|x.T)")
LENGTHS = [3, 5], [4, 2], [6, 7]
QUICK = ["Llama3", "Bart"]


def generated(model, family="GPT2", stop=(1,)):
    """What it makes of three batches."""
    return [model.generate(families.inputs(family, each), stop_token_ids=stop and list(stop)) for each in LENGTHS]


def compiled(family="GPT2", sampler="greedy", **options):
    model = families.build(family)
    model.compile(sampler=sampler, **options)
    return model


def assert_replayed(model, report):
    """All but the two first rounds, and the two first prompts."""
    replayed, total = report.batches[f"{model.name}.generate"]
    assert replayed == total - 2 > 0 and report.batches[f"{model.name}.prefill"] == (1, 3)
    assert not report.eager_steps and not report.fallbacks


def check(make, family="GPT2", stop=(1,)):
    with keras.device("cpu"):
        expected = generated(make(), family, stop)
    model = make()
    with keras_dml.track() as report:
        np.testing.assert_equal(generated(model, family, stop), expected)
    return model, report


@pytest.mark.parametrize(
    "family",
    [
        x if x in QUICK else pytest.param(x, marks=pytest.mark.full)
        for x in families.CAUSAL + families.SEQUENCE_TO_SEQUENCE
    ],
)
def test_each_family_fused(family, monkeypatch):
    monkeypatch.setenv("KERAS_DML_EXECUTOR", "fused")
    assert_replayed(*check(lambda: compiled(family), family))


@pytest.mark.parametrize("sampler", ["beam", "contrastive"])
def test_searches_are_replayed(sampler):
    assert_replayed(*check(lambda: compiled(sampler=sampler), stop=None))


@pytest.mark.parametrize("mode", [pytest.param("int8", marks=pytest.mark.full), "int4"])
def test_a_model_that_is_quantized_on_the_cpu_moves_and_generates(mode, device):
    with keras.device("cpu"):
        model = compiled("Llama3")
        model.quantize(mode)
        expected = generated(model, "Llama3")
    with keras_dml.track() as report:
        np.testing.assert_equal(generated(model, "Llama3"), expected)
    assert {x.value.device for x in model.weights} == {device} and not report.eager_steps


@pytest.mark.parametrize("name", ["TopK", "TopP", "Random"])
def test_a_replay_draws_what_eager_rounds_do(name):
    def run(jit_compile):
        options = {"p": 0.9} if name == "TopP" else {}
        model = compiled(
            sampler=getattr(keras_hub.samplers, f"{name}Sampler")(seed=3, **options), jit_compile=jit_compile
        )
        return model, generated(model, stop=(1, 2))

    with keras_dml.track() as report:
        model, found = run("auto")
    assert_replayed(model, report)
    np.testing.assert_equal(found, run(False)[1])


def test_a_stop_token_ends_the_loop_where_the_cpus_does():
    prompt = families.inputs("GPT2", [2])
    with keras.device("cpu"):
        stop = [compiled().generate(prompt, stop_token_ids=None)["token_ids"][0, 6]]
        expected = compiled().generate(prompt, stop_token_ids=stop)
    model = compiled()
    np.testing.assert_equal([model.generate(prompt, stop_token_ids=stop) for _ in range(3)], [expected] * 3)
    assert not expected["token_ids"][0, 7:].any()


@pytest.mark.parametrize(("stop", "most"), [((families.VOCABULARY,), 1), (None, 0)])
def test_a_token_costs_one_read_back_or_none(stop, most, counters, monkeypatch):
    def read_backs(length):
        before = counters()
        model.generate(families.inputs("GPT2", [length]), stop_token_ids=stop)
        return (counters() - before).readbacks

    monkeypatch.setattr(audit, "_BUDGET", -1)
    model = compiled()
    for _ in range(3):
        read_backs(2)
    assert read_backs(2) - read_backs(7) == 5 * most


def test_the_prompts_logits_are_not_computed(monkeypatch):
    model, widths = compiled(jit_compile=False), []
    call = (embedding := model.backbone.token_embedding).call
    monkeypatch.setattr(
        embedding, "call", lambda x, reverse=False: widths.append(reverse and x.shape[1]) or call(x, reverse)
    )
    model.generate(families.inputs("GPT2", [8]), stop_token_ids=None)
    assert [x for x in widths if x] == [1, 1, 1]
    assert model(families.inputs("GPT2", [8])).shape == (1, 10, families.VOCABULARY)


def test_changes_between_calls_are_noticed():
    def run():
        model = compiled(sampler=keras_hub.samplers.BeamSampler(2))
        found = generated(model)
        model.backbone.layer_norm.gamma.assign(-np.ones(32))
        found += generated(model)
        model.sampler.temperature = 0.05
        model.backbone.layer_norm.epsilon = 50.0
        return found + generated(model, stop=(5,))

    with keras.device("cpu"):
        expected = run()
    np.testing.assert_equal(run(), expected)


def test_a_sampler_of_the_users_keeps_its_side_effects():
    class Counting(keras_hub.samplers.Sampler):
        count = 0

        def get_next_token(self, probabilities):
            self.count += 1
            return keras.ops.argsort(-probabilities)[:, self.count % 2]

    model, report = check(lambda: compiled(sampler=Counting()), stop=None)
    assert model.sampler.count == 7 + 8 + 4 and "count" in report.eager_steps[f"{model.name}.generate"]


def test_a_loop_whose_variables_grow_goes_on_eagerly():
    def run():
        def following(prompt, cache, index):
            return keras.ops.one_hot(keras.ops.full((1,), cache.shape[0]), 9), None, keras.ops.append(cache, cache[:1])

        with torch.no_grad():
            return sampler(following, keras.ops.zeros((1, 5), "int32"), keras.ops.ones(1), 1, model=model).tolist()

    model, sampler = compiled(), keras_hub.samplers.GreedySampler()
    assert [run() for _ in range(3)] == [[[0, 1, 2, 3, 4]]] * 3


def test_threads_do_not_share_a_loop():
    model = compiled()
    expected, found = generated(model), {}
    threads = [threading.Thread(target=lambda at=at: found.update({at: generated(model)})) for at in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    np.testing.assert_equal(found, dict.fromkeys(range(2), expected))


def test_a_model_that_has_generated_is_saved_and_freed(tmp_path):
    model = compiled()
    expected = generated(model)
    model.save(tmp_path / "model.keras")
    (loaded := keras.saving.load_model(tmp_path / "model.keras")).compile(sampler="greedy")
    np.testing.assert_equal(generated(loaded), expected)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_token_out_of_range_is_an_error():
    model, prompt = compiled(), families.inputs("GPT2", [3])
    generated(model)
    prompt["token_ids"][0, 2] = families.VOCABULARY
    with pytest.raises(IndexError, match="embedding"):
        model.generate(prompt, stop_token_ids=None)


def test_too_long_a_sequence_names_the_limit():
    with pytest.raises(ValueError, match=r"12 positions.* 13 tokens.*max_length"):
        tiny.gpt2(preprocess=True).generate("cab", max_length=tiny.LENGTH + 1)


def test_a_prompt_that_leaves_no_room_is_reported():
    with pytest.warns(UserWarning, match="takes up all of max_length"):
        tiny.gpt2(preprocess=True).generate("abcdefg", max_length=4)


def test_running_out_of_memory_names_the_remedies(monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError("The adapter is full.")

    model = compiled()
    monkeypatch.setattr(model.backbone.layer_norm, "call", too_large)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)is full.*max_length.*quantize\('int4'\)"):
        generated(model)
