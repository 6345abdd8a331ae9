"""torch-directml's own fused functions, which pass the dispatcher by."""

from typing import Any

from torch import Tensor

from keras_dml.d3d12 import hresults
from keras_dml.dispatch import fallback
from keras_dml.engines.base import LOCK
from keras_dml.patching import Function, patch
from keras_dml.runtime import errors, native
from keras_dml.tensors import wrappers

_FUSED = ("multi_head_attention", "mlp_phi2", "mlp_phi3", "mlp_llama", "rmsnorm", "apply_rotary_position_emb")


@patch("torch_directml_native", *_FUSED, why="It takes a wrapper for a buffer, and a recording would miss it.")
def _given_plain_tensors(original: Function, *args: Any) -> Any:
    plain = fallback.each(lambda x: wrappers.plain(x) if isinstance(x, Tensor) else x, args)
    if tracer := native.thread.tracer:
        tracer.refuse(f"it calls torch_directml.{original.__name__}")
    try:
        with LOCK:
            return original(*plain)
    except hresults.ERRORS as error:
        raise errors.explain(error, f"torch_directml.{original.__name__}", args, {}) from None
