"""What Keras records on its own objects as they are used. No step of Keras's depends on it, so the guards skip it.

A name counts only on the class that Keras gives it to. On any other object it is the user's.
"""

import functools
import types
from collections.abc import Iterator
from typing import Any

import keras
import torch
from keras.src.utils.tracking import Tracker

from keras_dml.keras_patches.fast_paths import KERAS
from keras_dml.keras_patches.training.state import structure
from keras_dml.keras_patches.training.user_code import libraries
from keras_dml.tensors import wrappers

DIRECT_CALL = "_keras_dml_call"  # Where a model or an optimizer keeps its recorded calls.
CONSTANTS = (keras.KerasTensor, Tracker)  # Only their identity counts.
_RECORDS: dict[type, str] = {
    keras.Operation: "_inbound_nodes _outbound_nodes _auto_config",
    keras.Layer: "_losses _loss_ids _losses_override _build_shapes_dict _call_signature _parent_path _torch_params",
    keras.Model: f"""stop_training stop_evaluating stop_predicting _initial_epoch _initial_step {DIRECT_CALL}
        train_function test_function predict_function _eval_epoch_iterator _compile_config _compiled_trainable_state""",
    keras.Optimizer: DIRECT_CALL,
    torch.nn.RNNBase: "_flat_weight_refs",  # Weak references to what `_flat_weights` holds.
    functools.cached_property: "lock",
    wrappers.OffsetView: "root fetch_root",  # `rebinding` tells when it gets another buffer.
}
_LOGGED = {"__init__", "compile", "fit", "evaluate", "predict", "save", "summary"}  # Tools wrap them, to log a run.
_CLASS_CACHES = {"__slotnames__", "__annotations__", "_abc_impl"}  # Python's own, which it makes when first needed.
_VOCABULARY = 1024


def is_keras(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in KERAS


def is_watched(kind: type) -> bool:
    """Whether the members of a library's class are: those of a layer or an optimizer, but not those of a tensor."""
    is_torch = str(kind.__module__).startswith("torch.") and structure.is_python(kind)
    return (is_keras(kind) or is_torch) and not issubclass(kind, torch.Tensor)


def _codes(member: Any) -> Iterator[types.CodeType]:
    """The libraries' own code in a member of a class."""
    if type(member) is property:
        for each in (member.fget, member.fset):
            yield from _codes(each)
    elif type(member) is types.FunctionType:
        if libraries.is_library(member.__globals__.get("__name__")):
            yield from _codes(member.__code__)
        yield from _codes(vars(member).get("__wrapped__"))
    elif type(member) is types.CodeType:
        yield member
        for each in member.co_consts:
            yield from _codes(each)


@functools.lru_cache(1024)
def _names_in(kind: type) -> frozenset[str]:
    return frozenset(name for member in vars(kind).values() for code in _codes(member) for name in code.co_names)


def is_used_by_models(name: str) -> bool:
    """Whether a method of `keras.Model`, or of one of its bases, names this attribute."""
    return any(name in _names_in(base) for base in keras.Model.__mro__)


class Bookkeeping:
    """What a class's `bases`, those that are libraries', do with the attributes of its instances."""

    def __init__(self, bases: list[type]) -> None:
        self._is_model = keras.Model in bases
        # KerasHub's tokenizers hold vocabularies and other packages' tools, which work on strings, before the step.
        self._prepares_text = any(is_keras(x) and x.__name__ == "PreprocessingLayer" for x in bases)
        self._records = {name for base in bases for name in _RECORDS.get(base, "").split()}
        self._named = frozenset().union(*map(_names_in, bases))
        of_keras = (name for base in bases if is_keras(base) for name in _names_in(base))
        self._initializers = {name for name in of_keras if name.endswith("initializer")}

    def owns(self, name: str) -> bool:
        """Whether a library's method names this attribute."""
        return name in self._named

    def may_read(self, name: str) -> bool:
        """Whether a library's method may use this attribute in a step."""
        return name in self._named and not self._prepares_text

    def skipped(self, attributes: dict[str, Any]) -> set[str]:
        names = self._records & attributes.keys()
        methods = self._initializers | _LOGGED if self._is_model else self._initializers
        names.update(name for name in methods & attributes.keys() if callable(attributes[name]))
        if self._is_model and type(attributes.get("history")) is keras.callbacks.History:
            names.add("history")
        if self._prepares_text:
            lists = {name: x for name, x in attributes.items() if issubclass(type(x), structure.COLLECTIONS)}
            names.update(name for name, x in lists.items() if name in self._named and len(x) > _VOCABULARY)
        return names


def skipped_members(kind: type) -> set[str]:
    """Of a class itself."""
    return (_CLASS_CACHES | _LOGGED if is_keras(kind) else _CLASS_CACHES) & vars(kind).keys()


def skipped_entries(mapping: dict[Any, Any]) -> set[str]:
    """Among a layer's submodules, Keras lists its variables for torch, anew in every `fit`."""
    return {"_torch_params"} if type(dict.get(mapping, "_torch_params")) is torch.nn.ParameterDict else set()
