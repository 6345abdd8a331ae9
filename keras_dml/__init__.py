"""Run Keras 3 on any DirectX 12 GPU.

    import keras_dml
    keras_dml.use_device("auto")

Importing this package loads neither torch nor Keras.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Python binds a subpackage's name when it first loads it. So `jit/` is loaded first, and the decorator takes the name.
import keras_dml.jit as _jit_package  # noqa: F401
from keras_dml.activation import current_device, memory_stats, synchronize, to_device, use_device
from keras_dml.decorator import jit
from keras_dml.engines.base import DeviceError
from keras_dml.profiling import Profile, profile
from keras_dml.reporting import FallbackError, FallbackWarning, Report, report, set_fallback, track
from keras_dml.runtime.adapters import Adapter, device_count, is_available, list_devices
from keras_dml.version import __version__ as __version__

if TYPE_CHECKING:
    from keras_dml.cuda import redirect_cuda
    from keras_dml.dispatch.check_mode import MismatchError, check
    from keras_dml.dispatch.forcing import force_cpu
    from keras_dml.mixed_precision import autocast
    from keras_dml.runtime.errors import DeviceRemovedError

__all__ = [
    "Adapter",
    "DeviceError",
    "DeviceRemovedError",
    "FallbackError",
    "FallbackWarning",
    "MismatchError",
    "Profile",
    "Report",
    "autocast",
    "check",
    "current_device",
    "device_count",
    "force_cpu",
    "is_available",
    "jit",
    "list_devices",
    "memory_stats",
    "profile",
    "redirect_cuda",
    "report",
    "set_fallback",
    "synchronize",
    "to_device",
    "track",
    "use_device",
]


# Names that need torch, so their modules load on first use.
_LAZY = {
    "cuda": ["redirect_cuda"],
    "dispatch.check_mode": ["MismatchError", "check"],
    "dispatch.forcing": ["force_cpu"],
    "mixed_precision": ["autocast"],
    "runtime.errors": ["DeviceRemovedError"],
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"keras_dml.{module}"), name)
    raise AttributeError(f"module 'keras_dml' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
