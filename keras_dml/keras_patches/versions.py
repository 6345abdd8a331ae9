"""Every difference between the supported versions of Keras, 3.12 to 3.16."""

import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from keras_dml import patching, reporting, torch_compat
from keras_dml.engines.base import DeviceError

SUPPORTED = [(3, minor) for minor in range(12, 17)]
# The methods of `trainer_class()` that run steps.
TRAINING_LOOPS = ("fit", "train_on_batch")
LOOPS = (*TRAINING_LOOPS, "evaluate", "predict", "test_on_batch", "predict_on_batch")
_BACKEND = "keras.src.backend.torch"
_MOVED_IN_3_16 = {"core", "image", "linalg", "math", "nn", "numpy"}


def keras_version() -> tuple[int, int]:
    """Keras's major and minor version."""
    major, minor = importlib.import_module("keras").__version__.split(".")[:2]
    return int(major), int(minor)


def backend_module(name: str) -> ModuleType:
    """The module that defines the torch backend's "core", "nn", "numpy", "math", "image", "linalg", "random", "rnn"."""
    moved = name in _MOVED_IN_3_16 and keras_version() >= (3, 16)
    return importlib.import_module(f"{_BACKEND}.ops.{name}" if moved else f"{_BACKEND}.{name}")


def int4_module() -> ModuleType:
    """The module that defines `unpack_int4`."""
    return importlib.import_module(f"keras.src.quantizers.{'packing' if keras_version() >= (3, 16) else 'quantizers'}")


def check() -> None:
    """Refuse a Keras that is too old, and warn of one that is newer than any that was tested."""
    version = sys.modules["keras"].__version__
    remedy = 'Run `pip install "keras>=3.12,<3.17"`.'
    if keras_version() < SUPPORTED[0]:
        raise DeviceError(f"Keras {version} is too old for keras-dml. {remedy}")
    if keras_version() > SUPPORTED[-1]:
        risk = "keras-dml stands in for some of its functions, and may give an older release's results"
        reporting.warn_once(f"Keras {version} is newer than this keras-dml knows. {risk}. {remedy}")


def trainer_class() -> Any:
    """The torch backend's base class of models, which defines `fit` and `train_step`."""
    return getattr(backend_module("trainer"), "Trainer" if keras_version() >= (3, 16) else "TorchTrainer")


def base_trainer_class() -> Any:
    """The class that defines `compile`, whose name differs."""
    return next(kind for kind in trainer_class().__mro__ if "jit_compile" in vars(kind))


def replace_in_distribution(why: str, **functions: Any) -> None:
    """Declare functions of what `keras.distribution` asks for its devices. The torch backend has none before 3.16."""
    front: Any = importlib.import_module("keras.src.distribution.distribution_lib")
    if front.distribution_lib is None:
        patching.replace(front, "distribution_lib", SimpleNamespace(**functions), why)
    for name, function in functions.items() if front.distribution_lib else ():
        patching.replace(front.distribution_lib, name, function, why)


def _provide(owner: ModuleType, source: str, names: str, why: str) -> None:
    for name in names.split():
        if not hasattr(owner, name):
            patching.replace(owner, name, getattr(importlib.import_module(source), name), why, group="imports").apply()


def provide_dtensor() -> None:
    public = importlib.import_module("torch.distributed.tensor")
    why = "Keras 3.16 imports it; torch 2.4.1 hides it."
    _provide(public, torch_compat.DISTRIBUTED_TENSOR, "DTensor Replicate Shard distribute_tensor", why)


def provide_masking() -> None:
    backend = importlib.import_module("keras.src.backend")
    why = "KerasHub 0.32 imports it; Keras 3.16 has moved it."
    _provide(backend, "keras.src.backend.common.masking", "get_keras_mask set_keras_mask", why)


def has_own_data_parallel() -> bool:
    """Whether `fit` wraps a model in DistributedDataParallel once there is a process group."""
    return keras_version() >= (3, 16)


def ignores_negative_labels() -> bool:
    """Whether sparse cross-entropy gives every negative label a loss of 0. From 3.14 only -100 has that."""
    return keras_version() < (3, 14)


def reads_metrics_in_step() -> bool:
    return keras_version() < (3, 14)


def cuts_slices_short() -> bool:
    """Whether `ops.slice` shortens a slice that overruns, for which it needs the start on the host."""
    return keras_version() < (3, 15)


def torch_compile_check() -> str:
    """The name of the trainer's method that says whether to use `torch.compile`."""
    return "_use_torch_compile" if hasattr(trainer_class(), "_use_torch_compile") else "_should_torch_compile"
