"""The executor that users get: a fused list, a plain list or the Python replay, whichever has earned trust."""

import dataclasses
import os
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from keras_dml import caches, reporting
from keras_dml.compiler.executors import Executable, self_test, trial
from keras_dml.compiler.executors.command_list import arena, timing
from keras_dml.compiler.executors.command_list.executor import Aliased, CommandList, FusedList
from keras_dml.compiler.executors.python_replay import PythonReplay
from keras_dml.compiler.graph import Graph
from keras_dml.runtime import adapters, errors
from keras_dml.runtime.adapters import LOCK
from keras_dml.runtime.direct3d.private_layout import Refused
from keras_dml.software import instruments
from keras_dml.tensors import checks

VARIABLE = "KERAS_DML_EXECUTOR"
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
    text = adapters.unquote(os.environ.get(VARIABLE, ""))
    name = re.sub(r"[\s_-]+", "-", text.lower()).replace("fused-list", "fused") or "auto"
    if name not in _KINDS:
        raise ValueError(f"{VARIABLE} must be 'auto', 'fused', 'command-list' or 'python', not {text!r}.")
    return name


def executor(graph: Graph) -> Executable:
    if (chosen := choice()) == "python" or not graph.instructions:
        return PythonReplay(graph)
    return SteppingDown(graph, chosen)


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
        self._replay: PythonReplay | None = None
        self.costs = 0, 0
        written = sum(x.buffer.bytes for each in graph.instructions for x in each.writes)
        due = min(_OFTEN, _MUCH / max(written, 1)) if chosen == "auto" else 0
        self._rungs = [_Rung(x, due, _CHANCES) if x is FusedList else _Rung(x, 0, 1) for x in _KINDS[chosen]]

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
                f"keras-dml replays this step {how}, because {reason}. The results are right, but slower. `keras-dml "
                f"doctor` tries anew; {VARIABLE}={'command-list' if self._rungs else 'python'} does not try.",
                key=reason.partition("(")[0],
            )
        return outputs

    def _by_list(self, inputs: Sequence[Tensor], failed: dict[_Rung, str]) -> Sequence[Tensor] | None:
        device = self._graph.device()
        for rung in (x for x in self._rungs if x.due <= self._replays):
            try:
                outputs = made(inputs) if rung.is_trusted and (made := rung.made) else self._try(rung, inputs)
                self.name, self.costs = rung.kind.name, rung.made.costs if rung.made else self.costs
                return outputs
            except Aliased:
                return None
            except (errors.DeviceRemovedError, errors.WorkerError, adapters.DeviceError):  # No executor can run then.
                raise
            except Exception as error:
                rung.chances -= 1
                if isinstance(error, trial.Differs) and rung.chances > 0:
                    continue
                failed[rung], rung.made, rung.is_trusted = _reason(error), None, False
                if self._chosen != "auto" and not errors.is_lost(device):
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    message = f"{VARIABLE}={self._chosen}, but {failed[rung]}. Unset it to step down."
                    raise RuntimeError(message) from error
            arena.make_room(device)
        return None

    def _python(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._replay = replay = self._replay or PythonReplay(self._graph)
        self.name, self.costs = replay.name, replay.costs
        return replay(inputs)

    def _try(self, rung: _Rung, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self_test.require(device := self._graph.device(), rung.kind)
        with LOCK:
            made = rung.made = rung.made or rung.kind(self._graph)
            if rung.is_trusted:  # Another thread was first.
                return made(inputs)
            made.find(inputs)
            arena.make_room(device)
            key = rung.kind is FusedList and (timing.circumstances(device), str(made.graph))
            if key and caches.read("trials", key) is not None:
                outputs = made(inputs)
            else:
                outputs = trial.run(self._graph, inputs, made, self._python, rounds=bool(key))
                if checks.has_failed(device):  # Neither run has written anything, so they prove little.
                    return outputs
                if key and not instruments.skips_kernels():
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
