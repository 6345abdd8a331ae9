"""The executor that users get: it runs a graph by the fastest tier that has earned trust, and steps down."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keras_dml import caches, engines, environment, reporting
from keras_dml.compiler.executable import Executable
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes import eliminate_dead_code, expand
from keras_dml.compiler.verifier import InvalidGraph, verify
from keras_dml.d3d12 import Refused
from keras_dml.engines.base import LOCK, DeviceError
from keras_dml.executors.autotune import tuning_key
from keras_dml.executors.command_list import arena
from keras_dml.executors.command_list.executor import Aliased, CommandList
from keras_dml.executors.interpreter import Interpreter
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST, PYTHON, Tier
from keras_dml.executors.validation import audit, crashes, self_test, trial, verdicts
from keras_dml.runtime import errors, recovery
from keras_dml.tensors import checks

VARIABLE = "KERAS_DML_EXECUTOR"
_STEP = "a recorded step"
# The tiers that each setting puts above Python.
_CHOICES = {"auto": [FUSED_LIST, COMMAND_LIST], "fused": [FUSED_LIST], "command-list": [COMMAND_LIST], "python": []}
# Compiling shaders pays only for a step that is run often, or that writes much: this many replays, or bytes in all.
_OFTEN = 32
_MUCH = 256 << 20
_CHANCES = 3  # Rounding can tip a comparison, and so spoil one batch's trial.
_IDLE_TRIALS = 12  # So many steps may update nothing, as while a loss scale comes down, before a pass counts anyway.


def choice() -> str:
    """What KERAS_DML_EXECUTOR says."""
    text = environment.read(VARIABLE)
    name = re.sub(r"[\s_-]+", "-", text.lower()).replace("fused-list", "fused") or "auto"
    if name not in _CHOICES:
        raise ValueError(f"{VARIABLE} must be 'auto', 'fused', 'command-list' or 'python', not {text!r}.")
    return name


def compile(graph: Graph) -> Executable:
    """A recorded graph, ready to be called. Each tier lowers it when it is first needed."""
    graph = verify(eliminate_dead_code(graph))
    return (
        SteppingDown(graph, chosen) if (chosen := choice()) != "python" and graph.instructions else PYTHON.build(graph)
    )


@dataclasses.dataclass(eq=False)
class _TierState:
    """How far one graph has got with one tier."""

    tier: Tier
    due: float  # The replay from which it is used.
    chances: int
    made: CommandList | None = None
    is_trusted: bool = False
    idle_trials: int = 0


class SteppingDown:
    """Runs a graph by its tiers. If a list fails, the tier below serves the call, unless the user has chosen one."""

    def __init__(self, graph: Graph, chosen: str = "auto") -> None:
        self.name = PYTHON.name
        self.costs = 0, 0
        self._graph = graph
        self._chosen = chosen
        self._device = graph.device()
        self._replays = 0
        self._start()

    def _start(self) -> None:
        """Forget all that has been made and trusted. It may hold a kernel that is now known to be wrong."""
        self._wrong_kernels = verdicts.wrong_kernels(self._device)
        self._interpreter: Interpreter | None = None
        self._is_audited = False
        tiers = _CHOICES[self._chosen]
        if self._chosen == "auto" and verdicts.needs_own_shaders(self._graph):
            tiers = [FUSED_LIST]
        written = sum(x.buffer.bytes for each in expand(self._graph).instructions for x in each.writes)
        due = min(_OFTEN, _MUCH / max(written, 1)) if tiers[1:] else 0
        self._states = [_TierState(x, due, _CHANCES) if x.fusion else _TierState(x, 0, 1) for x in tiers]

    def _is_outdated(self) -> bool:
        return verdicts.wrong_kernels(self._device) is not self._wrong_kernels

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._replays += 1
        failed: dict[_TierState, str] = {}
        outputs = self._by_list(inputs, failed)
        if outputs is None:
            outputs = self._by_python(inputs)  # If this fails too, the lists are not to blame, and are tried again.
        if failed:
            self._states = [x for x in self._states if x not in failed]
            reason = [*failed.values()][-1]
            how = "without fused kernels" if self._states else "from Python, and not from a command list"
            reporting.warn_once(
                f"keras-dml replays this step {how}, because {reason}. The results are right, but slower. "
                f"{VARIABLE}={'command-list' if self._states else 'python'} does not try.",
                key=reason.partition("(")[0],
            )
        return outputs

    def _by_list(self, inputs: Sequence[Tensor], failed: dict[_TierState, str]) -> Sequence[Tensor] | None:
        """The step by the first list that is due and works, or None. Those that fail are added to `failed`."""
        if self._is_outdated():
            failed.clear()
            self._start()
        for state in (x for x in self._states if x.due <= self._replays):
            try:
                outputs = made(inputs) if state.is_trusted and (made := state.made) else self._try(state, inputs)
                self.name = state.tier.name
                self.costs = state.made.costs if state.made else self.costs
                return outputs
            except Aliased:
                return None
            except (errors.DeviceRemovedError, errors.WorkerError, DeviceError):  # No executor can run then.
                raise
            except Exception as error:
                recovery.require_present(self._device, _STEP)
                if self._is_outdated():  # The fault was the driver's, and is avoided from now on.
                    break
                state.chances -= 1
                if isinstance(error, trial.Differs) and state.chances > 0:
                    continue
                failed[state] = _reason(error)
                state.made = None
                state.is_trusted = False
                if self._chosen != "auto":
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    message = f"{VARIABLE}={self._chosen}, but {failed[state]}. Unset it to step down."
                    raise RuntimeError(message) from error
            arena.make_room(self._device)
        return self._by_list(inputs, failed) if self._is_outdated() else None

    def _reference(self) -> Interpreter:
        if not (interpreter := self._interpreter):
            try:
                graph = PYTHON.lower(self._graph)
            except InvalidGraph:  # A pass is at fault, and the step can do without them.
                graph = expand(self._graph)
            interpreter = self._interpreter = Interpreter(graph)
        return interpreter

    def _by_python(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        interpreter = self._reference()
        self.name = interpreter.name
        self.costs = interpreter.costs
        return interpreter(inputs)

    def _audit(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The step from Python, with the CPU as the judge of each kernel."""
        self._is_audited = True
        return Interpreter(self._reference().graph, audit.auditing_all())(inputs)

    def _try(self, state: _TierState, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with self._surviving(state.tier):
            self_test.require(self._device, state.tier)
            with LOCK:
                return self._first_call(state, inputs)

    @contextlib.contextmanager
    def _surviving(self, tier: Tier) -> Iterator[None]:
        """A block that meets the driver with new lists. If that ends the process or the GPU, later runs step down."""
        if self._chosen != "auto":
            yield
            return
        if reason := crashes.reason_to_avoid(self._device, tier.name):
            raise Refused(reason)
        recovery.require_present(self._device, _STEP)  # Earlier work is not the list's fault.
        with crashes.attempt(self._device, tier.name, str(self._graph), _STEP):
            yield

    def _first_call(self, state: _TierState, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Build a list, and run it in a trial. That of a fused one is passed once for all runs."""
        made = state.made = state.made or CommandList(state.tier.lower(self._graph))
        if state.is_trusted or state not in self._states:  # Another thread was first.
            return made(inputs) if state.is_trusted else self._by_python(inputs)
        made.find(inputs)
        arena.make_room(self._device)
        key = state.tier.fusion and (tuning_key(self._device), str(made.graph))
        if key and caches.read("trials", key) is not None:
            outputs = made(inputs)
        else:
            referee = None if self._is_audited else self._audit
            outputs, is_telling = trial.run(
                self._graph, inputs, made, self._by_python, rounds=bool(key), referee=referee
            )
            if checks.has_failed(self._device):  # Neither run has written anything, so they prove little.
                return outputs
            if not is_telling and state.idle_trials < _IDLE_TRIALS:
                state.idle_trials += 1
                return outputs
            if key and not engines.current().is_dry_run():
                caches.write("trials", key, b"")
        for lower in self._states[self._states.index(state) + 1 :]:
            lower.made = None
            lower.is_trusted = False
        state.is_trusted = True
        self._interpreter = None
        return outputs


def _reason(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "its arena does not fit in the adapter's memory"
    if isinstance(error, OSError):
        return f"the driver refused ({error})"
    return str(error) if isinstance(error, Refused) else f"of a fault of keras-dml's ({error!r})"
