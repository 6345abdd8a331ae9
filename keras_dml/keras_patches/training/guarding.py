"""Tells `keras_dml.jit` what there is to guard in Keras: its classes, its settings and its own bookkeeping."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import config
from keras.src.backend.common import global_state
from keras.src.utils.tracking import Tracker
from torch import Tensor

from keras_dml.jit import framework, recorder
from keras_dml.jit.state import bookkeeping, structure
from keras_dml.jit.user_code.libraries import is_keras
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.patching import Function, patch
from keras_dml.runtime import native

CALL_ATTRIBUTE = "_keras_dml_call"  # Where a model or an optimizer keeps its recorded calls.
GENERATION_ATTRIBUTE = "_keras_dml_generation"  # And where a language model keeps those of `generate`.
MORE_SETTINGS: list[Callable[[], Hashable]] = []  # Other patches' global state that a recording has built in.
_IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing."
_SCOPES = ("stateless_scope", "symbolic_scope", "autocast_scope", "remat_scope_stack", "current_call_ctx")
_RECORDS: dict[type, str] = {
    keras.Operation: "_inbound_nodes _outbound_nodes _auto_config",
    keras.Layer: "_losses _loss_ids _losses_override _build_shapes_dict _call_signature _parent_path _torch_params",
    keras.Model: f"{CALL_ATTRIBUTE} {GENERATION_ATTRIBUTE}",
    versions.trainer_class(): """stop_training stop_evaluating stop_predicting _initial_epoch _initial_step
        train_function test_function predict_function _eval_epoch_iterator _compile_config _compiled_trainable_state""",
    keras.Optimizer: CALL_ATTRIBUTE,
}
_LOGGED = {"__init__", "compile", "fit", "evaluate", "predict", "save", "summary"}  # Tools wrap them, to log a run.
_VOCABULARY = 1024
_parse_device = functools.cache(torch.device)


class KerasBookkeeping(bookkeeping.Bookkeeping):
    """Adds what Keras records on its own objects as they are used."""

    model_class = keras.Model

    def __init__(self, bases: list[type]) -> None:
        super().__init__(bases)
        self._records.update(name for base in bases for name in _RECORDS.get(base, "").split())
        self._is_model = keras.Model in bases
        # KerasHub's tokenizers hold vocabularies and other packages' tools, which work on strings, before the step.
        self._prepares_text = any(is_keras(x) and x.__name__ == "PreprocessingLayer" for x in bases)
        of_keras = (name for base in bases if is_keras(base) for name in bookkeeping.names_in(base))
        self._initializers = {name for name in of_keras if name.endswith("initializer")}

    def may_read(self, name: str) -> bool:
        return name in self._named and not self._prepares_text

    def skipped(self, attributes: dict[str, object]) -> set[str]:
        names = super().skipped(attributes)
        methods = self._initializers | _LOGGED if self._is_model else self._initializers
        names.update(name for name in methods & attributes.keys() if callable(attributes[name]))
        if self._is_model and type(attributes.get("history")) is keras.callbacks.History:
            names.add("history")
        if self._prepares_text:
            names.update(name for name, x in attributes.items() if name in self._named and _is_vocabulary(x))
        return names

    def skipped_members(self, kind: type) -> set[str]:
        return super().skipped_members(kind) | (_LOGGED & vars(kind).keys() if is_keras(kind) else set())

    def skipped_entries(self, mapping: dict[object, object]) -> set[str]:
        """Among a layer's submodules, Keras lists its variables for torch, anew in every `fit`."""
        return {"_torch_params"} if type(dict.get(mapping, "_torch_params")) is torch.nn.ParameterDict else set()


def _is_vocabulary(x: Any) -> bool:
    return issubclass(type(x), structure.COLLECTIONS) and len(x) > _VOCABULARY


class KerasFramework(framework.Framework):
    """What Keras needs guarded, besides what torch does."""

    layers = (keras.Layer,)
    variables = (keras.Variable,)
    parts = (*framework.Framework.parts, keras.Variable, keras.Optimizer, keras.DTypePolicy, keras.random.SeedGenerator)
    modules = (*framework.Framework.modules, keras.Metric, keras.Loss)
    constants = (keras.KerasTensor, Tracker)
    bookkeeping = KerasBookkeeping

    def device(self) -> torch.device:
        return _parse_device(core.get_device())

    def to_tensor(self, x: np.ndarray) -> Tensor:
        return core.convert_to_tensor(x)

    def allows_replay(self) -> bool:
        return on_adapter() and not any(map(global_state.get_global_attribute, _SCOPES))

    def settings(self) -> Hashable:
        names = "global_seed_generator", "dtype_policy", "distribution"
        generator, policy, distribution = map(global_state.get_global_attribute, names)
        numerics = config.floatx(), config.epsilon(), config.image_data_format(), id(policy)
        return core.get_device(), numerics, generator, distribution is None, *[get() for get in MORE_SETTINGS]

    def supports_jit(self, layers: Sequence[keras.Layer]) -> bool:
        """Keras's image layers say that they do not, but only because XLA lacks their operators."""
        return all(x.supports_jit or type(x).__module__.startswith(_IMAGE_LAYERS) for x in layers)


framework.current = KerasFramework()


@patch(keras.Layer, "_clear_losses", why="A recording must know whose losses a step replaces.")
def _clear_losses(original: Function, layer: keras.Layer) -> None:
    if recorder.thread.is_inside and native.thread.tracer:
        recorder.thread.cleared.add(id(layer))
    original(layer)
