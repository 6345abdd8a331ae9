"""Decides what every operator does on the adapter, and tells torch's dispatcher.

torch-directml is not trusted: an operator runs on the device only if a kernel is registered here, and a kernel raises
`Unsupported` for the arguments that it cannot get right. Everything else runs on the CPU.
"""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.dispatch import fallback, variants, write_barrier
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.runtime import errors, native, recovery
from keras_dml.runtime.native import DML, Key, aten
from keras_dml.tensors import transfer
from keras_dml.torch_compat import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])
NO_KERNEL = "there is no reliable DirectML kernel for it"
# These only make another view from the start of a buffer, and torch-directml gets them right.
_LEFT_ALONE = {
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.alias.default),
    *(aten.reshape.default, aten.unfold.default, aten._copy_from.default),
    *(aten.is_pinned.default, aten._pin_memory.default),
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    note: str
    raw: bool = False  # It deals with empty tensors, and tensors from other devices, itself.
    differentiable: bool = False  # It replaces a composite operator, above autograd.


KERNELS: dict[OpOverload, Kernel] = {}
# What the dispatcher calls for a tensor on the adapter.
ENTRIES: dict[OpOverload, Callable[..., Any]] = {}
forced: set[OpOverload] = set()
_libraries: list[torch.library.Library] = []
_fallthroughs: list[torch.library.Library] = []
# While operators are being checked, it is given each one and its entry, and runs it. See `check_mode`.
observer: Callable[[OpOverload, Callable[..., Any], tuple, dict], Any] | None = None
_autocasting = torch_compat.is_autocasting


class _Thread(threading.local):
    observed = False  # Inside an operator that the observer was given. Its parts are not given too.


_thread = _Thread()


def kernel(*ops: OpOverload, note: str = "", **options: bool) -> Callable[[Function], Function]:
    """Register a device kernel. The in-place and `out=` overloads follow from a functional one."""

    def register(function: Function) -> Function:
        summary = note or " ".join((function.__doc__ or "").split("\n\n")[0].split())
        KERNELS.update(dict.fromkeys(ops, Kernel(function, summary, **options)))
        return function

    return register


def shortcut(op: OpOverload, through_torch: Callable[..., Any]) -> Callable[[Function], Function]:
    """Mark a helper that does op's work without the dispatcher, and give the same thing written in torch.

    That runs instead while op is being checked, or has been sent to the CPU.
    """

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            diverted = (forced and op in forced) or (observer and not _thread.observed)
            return (through_torch if diverted else function)(*args, **kwargs)

        return run

    return decorate


def _admit(args: tuple) -> tuple:
    """The arguments, all on one adapter and none empty."""
    device, mixed = None, False
    for x in args:
        if isinstance(x, Tensor):
            if not x.numel():
                raise errors.Unsupported("a tensor has no elements")
            if x.is_cpu:
                mixed = True
            elif device is None:
                device = x.device
            elif x.device != device:
                mixed = True
    if not mixed:
        return args
    if device is None or any(isinstance(x, Tensor) and x.is_complex() for x in args):
        raise errors.Unsupported("its operands are complex, or all on the CPU")
    return tuple(transfer.move(x, device) if isinstance(x, Tensor) else x for x in args)


def _admit_unsaved(args: tuple) -> tuple:
    """Outside training, batch normalization saves empty tensors for its moments. They stand for None."""
    return _admit(args if args[7] else (*args[:5], None, None, *args[7:]))


def _entry(op: OpOverload, spec: Kernel | None) -> Callable[..., Any]:
    if spec is None:
        return lambda *args, **kwargs: fallback.on_cpu(op, args, kwargs, fallback.FORCED if op in forced else NO_KERNEL)
    function = write_barrier.around(op, spec.function)
    raw, on_first = spec.raw, torch_compat.schema(op).is_mutable and not spec.raw
    admit = _admit_unsaved if op is aten.native_batch_norm_backward.default else _admit

    def entry(*args: Any, **kwargs: Any) -> Any:
        if _autocasting():  # It is for the user's operators, not for those that a kernel is made of.
            with torch_compat.no_autocast():
                return entry(*args, **kwargs)
        if observer and not _thread.observed:
            _thread.observed = True
            try:
                return observer(op, entry, args, kwargs)
            finally:
                _thread.observed = False
        reason = fallback.FORCED
        if not forced or op not in forced:
            try:
                if on_first and args[0].is_cpu:
                    raise errors.Unsupported("its destination is not on the adapter")
                return function(*(args if raw else admit(args)), **kwargs)
            except errors.Unsupported as error:
                reason = str(error)
            except errors.FAILURES as error:
                errors.blame(error, op, args, kwargs)
                raise
        return fallback.on_cpu(op, args, kwargs, reason)

    return entry


