"""Follows every view that a recorded step makes.

These tensors have no storage to identify them by, so a view's base can only be known by seeing it made.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.dispatch import fallback, registry, wrapper_handlers
from keras_dml.engines.base import DEVICE_TYPE, LOCK, Result, Tracking
from keras_dml.engines.torch_directml import offset_views
from keras_dml.engines.torch_directml.offset_views import OffsetView
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, draws
from keras_dml.tensors.wrappers import Wrapper
from keras_dml.torch_compat import OpOverload, TorchDispatchMode

# Every other view is built on one of these, or on `buffers.restride`.
_ALIASES = {
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default),
    *(aten.alias.default, aten.lift_fresh.default),
}


class _Traceable(OffsetView):
    """Stands for a whole tensor that autograd saves or detaches.

    Autograd makes shallow copies of those. Of a plain DirectML tensor it does so unseen, and of this by `detach`.
    """

    def read(self) -> Tensor:
        return self.root

    def as_subclass(self, cls: type[Tensor]) -> Any:
        return super().as_subclass(cls) if self.requires_grad else self.root.as_subclass(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # torch takes only a tensor of the same kind.
            if type(value) is OffsetView and not value.storage_offset():
                value = buffers.restride(value.root, value.shape, value.stride())
            value = _traceable(value)
        super().__setattr__(name, value)


def _traceable(x: Tensor) -> Tensor:
    if not native.is_dml(x) or (isinstance(x, Wrapper) and not isinstance(x, _Traceable)):
        return x
    like = {"strides": x.stride(), "dtype": x.dtype, "device": x.device}
    with buffers.viewing(x):
        result = torch_compat.make_wrapper_subclass(_Traceable, x.shape, **like)
    result.root = buffers.restride(unwrapped(x), x.shape, x.stride())
    return result


class _Following(TorchDispatchMode):
    """Stays on inside our kernels, which a mode does not by default."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        tracer = native.thread.tracer
        if op is aten.detach.default and (traceable := _traceable(args[0])) is not args[0]:
            return traceable
        if types and (kinds := [kind for kind in types if issubclass(kind, Wrapper)]):
            return self._within(kinds[0].handler, op, args, kwargs)
        if op in _ALIASES:
            with LOCK:  # Another thread may rebind a placeholder, and must know all its views by then.
                view = op(*args)
                if tracer and native.is_dml(view):
                    tracer.on_view(view, args[0])
            return view
        creates = getattr(kwargs.get("device"), "type", None) == DEVICE_TYPE
        if not (
            creates or (args and native.is_dml(args[0])) or any(map(native.is_dml, fallback.tensors((args, kwargs))))
        ):
            if tracer and torch.Tag.nondeterministic_seeded in op.tags:
                tracer.refuse(draws.ON_THE_HOST)
            return wrapper_handlers.redispatch(op, args, kwargs)
        if run := registry.ENTRIES.get(op):
            return self._within(run, *args, **kwargs)
        if tracer and op.namespace != "aten":
            tracer.refuse(f"it calls {op.name()}, which is not one of torch's own operators; call it outside the step")
        key = native.serving_key(op, native.DML)
        return op(*args, **kwargs) if key is None else self._within(torch_compat.kernel_at(op, key), *args, **kwargs)

    def _within(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        torch_compat.push_dispatch_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch_compat.pop_dispatch_mode()


def _pack(x: Tensor) -> tuple[Tensor, Tensor, int]:
    """torch does not look for changes to a saved tensor that has hooks, so its version is kept here."""
    with torch_compat.no_dispatch_modes():
        witness = x.detach()
    return _traceable(x), witness, torch_compat.version_of(x)


def _unpack(packed: tuple[Tensor, Tensor, int]) -> Tensor:
    x, witness, version = packed
    if (now := torch_compat.version_of(witness)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(x.shape)} is at version {now}; expected version {version} instead."
        )
    return x


_HOOKS = torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


@contextlib.contextmanager
def without_hooks(reason: str) -> Iterator[None]:
    """A block that cannot have hooks on saved tensors. A tracer loses track there, and is told why."""
    if not native.thread.tracer or not torch_compat.allows_saved_tensor_hooks():
        yield
        return
    native.thread.tracer.refuse(reason)
    _HOOKS.__exit__()
    try:
        yield
    finally:
        _HOOKS.__enter__()


def unwrapped(x: Any) -> Any:
    """The plain tensor, for one that was detached under a tracer."""
    return x.root if isinstance(x, _Traceable) else x


def released(x: Any) -> Any:
    return x if isinstance(x, _Traceable) and (x.requires_grad or len(vars(x)) > 1) else unwrapped(x)


class ByObject(Tracking):
    """Knows a buffer by each tensor object that views it."""

    owner = staticmethod(offset_views.owner)

    def add_input(self, x: Tensor) -> None:
        """Do nothing: it is its own owner already."""

    def run(self, work: Callable[[], Result]) -> Result:
        modes = torch_compat.dispatch_mode_count()
        had_hooks = torch_compat.has_saved_tensor_hooks()
        try:
            with _Following(), _HOOKS:
                return work()
        except KeyboardInterrupt:
            while torch_compat.dispatch_mode_count() > modes:
                torch_compat.pop_dispatch_mode()
            while not had_hooks and torch_compat.has_saved_tensor_hooks():
                _HOOKS.__exit__()
            raise


@patch(
    Tensor,
    "detach",
    why="Another thread's copy of a tensor that a step has yet to compute would go unseen.",
    group="recording",
)
def _detach(original: Function, x: Tensor) -> Tensor:
    if not native.thread.tracer:
        native.catch_up(x)
    return original(x)
