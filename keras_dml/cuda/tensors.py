"""Every way to make a tensor on a device, or to move one there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.cuda.stand_ins import NAMES_CUDA, asked_by_program, provide, stand_in
from keras_dml.device_module import naming
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import Function, derive, nothing, patch, replace

_FACTORIES = """
    arange as_tensor asarray empty empty_like empty_permuted empty_strided eye full full_like linspace logspace normal
    ones ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor tensor
    tril_indices triu_indices zeros zeros_like sparse_coo_tensor sparse_csr_tensor
    bartlett_window blackman_window hamming_window hann_window kaiser_window
"""
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_is_cuda: Any = Tensor.is_cuda
_Generator = torch.Generator


@patch(torch, *_FACTORIES.split(), why=NAMES_CUDA)
@patch(torch.fft, "fftfreq", "rfftfreq", why=NAMES_CUDA)
@patch(Tensor, *_METHODS.split(), why=NAMES_CUDA)
def _make(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = naming.placed(kwargs["device"])
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


@patch(torch._C._nn, "_parse_to", why=NAMES_CUDA)
def _parse_to(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _make(original, *map(naming.placed, args[:1]), *args[1:], **kwargs)


@patch(Tensor, "to", why=NAMES_CUDA)
def _to(original: Callable[..., Tensor], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return _make(original, x, *map(naming.placed, args[:1]), *args[1:], **kwargs)


def _cuda(
    x: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = torch.preserve_format
) -> Tensor:
    return x.to(naming.checked(device), memory_format=memory_format)


def _pin_memory(x: Tensor, device: Any = None) -> Tensor:
    if not x.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {x.device}: only dense CPU tensors can be pinned")
    return x.clone()


def _on_adapter(x: Tensor) -> bool:
    return _is_cuda.__get__(x) or (x.device.type == DEVICE_TYPE and asked_by_program())


def _host_type(kind: Any) -> Any:
    """torch.FloatTensor for torch.cuda.FloatTensor or its name; None for anything else."""
    name = kind if isinstance(kind, str) else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    module, _, name = name.rpartition(".")
    return getattr(torch, name, None) if module in ("torch.cuda", f"torch.{DEVICE_TYPE}") else None


@patch(Tensor, "type", why=NAMES_CUDA)
def _type(original: Function, x: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if host := _host_type(dtype):
        return x.to(x.device if x.device.type == DEVICE_TYPE else naming.current(), host.dtype)
    return original(x, dtype, *args, **kwargs)


@patch(torch, "set_default_tensor_type", why=NAMES_CUDA)
def _set_default_type(original: Callable[..., None], kind: Any) -> None:
    host = _host_type(kind)
    original(host or kind)
    if host or torch.get_default_device().type == DEVICE_TYPE:
        torch.set_default_device(naming.current() if host else None)


def _typed_tensor(host: Any) -> type:
    """torch.cuda.FloatTensor, given torch.FloatTensor."""

    def make(*args: Any, device: Any = None) -> Tensor:
        on_device = len(args) == 1 and isinstance(args[0], Tensor)
        return (args[0] if on_device else host(*args)).to(naming.checked(device), host.dtype)

    def is_instance(x: Any) -> bool:
        return isinstance(x, Tensor) and x.device.type == naming.current().type and x.dtype is host.dtype

    return stand_in(f"torch.cuda.{host.__name__}", make, is_instance, dtype=host.dtype, is_cuda=True)


def _make_generator(device: Any = "cpu") -> torch.Generator:
    """`torch.Generator`, which for an adapter is the CPU's: torch draws its random numbers there."""
    device = naming.Device(naming.renamed(device))
    return _Generator("cpu" if device.type == DEVICE_TYPE else device)


torch_compat.cache_device_constructors()  # `with torch.device(...)` must go on knowing the originals.
replace(Tensor, "cuda", _cuda, NAMES_CUDA)
derive(
    torch.nn.parameter.UninitializedTensorMixin,  # type: ignore[attr-defined]
    "_allowed_methods",
    lambda allowed: [*allowed, Tensor.to, Tensor.cuda],
    why="A lazy parameter knows the methods that it allows by identity.",
)
replace(Tensor, "is_cuda", property(_on_adapter), why="A script asks it to learn whether a tensor is on the GPU.")
replace(Tensor, "pin_memory", _pin_memory, why="DirectML stages every upload itself, so an ordinary copy serves.")
replace(Tensor, "record_stream", nothing, why="An adapter has one queue.")
replace(torch, "Generator", stand_in("torch.Generator", _make_generator, _Generator.__instancecheck__), NAMES_CUDA)
provide(NAMES_CUDA, **{f"{kind}Tensor": _typed_tensor(getattr(torch, f"{kind}Tensor")) for kind in _KINDS.split()})