def _composite_entry(op: OpOverload, spec: Kernel) -> Callable[..., Any]:
    on_host = op if native.serving_key(op, Key.CPU) else spec.function  # The CPU lacks the fused cells.

    def entry(*args: Any, **kwargs: Any) -> Any:
        if forced and op in forced:
            return fallback.above_autograd(op, args, kwargs, fallback.FORCED, on_host)
        return spec.function(*args, **kwargs)

    return entry


def _selecting(op: OpOverload, entry: Callable[..., Any]) -> Callable[..., Any]:
    """A primitive keeps its native slot, so its entry stands one key earlier, where every backend passes."""
    select = functools.cache(lambda backend: native.serving_key(op, backend))
    is_factory = any(argument.name == "device" for argument in torch_compat.schema(op).arguments)

    def selector(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(Key.BackendSelect)
        if is_factory:
            kind = (kwargs.get("device") or torch.device("cpu")).type
            backend = DML if kind == DEVICE_TYPE else getattr(Key, torch_compat.key_for_device(kind))
        else:
            backend = keys.highestPriorityTypeId()
        if backend == DML:
            return entry(*args, **kwargs)
        key, args = select(backend), native.rewrapped(op, args)
        result = op.redispatch(keys, *args, **kwargs) if key is None else native.call_at(key, op, args, kwargs)
        if (made := recovery.thread.made) is not None:
            made.append(result)
        return result

    return selector


def aten_operators() -> Iterator[OpOverload]:
    for name in torch_compat.operator_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            if hasattr(aten, packet) and hasattr(getattr(aten, packet), overload or "default"):
                yield getattr(getattr(aten, packet), overload or "default")


def _needs_fallback(op: OpOverload) -> bool:
    if op in _LEFT_ALONE:
        return False
    if native.has_kernel(op, DML):
        return True
    return native.has_kernel(op, Key.CPU) and not native.has_kernel(op, Key.CompositeImplicitAutograd)


def register(op: OpOverload, function: Callable[..., Any], key: str, **options: bool) -> torch.library.Library:
    """Register one function, in a library of its own so that it can be taken back."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden.
        library.impl(op, function, key, **options)
    return library


def fall_through(key: str) -> None:
    """With no kernel for a key, every operator raises while it is on."""
    _fallthroughs.append(library := torch.library.Library("_", "IMPL", key))
    library.m.fallback_fallthrough(key)  # type: ignore[union-attr]


def install() -> None:
    """Take over the adapter's operators. torch_directml must be loaded, and every kernel registered."""
    if _libraries:
        return
    specs: dict[OpOverload, Kernel | None] = {op: None for op in aten_operators() if _needs_fallback(op)}
    for op, spec in KERNELS.items():
        if not spec.differentiable:
            for variant, function in variants.derive(op, spec.function if spec.raw else _admitting(spec.function)):
                specs[variant] = Kernel(function, spec.note, raw=True)
    specs.update(KERNELS)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, each in specs.items():
            if each is not None and each.differentiable:
                library.impl(op, _composite_entry(op, each), "AutogradPrivateUse1")
                library.impl(op, _composite_entry(op, each), "PrivateUse1")
                continue
            ENTRIES[op] = _entry(op, each)
            if op in native.PRIMITIVES:
                library.impl(op, _selecting(op, ENTRIES[op]), "BackendSelect", with_keyset=True)
            else:
                library.impl(op, ENTRIES[op], "PrivateUse1")


def installed() -> bool:
    return bool(_libraries)


def _admitting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*_admit(args), **kwargs)
