"""A fast path stands in for a function of Keras's while it computes on an adapter, and only for calls that it suits."""

import functools
import types
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_dml import patching, torch_compat
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.keras_patches import versions
from keras_dml.patching import Decorated, Function

core: Any = versions.backend_module("core")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
KERAS = ("keras", "keras_hub", "keras_dml")
_STATELESS = (*KERAS, "torch", "contextlib", "functools")


def on_adapter() -> bool:
    return str(core.get_device()).startswith(DEVICE_TYPE)


def is_open() -> bool:
    """Under `torch.func` and forward differentiation a tensor carries more, which only torch's operators keep."""
    return on_adapter() and not torch_compat.is_transforming()


def fast_path(owner: Any, name: str, why: str, under_vmap: bool = False) -> Callable[[Decorated], Decorated]:
    """Declare a function that returns NotImplemented for the calls that it leaves to Keras.

    `owner` is a class, a module, or the name of a module of the backend, such as "nn".
    """
    owner, applies = (
        versions.backend_module(owner) if isinstance(owner, str) else owner,
        on_adapter if under_vmap else is_open,
    )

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


def foreign_code(function: Any) -> Any:
    """The user's function that this is, or wraps, if any. Its globals tell: `functools.wraps` copies `__module__`."""
    waiting = [function]
    for each in waiting:
        if isinstance(each, types.FunctionType):
            if str(each.__globals__.get("__name__")).partition(".")[0] not in _STATELESS:
                return each
            inner = [cell.cell_contents for cell in each.__closure__ or () if cell != types.CellType()]
        elif isinstance(each, functools.partial):
            inner = [each.func, *each.args, *each.keywords.values()]
        else:
            inner = [getattr(each, name) for name in ("__func__", "fget") if hasattr(type(each), name)]
        waiting += [x for x in inner if callable(x) and not any(x is known for known in waiting)]
    return None


@functools.lru_cache(1024)
def _is_foreign(method: Any) -> bool:
    return not isinstance(method, (types.FunctionType, type(None))) or foreign_code(method) is not None


def overrides(instance: Any, owner: type, *names: str) -> bool:
    """Whether a method that a fast path would pass over is replaced: on the instance, in a subclass or in `owner`."""
    methods = [(name, getattr(owner, name, None)) for name in names]
    kind, own = type(instance), vars(instance)
    return any(name in own or getattr(kind, name, None) is not each or _is_foreign(each) for name, each in methods)


def can_skip(layer: keras.Layer, kind: type, *names: str) -> bool:
    """Whether a fast path may do a layer's work without calling it."""
    hooked = any(GLOBAL_HOOKS) or any(getattr(layer, name, None) for name in _HOOKS)
    if hooked or getattr(layer, "activity_regularizer", None) or type(layer) is not kind:
        return False
    return not overrides(layer, kind, "call", "forward", *names)
