"""Points CUDA's autocast and gradient scaler at the adapter. On the CPU, they leave everything in float32."""

from typing import Any

import torch

from keras_dml.device_module import naming
from keras_dml.patching import Function, patch

_WHY = "CUDA's mixed precision must mean the adapter's."


def _is_redirected(kind: Any) -> bool:
    return naming.renamed(kind) is not kind


def _kind(kind: Any) -> Any:
    return naming.current().type if _is_redirected(kind) else kind


@patch(torch.autocast, "__init__", why=_WHY)
def _autocast(
    original: Function, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    enabled = enabled and not (_is_redirected(device_type) and naming.on_cpu())
    original(self, _kind(device_type), dtype, enabled, cache_enabled)


@patch(torch.amp.GradScaler, "__init__", why=_WHY)
def _scaler(original: Function, self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    original(self, _kind(device), *args, **kwargs)


@patch(torch.amp.autocast_mode, "_cast", why=_WHY)
def _cast(original: Function, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, _kind(device_type), dtype)


@patch(torch, "is_autocast_enabled", "get_autocast_dtype", why=_WHY)
def _get(original: Function, device_type: str = "cuda") -> Any:
    return original(_kind(device_type))


@patch(torch, "set_autocast_enabled", "set_autocast_dtype", why=_WHY)
def _set(original: Function, *args: Any) -> None:
    """Change an autocast setting. With no device type, as in `torch.set_autocast_enabled(True)`, it is CUDA's."""
    kind, value = ("cuda", *args)[-2:]
    original(kind if naming.on_cpu() else _kind(kind), value)


patch(torch, "get_autocast_gpu_dtype", why=_WHY)(lambda _: torch.get_autocast_dtype("cuda"))
patch(torch, "set_autocast_gpu_dtype", why=_WHY)(lambda _, dtype: torch.set_autocast_dtype("cuda", dtype))
