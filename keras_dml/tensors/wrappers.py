"""Tensors that say they are on the adapter, but that torch-directml could not hold.

An `OffsetView` is a view that starts inside its buffer; torch-directml would make a copy, which goes stale. A
`HostTensor` has a dtype that would abort the process, and its data is on the CPU.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from keras_dml import layout, torch_compat
from keras_dml.runtime import errors, native
from keras_dml.tensors import buffers, constants, dtypes, memory
from keras_dml.torch_compat import OpOverload

Handler = Callable[[OpOverload, tuple, dict], Any]


class Wrapper(Tensor):
    """A tensor that holds its data indirectly. Every operator on it goes to its class's `handler` first."""

    handler: ClassVar[Handler]
    __torch_function__ = torch_compat.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return cls.handler(op, args, kwargs or {})

    def read(self) -> Tensor:
        """A plain tensor with the present values."""
        raise NotImplementedError

    def become(self, other: "Wrapper") -> None:
        self.data = other

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data" and isinstance(self, Wrapper):
            names = ["root", "host", "origin", "pairs"]
            if getattr(value, "pairs", None):  # Asking for its `host` would read it back.
                names.remove("host")
                vars(self).pop("host", None)
            vars(self).update({key: getattr(value, key) for key in names if hasattr(value, key)})

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        gradient = ", requires_grad=True" if self.requires_grad else ""
        return f"{repr(self.detach().cpu())[:-1]}, device='{self.device}'{gradient})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as any other tensor on the adapter, so that the file opens without this package."""
        if isinstance(self, torch.nn.Parameter):
            return torch_compat.rebuild_parameter, (self.detach(), self.requires_grad, collections.OrderedDict())
        return torch_compat.reduce_as_plain(self, protocol)

    def as_subclass(self, cls: type[Tensor]) -> Any:
        if cls is not Tensor:
            raise TypeError(
                f"A complex tensor, or a view that starts inside its buffer, cannot become a {cls.__name__} on a "
                "DirectML adapter. clone() the view first, or keep the tensor on the CPU."
            )
        return native.aten.alias(self)


class OffsetView(Wrapper):
    """A view that starts inside `root`'s buffer. Each read and write goes there, so it aliases as on the CPU."""

    root: Tensor
    fetch_root: Callable[[], Tensor]  # Only a `deferred` view has it.

    def __getattr__(self, name: str) -> Any:
        if name == "root":
            return vars(self).setdefault(name, self.fetch_root())
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def read(self) -> Tensor:
        if tracer := native.thread.tracer:
            return tracer.read_view(self)
        return self.copy_out()

    def copy_out(self) -> Tensor:
        return memory.read(self.root, self.shape, self.stride(), self.storage_offset())

    def stretch(self) -> Tensor:
        """A plain vector with the buffer's elements from this view's first to its last."""
        size = (layout.span(self.shape, self.stride()),)
        start = self.storage_offset()
        return memory.read(self.root, size, (1,), start) if start else buffers.restride(self.root, size, (1,))

    def write(self, source: Tensor) -> None:
        memory.write(self.root, self.shape, self.stride(), self.storage_offset(), source)


class HostTensor(Wrapper):
    """A tensor whose data is on the host: complex, float8, a wide unsigned integer, or a view of one of them."""

    host: Tensor
    # For a device tensor viewed as another dtype: that tensor, and the CPU copy of it that `host` is a view of.
    origin: tuple[Tensor, Tensor] | None = None
    pairs: Any = None  # For a result of a Fourier transform: the `spectra.Pairs` that give `host` when it is needed.

    def __getattr__(self, name: str) -> Any:
        if name == "host" and self.pairs:
            return self.pairs.host(self)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def refresh(self) -> None:
        if self.origin:
            self.origin[1].data.copy_(self.origin[0].cpu())

    def flush(self) -> None:
        if self.origin:
            self.origin[0].data.copy_(self.origin[1])

    def read(self) -> Tensor:
        self.refresh()
        if self.dtype not in dtypes.HELD:
            raise errors.Unsupported(f"DirectML has no {self.dtype}")
        if self.pairs and self.pairs.on_device is not None:
            return self.pairs.read(self)
        return constants.send(self.host.resolve_neg(), self.device)


def offset_view(root: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> OffsetView:
    result = torch_compat.make_wrapper_subclass(
        OffsetView, shape, strides=strides, storage_offset=offset, dtype=root.dtype, device=root.device
    )
    result.root = root
    return result


def deferred(
    fetch_root: Callable[[], Tensor],
    shape: layout.Shape,
    strides: layout.Shape,
    dtype: torch.dtype,
    device: torch.device,
) -> OffsetView:
    """An offset view whose buffer is made when it is first needed."""
    result = torch_compat.make_wrapper_subclass(OffsetView, shape, strides=strides, dtype=dtype, device=device)
    vars(result)["fetch_root"] = fetch_root
    return result


def view(root: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Any view of a plain tensor's buffer."""
    if 0 in shape:
        return buffers.allocate(shape, strides, root.dtype, root.device)
    if not offset:
        return buffers.restride(root, shape, strides)
    # The alias keeps the buffer even if `root` is given another, and making it checks the bounds.
    reach = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return offset_view(buffers.restride(root, (reach,), (1,)), shape, strides, offset)


def host_tensor(host: Tensor, device: torch.device, origin: tuple[Tensor, Tensor] | None = None) -> HostTensor:
    result = torch_compat.make_wrapper_subclass(
        HostTensor,
        host.shape,
        strides=host.stride(),
        storage_offset=host.storage_offset(),
        dtype=host.dtype,
        device=device,
    )
    result.host = host
    result.origin = origin
    torch_compat.set_conj(result, host.is_conj())
    return result


def plain(x: Tensor) -> Tensor:
    """A tensor that a native kernel can read."""
    return x.read() if isinstance(x, Wrapper) else x


def scatter_strided(x: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Tensor:
    """`as_strided_scatter`, whose strides and offset count in x's buffer, so the copy keeps x's gaps."""
    if list(source.shape) != list(size):
        raise RuntimeError(f"expected src of size {list(size)}, but got {list(source.shape)}")
    start = x.storage_offset() if offset is None else offset
    reach = max(x.storage_offset() + layout.span(x.shape, x.stride()), start + layout.span(size, stride))
    buffer = memory.read(x.root if isinstance(x, OffsetView) else x, (reach,), (1,), 0)
    view(buffer, size, stride, start).copy_(source)
    return view(buffer, x.shape, x.stride(), x.storage_offset())
