"""transformers's `generate` and encoders under `torch.compile`, and what they say without it."""

import gc
import warnings
import weakref

import pytest
import torch

import keras_dml
from keras_dml import reporting

transformers = pytest.importorskip("transformers")
NEW = 14
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
OPTIONS = {
    "gpt2": {**SIZES, "n_positions": 24, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2},
    "t5": {**SIZES, "num_layers": 2, "d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0},
    "bart": {**SIZES, "decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
}


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(reporting, "_warned", set())
    monkeypatch.delenv("KERAS_DML_QUIET", raising=False)


def build(name, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **OPTIONS.get(name, DECODER), **options)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


def compiled(model, device, cache="static"):
    model.to(device).generation_config.cache_implementation = cache
    model.forward = torch.compile(model.forward)
    return model


def padded(seed, device, length=6):
    ids = torch.randint(3, 50, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, : seed % 3] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def generate(model, seed=1, length=6, new=NEW, **options):
    torch.manual_seed(seed)
    options |= {"max_new_tokens": new, "min_new_tokens": new, "pad_token_id": 0}
    return model.generate(**padded(seed, model.device, length), **options)


def replays(report):
    return sum(x.replayed for x in report.batches.values())


FAMILIES = ["llama", "gpt2", "mistral", "t5"]
FAMILIES += [pytest.param(name, marks=pytest.mark.full) for name in ("qwen2", "gemma", "gemma2", "bart")]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_later_call_replays_every_token_and_gives_the_cpus(name, device):
    model = build(name)
    expected = [generate(model, seed).tolist() for seed in (1, 2)]
    assert generate(compiled(model, device), 1).tolist() == expected[0]
    with keras_dml.track() as report:
        assert generate(model, 2).tolist() == expected[1]
    assert replays(report) >= NEW - 2, report


@pytest.mark.unpoisoned
def test_the_loop_between_replayed_tokens_takes_few_dispatches(device, counters):
    model = compiled(build("llama"), device)
    marks = []

    def mark(*_):
        torch.privateuseone.synchronize()
        marks.append(counters().dispatches)

    model.register_forward_pre_hook(mark)
    model.register_forward_hook(mark)
    model.generate(padded(0, device)["input_ids"][:1], max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
    assert 0 < marks[-2] - marks[-3] < 70


@pytest.mark.filterwarnings("ignore:generate is several")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sampling_draws_what_eager_calls_do(mode, device):
    model = build("llama").to(device)
    expected = generate(model, do_sample=True, cache_implementation="static").tolist()
    with keras_dml.track() as report, mode():
        assert generate(compiled(model, device), do_sample=True).tolist() == expected
    assert replays(report)


@pytest.mark.parametrize(
    ("name", "cache", "options"), [("llama", None, {}), ("mistral", "static", {"sliding_window": 8})]
)
def test_a_cache_that_grows_or_counts_stays_right(name, cache, options, device):
    model = build(name, **options)
    expected = generate(model).tolist()
    with keras_dml.track() as report, warnings.catch_warnings(record=True):
        assert generate(compiled(model, device, cache)).tolist() == expected
    assert not replays(report) and "Cache" in str(report.eager_steps)


def test_beam_search_stays_right_and_says_why_it_is_eager(device):
    model = build("llama")
    expected = generate(model, num_beams=2).tolist()
    with keras_dml.track() as report:
        assert generate(compiled(model, device), num_beams=2).tolist() == expected
    assert "Cache" in str(report.eager_steps)


def test_a_cache_goes_when_a_longer_one_is_needed(device):
    model = compiled(build("llama"), device)
    keys = []
    watch = model.register_forward_pre_hook(lambda _, args, named: keys.append(first_keys(named)), with_kwargs=True)
    generate(model)
    watch.remove()
    generate(model, new=2 * NEW)
    gc.collect()
    assert keys[-1]() is None


def first_keys(named):
    keys = (named["cache"] if "cache" in named else named["past_key_values"]).layers[0].keys
    return keys is not None and weakref.ref(keys)


@pytest.mark.engine("direct3d")  # transformers 4 itself returns the cache that its next call will write over.
def test_a_returned_cache_is_the_users(device):
    model = compiled(build("llama"), device)
    (cache,) = {x for x in generate(model, return_dict_in_generate=True).values() if isinstance(x, transformers.Cache)}
    before = cache.layers[0].keys.cpu()
    generate(model, 2)
    assert torch.equal(cache.layers[0].keys.cpu(), before)


@torch.no_grad()
def test_an_encoder_is_replayed_on_padded_batches_and_its_config_is_guarded(device):
    model = transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=16)).eval()
    expected = [model(**padded(seed, "cpu"))[0] for seed in range(9)]
    fast = torch.compile(model.to(device))
    with keras_dml.track() as report:
        for seed, each in enumerate(expected):
            torch.testing.assert_close(fast(**padded(seed, device)).last_hidden_state.cpu(), each)
    assert replays(report)
    model.config.return_dict = False
    assert type(fast(**padded(0, device))) is tuple


@pytest.mark.keras
def test_a_keras_step_that_holds_an_encoder_is_replayed_by_default(device):
    import keras

    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # Keras calls its train().
            self.net = transformers.BertModel(transformers.BertConfig(**SIZES, **rates)).to(device)

        def call(self, batch):
            return self.net(**batch).pooler_output

    model, batch = Encoder(), {name: x.repeat(6, 1) for name, x in padded(1, "cpu").items()}
    with keras_dml.track() as report:
        found = model.predict(batch, batch_size=2, verbose=0)
    assert replays(report), report
    torch.testing.assert_close(found[-2:], found[:2])


def advice(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            generate(model, new=2, **options)
    return [str(x.message) for x in caught if "first add" in str(x.message)]


def test_the_advice_comes_once_and_works(device):
    model = build("llama").to(device)
    (line,) = advice(model)
    exec(line.partition("add: ")[2], {"model": model, "torch": torch})
    with keras_dml.track() as report:
        generate(model)
    assert replays(report)


def test_there_is_no_advice_where_it_would_not_help(device):
    assert not advice(build("llama"))
    assert not advice(build("llama").to(device), num_beams=2)
    assert not advice(build("mistral", sliding_window=4).to(device))
    assert not advice(compiled(build("llama"), device))


@pytest.mark.parametrize(("length", "words"), [(30, "24 tokens, and the prompt has 30"), (20, "max_new_tokens=4 or")])
def test_a_text_beyond_the_positions_names_the_limit(length, words, device):
    model = compiled(build("gpt2"), device)
    with pytest.raises(ValueError, match=words):
        generate(model, length=length)
    assert generate(model, length=20, new=4).shape == (2, 24)


def test_running_out_of_memory_names_remedies(device):
    model = build("llama").to(device)
    with pytest.raises(torch.OutOfMemoryError, match="lower max_new_tokens"):
        generate(model, logits_processor=[lambda _, scores: scores.new_empty(1 << 31)])
