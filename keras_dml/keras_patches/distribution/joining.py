"""`keras.distribution`'s own functions: what the devices are, how workers meet, and which distributions work."""

import os
import platform
from typing import Any

import keras
from keras.src.distribution import distribution_lib

from keras_dml import environment, reporting
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.parallel import job
from keras_dml.patching import Function, patch
from keras_dml.runtime import adapters


def is_parallel() -> bool:
    return isinstance(distribution_lib.distribution(), keras.distribution.DataParallel) and job.size() > 1


def list_devices(device_type: str | None = None) -> list[str]:
    """The names of the devices of one type. In a job of several workers, each worker is a device."""
    kind = (device_type or core.get_device()).lower().partition(":")[0]
    if kind in ("gpu", "dml", DEVICE_TYPE):
        found = range(job.size()) if job.size() > 1 else adapters.gpus() if adapters.is_available() else []
        return [f"gpu:{index}" for index in found]
    return [f"cpu:{index}" for index in range(job.size())] if kind == "cpu" else []


def initialize(job_addresses: str | None = None, num_processes: Any = None, process_id: Any = None) -> None:
    """Join the other workers, if there are any. What torchrun has set counts before the arguments."""
    host, _, port = environment.unquote((job_addresses or "").split(",")[0]).partition(":")
    given = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": num_processes, "RANK": process_id}
    for name, value in given.items():
        if value not in (None, ""):
            os.environ.setdefault(name, str(value))
    job.join()
    if job.rank():
        keras.config.disable_interactive_logging()


def place() -> tuple | None:
    """Which of which machine's adapters this worker uses."""
    return (platform.node(), os.environ.get("DML_VISIBLE_DEVICES"), core.get_device()) if on_adapter() else None


def warn_of_sharing(places: list[tuple | None]) -> None:
    own = places[job.rank()]
    if own and (first := places.index(own)) < job.rank():
        reporting.warn_once(
            f"Workers {first} and {job.rank()} share {own[-1]}. The results are right, but no faster. Start one worker "
            'for each adapter, and let each choose its own with use_device("auto").'
        )


versions.replace_in_distribution(
    "It must list the adapters, and meet through gloo.",
    list_devices=list_devices,
    get_device_count=lambda device_type=None: len(list_devices(device_type)),
    initialize=initialize,
    num_processes=job.size,
    process_id=job.rank,
)


@patch(distribution_lib, "set_distribution", why="Only DataParallel works, in workers.", aliases="keras")
def _set_distribution(original: Function, value: object) -> None:
    if isinstance(value, keras.distribution.DataParallel):
        _check(value.device_mesh.devices.size)
    elif value is not None and on_adapter():
        raise NotImplementedError(
            f"keras.distribution.{type(value).__name__} does not work on DirectML. Use DataParallel, or put parts of "
            "the model on different adapters with keras_dml.to_device."
        )
    original(value)


def _check(devices: int) -> None:
    if (workers := job.size()) > 1:
        if devices != workers:
            raise ValueError(f"DataParallel was given {devices} devices for {workers} workers. Give it no arguments.")
        initialize()
    elif devices > 1:
        reporting.warn_once(
            f"DataParallel was given {devices} devices, but one process trains on one adapter, {core.get_device()}. "
            f"To use them all, start the script with `python -m keras_dml run --workers {devices} script.py`."
        )


def start_if_launched() -> None:
    """Turn on `DataParallel` under `run --workers`, so that the script need not ask."""
    if job.local_store and not is_parallel():
        initialize()
        keras.distribution.set_distribution(keras.distribution.DataParallel())
