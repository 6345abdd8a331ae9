"""The executor that users get: it runs a graph by the fastest tier that is ready, and compiles the next meanwhile."""

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from keras_dml import caches, environment, profiling, reporting
from keras_dml.compiler.executable import Executable
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes import eliminate_dead_code, expand
from keras_dml.compiler.verifier import verify
from keras_dml.d3d12 import Refused
from keras_dml.engines.base import DeviceError
from keras_dml.executors import background, lockstep
from keras_dml.executors.background import Job, Work
from keras_dml.executors.command_list import arena
from keras_dml.executors.command_list.executor import Aliased, CommandList
from keras_dml.executors.from_python import FromPython
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST, PYTHON, Tier
from keras_dml.executors.validation import crashes, self_test, trial, verdicts
from keras_dml.executors.validation.conditions import tuning_key
from keras_dml.runtime import errors, pool, queues, recovery

VARIABLE = "KERAS_DML_EXECUTOR"
_STEP = "a recorded step"
# The tiers that each setting puts above Python.
_CHOICES = {"auto": [FUSED_LIST, COMMAND_LIST], "fused": [FUSED_LIST], "command-list": [COMMAND_LIST], "python": []}
# Compiling shaders pays only for a step that is run often, or that writes much: this many replays, or bytes in all.
_OFTEN = 32
_MUCH = 256 << 20
_RARE = 16  # The least for a shape that is not the usual one, such as that of a short last batch.
_PATIENCE = 3e-4  # The seconds for which a step waits for its plain list, for each instruction: a few eager steps.
_FEW_CORES = 4
_WANTED = "wanted"
_started_with_lists: set[torch.device] = set()  # There the driver has compiled the lists' kernels, and not eager ones.
_unfinished: set[str] = set()  # The lists that this process has begun.


def choice() -> str:
    """What KERAS_DML_EXECUTOR says."""
    text = environment.read(VARIABLE)
    name = re.sub(r"[\s_-]+", "-", text.lower()).replace("fused-list", "fused") or "auto"
    if name not in _CHOICES:
        raise ValueError(f"{VARIABLE} must be 'auto', 'fused', 'command-list' or 'python', not {text!r}.")
    return name


def expect(device: torch.device) -> None:
    """Start the self-test for which a first step would wait, and with cores to spare the other one too.

    They run while the program builds its model.
    """
    with contextlib.suppress(Refused, ValueError):  # A replay reports these.
        for tier in _CHOICES[choice()][::-1][: 1 + ((os.cpu_count() or 1) > _FEW_CORES)]:
            self_test.start(device, tier)


def compile(graph: Graph, is_usual: Callable[[], bool] = lambda: True) -> Executable:
    """A recorded graph, ready to be called. `is_usual` tells whether most calls of its function have its shapes."""
    graph = verify(eliminate_dead_code(graph))
    if (chosen := choice()) == "python" or not graph.instructions:
        return FromPython(graph)
    return SteppingDown(graph, chosen, is_usual)


def run_once(graph: Graph) -> Sequence[Tensor]:
    """Run a graph that has no inputs, with eager's bits. A large one gets a list, whose kernels compile at once."""
    graph = eliminate_dead_code(graph)
    written = _bytes_written(graph)
    is_mostly_temporary = 8 * sum(x.buffer.bytes for x in graph.usual_outputs) < written  # A list holds those twice.
    if choice() == "python" or written < _MUCH or not is_mostly_temporary:
        return FromPython(graph)([])
    _started_with_lists.add(graph.device())
    return SteppingDown(verify(graph), "auto", lambda: False, is_once=True)([])


def _bytes_written(graph: Graph) -> int:
    return sum(x.buffer.bytes for each in expand(graph).instructions for x in each.writes)


@dataclasses.dataclass(eq=False)
class _TierState:
    """How far one graph has got with one tier."""

    tier: Tier
    job: Job[CommandList] | None = None
    has_run: bool = False


