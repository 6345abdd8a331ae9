"""Gives `jit_compile` its meaning on an adapter, where `torch.compile` cannot trace: record the step, and replay it."""

import inspect
from typing import Any

import keras
from keras.src.trainers import trainer as keras_trainer

from keras_dml.jit import framework
from keras_dml.jit.policy import Mode
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import fast_path, on_adapter
from keras_dml.keras_patches.training.step_function import StepFunction
from keras_dml.patching import Function, derive, patch

# This attribute of a model is "auto", which Keras on torch turns into False at once; or True, if that was asked of an
# adapter and so never means `torch.compile`; or False, if Keras's own value says it all.
_MEANT = "_jit_compile_meant"
# A file says "auto" for the second kind too, and has this key beside its optimizer's class, where Keras ignores it.
_SAVED_TRUE = "keras_dml_jit_compile"
_trainer = versions.trainer_class()
_base = versions.base_trainer_class()


@fast_path(keras_trainer, "model_supports_jit", why="It refuses the image layers for XLA's sake.")
def _supports_jit(model: keras.Model) -> bool:
    return framework.current.supports_jit(model._flatten_layers())


def _remembering(original: property) -> property:
    def set_jit_compile(model: keras.Model, value: object) -> None:
        vars(model)[_MEANT] = "auto" if value == "auto" else bool(value) and on_adapter()
        original.__set__(model, model._resolve_auto_jit_compile() if value == "auto" else value)

    return original.setter(set_jit_compile)


derive(_base, "jit_compile", _remembering, why='"auto" and True mean recording on an adapter.')


@patch(_base, "compile", why='It turns "auto" into False.')
def _compile(original: Function, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if inspect.signature(original).bind(model, *args, **kwargs).arguments.get("jit_compile", "auto") == "auto":
        vars(model)[_MEANT] = "auto"


@patch(_base, "get_compile_config", why='A file must keep "auto", and must not start `torch.compile` elsewhere.')
def _get_config(original: Function, model: keras.Model) -> Any:
    config = original(model)
    if config and (meant := vars(model).get(_MEANT)):
        config["jit_compile"] = "auto"
        if meant is True and isinstance(config["optimizer"], dict):
            config["optimizer"][_SAVED_TRUE] = True
    return config


@patch(_base, "compile_from_config", why="A saved `jit_compile=True` means recording, and never `torch.compile`.")
def _from_config(original: Function, model: keras.Model, config: Any) -> Any:
    was_true = isinstance(optimizer := config.get("optimizer"), dict) and _SAVED_TRUE in optimizer
    result = original(model, {**config, "jit_compile": True} if was_true else config)
    if model.compiled and model._jit_compile:
        vars(model)[_MEANT] = True
    return result


@patch(_trainer, versions.torch_compile_check(), why="`torch.compile` cannot trace an adapter's tensors.")
def _uses_torch_compile(original: Function, model: keras.Model) -> bool:
    return not on_adapter() and vars(model).get(_MEANT) is not True and original(model)


def mode(model: keras.Model) -> Mode:
    """The `jit_compile` that was meant. A model that was never compiled is "auto"."""
    if model.run_eagerly:
        return False
    return bool(model._jit_compile) or ("auto" if vars(model).get(_MEANT, "auto") == "auto" else False)


@patch(_trainer, "make_train_function", "make_test_function", "make_predict_function", why="The step is recorded.")
def _make_function(original: Function, model: keras.Model, force: bool = False) -> Any:
    kind = original.__name__.split("_")[1]
    previous = getattr(model, f"{kind}_function")
    result = original(model, force=force)
    function = getattr(model, f"{kind}_function")
    if function is not previous and (on_adapter() or not model._jit_compile or vars(model).get(_MEANT)):
        setattr(model, f"{kind}_function", StepFunction(model, f"{kind}_step", function, lambda: mode(model)))
    return result
