"""Patches KerasHub as it is imported, and keeps its preprocessing on the CPU.

Its input pipeline hands NumPy arrays to the model, so on an adapter each batch would be uploaded, read back while
the step waits, and uploaded again.
"""

import sys
from typing import Any

from keras.src.backend.torch.layer import TorchLayer

from keras_dml import patching
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core
from keras_dml.keras_patches.models import generating

_PIPELINE = "keras_hub.src.utils.pipeline_model"
_CAUSAL_LM = "keras_hub.src.models.causal_lm"
_SAMPLER = "keras_hub.src.samplers.sampler"


def _on_subclass(layer_class: type, **kwargs: Any) -> None:
    super(TorchLayer, layer_class).__init_subclass__(**kwargs)
    if layer_class.__module__ == _PIPELINE:
        _declare_preprocessing()
        patching.apply(__name__)
    if (layer_class.__module__, layer_class.__name__) == (_CAUSAL_LM, "CausalLM"):
        _declare_generation(layer_class)
        patching.apply(generating.__name__)


def _declare_generation(causal_lm: type | None) -> None:
    if causal_lm and (samplers := sys.modules.get(_SAMPLER)):
        generating.declare(causal_lm, samplers.Sampler)


def _declare_preprocessing() -> None:
    if hasattr(pipeline := sys.modules.get(_PIPELINE), "_grain_preprocess"):
        why = "Each batch would be uploaded, read back and uploaded again."
        patching.derive(pipeline, "_grain_preprocess", core.device_scope("cpu"), why, group=__name__)


patching.replace(TorchLayer, "__init_subclass__", classmethod(_on_subclass), why="It shows KerasHub being imported.")
_declare_preprocessing()
_declare_generation(getattr(sys.modules.get(_CAUSAL_LM), "CausalLM", None))
versions.provide_masking()
