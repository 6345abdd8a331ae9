"""Lets a step with a model of transformers's be recorded, where it asks the host only to find a shortcut.

Its masks are read back to see whether they mask anything, unless it is told that it is being traced. Its LayerDrop
draws on the host, even at a rate of zero.
"""

import functools
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from keras_dml import patching, torch_compat
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import draws

# The functions that give the same results without a look at a tensor, and the names that this has in them.
_PEEKING = {
    "_prepare_4d_attention_mask_for_sdpa": ("mask",),
    "_ignore_causal_mask_sdpa": ("attention_mask", "padding_mask"),
    "_ignore_bidirectional_mask_sdpa": ("padding_mask",),
    "find_packed_sequence_indices": ("position_ids",),
    "warn_if_padding_and_no_attention_mask": ("input_ids",),
    "forward": ("past_key_values_length",),  # With a static cache, an older decoder makes a mask of ones that long.
}
_LAYER_DROP = "its LayerDrop skips layers by a draw on the host; set each layerdrop in the model's config to 0"


def _caller() -> FrameType | None:
    """The frame that has called a patched function, if it is transformers's."""
    frame = sys._getframe(3)
    return frame if str(frame.f_globals.get("__name__")).startswith("transformers.") else None


def _is_traced(original: Function, *args: Any, **kwargs: Any) -> bool:
    """Say yes while a step's code is followed too, so that its recording takes the same branches."""
    if original(*args, **kwargs):
        return True
    frame = _caller() if native.thread.tracer or sys.gettrace() else None
    return bool(frame and any(native.is_dml(frame.f_locals.get(x)) for x in _PEEKING.get(frame.f_code.co_name, ())))


class _UnreadDraw(Tensor):
    """A uniform draw on the host, which a replay repeats but cannot act on. Any use but `draw < 0` ends a recording."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        is_less = function in (Tensor.__lt__, Tensor.lt) and len(args) == 2
        if (tracer := native.thread.tracer) and not (is_less and type(args[1]) in (int, float) and args[1] <= 0):
            tracer.refuse(_LAYER_DROP)
        with torch_compat.no_torch_function():
            return function(*args, **(kwargs or {}))


def _rand(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    is_scalar = len(args) == 1 and type(args[0]) is list and not args[0] and not kwargs
    frame = _caller() if is_scalar and native.thread.tracer else None
    beside = next(filter(native.is_dml, frame.f_locals.values()), None) if frame else None
    if beside is None or not torch.empty(0).is_cpu or torch.get_default_dtype() is not torch.float32:
        return original(*args, **kwargs)
    with native.raw_mode():
        generator = torch.Generator().set_state(torch.get_rng_state())
        value = original((), generator=generator).as_subclass(_UnreadDraw)
    draws.drawn(functools.partial(original, (), device="cpu"), beside.device)  # It moves the generator on.
    return value


def install() -> None:
    module = sys.modules.get("transformers.utils.import_utils")
    name = "is_tracing" if hasattr(module, "is_tracing") else "is_torchdynamo_compiling"
    if not hasattr(module, name) or patching.declared(__name__):
        return
    patch(module, name, why="It would read its masks back.", group=__name__, aliases="transformers")(_is_traced)
    patching.apply(__name__)
    with torch.device("meta"):  # At its first use, such a block lists torch's own factories for good.
        torch.empty(0)
    patch(torch, "rand", why="LayerDrop's draw decides nothing at a rate of zero.", group="recording")(_rand)
