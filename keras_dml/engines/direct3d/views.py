"""Views, which are torch's own, and the kernels that make, resize and rebind them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from keras_dml import layout, torch_compat
from keras_dml.dispatch import wrapper_handlers
from keras_dml.engines.base import Placeholders, Views
from keras_dml.engines.direct3d import storage, tracking
from keras_dml.runtime import native
from keras_dml.runtime.native import Key, aten
from keras_dml.tensors import buffers, dtypes, memory, rebinding, sharing
from keras_dml.torch_compat import OpOverload


def _traced(view: Tensor, base: Tensor) -> Tensor:
    if tracer := native.thread.tracer:
        tracer.on_view(view, base)
    return view


def _viewing(op: OpOverload) -> Callable[..., Tensor]:
    make = storage.geometric(op)
    thread = native.thread

    def view(x: Tensor, *args: Any) -> Tensor:
        return _traced(make(x, *args), x) if thread.tracer else make(x, *args)

    return view


def _as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    if native.thread.tracer or dtype not in dtypes.HELD or dtypes.stored(dtype, x.device) is not dtype:
        return wrapper_handlers.reinterpreted(aten.view.dtype, x, dtype)
    dtypes.require_own_bits(x, dtype)
    return _traced(torch_compat.kernel_at(aten.view.dtype, Key.CompositeExplicitAutograd)(x, dtype), x)


def whole(x: Tensor) -> Tensor:
    """All of x's storage, as a vector that a tracer knows for a view."""
    return _traced(storage.whole(x), x)


def root(x: Tensor) -> Tensor:
    return whole(x) if x.storage_offset() else x


def resize_storage(old: UntypedStorage, count: int, dtype: torch.dtype, keeps: bool = True) -> UntypedStorage:
    """A storage for so many elements, on which all of old's views are from now on. It is `old`, if torch allows."""
    before = storage.over(old, (old.nbytes() // dtype.itemsize,), (1,), dtype)
    after = buffers.allocate((count,), (1,), dtype, old.device)
    new = after.untyped_storage() if count else storage.nothing(old.device)
    if keeps and (kept := min(count, len(before))):
        memory.write(after, (kept,), (1,), 0, buffers.restride(before, (kept,), (1,)))
    rebinding.announce(old, old)
    if tracer := native.thread.tracer:
        tracer.resized(before, after)
    if torch_compat.can_swap_storages:
        storage.exchange(old, new)
        return old
    for x in sharing.tensors_on(lambda x: x.untyped_storage() is old) if keeps else ():
        storage.bind(x, new, x.storage_offset(), x.shape, x.stride())
    return new


def _set(x: Tensor, held: UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    """Make x a view of a storage, which grows if need be."""
    if held.device != x.device:
        raise RuntimeError(f"set_ needs a storage on {x.device}, not on {held.device}.")
    strides = strides or layout.packed(shape)
    if len(shape) != len(strides) or min(offset, *shape, *strides, 0) < 0:
        raise RuntimeError(f"set_: invalid size {list(shape)}, stride {list(strides)} or storage offset {offset}")
    count = 0 if 0 in shape else offset + layout.span(shape, strides)
    if count * x.element_size() > held.nbytes():
        # An empty tensor is given room for one element. It is usual for `out=`, and has nothing to keep.
        is_new = not x.numel() and held.nbytes() <= x.element_size() and torch_compat.base_of(x) is x
        held = resize_storage(held, count, x.dtype, keeps=not (is_new and held is x.untyped_storage()))
    with buffers.viewing(x):
        rebinding.rebind(x, storage.over(held, shape, strides, x.dtype, offset))
    return x


def _resize(x: Tensor, shape: Sequence[int], memory_format: torch.memory_format | None = None) -> Tensor:
    if x.shape == tuple(shape) and memory_format is None:
        return x
    strides = torch.empty(shape, device="meta", memory_format=memory_format or torch.contiguous_format).stride()
    return _set(x, x.untyped_storage(), x.storage_offset(), shape, strides)


def _set_tensor(x: Tensor, source: Tensor) -> Tensor:
    if (x.dtype, x.device) != (source.dtype, source.device):
        raise RuntimeError(f"set_ needs a {x.dtype} tensor on {x.device}, not {source.dtype} on {source.device}.")
    return _set(x, _traced(source, source).untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _as_strided_(x: Tensor, *geometry: Any) -> Tensor:
    rebinding.rebind(x, _traced(storage.as_strided(x, *geometry), x))
    return x


_VIEWS = (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default)
KERNELS: dict[OpOverload, Callable[..., Any]] = {
    **{op: _viewing(op) for op in _VIEWS},
    aten.view.dtype: _as_dtype,
    aten.is_set_to.default: storage.geometric(aten.is_set_to.default),
    aten.as_strided_.default: _as_strided_,
    aten.resize_.default: _resize,
    aten.set_.default: lambda x: _set(x, storage.nothing(x.device), 0, (0,)),
    aten.set_.source_Tensor: _set_tensor,
    aten.set_.source_Storage: lambda x, held: _set(x, held, 0, (held.nbytes() // x.element_size(),)),
    aten.set_.source_Storage_storage_offset: _set,
    aten.record_stream.default: lambda x, stream: None,  # An adapter has one queue.
}


def _has_offset(values: Iterable[Any]) -> bool:
    for x in values:
        if isinstance(x, Tensor):
            if x.storage_offset() and not x.is_cpu:
                return True
        elif type(x) is list and _has_offset(x):
            return True
    return False


def without_offsets(op: OpOverload, entry: Callable[..., Any]) -> Callable[..., Any]:
    """An entry that is given a copy of each offset view. What it writes there is copied back."""
    if op.is_view:
        return entry

    def on_copies(op: OpOverload, args: tuple, kwargs: dict) -> Any:
        return entry(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        if _has_offset(args) or (kwargs and _has_offset(kwargs.values())):
            return wrapper_handlers.on_copies(op, args, kwargs, on_copies)
        return entry(*args, **kwargs)

    return run


class Deferred(Placeholders):
    """One step's placeholders, whose storages get their blocks when they are first used."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run

    def make(self, shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        filled: list[Tensor] = []
        run = self._run

        def fetch() -> Tensor:
            run()
            if not filled:
                raise RuntimeError("This tensor was never computed: the step that made it failed, or was interrupted.")
            return filled[0]

        x = storage.deferred(fetch, shape, strides, dtype, device)
        vars(x.untyped_storage())["filled"] = filled
        return x

    def claim(self, living: object) -> None:
        """Do nothing: they have no memory to give up."""

    def fill(self, owners: Sequence[object], values: Tensor, size: int) -> Tensor:
        for each in owners:
            vars(each).pop("filled", []).append(values)
        return values


class StorageViews(Views):
    """Views that share a storage, as on any of torch's own devices."""

    kinds = (Tensor,)
    placeholders = Deferred
    root = staticmethod(root)
    whole = staticmethod(whole)
    deferred = staticmethod(storage.deferred)
    owner = staticmethod(tracking.owner)

    def resize(self, x: Tensor, shape: torch.Size) -> None:
        _resize(x, shape)

    def keep(self, x: Tensor) -> Tensor:
        held = storage.twin(x.untyped_storage())
        with torch_compat.inference_mode(False), torch_compat.no_dispatch_modes():
            return storage.over(held, (held.nbytes() // x.element_size(),), (1,), x.dtype)

    def unwrapped(self, x: Any) -> Any:
        return x

    released = unwrapped

    def tracking(self) -> tracking.ByStorage:
        return tracking.ByStorage()