class SteppingDown:
    """Runs a graph by its tiers. If a list fails, the tier below serves the call, unless the user has chosen one."""

    def __init__(self, graph: Graph, chosen: str, is_usual: Callable[[], bool], is_once: bool = False) -> None:
        self.name = PYTHON.name
        self.costs = 0, 0
        self.extra = 0.0
        self._graph = graph
        self._chosen = chosen
        self._is_usual = is_usual
        self._is_once = is_once
        self._device = graph.device()
        self._replays = 0
        self._written = _bytes_written(graph)
        # Whether it must wait until all workers have their fused lists.
        self._is_held_back = chosen == "auto" and not is_once and any(each.is_on_host for each in graph.instructions)
        self._start()

    def _start(self) -> None:
        """Forget all that has been made and trusted. It may hold a kernel that is now known to be wrong."""
        self._wrong_kernels = verdicts.wrong_kernels(self._device)
        self._interpreted: FromPython | None = None
        needs_own = self._chosen == "auto" and verdicts.needs_own_shaders(self._graph)
        self._is_forced = needs_own or self._chosen != "auto"
        tiers = [COMMAND_LIST] if self._is_once else _CHOICES[self._chosen]
        self._states = [_TierState(x) for x in tiers if x.fusion or not needs_own]

    def _is_outdated(self) -> bool:
        return verdicts.wrong_kernels(self._device) is not self._wrong_kernels

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._replays += 1
        failed: dict[_TierState, str] = {}
        try:
            outputs = self._by_list(inputs, failed)
            if outputs is None:
                outputs = self._by_python(inputs)  # If this fails too, the lists are not to blame, and are tried again.
        finally:
            lockstep.thread.is_waiting = False
        self._is_held_back &= lockstep.thread.was_anyone_waiting
        if failed:
            self._step_down(failed)
        if self._replays > 1:  # The first has waited long enough.
            background.advance([state.job for state in self._states], queues.opened(self._device))
        return outputs

    def _step_down(self, failed: dict[_TierState, str]) -> None:
        self._states = [x for x in self._states if x not in failed]
        reason = [*failed.values()][-1]
        has_list = any(not x.tier.fusion for x in self._states)
        how = "without fused kernels" if has_list else "from Python, and not from a command list"
        reporting.warn_once(
            f"keras-dml replays this step {how}, because {reason}. The results are right, but slower. "
            f"{VARIABLE}={'command-list' if has_list else 'python'} does not try.",
            key=reason.partition("(")[0],
        )

    def _by_list(self, inputs: Sequence[Tensor], failed: dict[_TierState, str]) -> Sequence[Tensor] | None:
        """The step by the first list that is ready and works, or None. Those that fail are added to `failed`."""
        if self._is_outdated():
            failed.clear()
            self._start()
        for state in self._states:
            try:
                made = self._made(state)
                if state.tier.fusion and self._is_held_back:
                    lockstep.thread.is_waiting = made is None
                elif made and not self._is_outdated():
                    return self._call(state, made, inputs)
            except Aliased:
                return None
            except (errors.DeviceRemovedError, errors.WorkerError, DeviceError):  # No executor can run then.
                raise
            except Exception as error:
                state.job = None
                state.has_run = False
                recovery.require_present(self._device, _STEP)
                if self._is_outdated():  # The fault was the driver's, and is avoided from now on.
                    break
                failed[state] = _reason(error)
                if self._chosen != "auto":
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    message = f"{VARIABLE}={self._chosen} cannot serve, because {failed[state]}. Unset it to step down."
                    raise RuntimeError(message) from error
                arena.make_room(self._device)
        return self._by_list(inputs, failed) if self._is_outdated() else None

    def _made(self, state: _TierState) -> CommandList | None:
        """A tier's list, if it is ready. It is begun when it is due."""
        tier = state.tier
        if state.job is None and (self._is_forced or not tier.fusion or self._pays_to_fuse()):
            if self._chosen == "auto" and (reason := crashes.reason_to_avoid(self._device, tier.name)):
                raise Refused(reason)
            state.job = self._begin(tier)
        if state.job and profiling.is_on():  # The user wants the times of the kernels that will stay.
            state.job.finish()
        if state.job and state.job.error:
            raise state.job.error
        return state.job.result if state.job and state.job.is_done else None

    def _pays_to_fuse(self) -> bool:
        """It goes by counts alone, so that every run fuses at the same step."""
        is_worth = self._replays >= _OFTEN or self._replays * self._written >= _MUCH
        return is_worth and (self._replays >= _RARE or self._is_usual())

    def _begin(self, tier: Tier) -> Job[CommandList]:
        """Start on a list. Wait for it if an earlier run has wanted it too, or if Python would be no quicker."""
        key = repr((tuning_key(self._device), tier.name, self._digest if tier.fusion else None))
        job = Job(functools.partial(_build, self._graph, tier, key), is_short=not tier.fusion)
        if self._is_forced or (not tier.fusion and self._written >= _MUCH and self._device in _started_with_lists):
            job.finish()
        elif not tier.fusion and self_test.is_over(self._device, tier):
            job.take_turn(time.monotonic() + _PATIENCE * len(self._graph.instructions))
        elif caches.read(_WANTED, key) is not None:
            job.finish()
        else:
            _unfinished.add(key)
        return job

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(str(self._graph).encode()).hexdigest()

    def _call(self, state: _TierState, made: CommandList, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if state.has_run or self._chosen != "auto":
            outputs = made(inputs)
        else:
            made.find(inputs)
            made.is_profiled = not self._is_once
            self._interpreted = None
            for lower in self._states[self._states.index(state) + 1 :]:
                lower.job = None
                lower.has_run = False
            work = f"{len(made.graph.instructions)} {self._written}"
            with crashes.attempt(self._device, state.tier.name, work, _STEP):
                outputs = made(inputs)
            state.has_run = True
        self.name = state.tier.name
        self.costs = made.costs
        self.extra = made.extra
        return outputs

    def _by_python(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        interpreted = self._interpreted = self._interpreted or FromPython(self._graph)
        outputs = interpreted(inputs)
        self.name = PYTHON.name
        self.costs = interpreted.costs
        self.extra = interpreted.extra
        return outputs


def _build(graph: Graph, tier: Tier, key: str) -> Work[CommandList]:
    """A tier's list, which has passed its checks."""
    yield from self_test.passing(graph.device(), tier)
    made = yield from CommandList.building((yield from tier.lowering(graph)))
    made.is_fused = bool(tier.fusion)
    yield from pool.not_hoarding(trial.run(made.graph), made.device)
    if tier.fusion:
        caches.write(_WANTED, key, b"")
    _unfinished.discard(key)
    return made


@atexit.register
def _remember_unfinished() -> None:
    """Have the next run wait for these lists, so that it and all later ones agree. Not after an error or a Ctrl-C."""
    if not hasattr(sys, "last_value"):
        for key in _unfinished:
            caches.write(_WANTED, key, b"")


def _reason(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "its arena does not fit in the adapter's memory"
    if isinstance(error, OSError):
        return f"the driver refused ({error})"
    return str(error) if isinstance(error, Refused) else f"of a fault of keras-dml's ({error!r})"
