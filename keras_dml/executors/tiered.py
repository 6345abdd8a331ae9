"""The executor that users get: a fused list, a plain list or the Python replay, whichever has earned trust."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keras_dml import caches, compiler, engines, environment, reporting
from keras_dml.compiler.executable import Executable, Executor
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.verifier import verify
from keras_dml.d3d12 import Refused
from keras_dml.engines.base import LOCK, DeviceError
from keras_dml.executors import autotune
from keras_dml.executors.command_list import arena
from keras_dml.executors.command_list.executor import Aliased, CommandList, FusedList
from keras_dml.executors.python_replay import PythonReplay
from keras_dml.executors.validation import audit, crashes, self_test, trial, verdicts
from keras_dml.runtime import errors, recovery
from keras_dml.tensors import checks

VARIABLE = "KERAS_DML_EXECUTOR"
_STEP = "a recorded step"
_KINDS: dict[str, list[type[CommandList]]] = {
    "auto": [FusedList, CommandList],
    "fused": [FusedList],
    "command-list": [CommandList],
    "python": [],
}
# Compiling shaders pays only for a step that is run often, or that writes much: this many replays, or bytes in all.
_OFTEN, _MUCH = 32, 256 << 20
_CHANCES = 3  # Rounding can tip a comparison, and so spoil one batch's trial.


def choice() -> str:
    text = environment.read(VARIABLE)
    name = re.sub(r"[\s_-]+", "-", text.lower()).replace("fused-list", "fused") or "auto"
    if name not in _KINDS:
        raise ValueError(f"{VARIABLE} must be 'auto', 'fused', 'command-list' or 'python', not {text!r}.")
    return name


def executor(graph: Graph) -> Executable:
    if (chosen := choice()) == "python" or not graph.instructions:
        return PythonReplay(graph)
    return SteppingDown(graph, chosen)


def compile(graph: Graph, executor: Executor = executor) -> Executable:
    for rewrite in compiler.PASSES:
        graph = rewrite(graph)
    return executor(verify(graph))


@dataclasses.dataclass(eq=False)
class _Rung:
    kind: type[CommandList]
    due: float  # The replay from which it is used.
    chances: int
    made: CommandList | None = None
    is_trusted: bool = False


class SteppingDown:
    """Whatever goes wrong with a list, the call is served by the executor below it, unless one has been chosen."""

    def __init__(self, graph: Graph, chosen: str = "auto") -> None:
        self._graph, self._chosen, self._replays, self.name = graph, chosen, 0, PythonReplay.name
        self._device = graph.device()
        self.costs = 0, 0
        self._start()

    def _start(self) -> None:
        """Forget all that has been made and trusted. It may hold a kernel that is now known to be wrong."""
        self._wrong_kernels = verdicts.wrong_kernels(self._device)
        self._replay: PythonReplay | None = None
        self._is_audited = False
        kinds, instructions = _KINDS[self._chosen], self._graph.instructions
        due = min(_OFTEN, _MUCH / max(sum(x.buffer.bytes for each in instructions for x in each.writes), 1))
        if self._chosen == "auto" and verdicts.needs_own_shaders(self._graph):
            kinds = [FusedList]
        self._rungs = [_Rung(x, due * (len(kinds) > 1), _CHANCES) if x is FusedList else _Rung(x, 0, 1) for x in kinds]

    def _is_outdated(self) -> bool:
        return verdicts.wrong_kernels(self._device) is not self._wrong_kernels

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._replays += 1
        failed: dict[_Rung, str] = {}
        outputs = self._by_list(inputs, failed)
        if outputs is None:
            outputs = self._python(inputs)  # If this fails too, the lists are not to blame, and are tried again.
        if failed:
            self._rungs, reason = [x for x in self._rungs if x not in failed], [*failed.values()][-1]
            how = "without fused kernels" if self._rungs else "from Python, and not from a command list"
            reporting.warn_once(
                f"keras-dml replays this step {how}, because {reason}. The results are right, but slower. "
                f"{VARIABLE}={'command-list' if self._rungs else 'python'} does not try.",
                key=reason.partition("(")[0],
            )
        return outputs

    def _by_list(self, inputs: Sequence[Tensor], failed: dict[_Rung, str]) -> Sequence[Tensor] | None:
        if self._is_outdated():
            failed.clear()
            self._start()
        for rung in (x for x in self._rungs if x.due <= self._replays):
            try:
                outputs = made(inputs) if rung.is_trusted and (made := rung.made) else self._try(rung, inputs)
                self.name, self.costs = rung.kind.name, rung.made.costs if rung.made else self.costs
                return outputs
            except Aliased:
                return None
            except (errors.DeviceRemovedError, errors.WorkerError, DeviceError):  # No executor can run then.
                raise
            except Exception as error:
                recovery.require_present(self._device, _STEP)
                if self._is_outdated():  # The fault was the driver's, and is avoided from now on.
                    break
                rung.chances -= 1
                if isinstance(error, trial.Differs) and rung.chances > 0:
                    continue
                failed[rung], rung.made, rung.is_trusted = _reason(error), None, False
                if self._chosen != "auto":
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    message = f"{VARIABLE}={self._chosen}, but {failed[rung]}. Unset it to step down."
                    raise RuntimeError(message) from error
            arena.make_room(self._device)
        return self._by_list(inputs, failed) if self._is_outdated() else None

    def _python(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._replay = replay = self._replay or PythonReplay(self._graph)
        self.name, self.costs = replay.name, replay.costs
        return replay(inputs)

    def _audit(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The step from Python, with the CPU as the judge of each kernel."""
        self._is_audited = True
        return PythonReplay(self._graph, audit.auditing_all())(inputs)

    def _try(self, rung: _Rung, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with self._surviving(rung.kind):
            self_test.require(self._device, rung.kind)
            with LOCK:
                return self._first_call(rung, inputs)

    @contextlib.contextmanager
    def _surviving(self, kind: type[CommandList]) -> Iterator[None]:
        """A block that meets the driver with new lists. If that ends the process or the GPU, later runs step down."""
        if self._chosen != "auto":
            yield
            return
        if reason := crashes.reason_to_avoid(self._device, kind.name):
            raise Refused(reason)
        recovery.require_present(self._device, _STEP)  # Earlier work is not the list's fault.
        with crashes.attempt(self._device, kind.name, str(self._graph), _STEP):
            yield

    def _first_call(self, rung: _Rung, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        made = rung.made = rung.made or rung.kind(self._graph)
        if rung.is_trusted or rung not in self._rungs:  # Another thread was first.
            return made(inputs) if rung.is_trusted else self._python(inputs)
        made.find(inputs)
        arena.make_room(self._device)
        key = rung.kind is FusedList and (autotune.circumstances(self._device), str(made.graph))
        if key and caches.read("trials", key) is not None:
            outputs = made(inputs)
        else:
            referee = None if self._is_audited else self._audit
            outputs = trial.run(self._graph, inputs, made, self._python, rounds=bool(key), referee=referee)
            if checks.has_failed(self._device):  # Neither run has written anything, so they prove little.
                return outputs
            if key and not engines.current().is_dry_run():
                caches.write("trials", key, b"")
        for lower in self._rungs[self._rungs.index(rung) + 1 :]:
            lower.made, lower.is_trusted = None, False
        rung.is_trusted, self._replay = True, None
        return outputs


def _reason(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "its arena does not fit in the adapter's memory"
    if isinstance(error, OSError):
        return f"the driver refused ({error})"
    return str(error) if isinstance(error, Refused) else f"of a fault of keras-dml's ({error!r})"
