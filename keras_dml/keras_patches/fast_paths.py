"""A fast path stands in for a function of Keras's while it computes on an adapter, and only for calls that it suits."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from torch import Tensor

from keras_dml import patching, torch_compat
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.jit.user_code.libraries import GLOBAL_HOOKS, HOOKS, foreign_code
from keras_dml.keras_patches import versions
from keras_dml.patching import Decorated, Function

TensorLike = Tensor | keras.Variable | np.ndarray | float | Sequence[float]  # What `convert_to_tensor` takes.
Seed = int | keras.random.SeedGenerator | None
core: Any = versions.backend_module("core")


def on_adapter() -> bool:
    return str(core.get_device()).startswith(DEVICE_TYPE)


def is_open() -> bool:
    """Whether fast paths apply. Under a transform a tensor carries more, which only torch's operators keep."""
    return on_adapter() and not torch_compat.is_transforming()


def fast_path(
    owner: type | types.ModuleType | str, name: str, why: str, under_vmap: bool = False
) -> Callable[[Decorated], Decorated]:
    """Declare a function that returns NotImplemented for the calls that it leaves to Keras.

    `owner` is a class, a module, or the name of a module of the backend, such as "nn".
    """
    if isinstance(owner, str):
        owner = versions.backend_module(owner)
    applies = on_adapter if under_vmap else is_open

    def decorate(ours: Decorated) -> Decorated:
        def make(original: Function) -> Function:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = ours(*args, **kwargs) if applies() else NotImplemented
                return original(*args, **kwargs) if result is NotImplemented else result

            return wrapper

        if hasattr(owner, name):  # Not every release of Keras has it.
            patching.derive(owner, name, make, why, aliases="" if isinstance(owner, type) else "keras")
        return ours

    return decorate


@functools.lru_cache(1024)
def _is_foreign(method: object) -> bool:
    return not isinstance(method, (types.FunctionType, type(None))) or foreign_code(method) is not None


def overrides(instance: object, owner: type, *names: str) -> bool:
    """Whether a method that a fast path would pass over is replaced: on the instance, in a subclass or in `owner`."""
    methods = [(name, getattr(owner, name, None)) for name in names]
    kind = type(instance)
    own = vars(instance)
    return any(name in own or getattr(kind, name, None) is not each or _is_foreign(each) for name, each in methods)


def can_skip(layer: keras.Layer, kind: type, *names: str) -> bool:
    """Whether a fast path may do a layer's work without calling it."""
    hooked = any(GLOBAL_HOOKS) or any(getattr(layer, name, None) for name in HOOKS)
    if hooked or getattr(layer, "activity_regularizer", None) or type(layer) is not kind:
        return False
    return not overrides(layer, kind, "call", "forward", *names)
