"""Makes `keras.remat` and `RematScope` work under mixed precision."""

from typing import Any

from keras_dml.keras_patches import scopes
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.patching import Function, patch

_AUTOCAST = "autocast_scope"


@patch(core, "remat", why="The backward pass would repeat a layer with its weights in float32.", aliases="keras")
def _remat(original: Function, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = scopes.get(_AUTOCAST)

        def in_scope(*args: Any, **kwargs: Any) -> Any:
            with scopes.setting(_AUTOCAST, scope):
                return function(*args, **kwargs)

        return original(in_scope if on_adapter() else function)(*args, **kwargs)

    return call
