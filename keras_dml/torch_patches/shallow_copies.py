"""The ways to share or replace a tensor's buffer that pass the dispatcher by: `x.data`, `Parameter(x)`, `as_subclass`.

A recording would take such a copy for state, and go on reading the buffer that it had in the recorded step.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from keras_dml import engines, torch_compat
from keras_dml.engines.base import LOCK
from keras_dml.patching import Function, patch, replace
from keras_dml.runtime import native
from keras_dml.tensors import checks, rebinding, recompute, swapping
from keras_dml.tensors.wrappers import Wrapper
from keras_dml.torch_patches import modules

_data = torch_compat.data_property


def _is_plain(x: Any) -> bool:
    return native.is_dml(x) and not isinstance(x, Wrapper)


def _set_data(x: Tensor, value: Tensor) -> None:
    recompute.forget()
    if x.requires_grad and native.is_dml(x):  # An update, as in `weight.data = weight.data - step`.
        checks.settle(x.device)
    crosses = isinstance(value, Tensor) and modules.crosses(x.device, value.device)
    views = engines.current().views
    is_unwrapping = isinstance(x, Wrapper) and type(x) in views.kinds and _is_plain(value)
    if x.is_leaf and (crosses or is_unwrapping):  # torch refuses both.
        moved = swapping.twin(x, value.detach())
        if (grad := x.grad) is not None:
            if crosses:  # torch allows no gradient on another device.
                grad.data = grad.detach().to(value.device)
            moved.grad = grad
        swapping.commit([(x, moved)])
        return
    if _is_plain(x) and _is_plain(value := views.unwrapped(value)):
        return rebinding.rebind(x, value)
    _data.__set__(x, value)
    rebinding.announce(x, x)


def _traced(copy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    recompute.forget()
    tracer = native.thread.tracer
    if tracer is None and native.lazy:  # Another thread's step would not see the copy.
        native.catch_up(x)
    if tracer is None or isinstance(x := engines.current().views.unwrapped(x), Wrapper):
        return copy(x)
    with LOCK:  # Another thread may run the step so far, and must know of the copy by then.
        with torch_compat.no_dispatch_modes():  # Under a dispatch mode, torch cannot give the copy another class.
            result = copy(x)
        if native.is_dml(x):
            tracer.on_view(result, x)
    return result


replace(
    Tensor,
    "data",
    property(lambda x: _traced(_data.__get__, x), _set_data),
    why="It must cross devices as with CUDA, and recordings must know of the buffer that it shares or replaces.",
)
_SUBCLASS = "Recordings must know of the shared buffer."


@patch(Tensor, "as_subclass", why=_SUBCLASS)
def _as_subclass(original: Function, x: Tensor, cls: type) -> Tensor:
    return _traced(lambda plain: original(plain, cls), x)


@patch(Tensor, "_make_subclass", why=_SUBCLASS)
def _make_subclass(original: Function, cls: type, data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _traced(lambda plain: original(cls, plain, *args, **kwargs), data)
