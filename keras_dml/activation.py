"""Holds the chosen device, and installs the kernels and patches that it needs, each when its library is loaded."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import _keras_dml_hook
from keras_dml import engines, environment
from keras_dml.engines import old_torch
from keras_dml.engines.base import DEVICE_TYPE, DeviceError
from keras_dml.runtime import adapters, choosing, processes, usage
from keras_dml.runtime.adapters import VARIABLE

if TYPE_CHECKING:
    import torch

    from keras_dml.engines.base import MemoryStats

Holder = TypeVar("Holder")

_keras_dml_hook.package = sys.modules["keras_dml"]
_keras_dml_hook.patch_compiler()

_lock = threading.RLock()
_chosen = False
_index: int | None = None  # None is the CPU.
_opened_in: int | None = None  # The process that opened an adapter.


def use_device(device: choosing.Choice = "auto") -> torch.device:
    """Make Keras create its variables and compute on `device`, in every thread, and return it as a torch device.

    Args:
        device: An index (also "1", "gpu:1", "dml:1" or a `torch.device`), part of an adapter's name in any
            letter case, "auto" for the best hardware adapter, "software" or "cpu".

    Raises:
        DeviceError: There is no such adapter, or Keras is already on another backend. The choice is unchanged.

    It can be called before or after `import keras`, and again later. A model that exists moves when it next trains
    or predicts, unless `to_device` has placed it.
    """
    global _chosen, _index
    text = choosing.normalize(device)
    if "keras" in sys.modules:
        importlib.import_module("keras")  # Waits, if another thread is halfway through importing it.
    with _lock:
        keras_is_imported = hasattr(sys.modules.get("keras"), "__version__")  # Not yet, inside `importing_keras`.
        if keras_is_imported:
            _check_keras()
        _index = _open(text)
        _chosen = True
        _keras_dml_hook.device_is_chosen = True
        old_torch.explain()
        _guard_loading()
        os.environ["KERAS_BACKEND"] = "torch"
        if keras_is_imported:
            _patch_keras()
        return _torch_device(_index)


def current_device() -> torch.device | None:
    """The device that `use_device` or KERAS_DML_DEVICE chose, or None if neither has."""
    _obey_variable()
    return _torch_device(_index) if _chosen else None


def to_device(model: Holder, device: choosing.Choice) -> Holder:
    """Move a model with its optimizers and metrics to `device`, where it computes from then on, and return it.

    `device` is anything that `use_device` takes, and the default device does not change. A layer, an optimizer, a
    metric or a list of these can be moved too.
    """
    text = choosing.normalize(device)
    importlib.import_module("keras")
    with _lock:
        _check_keras()
        index = _open(text)
        _patch_keras()
    importlib.import_module("keras_dml.keras_patches.models.placement").place(model, _torch_device(index))
    return model


def memory_stats(device: choosing.Choice | None = None) -> MemoryStats:
    """An adapter's bytes: "allocated" to tensors, "reserved" from the driver, this process's "budget", and "total".

    The budget is the one that the engine keeps to: on torch-directml, that from when the adapter was opened. The
    default is the chosen adapter. A figure that cannot be known is None, as all are for the CPU.
    """
    return usage.measure(_named_or_chosen(device))


def synchronize(device: choosing.Choice | None = None) -> None:
    """Wait until an adapter, by default the chosen one, has finished the work given to it."""
    index = _named_or_chosen(device)
    if index is not None:
        usage.synchronize(_torch_device(index))


def for_worker(setup: Callable[[], object]) -> dict[str, object]:
    """The entries for a spawned worker's first message that make it choose this device and call `setup`."""
    _obey_variable()
    choices = adapters.choices_for(_torch_device(_index))
    return {f"keras_dml.{setup.__name__}": processes.PickledCall(_set_up_worker, choices, setup)}


def _set_up_worker(choices: list[str], setup: Callable[[], object]) -> None:
    for choice in choices:
        use_device(choice)
    setup()


