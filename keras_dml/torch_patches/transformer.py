"""Keeps `nn.TransformerEncoder` and `nn.MultiheadAttention` off their inference fast path on an adapter.

It uses fused operators that would run on the CPU, and nested tensors, which an adapter cannot hold. Their `forward`
methods are left as they are, since TorchScript compiles those from source. That path also leaves out the padded
positions, so they are zeroed here.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from keras_dml.patching import Function, patch, replace
from keras_dml.runtime import native

_original = torch.backends.mha.get_fastpath_enabled
_encoder_code = nn.TransformerEncoder.forward.__code__


def _suits_the_caller() -> bool:
    arguments = sys._getframe(2).f_locals
    return _original() and not native.is_dml(arguments.get("src", arguments.get("query")))


def _get_fastpath_enabled() -> bool:
    if not torch.jit.is_scripting():
        return _suits_the_caller()
    return True


replace(torch.backends.mha, "get_fastpath_enabled", _get_fastpath_enabled, why="That path needs nested tensors.")


def _dropped_positions(call: dict[str, Any]) -> Tensor | None:
    """Where the CPU's fast path would leave zeros, given the variables of `TransformerEncoder.forward`."""
    encoder = call["self"]
    src = call["src"]
    padding = call["src_key_padding_mask"]
    first = encoder.layers[0]
    if not _original() or not getattr(encoder, "use_nested_tensor", False) or first.training or src.dim() != 3:
        return None
    if padding is None or call["mask"] is not None or torch.is_autocast_enabled():
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())):
        return None
    dropped = padding != 0
    if getattr(encoder, "mask_check", True) and dropped.shape[1] > 1:  # The padding must be at the end of every row.
        dropped = dropped & (dropped[:, 1:] | ~dropped[:, :-1]).all()
    return dropped[..., None]


@patch(nn.TransformerEncoderLayer, "__call__", why="In inference, an encoder gives zeros for its padded positions.")
def _call_layer(original: Function, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(2)
    if caller.f_code is not _encoder_code or not native.is_dml(args[0]):
        return original(layer, *args, **kwargs)
    call = caller.f_locals
    layers = call["self"].layers
    dropped = _dropped_positions(call) if layer in (layers[0], layers[-1]) else None
    if dropped is None:
        return original(layer, *args, **kwargs)
    return original(layer, args[0].masked_fill(dropped, 0), *args[1:], **kwargs).masked_fill(dropped, 0)
