"""`keras_dml.jit`. It loads torch only once the function is called on an adapter."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from keras_dml.activation import current_device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def jit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Record a step of your own, in Keras or plain torch, and replay it, by the rules of `jit_compile=True`.

    Its Python runs only in the first calls with each set of shapes. Arrays and tensors among its arguments are put on
    the adapter, and other arguments count as constants. With no adapter chosen, it is simply called.
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, and not a {type(function).__name__}. Write @keras_dml.jit above one.")

    @functools.cache
    def recorded() -> Callable[[object], Result]:
        from keras_dml.jit import framework, replayed

        framework.chosen_device = current_device
        return replayed.Jitted(function)

    @functools.wraps(function, updated=())
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        device = current_device()
        return function(*args, **kwargs) if device is None or device.type == "cpu" else recorded()((args, kwargs))

    return run
