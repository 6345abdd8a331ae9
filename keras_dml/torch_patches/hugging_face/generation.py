"""Gives transformers's `generate` on an adapter errors with remedies, and advice when it could be replayed."""

import dataclasses
import inspect
import sys
import threading
from typing import Any

import torch
from torch import Tensor

from keras_dml import environment, patching, reporting
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.torch_patches.hugging_face import static_caches

_STATIC = 'model.generation_config.cache_implementation = "static"'
_COMPILED = "model.forward = torch.compile(model.forward)"
_SMALLER = (
    " For generate, pass fewer prompts, a shorter one, or a lower max_new_tokens or num_beams, or load the model with "
    "dtype=torch.float16, or load a smaller one."
)


@dataclasses.dataclass
class _Call:
    """What one call of `generate` has settled on."""

    length: int = 0  # That of its longest text, of which all but the last token go through the model.
    advice: str = ""
    loan: static_caches.Loan | None = None


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()


def _generate(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = _thread.call  # An assistant generates inside it.
    call = _thread.call = _Call() if model.device.type == DEVICE_TYPE else None
    try:
        result = original(model, *args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if call:  # transformers 4 would keep a half-made cache, and fail on that in the next call.
            vars(model).pop("_cache", None)
        if call and isinstance(error, torch.OutOfMemoryError):
            error.args = (str(error).removesuffix(_SMALLER) + _SMALLER,)
        elif call and (reason := _too_long(model, call, [*args[:1], *map(kwargs.get, ("inputs", "input_ids"))])):
            raise ValueError(reason) from error  # Not sooner, as a text may end before it gets that far.
        raise
    finally:
        _thread.call = outer
    if call and call.loan:
        call.loan.end(result)
    if call and call.advice and not environment.is_quiet():
        reporting.warn_once(call.advice, key=__name__)
    return result


def _too_long(model: Any, call: _Call, inputs: list[object]) -> str | None:
    """What to say if the call goes beyond the model's table of positions."""
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    words = model.get_input_embeddings()
    tables = [x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding) and x is not words]
    if not limit or not any(x.ndim == 2 and 0 <= len(x) - limit <= 2 for x in (*tables, *model.buffers())):
        return None
    prompt = next((x.shape[1] for x in inputs if isinstance(x, Tensor) and x.ndim == 2), 0)
    start = f"{type(model).__name__} has positions for {limit} tokens"
    if prompt > limit:
        return (
            f"{start}, and the prompt has {prompt}. Shorten it, as by truncation=True and the tokenizer's max_length."
        )
    if call.length > limit + 1:
        room = limit if model.config.is_encoder_decoder else limit - prompt
        remedy = f"Pass max_new_tokens={room} or less, or shorten the prompt" if room else "Shorten the prompt"
        return f"{start}, and the prompt and the new tokens come to {call.length}. {remedy}."
    return None


def _prepare_cache(original: Function, *args: Any, **kwargs: Any) -> Any:
    if not (call := _thread.call):
        return original(*args, **kwargs)
    named = inspect.signature(original).bind(*args, **kwargs).arguments
    model, config, inputs = named["self"], named["generation_config"], named["model_kwargs"]
    given = static_caches.name_in(inputs)
    result = original(*args, **kwargs)
    call.length = config.max_length
    if given or not (name := static_caches.name_in(inputs)):
        return result
    is_compiled = static_caches.is_compiled(model)
    is_static = config.cache_implementation == "static"
    if is_compiled and is_static:
        call.loan = static_caches.Loan(model, inputs[name], config, named["batch_size"], named["max_cache_length"])
        inputs[name] = call.loan.cache
    elif config.cache_implementation in (None, "static", "dynamic") and _would_replay(model, config, named):
        lines = "; ".join([_STATIC] * (not is_static) + [_COMPILED] * (not is_compiled))
        call.advice = f"generate is several times faster on DirectML if you first add: {lines}"
    return result


def _prepare_inputs(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a token's positions and mask on the host. On the adapter that is half as many dispatches as the model."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    is_plain = all(native.is_dml(x) and not x.is_floating_point() for x in tensors)
    if not (_thread.call and _thread.call.loan and is_plain and model.config._attn_implementation in ("sdpa", "eager")):
        return original(model, *args, **kwargs)
    copies = {id(x): x.cpu() for x in tensors}
    inputs = original(
        model, *[copies.get(id(x), x) for x in args], **{k: copies.get(id(x), x) for k, x in kwargs.items()}
    )
    unchanged = {id(copies[id(x)]): x for x in tensors}

    def back(x: Any) -> Any:
        if type(x) is dict:  # Masks, by the kind of layer.
            return {name: back(each) for name, each in x.items()}
        return unchanged[id(x)] if id(x) in unchanged else x.to(model.device) if isinstance(x, Tensor) else x

    return back(inputs)


def _would_replay(model: Any, config: Any, named: dict[str, Any]) -> bool:
    """Whether a token's step is the same each time. Beams replace the cache, and a full window counts on the host."""
    text = model.config.get_text_config(decoder=True)
    window = getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None) or sys.maxsize
    rope = str(getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None))
    is_plain = named.get("generation_mode") in ("greedy_search", "sample") and not config.is_assistant
    is_steady = named["max_cache_length"] <= window and "dynamic" not in rope and "longrope" not in rope
    is_supported = getattr(model, "_can_compile_fullgraph", False) and not getattr(model, "hf_quantizer", None)
    # With a static cache, transformers 4 fails for a batch of Whisper's, and for a T5 with a deeper decoder.
    is_deeper = getattr(model.config, "num_decoder_layers", 0) > getattr(model.config, "num_layers", sys.maxsize)
    fails = _is_old() and (is_deeper or (text.model_type == "whisper" and named["batch_size"] > 1))
    return is_plain and is_steady and is_supported and not fails


def _is_old() -> bool:
    return sys.modules["transformers"].__version__.startswith("4.")


def install() -> None:
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if hasattr(mixin, "_prepare_cache_for_generation") and not patching.declared(__name__):
        patch(mixin, "generate", why="Its errors name no remedy.", group=__name__)(_generate)
        why = "A recording serves one static cache."
        patch(mixin, "_prepare_cache_for_generation", why=why, group=__name__)(_prepare_cache)
        if _is_old():  # Later ones have the position in the cache.
            patch(mixin, "prepare_inputs_for_generation", why="It is slow on an adapter.", group=__name__)(
                _prepare_inputs
            )
        patching.apply(__name__)
