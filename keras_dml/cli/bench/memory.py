"""What a mode's process has used of its device's memory, and whether an error means that it ran out."""

import re
import sys

from keras_dml import activation, software
from keras_dml.cli.bench.records import ADAPTER_MODES, Job
from keras_dml.d3d12 import hresults

_SHORTAGE = re.compile(r"out of memory|not enough .*memory|can't allocate memory|RESOURCE_EXHAUSTED", re.IGNORECASE)


def peak(job: Job) -> int | None:
    """The process's peak bytes on its device. The CPU has none, and nor has an adapter without tiled resources."""
    if job.mode in ADAPTER_MODES:
        counters = software.counters()
        return counters.peak_bytes if counters else activation.memory_stats(job.adapter)["reserved"]
    if job.mode == "cuda":
        return int(sys.modules["torch"].cuda.max_memory_reserved())
    if job.mode == "jax":
        return (sys.modules["jax"].local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return None


def shortage(error: Exception) -> str | None:
    """The line that says that memory ran out, if it did. Keras puts lines of its own around a layer's error."""
    lines = re.sub(r"\x1b\[\d*m", "", str(error)).splitlines()
    if isinstance(error, MemoryError):
        return "the host has too little"
    if line := next(filter(_SHORTAGE.search, lines), None):
        return line.partition("This process can go on")[0].strip()[:400]
    kind, words = hresults.read(error)  # Plain torch-directml may give only a code.
    return words if kind is hresults.Kind.MEMORY else None