def _load_data_on_cpu() -> None:
    os.environ[VARIABLE] = "cpu"
    config = sys.modules.get("keras.src.backend.config")
    if config is None or config.backend() == "torch":
        use_device("cpu")
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        for inherited in ("torch_device", "global_seed_generator"):
            state.set_global_attribute(inherited, None)


processes.on_becoming_worker.append(_load_data_on_cpu)


@contextlib.contextmanager
def importing_keras() -> Iterator[None]:
    """The block in which the import hook runs `import keras`, once a device is chosen or the variable is set."""
    backend = environment.read("KERAS_BACKEND")
    if backend not in ("", "torch"):
        chooser = "keras_dml.use_device" if _chosen else VARIABLE
        raise DeviceError(
            f"{chooser} needs Keras's torch backend, but KERAS_BACKEND is {backend!r}. "
            f"Set KERAS_BACKEND to torch, or do without {chooser}."
        )
    os.environ["KERAS_BACKEND"] = "torch"
    _obey_variable()
    yield
    with _lock:
        _check_keras()
        _patch_keras()


def _obey_variable() -> None:
    if not _chosen and (text := adapters.variable()):
        try:
            use_device(text)
        except DeviceError as error:
            raise type(error)(f"{VARIABLE}={text}: {error}") from error.__cause__


def _named_or_chosen(device: choosing.Choice | None) -> int | None:
    _obey_variable()
    return _index if device is None else _open(choosing.normalize(device))


def _open(text: str) -> int | None:
    """The index that text names, with torch made ready to use it."""
    global _opened_in
    if _opened_in not in (None, os.getpid()) and not choosing.is_cpu(text):
        raise processes.ForkedProcessError
    index = choosing.resolve(text, _index)
    if index is not None and _opened_in is None:
        with _lock:
            from keras_dml import ops, parallel, patching, torch_patches
            from keras_dml.executors.validation import audit

            ops.install()
            audit.install()
            torch_patches.install()
            engines.current().install()
            parallel.install()
            connect_device_module()
            patching.apply("keras_dml.device_module")
            _opened_in = os.getpid()
    return index


def _guard_loading() -> None:
    """Guard `torch.load`, which is the one patch of torch that the CPU needs too."""
    from keras_dml import patching
    from keras_dml.torch_patches.files import weights_only

    patching.apply(weights_only.__name__)


def connect_device_module() -> None:
    from keras_dml.device_module import naming

    naming.chosen = current_device
    naming.choose = use_device


def _torch_device(index: int | None) -> torch.device:
    import torch

    return torch.device("cpu") if index is None else torch.device(DEVICE_TYPE, index)


def _check_keras() -> None:
    importlib.import_module("keras_dml.keras_patches.versions").check()
    backend = sys.modules["keras.src.backend.config"].backend()
    if backend != "torch":
        raise DeviceError(
            f"Keras is already running on its {backend!r} backend, and DirectML needs 'torch'. Call "
            f"keras_dml.use_device before `import keras`, or start Python with KERAS_BACKEND=torch or {VARIABLE} set."
        )


def _patch_keras() -> None:
    """Apply the patches to Keras. They are imported by name, since `keras.config.set_backend` imports them anew."""
    patches = importlib.import_module("keras_dml.keras_patches")
    importlib.import_module("keras_dml.parallel").install()
    patches.install("training", "models", "distribution", *(() if _opened_in is None else ("optimizers", "layers")))
    default: Any = importlib.import_module("keras_dml.keras_patches.models.default_device")
    default.resolve = _scope_device
    default.set_default(str(_torch_device(_index)))
    importlib.import_module("keras_dml.keras_patches.distribution.joining").start_if_launched()


def _scope_device(name: str | torch.device) -> str:
    """The torch device that `keras.device(name)` means. It may be the first use of an adapter."""
    text = choosing.normalize(name)
    if choosing.is_cpu(text):
        return "cpu"
    if text.startswith("cuda"):  # While CUDA is redirected, torch has another name for it.
        text = str(sys.modules["torch"].device(text))
    if not choosing.is_adapter(text):
        return text
    first = _opened_in is None
    index = _open(text)
    if first:
        _patch_keras()
    return f"{DEVICE_TYPE}:{index}"
