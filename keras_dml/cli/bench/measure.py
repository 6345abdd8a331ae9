"""Times one model in one mode. It patches torch for the plain mode, so it runs only in a process of its own."""

import contextlib
import dataclasses
import importlib
import importlib.util
import json
import math
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_dml import activation, engines, profiling, reporting, software
from keras_dml.cli.bench import loops, memory, models
from keras_dml.cli.bench.records import ADAPTER_MODES, PLUGIN_MODES, Job, Result
from keras_dml.runtime import adapters

EPOCHS = 5
PATIENCE = 25  # Seconds from the first timed epoch's start, after which no further one begins.
FIRST_STEPS = 30
_STEADY = 1.25  # A step that takes less than this much of the median has its steady time.


def main(job_as_json: str, answer: str) -> None:
    for result in _results(Job(**json.loads(job_as_json))):
        draft = Path(f"{answer}.draft")  # A time-out may end the process at any point.
        draft.write_text(json.dumps(dataclasses.asdict(result)), encoding="utf-8")
        draft.replace(answer)


def _results(job: Job) -> Iterator[Result]:
    """A job's results, of which the last counts. The times come before the profile, and so outlive its failure."""
    loop = models.LOOPS[job.model]
    if reason := _absence(job.mode):
        yield Result(job.model, job.mode, "absent", reason)
        return
    if job.mode == "jax" and loop is loops.train_by_hand:
        yield Result(job.model, job.mode, "not applicable", "its loop is written in torch")
        return
    if loop is loops.generate and job.dry:
        yield Result(job.model, job.mode, "not applicable", "its loop reads what the kernels have computed")
        return
    if loop is loops.generate and importlib.util.find_spec("keras_hub") is None:
        yield Result(job.model, job.mode, "not applicable", "it needs KerasHub; run `pip install keras-hub`")
        return
    with _set_up(job):
        try:
            work = _build(job)
            result = _measure(job, loop, work)
        except Exception as error:
            if not (reason := memory.shortage(error)):
                raise
            result = Result(job.model, job.mode, "out of memory", reason, log=traceback.format_exc()[-4000:])
        yield result
        if job.profile and result.status == "ok":
            yield _profiled(result, loop, work)


def _profiled(result: Result, loop: loops.Loop, work: loops.Workload) -> Result:
    with profiling.profile() as found:
        loop(work)
    return dataclasses.replace(result, profile=found.to_dict(), profile_text=str(found))


def _absence(mode: str) -> str | None:
    if mode == "jax" and importlib.util.find_spec("jax") is None:
        return "JAX is not installed"
    if mode == "cuda" and not importlib.import_module("torch").cuda.is_available():
        return "torch finds no CUDA device"
    if mode == "plain" and engines.name_for(importlib.import_module("torch").__version__) != "torch-directml":
        return "it times torch-directml alone, which needs torch 2.4.1"
    return None


def _build(job: Job) -> loops.Workload:
    import keras

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16" if job.mode == "half" else "float32")
    return models.build(job.model, models.SIZES[job.size], jit_compile=False if job.mode == "eager" else "auto")


class _Epoch(NamedTuple):
    """One call of a model's loop."""

    steps: int
    seconds: float


def _until_steady(log: list[_Epoch], step: float) -> float:
    """The time up to the first whole epoch whose steps take about as long as this one."""
    whole = log[-1].steps
    first = next(at for at, x in enumerate(log) if x.steps == whole and x.seconds <= _STEADY * step * whole)
    return sum(x.seconds for x in log[:first])


def _measure(job: Job, loop: loops.Loop, work: loops.Workload) -> Result:
    import keras

    log: list[_Epoch] = []

    def timed(steps: int) -> float:
        """Run an epoch. Gives the number that the loop read."""
        start = time.perf_counter()
        value = loop(work.first(steps))
        log.append(_Epoch(steps, time.perf_counter() - start))
        return value

    steps = models.SIZES[job.size].steps
    trains = work.y is not None
    timed(1)
    for _ in range(2 * job.start):  # So that a quick start is timed to the step.
        timed(1)
    value = timed(steps)
    if not (job.dry or math.isfinite(value)):
        return Result(job.model, job.mode, "failed", f"the {'loss' if trains else 'output'} is {value}")
    while job.start and (left := FIRST_STEPS - sum(x.steps for x in log)) > 0:
        timed(min(left, steps))
    first_steps = sum(x.seconds for x in log)
    times: list[float] = []
    deadline = math.inf
    while not times or (len(times) < EPOCHS and time.perf_counter() < deadline):
        was_compiling = reporting.is_compiling()
        before = software.counters()
        deadline = deadline if times else time.perf_counter() + PATIENCE
        timed(steps)
        times = [] if was_compiling or reporting.is_compiling() else [*times, log[-1].seconds * 1000 / steps]

    backend = keras.backend.backend()
    return Result(
        job.model,
        job.mode,
        "ok",
        device=str(work.model.weights[0].value.device),
        versions={"keras": keras.__version__, backend: str(sys.modules[backend].__version__)},
        step_ms=round(statistics.median(times), 3),
        epochs=len(times),
        first_step_ms=round(log[0].seconds * 1000, 1),
        first_steps_s=round(first_steps, 1) if job.start else None,
        steady_s=round(_until_steady(log, statistics.median(times) / 1000), 1) if job.start else None,
        loss=value if trains and not job.dry else None,
        **(_counts(before, steps) if job.mode in ADAPTER_MODES else {}),
        peak_bytes=memory.peak(job),
        executors=reporting.report().executors if job.mode in PLUGIN_MODES else None,
    )


def _set_up(job: Job) -> contextlib.AbstractContextManager[Any]:
    """Points Keras at the mode's device, for as long as the result is entered."""
    if job.mode == "jax":
        return contextlib.nullcontext()
    device = job.mode
    if job.mode in ADAPTER_MODES:
        assert job.adapter is not None
        if job.software:
            adapters.load_software()
        device = str(adapters.device(job.adapter))
        if job.dry:
            software.skip_kernels(True)
    if job.mode in PLUGIN_MODES:
        activation.use_device(device)
        return contextlib.nullcontext()
    if job.mode == "plain":
        _ignore_channels_last()
    os.environ["KERAS_TORCH_DEVICE"] = device
    import keras

    obeyed = keras.ops.zeros(1).device.type == device.split(":")[0]  # Keras reads the variable only from 3.14.
    return contextlib.nullcontext() if obeyed else keras.device(device)


def _ignore_channels_last() -> None:
    """Make `contiguous` ignore that format. Plain torch-directml refuses it, and so would run no convolution."""
    tensor: Any = importlib.import_module("torch").Tensor
    contiguous = tensor.contiguous
    tensor.contiguous = lambda self, memory_format=None: contiguous(self)


def _counts(before: software.Counters | None, steps: int) -> dict[str, Any]:
    after = software.counters()
    if before is None or after is None:
        return {}
    return {name: getattr(after - before, name) / steps for name in ("dispatches", "uploads", "readbacks")}
