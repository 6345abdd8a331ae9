"""Gives a compiled model's `generate` the same static cache each time, so that one recording serves all its calls."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from keras_dml import patching, torch_compat, weak
from keras_dml.dispatch import registry
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import Function, patch
from keras_dml.runtime import native

_CACHES = "transformers.cache_utils"
_kept: weak.KeyDictionary[Any, tuple[object, Any]] = weak.KeyDictionary()  # By the model, between its calls.


def name_in(inputs: dict[str, Any]) -> str | None:
    """The name under which `generate` has a cache, if it has one. That differs between releases."""
    return next((name for name in ("cache", "past_key_values") if inputs.get(name) is not None), None)


def is_compiled(model: Any) -> bool:
    return torch_compat.is_compiled(model.forward) or torch_compat.is_compiled_in_place(model)


class Loan:
    """The cache of one call of `generate`: the last call's if it is of the same kind as the new one."""

    def __init__(self, model: Any, new: Any, config: Any, batch_size: int, length: int) -> None:
        self._model = model
        self.cache = new
        own = getattr(new, "self_attention_cache", new)
        _drop_idle_windows(own.layers, length)
        _count_in_int32(own.layers)
        layers = [*own.layers, *getattr(new, "cross_attention_cache", own).layers]
        sizes = [(type(x), getattr(x, "max_cache_len", None)) for x in layers]
        autocast = torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE)
        rows = batch_size * max(config.num_beams or 1, config.num_return_sequences or 1)
        self._kind = sizes, rows, model.device, model.dtype, autocast, torch.is_inference_mode_enabled()
        kind, old = _kept.pop(model, (None, None))
        if kind == self._kind:
            old.reset()
            self.cache = old

    def end(self, result: object) -> None:
        """Keep the cache. If the call returns it, the user gets a copy."""
        if vars(self._model).get("_cache") is self.cache or not isinstance(result, (Tensor, dict)):
            return  # Earlier releases keep it themselves.
        if isinstance(result, dict):
            for name in [name for name, x in result.items() if x is self.cache]:
                result[name] = copy.deepcopy(self.cache)
        _kept[self._model] = self._kind, self.cache


def _drop_idle_windows(layers: list[Any], length: int) -> None:
    """Put plain layers in place of sliding ones that will never slide. Those count on the host."""
    caches: Any = sys.modules[_CACHES]
    sizes = {getattr(x, "max_cache_len", 0) for x in layers}
    if len(sizes) == 1 and min(sizes) >= length:
        for at, x in enumerate(layers):
            if type(x) is caches.StaticSlidingWindowLayer and not x.is_initialized:
                layers[at] = caches.StaticLayer(max_cache_len=x.max_cache_len)


def _count_in_int32(layers: list[Any]) -> None:
    """From transformers 5 each layer counts its tokens in a tensor. No operator on int64 is fused."""
    for x in layers:
        if type(x) is sys.modules[_CACHES].StaticLayer and isinstance(getattr(x, "cumulative_length", None), Tensor):
            x.cumulative_length = x.cumulative_length.int()


def _update(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a token's write with the count as its index. The CPU would take none in int32."""
    count: Any = getattr(layer, "cumulative_length", None)
    is_ours = native.is_dml(count) and count.dtype is torch.int32 and layer.is_initialized
    if not (is_ours and native.thread.tracer and len(args) > 1 and args[0].shape[-2] == 1) or registry.forced:
        return original(layer, *args, **kwargs)
    layer.keys.index_copy_(2, count.view(1), args[0])
    layer.values.index_copy_(2, count.view(1), args[1])
    count.add_(1)
    return layer.keys, layer.values


def install() -> None:
    if (layer := getattr(sys.modules.get(_CACHES), "StaticLayer", None)) and not patching.declared(__name__):
        patch(layer, "update", why="It computes its index in int64.", group=__name__)(_update)
        patching.apply(__name__)
