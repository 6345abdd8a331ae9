"""KerasHub's language models by family, each with the smallest sizes that its arguments take."""

import inspect
import re

import keras
import numpy as np
from keras_hub import models

VOCABULARY = 48
# The first pattern that an argument's name matches gives its value. One with a default gets a value only from `_SET`.
_NEEDED = {
    "vocab": VOCABULARY,
    "image_size": None,
    "key_value_heads|top_k": 2,
    "rope_layer_enabled_list": [True, False],
    "layer_types": ["sliding_attention", "full_attention"],
    "head_(dim|size)": 8,
    "heads|experts|laurel_rank": 4,
    "layers|altup_num_inputs": 2,
    "intermediate|hidden": 32,
    "bias|dropout|pad_token_id": 0,
    "epsilon": 1e-6,
    "partial_rotary_factor": 1.0,
    "sliding_window": 4,
    "max_position_embeddings|rope_theta": 100,
}
_SET = {"sliding_window": 4, "sliding_window_size": 4, "use_sliding_window_attention": True}
_OWN = {"Gemma3n": {"intermediate_size": [32, 32], "hidden_activation": "gelu"}, "Qwen3Moe": {"head_dim": 8}}
_OWN["QwenMoe"] = {"use_sliding_window_attention": False}  # With that, it asks in Python whether its position is 0.
_CAUSAL = """Bloom Falcon GPT2 GPTNeoX Gemma Gemma3n Gemma4 GptOss Llama Llama3 Mistral Mixtral OPT Phi3 Qwen
    Qwen3 Qwen3Moe Qwen3_5 Qwen3_5Moe QwenMoe SmolLM3"""
CAUSAL = _CAUSAL.split()
SEQUENCE_TO_SEQUENCE = ["Bart", "T5", "T5Gemma", "T5Gemma2"]


def build(family):
    """The same model at each call, with weights large enough to tell the tokens apart."""
    keras.utils.set_random_seed(0)
    task = getattr(models, family + ("CausalLM" if family in CAUSAL else "Seq2SeqLM"))
    given = {}
    for name, each in list(inspect.signature(task.backbone_cls.__init__).parameters.items())[1:]:
        if name in _OWN.get(family, ()):
            given[name] = _OWN[family][name]
        elif each.default is each.empty and each.kind is not each.VAR_KEYWORD:
            given[name] = next(value for pattern, value in _NEEDED.items() if re.search(pattern, name))
        elif name in _SET:
            given[name] = _SET[name]
    model = task(backbone=task.backbone_cls(**given), preprocessor=None)
    for number, weight in enumerate(x for x in model.weights if x.ndim > 1 and x.dtype == "float32"):
        weight.assign(np.random.default_rng(number).normal(0, 0.3, weight.shape))
    return model


def inputs(family, lengths, total=10):
    """A batch with a prompt of each of these lengths."""
    ids = np.random.default_rng(sum(lengths)).integers(3, VOCABULARY, (len(lengths), total), "int32")
    mask = np.arange(total) < np.array(lengths)[:, None]
    if family in CAUSAL:
        return {"token_ids": ids * mask, "padding_mask": mask}
    start = np.broadcast_to(np.arange(total) < 2, ids.shape).copy()
    prompts = {"encoder_token_ids": ids * mask, "encoder_padding_mask": mask}
    return {**prompts, "decoder_token_ids": start.astype("int32"), "decoder_padding_mask": start}
